"""Walks a call's arguments. Every array and number gets a slot, in one fixed order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import NoneType
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.parameters import is_int, is_number
from mirgen.runtime.arrays import Library, adopt, library_of
from mirgen.runtime.quantized import QuantizedTensor
from mirgen.runtime.views import View


@attrs.frozen
class Operand:
    """One argument, or a part of one. It holds no array, so a plan may keep it."""

    name: str
    slot: int
    library: Library | None = None
    view: View | None = None
    # The type of what was given, for anything that is not an array.
    kind: type = NoneType


@attrs.frozen
class QuantizedOperand:
    name: str
    format: Any
    layout: str
    bank: bool
    shape: tuple[int, ...]
    data: Operand
    scales: Operand
    global_scale: Operand


class ForeignArrayError(Exception):
    """A DLPack array, which has to be adopted first."""


def flatten(
    values: Iterable[Any], key: list[Any], numbers: list[Any], leaves: list[Any], is_out: bool
) -> None:
    """Appends what shapes a plan to `key`, and per slot an address or number, and the object."""
    traits: Any
    number: float
    for value in values:
        kind = type(value)
        if kind is float or kind is int:
            traits, number = kind, value
        elif library := library_of(kind):
            traits, number = library.read(value)
        elif value is None or kind is str:
            traits, number = value, 0
        elif isinstance(value, QuantizedTensor):
            key += value._traits
            factor = value._scale_target if is_out else value._global_scale
            flatten((value._data, value._scales, factor), key, numbers, leaves, is_out)
            continue
        elif is_number(value):
            number = plain_number(value)
            traits = type(number)
        elif hasattr(kind, "__dlpack_device__"):
            raise ForeignArrayError
        else:
            traits, number = kind, 0
        key.append(traits)
        numbers.append(number)
        leaves.append(value)


def plain_number(value: Any) -> float:
    return int(value) if is_int(value) else float(value)


def describe(
    name: str, value: Any, slots: Iterator[int], is_out: bool = False
) -> Operand | QuantizedOperand:
    """Takes slots in the order of `flatten`."""
    if not isinstance(value, QuantizedTensor):
        return _describe_leaf(name, value, slots)
    factor = value._scale_target if is_out else value.global_scale
    return QuantizedOperand(
        name,
        value.format,
        value.layout,
        value._bank,
        value.shape,
        _describe_leaf(f"{name}.data", value.data, slots),
        _describe_leaf(f"{name}.scales", value.scales, slots),
        _describe_leaf(f"{name}.global_scale", factor, slots),
    )


def leaves_of(operand: Operand | QuantizedOperand | None) -> list[Operand]:
    if isinstance(operand, QuantizedOperand):
        return [operand.data, operand.scales, operand.global_scale]
    return [operand] if operand else []


def _describe_leaf(name: str, value: Any, slots: Iterator[int]) -> Operand:
    library = library_of(type(value))
    if library is None:
        kind = int if is_int(value) else float if is_number(value) else type(value)
        return Operand(name, next(slots), kind=kind)
    try:
        library.read(value)
        return Operand(name, next(slots), library, library.view(value))
    except MirgenError as error:
        raise MirgenError(f"{name} {error}") from None


def adopted(name: str, value: Any) -> Any:
    try:
        return adopt(value)
    except MirgenError as error:
        raise MirgenError(f"{name} {error}") from None
