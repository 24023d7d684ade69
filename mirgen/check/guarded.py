"""A call's arrays, each laid out between guard bytes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from mirgen.check.devices import ALIGNMENT, REFERENCE, Device
from mirgen.check.envelope import elements_of
from mirgen.ir.formats import PARTS
from mirgen.ir.layouts import LINEAR, PACKED
from mirgen.ir.types import TENSOR_TYPES, DType
from mirgen.runtime.quantized import QuantizedTensor

# strided: gaps between rows that keep them aligned. unaligned: odd gaps, and an odd start.
Arrangement: TypeAlias = Literal["dense", "strided", "unaligned"]

# As a float of any width, it is huge: whatever reads it by mistake shows it.
POISON = 0x7B
_GAP_ELEMENTS = {"dense": 0, "strided": 32, "unaligned": 1}
_TYPES = {dtype.numpy: dtype for dtype in TENSOR_TYPES}


@attrs.frozen(eq=False)
class Guarded:
    name: str
    # What the elements mean, which for a quantized tensor's bytes is not what NumPy says.
    dtype: DType
    memory: np.ndarray
    offset: int
    array: np.ndarray

    def view(self, memory: Any, device: Device = REFERENCE) -> Any:
        """The array, within a copy of its memory."""
        return device.view(memory, self.offset, self.array)

    def elements(self, memory: np.ndarray) -> np.ndarray:
        return elements_of(self.view(memory), self.dtype)

    def first_stray_write(self, memory: np.ndarray) -> int | None:
        """The offset from the array's start of the first changed byte that is no part of it."""
        changed = (memory != self.memory).view(np.uint8)
        self.view(changed).view(f"u{self.array.itemsize}")[...] = 0
        return int(changed.argmax()) - self.offset if changed.any() else None


@attrs.frozen
class GuardedQuantized:
    original: QuantizedTensor[Any]
    parts: tuple[Guarded | float | None, ...]


@attrs.frozen
class Layout:
    arrangement: Arrangement
    # Whether rows may lie apart; and elements too, as along a last axis that is not static.
    rows_apart: bool = True
    elements_apart: bool = False
    # Whether the contents are left as poison.
    blank: bool = False

    def guard(self, name: str, value: Any) -> Any:
        """`value` with each of its arrays replaced by a Guarded."""
        if isinstance(value, np.ndarray):
            return self._array(name, value, _TYPES[value.dtype], self._strides(value.shape))
        if not isinstance(value, QuantizedTensor):
            return value
        if value._layout is PACKED and self.arrangement != "dense":
            # Only mg.pack makes these arrays.
            return Layout("dense").guard(name, value)
        parts = zip(PARTS, value._parts, strict=True)
        return GuardedQuantized(value, tuple(self._part(name, value, *one) for one in parts))

    def _part(self, name: str, whole: QuantizedTensor[Any], part: str, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array
        strides = self._strides(array.shape)
        if part == "scales" and whole._layout is not LINEAR:
            strides = [stride // array.itemsize for stride in array.strides]
        return self._array(f"{name}.{part}", array, whole.format.parts[part].dtype, strides)

    def _strides(self, shape: tuple[int, ...]) -> list[int]:
        gap = _GAP_ELEMENTS[self.arrangement] * self.rows_apart
        step = 2 if gap and self.elements_apart else 1
        padded = [*shape[:-1], shape[-1] * step + gap] if shape else []
        return [step * math.prod(padded[axis + 1 :]) for axis in range(len(shape))]

    def _array(self, name: str, value: np.ndarray, dtype: DType, strides: list[int]) -> Guarded:
        size = value.itemsize
        reach = sum(count * stride for count, stride in zip(value.shape, strides, strict=True))
        offset = ALIGNMENT + size * (self.arrangement == "unaligned")
        memory = np.full(offset + (reach + 1) * size + ALIGNMENT, POISON, np.uint8)
        in_bytes = [stride * size for stride in strides]
        array = np.ndarray(value.shape, value.dtype, memory, offset, in_bytes)
        if not self.blank:
            array[...] = value
        return Guarded(name, dtype, memory, offset, array)


def arrays_in(value: Any) -> Iterator[Guarded]:
    if isinstance(value, GuardedQuantized):
        yield from arrays_in(value.parts)
    elif isinstance(value, tuple):
        for one in value:
            yield from arrays_in(one)
    elif isinstance(value, Guarded):
        yield value


def realize(value: Any, views: dict[Guarded, Any]) -> Any:
    """`value` with each Guarded replaced by its view."""
    if isinstance(value, GuardedQuantized):
        return value.original._with_arrays(*realize(value.parts, views))
    if isinstance(value, tuple):
        return tuple(realize(one, views) for one in value)
    return views[value] if isinstance(value, Guarded) else value
