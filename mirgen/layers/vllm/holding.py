"""The tensors that vLLM's loaders fill, and the operators through which its graphs call a layer.

A compiled graph is kept between runs, and serves every layer of one shape. So it names no layer:
it passes the layer's codes, whose address finds it here.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

import mirgen as mg
from mirgen.layers.checkpoints.schemes import Field
from mirgen.layers.checkpoints.tensor_files import numpy_type

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def blank(
    field: Field, role: str, dtype: str, matrices: Sequence[int], entries: tuple[int, int]
) -> Any:
    """Scales start as NaN, so that one which no loader has filled is noticed."""
    sizes = {"r": [entries[0]], "c": [entries[1]], "1": [1], "b": []}
    shape = [*matrices, *(size for axis in field.axes for size in sizes[axis])]
    own = torch.float8_e8m0fnu if dtype == "F8_E8M0" else getattr(torch, numpy_type(dtype).name)
    # A byte of 127 is an E8M0 scale of 1, which suits padding.
    is_scale = role in ("scales", "global_scale")
    start = (torch.nan if own.is_floating_point else 127) if is_scale else -(role == "groups")
    return torch.full(shape, start, dtype=own)


def unused_parameter() -> Any:
    parameter = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    parameter.weight_loader = lambda *_, **__: True
    return parameter


def take(layer: Any, name: str) -> Any:
    """Removes a parameter from its layer."""
    tensor = getattr(layer, name).data
    delattr(layer, name)
    if "scale" in name and tensor.is_floating_point() and tensor.float().isnan().any():
        where = getattr(layer, "prefix", None) or getattr(layer, "layer_name", "the head")
        raise mg.MirgenError(f"the {name} of {where} is missing from the checkpoint, or has a NaN")
    return tensor


def hold(layer: Any, name: str, own: Any, weight: mg.QuantizedTensor[Any]) -> None:
    """Leaves the codes on vLLM's layer as bytes. Latent attention looks at their type."""
    layer.mirgen_layer = _layers[weight.data.data_ptr()] = own
    layer.register_parameter(name, torch.nn.Parameter(weight.data, requires_grad=False))


def _layer_of(codes: Any) -> Any:
    if (layer := _layers.get(codes.data_ptr())) is None:
        raise mg.MirgenError(
            "a layer's weights have moved since they were packed, as by offloading"
        )
    return layer


def _linear(x: Any, codes: Any, bias: Any, width: int) -> Any:
    return _layer_of(codes)._with_bias(x.contiguous(), bias)


def _experts(x: Any, codes: Any, ids: Any, routing: Any) -> Any:
    return _layer_of(codes)(x.contiguous(), ids.contiguous(), routing.contiguous())


_library = torch.library.Library("mirgen_vllm", "DEF")
_library.define("linear(Tensor x, Tensor codes, Tensor? bias, int width) -> Tensor")
_library.define("experts(Tensor x, Tensor codes, Tensor ids, Tensor routing) -> Tensor")
_library.impl("linear", _linear, "CompositeExplicitAutograd")
_library.impl("experts", _experts, "CompositeExplicitAutograd")
torch.library.register_fake(
    "mirgen_vllm::linear",
    lambda x, codes, bias, width: x.new_empty(*x.shape[:-1], width),
    lib=_library,
)
torch.library.register_fake(
    "mirgen_vllm::experts", lambda x, *_: x.new_empty(x.shape), lib=_library
)
