"""How each quantizer names and scales a weight's tensors, and each family lays out its experts."""

import re
from typing import Any

import attrs
import numpy as np

import mirgen as mg
from mirgen.layers.configs import ModelConfig
from mirgen.layers.tensor_files import TensorFiles


@attrs.frozen
class _Convention:
    """The suffixes of a quantized weight's tensors."""

    values: str
    scales: str
    global_scale: str | None = None
    input_scale: str | None = None
    # Whether the last two are stored as divisors. Ours multiply.
    divides: bool = False


_CONVENTIONS = {
    "modelopt": _Convention(".weight", ".weight_scale", ".weight_scale_2", ".input_scale"),
    "compressed-tensors": _Convention(
        ".weight_packed", ".weight_scale", ".weight_global_scale", ".input_global_scale", True
    ),
    "gpt-oss": _Convention("_blocks", "_scales"),
    "mlx": _Convention(".weight", ".scales"),
}
_PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}


class StoredWeights:
    """Reads weights into NumPy arrays."""

    def __init__(self, tensors: TensorFiles, config: ModelConfig) -> None:
        self._tensors, self._config = tensors, config
        self._convention = _CONVENTIONS.get(config.method or "")

    def weight(self, name: str, part: range | None = None) -> Any:
        convention, format = self._convention, self._config.format
        if convention is None or format is None:
            return self._plain(name, part, lacking="quantization method in the config")
        if name + convention.scales not in self._tensors:
            return self._plain(name, part, lacking=name + convention.scales)
        if f"{name}.biases" in self._tensors:
            raise mg.MirgenError(f"{name} is in MLX's affine mode, which is not supported")
        # compressed-tensors has nothing to pack in a format of whole bytes.
        suffix = ".weight" if format is mg.mxfp8 else convention.values
        data = self._tensors.read(name + suffix, part)
        if suffix == "_blocks":
            data = data.reshape(*data.shape[:-2], -1)
        scales = self._tensors.read(name + convention.scales, part)
        factor = None
        if format.global_scale and convention.global_scale:
            factor = self._factor(name + convention.global_scale, convention.divides)
            if part is not None and factor.size > 1:
                factor = factor[part.start : part.stop]
        try:
            return mg.QuantizedTensor(format, data, scales, factor)
        except mg.MirgenError as error:
            raise mg.MirgenError(f"{name} is not valid {format}: {error}") from None

    def input_scale(self, name: str) -> np.ndarray:
        if self._convention is None or self._convention.input_scale is None:
            raise mg.MirgenError(f"{name} has no input scale, since this checkpoint stores none")
        return self._factor(name + self._convention.input_scale, self._convention.divides)

    def experts(self, layer: int, part: range) -> dict[str, Any]:
        """The weights and biases that `MoE` takes, by their names there."""
        prefix = self._experts_prefix(layer)
        if self._has(f"{prefix}.gate_up_proj"):
            return self._fused_experts(prefix, part)
        if self._has(f"{prefix}.gate_proj"):
            return self._stacked_experts(prefix, part)
        return self._separate_experts(prefix, part)

    def _experts_prefix(self, layer: int) -> str:
        # A speculative head, "mtp", counts its own layers from 0.
        pattern = re.compile(rf"(?!.*\bmtp\.)(.*\blayers\.{layer}\.(\w+\.)?(experts|switch_mlp))\.")
        found = {match[1] for name in self._tensors.files if (match := pattern.match(name))}
        if len(found) != 1:
            amount = f"several sets of experts: {sorted(found)}" if found else "no experts"
            raise mg.MirgenError(f"layer {layer} has {amount}")
        return found.pop()

    def _separate_experts(self, prefix: str, part: range) -> dict[str, Any]:
        names = _MIXTRAL_PROJECTIONS if self._has(f"{prefix}.{part[0]}.w1") else _PROJECTIONS
        if self._has(f"{prefix}.{self._config.experts}.{names['gate']}"):
            raise self._too_many_experts(prefix)
        parts = {}
        for role, projection in names.items():
            each = [f"{prefix}.{expert}.{projection}" for expert in part]
            parts[role] = _stack({name: self.weight(name) for name in each})
            if any(f"{name}.bias" in self._tensors for name in each):
                biases = {name: self._tensors.read(f"{name}.bias") for name in each}
                parts[f"{role}_bias"] = _stack(biases)
        return parts

    def _stacked_experts(self, prefix: str, part: range) -> dict[str, Any]:
        parts = {}
        for role, projection in _PROJECTIONS.items():
            parts[role], parts[f"{role}_bias"] = self._bank(f"{prefix}.{projection}", part)
        return parts

    def _fused_experts(self, prefix: str, part: range) -> dict[str, Any]:
        both, both_biases = self._bank(f"{prefix}.gate_up_proj", part)
        down, down_bias = self._bank(f"{prefix}.down_proj", part)
        # Some families store plain weights as [K, N]. No sizes let the pair fit both ways.
        if isinstance(both, np.ndarray) and both.shape[1:] == (down.shape[2], 2 * down.shape[1]):
            both, down = both.swapaxes(1, 2), down.swapaxes(1, 2)
        interleaved = self._config.model_type == "gpt_oss"
        parts = {"down": down, "down_bias": down_bias}
        parts["gate"], parts["up"] = gate_and_up(both, interleaved)
        if both_biases is not None:
            parts["gate_bias"], parts["up_bias"] = gate_and_up(both_biases, interleaved)
        return parts

    def _bank(self, name: str, part: range) -> tuple[Any, np.ndarray | None]:
        weight = self.weight(name, part)
        if len(weight.shape) != 3:
            raise mg.MirgenError(f"{name} must have the axes [experts, N, K]")
        if self._tensors.shape(self._values(name)[0])[0] > (self._config.experts or 0):
            raise self._too_many_experts(name)
        bias = next((one for one in (f"{name}_bias", f"{name}.bias") if one in self._tensors), None)
        if bias is None and not self._config.expert_bias:
            return weight, None
        return weight, self._tensors.read(bias or f"{name}_bias", part)

    def _too_many_experts(self, name: str) -> mg.MirgenError:
        return mg.MirgenError(f"{name} has more than the config's {self._config.experts} experts")

    def _values(self, name: str) -> list[str]:
        suffixes = ("", ".weight", ".weight_packed", "_blocks")
        return [name + suffix for suffix in suffixes if name + suffix in self._tensors]

    def _has(self, name: str) -> bool:
        scaled = self._convention is not None and name + self._convention.scales in self._tensors
        return scaled or bool(self._values(name))

    def _plain(self, name: str, part: range | None, lacking: str) -> np.ndarray:
        array = self._tensors.read(next(iter(self._values(name)), f"{name}.weight"), part)
        if array.dtype.itemsize == 1 or array.dtype in (np.uint32, np.int32):
            raise mg.MirgenError(f"{name} is quantized, but has no {lacking}")
        return array

    def _factor(self, name: str, divides: bool) -> np.ndarray:
        stored = self._tensors.read(name).astype(np.float32).reshape(-1)
        with np.errstate(all="ignore"):
            factor = 1 / stored if divides else stored
        if (bad := ~(np.isfinite(factor) & (factor > 0))).any():
            raise mg.MirgenError(f"{name} is {stored[bad][0]}, but must be finite and positive")
        return factor


def gate_and_up(both: Any, interleaved: bool) -> tuple[Any, Any]:
    """The two halves of a fused bank's second axis, as views."""
    half = both.shape[1] // 2
    return (both[:, 0::2], both[:, 1::2]) if interleaved else (both[:, :half], both[:, half:])


def _stack(weights: dict[str, Any]) -> Any:
    kinds = {name: _kind(weight) for name, weight in weights.items()}
    first = next(iter(kinds))
    for name, kind in kinds.items():
        if kind != kinds[first]:
            raise mg.MirgenError(f"{name} is {kind}, but {first} is {kinds[first]}")
    sample, each = weights[first], weights.values()
    if not isinstance(sample, mg.QuantizedTensor):
        return np.stack(list(each))
    return mg.QuantizedTensor(
        sample.format,
        np.stack([one.data for one in each]),
        np.stack([one.scales for one in each]),
        None if sample.global_scale is None else np.concat([one.global_scale for one in each]),
    )


def _kind(weight: Any) -> str:
    quantized = isinstance(weight, mg.QuantizedTensor)
    return f"{weight.format if quantized else weight.dtype} {weight.shape}"
