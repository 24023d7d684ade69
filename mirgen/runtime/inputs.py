"""Checks a call's inputs against the signature, and finds how a kernel sees each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.dims import evaluate
from mirgen.ir.layouts import GROUPED, IDS, LINEAR, PACKED, TILED
from mirgen.ir.packing import PANEL
from mirgen.ir.shapes import ShapeRules
from mirgen.plan.signature import Array, Signature
from mirgen.runtime.operands import Operand, QuantizedOperand
from mirgen.runtime.placement import Placement

Operands = Mapping[str, Operand | QuantizedOperand]


def shapes_of(rules: ShapeRules, operands: Operands) -> dict[str, tuple[Any, ...]]:
    """A number that stands for a tensor has none."""
    shapes = {}
    for name, operand in operands.items():
        if isinstance(operand, QuantizedOperand) and name in rules.axes:
            shapes[name] = operand.shape
        elif isinstance(operand, Operand) and operand.view and name in rules.axes:
            # One element serves as a scalar, whatever its shape.
            is_scalar = not rules.axes[name] and operand.view.size == 1
            shapes[name] = () if is_scalar else operand.view.shape
    return shapes


def shape_of(array: Array, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(evaluate(term, sizes) for term in array.shape)


def place_inputs(
    signature: Signature, operands: Operands, sizes: Mapping[str, Any]
) -> dict[str, Placement]:
    for margin, problem in signature.requirements:
        if evaluate(margin, sizes) < 0:
            raise MirgenError(problem)
    placements = {}
    for array in signature.arrays:
        if array.role != "output":
            parameter, _, part = array.name.partition(".")
            own = _place_input(array, operands[parameter], part, shape_of(array, sizes))
            if array.is_sole and own.view and own.view.size != 1:
                raise MirgenError(f"{own.name} must have one element here")
            placements[array.name] = own
    return placements


def _place_input(
    array: Array, operand: Operand | QuantizedOperand, part: str, shape: tuple[Any, ...]
) -> Placement:
    if isinstance(operand, Operand):
        if operand.view is None and shape and not array.divides:
            raise MirgenError(f"{operand.name} must be an array, not {operand.kind.__name__}")
        return place(array, operand, shape)
    own, traits = operand.parts[part.removeprefix("sole_")], operand.traits
    if array.refusal and (own.view or own.is_number):
        raise MirgenError(f"{operand.name} carries a global scale, but {array.refusal}")
    if array.layout is PACKED:
        rows = operand.shape[-2]
        if len(shape) == 2 and shape[0] > rows and rows % PANEL:
            raise MirgenError(
                f"{operand.name} is packed as matrices of {rows} rows, which cannot serve as one; "
                "reshape it before packing"
            )
        return attrs.evolve(place(array, own, shape), layout=PACKED, format=traits.format)
    if part not in ("scales", "zeros"):
        return place(array, own, shape)
    layout = traits.format.part_layout(part, traits.layout)
    if layout is GROUPED:
        return place_grouped(array, own, shape)
    bank = traits.bank
    if layout.shared_rows > 1 and own.view:
        bank = len(own.view.shape) > 2
    if layout is TILED or layout.shared_rows > 1:
        shape = (*operand.shape[:-1], shape[-1])
    return attrs.evolve(place(array, own, shape), layout=layout, bank=bank)


def place_grouped(array: Array, operand: Operand, shape: tuple[Any, ...]) -> Placement:
    """Scales in the grouped layout, whose array may be longer than these groups need."""
    needed = GROUPED.elements((math.prod(shape[:-1]), shape[-1]), False)
    if operand.view is None or operand.view.size < needed:
        size = operand.view.size if operand.view else 0
        raise MirgenError(f"{operand.name} has {size} bytes, but these groups need {needed}")
    return attrs.evolve(place(array, operand, shape), layout=GROUPED)


def place(array: Array, operand: Operand, shape: tuple[Any, ...]) -> Placement:
    view = operand.view
    if view is not None:
        is_row = array.layout in (LINEAR, IDS) and shape and isinstance(array.shape[-1], int)
        if is_row and view.size and view.shape and view.strides[-1] != 1 and view.shape[-1] > 1:
            raise MirgenError(
                f"{operand.name} has strides {view.strides}, but its last axis must be contiguous"
            )
        if array.role != "input" and not view.writable:
            raise MirgenError(f"{operand.name} is written, but the array is read-only")
        if array.role != "input" and view.repeats_elements:
            raise MirgenError(f"{operand.name} is written, but its elements overlap each other")
    return Placement(operand.name, operand.slot, view, shape, is_number=operand.is_number)
