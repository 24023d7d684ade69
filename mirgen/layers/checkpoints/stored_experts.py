"""The ways in which checkpoints lay out a layer's experts."""

import re
from typing import Any

import numpy as np

import mirgen as mg
from mirgen.layers.activations import SwiGLU
from mirgen.layers.checkpoints.configs import ModelConfig
from mirgen.layers.checkpoints.stored_weights import StoredWeights, unknown_tensor
from mirgen.layers.checkpoints.tensor_files import TensorFiles

_PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}
_FUSED_PROJECTIONS = {"both": "gate_up_proj", "down": "down_proj"}
# Laguna keeps the router's bias with the experts.
_ROUTERS_BIAS = "e_score_correction_bias"


class StoredExperts:
    """Reads experts into NumPy arrays."""

    def __init__(self, tensors: TensorFiles, config: ModelConfig) -> None:
        self._tensors, self._config = tensors, config
        self._stored = StoredWeights(tensors, config)
        self._family = config.arithmetic.family

    def read(self, layer: int, part: range) -> dict[str, Any]:
        """The weights and biases that `MoE` takes, by their names there. There may be no gate."""
        prefix = self._prefix(layer)
        # A rotation's targets are named as in the model, whatever the files call them.
        for expert in part:
            for projection in _PROJECTIONS.values():
                self._stored.check_rotations(f"{prefix}.{expert}.{projection}")
        if self._family.has_gate and self._stored.has(f"{prefix}.gate_up_proj"):
            return self._fused(prefix, part)
        if self._stored.has(f"{prefix}.up_proj"):
            return self._stacked(prefix, part)
        return self._separate(prefix, part)

    def _prefix(self, layer: int) -> str:
        # A speculative head, "mtp", counts its own layers from 0.
        in_layer = re.compile(rf"(?!.*\bmtp\.).*\blayers\.{layer}\.")
        experts = re.compile(rf"({in_layer.pattern}(\w+\.)?(experts|switch_mlp))\.")
        names = sorted(filter(in_layer.match, self._tensors.files))
        found = sorted({match[1] for name in names if (match := experts.match(name))})
        if len(found) > 1:
            raise mg.MirgenError(f"layer {layer} has several sets of experts: {found}")
        if not found:
            others = [name for name in names if re.search(r"(moe|experts)\.", name)]
            hint = f" in a layout that mirgen reads; it has {others[0]}" if others else ""
            raise mg.MirgenError(f"layer {layer} has no experts{hint}")
        return found[0]

    def _separate(self, prefix: str, part: range) -> dict[str, Any]:
        is_mixtral = self._stored.has(f"{prefix}.{part[0]}.w1")
        projections = self._roles(_MIXTRAL_PROJECTIONS if is_mixtral else _PROJECTIONS)
        if self._stored.has(f"{prefix}.{self._config.experts}.{projections['up']}"):
            raise self._too_many_experts(prefix)
        parts = {}
        for role, projection in projections.items():
            each = [f"{prefix}.{expert}.{projection}" for expert in part]
            parts[role] = _stack({name: self._stored.weight(name) for name in each})
            if any(self._bias(name) for name in each):
                biases = [self._bias(name) or f"{name}.bias" for name in each]
                parts[f"{role}_bias"] = _stack({one: self._tensors.read(one) for one in biases})
        self._check_understood(prefix, projections, part)
        return parts

    def _stacked(self, prefix: str, part: range) -> dict[str, Any]:
        parts, projections = {}, self._roles(_PROJECTIONS)
        self._check_understood(prefix, projections)
        for role, projection in projections.items():
            parts[role], parts[f"{role}_bias"] = self._bank(f"{prefix}.{projection}", part)
        return parts

    def _fused(self, prefix: str, part: range) -> dict[str, Any]:
        self._check_understood(prefix, _FUSED_PROJECTIONS)
        interleaved = self._is_interleaved(f"{prefix}.gate_up_proj")
        both, both_biases = self._bank(f"{prefix}.gate_up_proj", part)
        down, down_bias = self._bank(f"{prefix}.down_proj", part)
        # Some families store plain weights as [K, N]. No sizes let the pair fit both ways.
        if isinstance(both, np.ndarray) and both.shape[1:] == (down.shape[2], 2 * down.shape[1]):
            both, down = both.swapaxes(1, 2), down.swapaxes(1, 2)
        parts = {"down": down, "down_bias": down_bias}
        parts["gate"], parts["up"] = gate_and_up(both, interleaved)
        if both_biases is not None:
            parts["gate_bias"], parts["up_bias"] = gate_and_up(both_biases, interleaved)
        return parts

    def _is_interleaved(self, name: str) -> bool:
        if self._family.interleaved is not None:
            return self._family.interleaved
        # Halves are the rule, but a model that is derived from gpt-oss may keep its order.
        activation = self._config.activation
        is_clamped = isinstance(activation, SwiGLU) and activation.limit is not None
        if f"{name}_blocks" in self._tensors or (is_clamped and f"{name}_bias" in self._tensors):
            raise mg.MirgenError(
                f"{name} is stored as in gpt-oss, but model_type is {self._config.model_type!r}, "
                "so it is not known whether gate and up are interleaved"
            )
        return False

    def _roles(self, projections: dict[str, str]) -> dict[str, str]:
        has_gate = self._family.has_gate
        return {role: name for role, name in projections.items() if has_gate or role != "gate"}

    def _check_understood(
        self, prefix: str, projections: dict[str, str], part: range | None = None
    ) -> None:
        """Refuses any tensor that is not of these projections: banks, or the experts in `part`."""
        expert = "" if part is None else r"(?P<expert>\d+)\."
        names = "|".join(projections.values())
        projection = re.compile(rf"{re.escape(prefix)}\.{expert}({names})(?=[._]|$)")
        for tensor in self._tensors.under(prefix):
            if match := projection.match(tensor):
                if part is None or int(match["expert"]) in part:
                    self._stored.check_understood(match[0], [tensor])
            elif tensor != f"{prefix}.{_ROUTERS_BIAS}":
                raise unknown_tensor(prefix, tensor)

    def _bank(self, name: str, part: range) -> tuple[Any, np.ndarray | None]:
        weight = self._stored.weight(name, part)
        if len(weight.shape) != 3:
            raise mg.MirgenError(f"{name} must have the axes [experts, N, K]")
        if self._tensors.shape(self._stored.values(name)[0])[0] > (self._config.experts or 0):
            raise self._too_many_experts(name)
        bias = self._bias(name)
        if bias is None and not self._config.expert_bias:
            return weight, None
        return weight, self._tensors.read(bias or f"{name}_bias", part)

    def _bias(self, name: str) -> str | None:
        biases = [one for one in (f"{name}_bias", f"{name}.bias") if one in self._tensors]
        if len(biases) > 1:
            raise mg.MirgenError(f"the bias of {name} is stored twice: as {' and '.join(biases)}")
        return next(iter(biases), None)

    def _too_many_experts(self, name: str) -> mg.MirgenError:
        return mg.MirgenError(f"{name} has more than the config's {self._config.experts} experts")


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
