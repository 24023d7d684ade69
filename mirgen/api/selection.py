"""Finds the variant that a call's arguments ask for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mirgen.errors import MirgenError, either
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.dims import Dim, dims_of
from mirgen.ir.formats import Format
from mirgen.ir.parameters import NUMBER, Choice, Scalar, Tensor
from mirgen.ir.shapes import settle
from mirgen.ir.types import TENSOR_TYPES, DType, e4m3, f32, u8
from mirgen.runtime.calls import Roles
from mirgen.runtime.inputs import shapes_of
from mirgen.runtime.operands import Argument, Describer, Operand, QuantizedOperand

_TYPES = {dtype.name: dtype for dtype in TENSOR_TYPES}


def roles_of(declaration: Declaration) -> Roles:
    places = {name: at for at, name in enumerate(declaration.signature.parameters)}
    operands = {
        name: places[name]
        for name, own in declaration.parameters.items()
        if isinstance(own, Tensor | Scalar)
    }
    dims = {
        name: places[name]
        for name, dim in declaration.dims.items()
        if name in places and not dim.static
    }
    constants = [at for name, at in places.items() if name not in operands and name not in dims]
    counts = {places[name]: _static_axes(tensor) for name, tensor in declaration.tensors.items()}
    return Roles(operands, dims, constants, {at: count for at, count in counts.items() if count})


def _static_axes(tensor: Tensor) -> int:
    is_static = [
        all(dim.static and not dim.only_if for dim in dims_of([one])) for one in tensor.dims
    ]
    return [*reversed(is_static), False].index(False)


def settings_for(declaration: Declaration, given: Mapping[str, Any]) -> Settings:
    describe = Describer()
    operands = {name: describe(Argument(name, given[name])) for name in declaration.tensors}
    chosen = {
        name: given[name] for name, own in declaration.parameters.items() if isinstance(own, Choice)
    }
    for name, tensor in declaration.tensors.items():
        chosen[name] = _type_of(tensor, operands[name], given[name])
    settings = declaration.choose(chosen)
    for name, operand in operands.items():
        is_number = isinstance(operand, Operand) and operand.is_number
        if (
            is_number
            and settings[name] != NUMBER
            and not declaration.tensors[name].is_factor(settings, f32)
        ):
            raise MirgenError(f"{name} must be an array, not {type(given[name]).__name__}")
    rules = declaration.shape_rules(settings)
    sizes = settle(rules, shapes_of(rules, operands), declaration.named_sizes(given)).sizes
    static = {name: size for name, size in sizes.items() if declaration.dims[name].static}
    return declaration.complete(settings | static)


def _type_of(tensor: Tensor, operand: Operand | QuantizedOperand, value: Any) -> Any:
    """A tensor argument's type, or the None or keyword that stands for it."""
    types = tensor.types
    found: Any
    if isinstance(operand, QuantizedOperand):
        found = operand.traits.format._in(operand.traits.layout)
    elif operand.view is not None:
        found = _TYPES.get(operand.view.dtype, operand.view.dtype)
        if found is u8 and types.allows(e4m3) and not types.allows(u8):
            found = e4m3
    elif (value is None and tensor.optional) or (
        isinstance(value, str) and value in tensor.keywords
    ):
        return value
    elif operand.is_number and tensor.or_number:
        return NUMBER
    elif operand.is_number and types.allows(f32):
        return f32
    else:
        forms = ["an array"] * any(isinstance(one, DType) for one in types.values)
        forms += ["an mg.QuantizedTensor"] * any(isinstance(one, Format) for one in types.values)
        may_be_scalar = all(isinstance(dim, Dim) and dim.only_if for dim in tensor.dims)
        forms += ["a float"] * (types.allows(f32) and may_be_scalar and not tensor.mutable)
        forms += ["a number"] * bool(tensor.or_number)
        forms += [*map(repr, tensor.keywords), *["None"] * tensor.optional]
        shown = repr(value) if isinstance(value, str | None) else type(value).__name__
        raise MirgenError(f"{operand.name} must be {either(forms)}, not {shown}")
    if not types.allows(found):
        raise MirgenError(f"{operand.name} is {found}, but must be {types}")
    return found
