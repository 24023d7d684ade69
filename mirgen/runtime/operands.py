"""Takes a call apart. Every array and number gets a slot, in one fixed order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, NamedTuple

import attrs
import numpy as np

from mirgen.errors import MirgenError
from mirgen.ir.formats import PARTS
from mirgen.ir.parameters import is_int, is_number
from mirgen.runtime.arrays import Library, adopt, library_of
from mirgen.runtime.quantized import QuantizedTensor, Traits
from mirgen.runtime.views import View


class Argument(NamedTuple):
    """One that takes slots: a tensor, a scalar, an entry of `out`, or the workspace."""

    name: str
    value: Any
    is_out: bool = False

    @property
    def leaves(self) -> Sequence[Any]:
        """What its slots hold."""
        if isinstance(self.value, QuantizedTensor):
            return self.value._targets if self.is_out else self.value._parts
        return (self.value,)


def options(out: Any, workspace: Any, keys: Sequence[str] = ()) -> list[Argument]:
    """They follow a launcher's own arguments. `keys` name the entries of a tuple `out`."""
    if isinstance(out, tuple):
        names = keys if len(keys) == len(out) else range(len(out))
        given = [Argument(f"out.{key}", one, True) for key, one in zip(names, out, strict=True)]
    else:
        given = [] if out is None else [Argument("out", out, True)]
    return given if workspace is None else [*given, Argument("workspace", workspace)]


class ForeignArrayError(Exception):
    """A DLPack array, which has to be adopted first."""


def flatten(
    arguments: Iterable[Argument], kinds: list[Any], geometry: list[int], leaves: list[Any]
) -> None:
    """Appends each slot's object, its shape and strides, and all else that shapes a plan."""
    for argument in arguments:
        if isinstance(argument.value, QuantizedTensor):
            kinds.append(argument.value._traits)
        for leaf in argument.leaves:
            kind: Any = type(leaf)
            if library := library_of(kind):
                kind, shape, strides = library.read(leaf)
                kinds.append(len(shape))
                geometry += (*shape, *strides)
            elif leaf is None or kind is str:
                kind = leaf
            elif hasattr(kind, "__dlpack_device__") and not is_number(leaf):
                raise ForeignArrayError
            kinds.append(kind)
            leaves.append(leaf)


@attrs.frozen
class Operand:
    """One slot. It holds no array, so a plan may keep it."""

    name: str
    slot: int
    library: Library | None = None
    view: View | None = None
    # The type of what was given, for anything that is not an array.
    kind: type = NoneType

    @property
    def is_number(self) -> bool:
        return self.kind is not bool and issubclass(
            self.kind, int | float | np.integer | np.floating
        )


@attrs.frozen
class QuantizedOperand:
    name: str
    traits: Traits
    parts: Mapping[str, Operand]

    @property
    def shape(self) -> tuple[Any, ...]:
        data = self.parts["data"].view
        assert data is not None
        return self.traits.shape(data.shape)


class Describer:
    """Gives operands their slots, and their sizes from `geometry`, in the order of `flatten`."""

    def __init__(self, geometry: Iterator[Any] | None = None) -> None:
        self._geometry = geometry
        self.operands: list[Operand] = []

    def __call__(self, argument: Argument) -> Operand | QuantizedOperand:
        name, value = argument.name, argument.value
        if not isinstance(value, QuantizedTensor):
            return self._leaf(name, value)
        leaves = zip(PARTS, argument.leaves, strict=True)
        parts = {part: self._leaf(f"{name}.{part}", leaf) for part, leaf in leaves}
        return QuantizedOperand(name, value._traits, parts)

    def _leaf(self, name: str, value: Any) -> Operand:
        slot, library = len(self.operands), library_of(type(value))
        try:
            view = library.view(value, *self._sizes(library.read(value)[1:])) if library else None
        except MirgenError as error:
            raise MirgenError(f"{name} {error}") from None
        self.operands.append(Operand(name, slot, library, view, NoneType if view else type(value)))
        return self.operands[-1]

    def _sizes(self, own: Sequence[Sequence[int]]) -> Sequence[Sequence[Any]]:
        if (geometry := self._geometry) is None:
            return own
        return [tuple(next(geometry) for _ in sizes) for sizes in own]


def plain_number(value: Any) -> float:
    return int(value) if is_int(value) else float(value)


def adopted(name: str, value: Any) -> Any:
    try:
        return adopt(value)
    except MirgenError as error:
        raise MirgenError(f"{name} {error}") from None
