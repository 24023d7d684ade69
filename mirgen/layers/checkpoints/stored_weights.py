"""Reads a module's weight, and refuses any tensor beside it that would be passed over."""

import math
import re
from typing import Any

import numpy as np

import mirgen as mg
from mirgen.errors import either
from mirgen.layers.checkpoints.configs import ModelConfig
from mirgen.layers.checkpoints.schemes import Field, Ordered, Scheme
from mirgen.layers.checkpoints.tensor_files import TensorFiles

VALUES = ("", ".weight", ".weight_packed", ".qweight", "_blocks")
# The module that holds a layer's experts. Those of Granite and Step hold the router too.
HOLDER = r"(?:experts|switch_mlp|\w*moe(?=\.(?:(?:in|out)put_linear|(?:gate|up|down)_proj)\.))"
IN_EXPERTS = re.compile(rf"(.*\.{HOLDER})\.")
# What may lie beside a weight without changing it: biases, a router's own tensors, and the scales
# of activations and of the KV cache, which mirgen finds anew or does not quantize.
_BYSTANDER = re.compile(
    r"[._](bias|weight_shape|e_score_correction_bias|expert_bias|activation_scale"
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

    def scheme(self, name: str) -> Scheme | None:
        return self._config.quantization.stored(name, self._tensors)

    def weight(self, name: str, part: range | None = None, transposed: bool = False) -> Any:
        """`part` picks matrices of a bank, and `transposed` says that they are stored as [K, N]."""
        weight, columns = self.ordered(name, part, transposed)
        if columns is not None:
            raise mg.MirgenError(
                f"a QuantizedTensor cannot hold the groups that {self._groups(name)} scatters; "
                "Checkpoint.linear and Checkpoint.moe apply it"
            )
        return weight

    def ordered(self, name: str, part: range | None = None, transposed: bool = False) -> Ordered:
        self.check_rotations(name)
        if len(values := self.values(name)) > 1:
            raise mg.MirgenError(f"{name} is stored twice: as {' and '.join(values)}")
        if (scheme := self.scheme(name)) is None:
            weight = self._plain(name, part)
            self.check_plain(name)
            return Ordered(weight.swapaxes(1, 2) if transposed else weight)
        ordered = self._quantized(name, scheme, part, transposed)
        self.check_understood(name, self._tensors.under(name))
        return ordered

    def check_plain(self, name: str) -> None:
        marks = [one for one in self._tensors.under(name) if _MARK.fullmatch(one[len(name) :])]
        self.check_understood(name, marks)

    def modules(self) -> list[str]:
        """Those that hold a matrix or a quantizer's scales, apart from routed experts."""
        found = set()
        for tensor in self._tensors.files:
            module, dot, suffix = tensor.rpartition(".")
            if module and module not in found and not IN_EXPERTS.match(tensor):
                is_matrix = dot + suffix in VALUES and len(self._tensors[tensor].shape) == 2
                if is_matrix or self.scheme(module):
                    found.add(module)
        return sorted(found)

    def bias(self, name: str) -> str | None:
        """The tensor that holds it."""
        biases = [one for one in (f"{name}_bias", f"{name}.bias") if one in self._tensors]
        if len(biases) > 1:
            raise mg.MirgenError(f"the bias of {name} is stored twice: as {' and '.join(biases)}")
        return next(iter(biases), None)

    def input_scale(self, name: str) -> np.ndarray:
        schemes = filter(None, [self.scheme(name), *self._config.quantization.schemes])
        if not (fields := [one.input_scale for one in schemes if one.input_scale]):
            raise mg.MirgenError(f"{name} has no input scale, since this checkpoint stores none")
        field = next((one for one in fields if one.find(name, self._tensors)), fields[0])
        return np.asarray(field.as_factor(self._factor(name, field)))

    def values(self, name: str) -> list[str]:
        """The tensors that could hold a weight's values."""
        return [name + suffix for suffix in VALUES if name + suffix in self._tensors]

    def has(self, name: str) -> bool:
        return bool(self.values(name) or self.scheme(name))

    def check_rotations(self, name: str) -> None:
        for rotation in self._config.rotations:
            if rotation.touches(name):
                raise rotation.refusal(name)

    def check_understood(self, name: str, tensors: list[str]) -> None:
        """Refuses any of a weight's `tensors` that `ordered` would pass over."""
        fields = scheme.fields.values() if (scheme := self.scheme(name)) else ()
        applied = {*self.values(name), *(one.find(name, self._tensors) for one in fields)}
        for tensor in tensors:
            is_known = tensor in applied or _BYSTANDER.fullmatch(tensor.removeprefix(name))
            if not (is_known or self._is_neutral(tensor)):
                raise unknown_tensor(name, tensor)

    def _groups(self, name: str) -> str:
        return next(one for one in self._tensors.under(name) if one.endswith("g_idx"))

    def _is_neutral(self, tensor: str) -> bool:
        is_zero_point = tensor.endswith(".weight_zero_point")
        return is_zero_point and not self._tensors.read(tensor).astype(np.float32).any()

    def _quantized(
        self, name: str, scheme: Scheme, part: range | None, transposed: bool
    ) -> Ordered:
        stored = {}
        for role, field in scheme.fields.items():
            if role == "global_scale":
                stored[role] = self._factor(name, field, part)
            elif role != "groups" or field.find(name, self._tensors):
                array = self._read(name, field, part)
                stored[role] = array.swapaxes(1, 2) if transposed and array.ndim == 3 else array
        try:
            ordered = scheme.assemble(stored)
            self._check_shape(f"{name}.weight_shape", ordered.weight.shape)
        except mg.MirgenError as error:
            raise mg.MirgenError(f"{name} is not valid {scheme.format}: {error}") from None
        return ordered

    def _check_shape(self, tensor: str, shape: tuple[int, ...]) -> None:
        """Packing pads a row to whole words, and the padding would count as columns."""
        stated = self._tensors.read(tensor).tolist() if tensor in self._tensors else None
        if stated is not None and len(shape) == 2 and stated != list(shape):
            raise mg.MirgenError(f"its weight_shape is {stated}, but its codes have {shape}")

    def _read(self, name: str, field: Field, part: range | None) -> np.ndarray:
        tensor = field.find(name, self._tensors) or name + field.suffixes[0]
        dtype, shape = self._tensors[tensor]
        if dtype not in field.dtypes:
            raise mg.MirgenError(f"{tensor} is {dtype}, but must be {either([*field.dtypes])}")
        # One number may serve all the matrices of a bank.
        return self._tensors.read(tensor, part if math.prod(shape) > 1 else None)

    def _plain(self, name: str, part: range | None) -> np.ndarray:
        array = self._tensors.read(next(iter(self.values(name)), f"{name}.weight"), part)
        if array.dtype.itemsize == 1 or array.dtype in (np.uint32, np.int32):
            schemes = self._config.quantization.schemes
            scales = dict.fromkeys(name + one.scales.suffixes[0] for one in schemes)
            lacking = " or ".join(scales) or "quantization method in the config"
            raise mg.MirgenError(f"{name} is quantized, but has no {lacking}")
        return array

    def _factor(self, name: str, field: Field, part: range | None = None) -> np.ndarray:
        """As it is stored, once it is known to be of use."""
        stored = self._read(name, field, part).reshape(-1)
        with np.errstate(all="ignore"):
            factor = field.as_factor(stored)
        if (bad := ~(np.isfinite(factor) & (factor > 0))).any():
            tensor = field.find(name, self._tensors)
            raise mg.MirgenError(f"{tensor} is {stored[bad][0]}, but must be finite and positive")
        return stored


def unknown_tensor(module: str, tensor: str) -> mg.MirgenError:
    return mg.MirgenError(f"cannot compute {module}: mirgen does not apply the tensor {tensor}")


def module_of(tensor: str) -> str:
    """The module whose values a tensor holds, if it holds any."""
    return next((tensor.removesuffix(one) for one in VALUES[1:] if tensor.endswith(one)), tensor)
