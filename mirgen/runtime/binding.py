"""Checks a call's inputs against the declaration, and finds the variant that they ask for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.dims import Dim, Extent, concrete, evaluate
from mirgen.ir.graph import Buffer, Program, RowLaunch, reachable
from mirgen.ir.parameters import Choice, Scalar, Tensor, either
from mirgen.ir.shapes import Sizing, settle
from mirgen.ir.types import TENSOR_TYPES, DType, Format, e4m3, f32, u8
from mirgen.runtime.operands import Operand, QuantizedOperand, describe
from mirgen.runtime.placement import Placement
from mirgen.runtime.quantized import SMALLEST_SCALE
from mirgen.runtime.scale_layouts import tiled_bytes

TYPES_BY_NAME = {dtype.name: dtype for dtype in TENSOR_TYPES}


@attrs.frozen
class Inputs:
    settings: Settings
    sizing: Sizing
    operands: Mapping[str, Operand | QuantizedOperand]


def read_inputs(declaration: Declaration, given: Mapping[str, Any], slots: Iterator[int]) -> Inputs:
    operands = {
        name: describe(name, given[name], slots)
        for name, own in declaration.parameters.items()
        if isinstance(own, Tensor | Scalar)
    }
    chosen = {
        name: given[name] for name, own in declaration.parameters.items() if isinstance(own, Choice)
    }
    for name, tensor in declaration.tensors.items():
        chosen[name] = _type_of(tensor, operands[name], given[name])
    settings = declaration.choose(chosen)
    shapes = {}
    for name, tensor in declaration.tensors.items():
        operand = operands[name]
        if isinstance(operand, QuantizedOperand):
            shapes[name] = operand.shape
        elif operand.view is not None:
            # One element serves as a scalar, whatever its shape.
            is_scalar = not tensor.axes(settings) and operand.view.size == 1
            shapes[name] = () if is_scalar else operand.view.shape
        elif operand.kind in (int, float) and not tensor.is_factor(settings, f32):
            raise MirgenError(f"{name} must be an array, not {operand.kind.__name__}")
    named = {name: given[name] for name in declaration.dims if given.get(name) is not None}
    sizing = settle(declaration, settings, shapes, named)
    static = {name: size for name, size in sizing.sizes.items() if declaration.dims[name].static}
    return Inputs(declaration.complete(settings | static), sizing, operands)


def scalar_slots(declaration: Declaration, inputs: Inputs) -> dict[str, int]:
    return {
        name: operand.slot
        for name, operand in inputs.operands.items()
        if isinstance(declaration.parameters[name], Scalar) and isinstance(operand, Operand)
    }


def _type_of(tensor: Tensor, operand: Operand | QuantizedOperand, value: Any) -> Any:
    """A tensor argument's type, or the None or keyword that stands for it."""
    types = tensor.types
    found: Any
    if isinstance(operand, QuantizedOperand):
        found = operand.format
        if operand.layout in ("packed", "grouped"):
            found = getattr(found, operand.layout)
    elif operand.view is not None:
        found = TYPES_BY_NAME.get(operand.view.dtype, operand.view.dtype)
        if found is u8 and types.allows(e4m3) and not types.allows(u8):
            found = e4m3
    elif (value is None and tensor.optional) or (
        isinstance(value, str) and value in tensor.keywords
    ):
        return value
    elif operand.kind in (int, float) and types.allows(f32):
        return f32
    else:
        forms = ["an array"] * any(isinstance(one, DType) for one in types.values)
        forms += ["an mg.QuantizedTensor"] * any(isinstance(one, Format) for one in types.values)
        may_be_scalar = all(isinstance(dim, Dim) and dim.only_if for dim in tensor.dims)
        forms += ["a float"] * (types.allows(f32) and may_be_scalar and not tensor.mutable)
        forms += [*map(repr, tensor.keywords), *["None"] * tensor.optional]
        shown = repr(value) if isinstance(value, str | None) else type(value).__name__
        raise MirgenError(f"{operand.name} must be {either(forms)}, not {shown}")
    if not types.allows(found):
        raise MirgenError(f"{operand.name} is {found}, but must be {types}")
    return found


def place_inputs(program: Program, inputs: Inputs) -> dict[str, Placement]:
    for margin, problem in program.requirements.items():
        if evaluate(margin, inputs.sizing.sizes) < 0:
            raise MirgenError(problem)
    placements = {}
    for buffer in program.buffers:
        if buffer.role in ("input", "mutable"):
            parameter, _, part = buffer.name.partition(".")
            shape = concrete(buffer.shape, inputs.sizing.sizes)
            placements[buffer.name] = _place_input(buffer, inputs.operands[parameter], part, shape)
    _check_sole_scales(program, placements)
    return placements


def _check_sole_scales(program: Program, placements: Mapping[str, Placement]) -> None:
    """A bank has several global scales, which is an error only where one alone is read."""
    several = {
        name: one.name
        for name, one in placements.items()
        if name.endswith("global_scale") and not one.shape and one.view and one.view.size != 1
    }
    if several:
        launches = [launch for launch in program.launches if isinstance(launch, RowLaunch)]
        for node in reachable(root for launch in launches for root in launch.roots):
            if node.op == "load" and node.detail.name in several:
                raise MirgenError(f"{several[node.detail.name]} must have one element here")


def _place_input(
    buffer: Buffer, operand: Operand | QuantizedOperand, part: str, shape: tuple[int, ...]
) -> Placement:
    if isinstance(operand, Operand):
        if operand.view is None and shape and not buffer.is_global_scale:
            raise MirgenError(f"{operand.name} must be an array, not {operand.kind.__name__}")
        return place(buffer, operand, shape)
    if buffer.refusal and (operand.global_scale.view or operand.global_scale.kind is float):
        raise MirgenError(f"{operand.name} carries a global scale, but {buffer.refusal}")
    if buffer.addressing == "packed":
        rows = operand.shape[-2]
        if len(shape) == 2 and shape[0] > rows and rows % 64:
            raise MirgenError(
                f"{operand.name} is packed as matrices of {rows} rows, which cannot serve as one; "
                "reshape it before packing"
            )
        return attrs.evolve(
            place(buffer, getattr(operand, part), shape),
            layout="packed",
            block=operand.format.block,
        )
    if part == "scales" and operand.layout == "grouped":
        return place_grouped(buffer, operand.scales, shape)
    if part == "scales":
        logical = (*operand.shape[:-1], shape[-1]) if operand.layout == "tiled" else shape
        return attrs.evolve(
            place(buffer, operand.scales, logical), layout=operand.layout, bank=operand.bank
        )
    return place(buffer, operand.data if part == "data" else operand.global_scale, shape)


def place_grouped(buffer: Buffer, operand: Operand, shape: tuple[int, ...]) -> Placement:
    """Scales in the grouped layout, whose array may be longer than these groups need."""
    needed = tiled_bytes(math.prod(shape[:-1]), shape[-1])
    if operand.view is None or operand.view.size < needed:
        size = operand.view.size if operand.view else 0
        raise MirgenError(f"{operand.name} has {size} bytes, but these groups need {needed}")
    return attrs.evolve(place(buffer, operand, shape), layout="tiled")


def place(buffer: Buffer, operand: Operand, shape: tuple[int, ...]) -> Placement:
    view = operand.view
    if view is not None:
        is_row = (
            buffer.addressing in ("dense", "ids") and shape and isinstance(buffer.shape[-1], int)
        )
        if is_row and view.size and view.shape and view.strides[-1] != 1 and view.shape[-1] > 1:
            raise MirgenError(
                f"{operand.name} has strides {view.strides}, but its last axis must be contiguous"
            )
        if buffer.role != "input" and not view.writable:
            raise MirgenError(f"{operand.name} is written, but the array is read-only")
        if buffer.role != "input" and view.repeats_elements:
            raise MirgenError(f"{operand.name} is written, but its elements overlap each other")
    return Placement(
        operand.name, operand.slot, view, shape, is_number=operand.kind in (int, float)
    )


@attrs.frozen
class Range:
    """A number that is checked on every call."""

    name: str
    slot: int
    low: float
    high: float
    # Says what is wrong with a number outside the range.
    scalar: Scalar | None

    def error(self, value: float) -> MirgenError:
        if self.scalar is None:
            return MirgenError(f"{self.name} must be finite and positive, not {value}")
        return MirgenError(f"{self.name} {self.scalar.problem(value, self.low, self.high)}")


def number_ranges(
    program: Program, inputs: Inputs, placements: Mapping[str, Placement], given: Mapping[str, Any]
) -> list[Range]:
    ranges = []
    for name, slot in scalar_slots(program.declaration, inputs).items():
        scalar = program.declaration.parameters[name]
        assert isinstance(scalar, Scalar)
        low, high = (
            evaluate(bound.term, inputs.sizing.sizes) if isinstance(bound, Extent) else bound
            for bound in (scalar.min, scalar.max)
        )
        if problem := scalar.problem(given[name], low, high):
            raise MirgenError(f"{name} {problem}")
        least, most = scalar.limits
        low = least if low is None else max(least, low)
        high = most if high is None else min(most, high)
        ranges.append(Range(name, slot, low, high, scalar))
    for buffer in program.buffers:
        one = placements.get(buffer.name)
        if one and one.is_number and buffer.is_global_scale:
            ranges.append(Range(one.name, one.slot, SMALLEST_SCALE, f32.largest, None))
        elif one and one.is_number:
            ranges.append(Range(one.name, one.slot, -f32.largest, f32.largest, Scalar(f32)))
    return ranges
