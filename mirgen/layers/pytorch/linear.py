"""A `torch.nn.Linear` on mirgen. Importing this imports PyTorch."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

import mirgen as mg
from mirgen import ops
from mirgen.layers.linear import Linear

_COLUMNS_DECODED_AT_ONCE = 1024


def quantized(weight: Any, format: mg.Format | None) -> Any:
    """A weight or a bank in `format`, if its rows are whole blocks."""
    if format is None or not format.fits(weight.shape[-1]):
        return weight.detach()
    global_scale = "amax" if format.global_scale else None
    return ops.quantize(weight.contiguous(), format, global_scale, bank=weight.ndim == 3)


def is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def matrix_of(module: Any) -> Any:
    """Its weight as `[N, K]`."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


def is_only_a_product(module: Any) -> bool:
    """A subclass may compute something else, so one with a `forward` of its own is tried out."""
    if type(module).forward in (torch.nn.Linear.forward, Conv1D.forward):
        return True
    if module.state_dict().keys() - {"weight", "bias"}:
        return False
    # On a few rows of the weight's width, since the real one may be large or not yet loaded.
    rows, columns = min(len(matrix_of(module)), 8), matrix_of(module).shape[1]
    random = torch.Generator().manual_seed(0)
    weight, x, bias = (
        torch.randn(shape, generator=random) for shape in ((rows, columns), (2, 3, columns), rows)
    )
    tensors = {"weight": weight} | ({} if module.bias is None else {"bias": bias})
    x = x * torch.tensor([1e-2, 1, 1e3])[:, None]
    try:
        theirs = torch.func.functional_call(module, tensors, (x,))
        ours = torch.nn.functional.linear(x, weight, tensors.get("bias"))
        return bool(theirs.shape == ours.shape and (theirs - ours).norm() <= 1e-5 * ours.norm())
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return False


class TorchLinear(torch.nn.Module):  # type: ignore[misc]
    """It keeps `weight` and `bias`, since models read them: mostly for a type, some for values."""

    def __init__(self, original: Any, layer: Linear, device: Any) -> None:
        super().__init__()
        self.out_features, self.in_features = shape = tuple(matrix_of(original).shape)
        if tuple(layer.weight.shape) != shape:
            raise mg.MirgenError(f"it has shape {layer.weight.shape}, but the model needs {shape}")
        self._dtype, self._device = original.weight.dtype, device
        self._is_transposed = isinstance(original, Conv1D)
        self.layer = layer
        # Planning a call finds any limit now, and not once the original is gone.
        mg.workspace_bytes(layer, torch.empty(1, shape[1], dtype=self._dtype, device=device))

    def forward(self, x: Any) -> Any:
        return self.layer(x.contiguous())

    @property
    def bias(self) -> Any:
        return self.layer.bias

    @property
    def weight(self) -> Any:
        held = self.layer.weight
        weight = _DecodedOnUse(self) if isinstance(held, mg.QuantizedTensor) else held
        return weight.T if self._is_transposed and weight is held else weight

    @property
    def _shape(self) -> tuple[int, ...]:
        return (self.out_features, self.in_features)[:: -1 if self._is_transposed else 1]

    def _decode(self) -> Any:
        weight = decoded(self.layer, self._dtype, self._device)
        return weight.T if self._is_transposed else weight

    def _encode(self, weight: Any) -> None:
        matrix = quantized(weight.T if self._is_transposed else weight, self.layer.weight.format)
        self.layer = Linear(matrix, self.bias, input_format=self.layer.input_format)


def decoded(layer: Linear, dtype: Any, device: Any) -> Any:
    """Only a product can read the packed layout, so this multiplies by the identity."""
    places = torch.arange(layer.weight.shape[1], device=device)
    columns = places if layer.columns is None else layer.columns
    parts = [
        ops.linear((some[:, None] == columns).to(dtype), layer.weight).T
        for some in places.split(_COLUMNS_DECODED_AT_ONCE)
    ]
    return torch.cat(parts, dim=1)


class _DecodedOnUse(torch.Tensor):  # type: ignore[misc]
    """A quantized weight with its type, shape and device. It holds no memory of its own."""

    owner: TorchLinear
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, owner: TorchLinear) -> Any:
        options = {"dtype": owner._dtype, "device": owner._device}
        self = cls._make_wrapper_subclass(cls, owner._shape, **options)
        self.owner = owner
        return self

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is torch.ops.aten.detach.default:
            return cls(args[0].owner)
        values, options = tree_map_only(cls, lambda one: one.owner._decode(), (args, kwargs or {}))
        result = function(*values, **options)
        # RWKV rescales its weights in place before its first call.
        written = function._schema.arguments[0].alias_info
        if written and written.is_write and isinstance(args[0], cls):
            args[0].owner._encode(values[0])
            return args[0]
        return result
