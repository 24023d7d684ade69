"""A `torch.nn.Linear` on mirgen. Importing this imports PyTorch."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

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


class TorchLinear(torch.nn.Module):  # type: ignore[misc]
    """It keeps `weight` and `bias`, since models read them: mostly for a type, some for values."""

    def __init__(self, original: Any, format: mg.Format | None) -> None:
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self._dtype, self._device = original.weight.dtype, original.weight.device
        self._format = format
        self.layer = Linear(quantized(original.weight, format), original.bias)
        # Planning a call finds any limit now, and not once the original is gone.
        mg.workspace_bytes(self.layer, original.weight.new_empty(1, self.in_features))

    def forward(self, x: Any) -> Any:
        return self.layer(x.contiguous())

    @property
    def bias(self) -> Any:
        return self.layer.bias

    @property
    def weight(self) -> Any:
        held = self.layer.weight
        return _DecodedOnUse(self) if isinstance(held, mg.QuantizedTensor) else held

    def _decode(self) -> Any:
        """Only a product can read the packed layout, so this multiplies by the identity."""
        columns = torch.arange(self.in_features, device=self._device)
        parts = [
            ops.linear((some[:, None] == columns).to(self._dtype), self.layer.weight).T
            for some in columns.split(_COLUMNS_DECODED_AT_ONCE)
        ]
        return torch.cat(parts, dim=1)

    def _encode(self, weight: Any) -> None:
        self.layer = Linear(quantized(weight, self._format), self.bias)


class _DecodedOnUse(torch.Tensor):  # type: ignore[misc]
    """A quantized weight with its type, shape and device. It holds no memory of its own."""

    owner: TorchLinear
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, owner: TorchLinear) -> Any:
        shape = owner.out_features, owner.in_features
        self = cls._make_wrapper_subclass(cls, shape, dtype=owner._dtype, device=owner._device)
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
