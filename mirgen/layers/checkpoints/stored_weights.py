"""How each quantizer names and scales a weight's tensors."""

import re
from typing import Any

import attrs
import numpy as np

import mirgen as mg
from mirgen.layers.checkpoints.configs import ModelConfig
from mirgen.layers.checkpoints.tensor_files import TensorFiles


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
_VALUES = ("", ".weight", ".weight_packed", "_blocks")
# What may lie beside a weight without changing it: biases, a router's own tensors, and the scales
# of activations and of the KV cache, which mirgen does not quantize.
_BYSTANDER = re.compile(
    r"[._](bias|weight_shape|e_score_correction_bias|expert_bias"
    r"|(input|output|q|k|v)_(global_scale|scale|zero_point|bias))"
)
# A plain weight's module may hold anything, so only the marks of a quantizer or an adapter count.
_MARK = re.compile(
    r"\.(weight_\w*(scale|zero_point)\w*|(weight_)?g_idx|scales|biases|qzeros|(\w+\.)?_?pre_quant_scale"
    r"|lora_.*|\w+_(input|output)\.weight)"
)


class StoredWeights:
    """Reads weights into NumPy arrays."""

    def __init__(self, tensors: TensorFiles, config: ModelConfig) -> None:
        self._tensors, self._config = tensors, config
        self._convention = _CONVENTIONS.get(config.method or "")

    def weight(self, name: str, part: range | None = None) -> Any:
        self.check_rotations(name)
        if len(values := self.values(name)) > 1:
            raise mg.MirgenError(f"{name} is stored twice: as {' and '.join(values)}")
        is_quantized = self._is_quantized(name)
        weight = self._quantized(name, part) if is_quantized else self._plain(name, part)
        others = self._tensors.under(name)
        self.check_understood(
            name, [one for one in others if is_quantized or _MARK.fullmatch(one[len(name) :])]
        )
        return weight

    def input_scale(self, name: str) -> np.ndarray:
        if self._convention is None or self._convention.input_scale is None:
            raise mg.MirgenError(f"{name} has no input scale, since this checkpoint stores none")
        return self._factor(name + self._convention.input_scale, self._convention.divides)

    def values(self, name: str) -> list[str]:
        """The tensors that could hold a weight's values."""
        return [name + suffix for suffix in _VALUES if name + suffix in self._tensors]

    def has(self, name: str) -> bool:
        return self._is_quantized(name) or bool(self.values(name))

    def check_rotations(self, name: str) -> None:
        for rotation in self._config.rotations:
            if rotation.touches(name):
                raise rotation.refusal(name)

    def check_understood(self, name: str, tensors: list[str]) -> None:
        """Refuses any of a weight's `tensors` that `weight` would pass over."""
        applied = list(_VALUES)
        if self._convention and self._config.format and self._is_quantized(name):
            applied.append(self._convention.scales)
            if self._config.format.global_scale and self._convention.global_scale:
                applied.append(self._convention.global_scale)
        for tensor in tensors:
            suffix = tensor.removeprefix(name)
            if not (suffix in applied or _BYSTANDER.fullmatch(suffix) or self._is_neutral(tensor)):
                raise unknown_tensor(name, tensor)

    def _is_neutral(self, tensor: str) -> bool:
        """Whether it is a zero point of 0, or the columns' natural order."""
        if tensor.endswith(".weight_zero_point"):
            return not self._tensors.read(tensor).astype(np.float32).any()
        block = self._config.format and self._config.format.block_columns
        if tensor.endswith(".weight_g_idx") and block:
            groups = self._tensors.read(tensor).reshape(-1)
            return np.array_equal(groups, np.arange(groups.size) // block)
        return False

    def _is_quantized(self, name: str) -> bool:
        return self._convention is not None and name + self._convention.scales in self._tensors

    def _quantized(self, name: str, part: range | None) -> mg.QuantizedTensor[Any]:
        convention, format = self._convention, self._config.format
        assert convention is not None
        assert format is not None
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

    def _plain(self, name: str, part: range | None) -> np.ndarray:
        array = self._tensors.read(next(iter(self.values(name)), f"{name}.weight"), part)
        if array.dtype.itemsize == 1 or array.dtype in (np.uint32, np.int32):
            convention = self._convention
            lacking = (
                name + convention.scales if convention else "quantization method in the config"
            )
            raise mg.MirgenError(f"{name} is quantized, but has no {lacking}")
        return array

    def _factor(self, name: str, divides: bool) -> np.ndarray:
        stored = self._tensors.read(name).astype(np.float32).reshape(-1)
        with np.errstate(all="ignore"):
            factor = 1 / stored if divides else stored
        if (bad := ~(np.isfinite(factor) & (factor > 0))).any():
            raise mg.MirgenError(f"{name} is {stored[bad][0]}, but must be finite and positive")
        return factor


def unknown_tensor(module: str, tensor: str) -> mg.MirgenError:
    return mg.MirgenError(f"cannot compute {module}: mirgen does not apply the tensor {tensor}")
