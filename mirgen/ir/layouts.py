"""How a buffer's elements lie in memory. `shape` is always that of its rows and columns.

Sizes may be ints, or formulas that act as ints. With `bank`, the first axis counts matrices, each
of which is laid out by itself.
"""

from __future__ import annotations

import math
from typing import Any, ClassVar, TypeAlias

import numpy as np

Sizes: TypeAlias = tuple[Any, ...]


class Layout:
    """Rows with any stride, and neighbouring columns side by side."""

    by_name: ClassVar[dict[str, Layout]] = {}

    # Whether a kernel is given a ScaleLayout for it, and so takes any layout of scales.
    is_described = False
    is_tiled = False
    # Whether only a matrix product can read it, so that an argument in it is a variant of its own.
    is_for_products = False
    # So many neighbouring rows share their elements.
    shared_rows = 1

    def __init__(self, name: str, **traits: int) -> None:
        self.name = name
        vars(self).update(traits)
        self.by_name[name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_named, (self.name,)

    def stored_shape(self, shape: Sizes, bank: bool) -> Sizes:
        return shape

    def strides(self, shape: Sizes, bank: bool) -> Sizes:
        """Of a new array, in elements."""
        stored = self.stored_shape(shape, bank)
        return tuple(math.prod(stored[axis + 1 :]) for axis in range(len(stored)))

    def elements(self, shape: Sizes, bank: bool) -> Any:
        """Of a new array, padding included."""
        return math.prod(self.stored_shape(shape, bank))

    def arrange(self, linear: np.ndarray, bank: bool) -> np.ndarray:
        """A new array in this layout, whose padding is zero."""
        strides = [one * linear.itemsize for one in self.strides(linear.shape, bank)]
        room = np.zeros(self.elements(linear.shape, bank), linear.dtype)
        array = np.ndarray(linear.shape, linear.dtype, room, 0, strides)
        array[...] = linear
        return array

    def to_linear(self, array: np.ndarray, shape: Sizes, bank: bool) -> np.ndarray:
        return array


def layout_named(name: str) -> Layout:
    if name not in Layout.by_name and (rows := name.removeprefix("blocked")).isdecimal():
        return _Blocked(name, shared_rows=int(rows))
    return Layout.by_name[name]


def blocked(rows: int) -> Layout:
    return layout_named(f"blocked{rows}")


def matrices_and_rows(shape: Sizes, bank: bool) -> tuple[Any, Any]:
    return (shape[0], math.prod(shape[1:-1])) if bank else (1, math.prod(shape[:-1]))


def _whole(count: Any, size: int) -> Any:
    return (count + (size - 1)) // size


class _Column(Layout):
    """Each column's rows side by side."""

    is_described = True
    # TMA reads it, and wants each column to start on 16 bytes.
    ALIGNMENT = 4

    def strides(self, shape: Sizes, bank: bool) -> Sizes:
        padded = _whole(matrices_and_rows(shape, bank)[1], self.ALIGNMENT) * self.ALIGNMENT
        rows = [math.prod(shape[axis + 1 : -1]) for axis in range(len(shape) - 1)]
        return (padded * shape[-1], *rows[1:], padded) if bank else (*rows, padded)

    def elements(self, shape: Sizes, bank: bool) -> Any:
        return matrices_and_rows(shape, bank)[0] * self.strides(shape, bank)[-1] * shape[-1]

    def holds(self, shape: Sizes, strides: Sizes, bank: bool) -> bool:
        """Whether an array with these strides is in this layout."""
        wanted = self.strides(shape, bank)
        rows = range(int(bank), len(shape) - 1)
        in_order = all(shape[axis] == 1 or strides[axis] == wanted[axis] for axis in rows)
        return not math.prod(shape) or (in_order and strides[-1] % self.ALIGNMENT == 0)


class _Blocked(Layout):
    """One row for each block of rows, of which a matrix's last may be partial."""

    is_described = True

    def stored_shape(self, shape: Sizes, bank: bool) -> Sizes:
        matrices, rows = matrices_and_rows(shape, bank)
        return (*[matrices] * bank, _whole(rows, self.shared_rows), shape[-1])

    def arrange(self, linear: np.ndarray, bank: bool) -> np.ndarray:
        rows = linear.reshape(*matrices_and_rows(linear.shape, bank), linear.shape[-1])
        return rows[:, :: self.shared_rows].reshape(self.stored_shape(linear.shape, bank)).copy()

    def to_linear(self, array: np.ndarray, shape: Sizes, bank: bool) -> np.ndarray:
        blocks = np.arange(matrices_and_rows(shape, bank)[1]) // self.shared_rows
        return array.take(blocks, axis=-2).reshape(shape)


class _Tiled(Layout):
    """Tiles of rows and columns, as `tiled_offset` in templates/device/layouts.cuh has them."""

    is_tiled = True
    ROWS, COLUMNS = 128, 4

    def across(self, columns: Any) -> Any:
        return _whole(columns, self.COLUMNS)

    def stored_shape(self, shape: Sizes, bank: bool) -> Sizes:
        matrices, rows = matrices_and_rows(shape, bank)
        size = _whole(rows, self.ROWS) * (self.across(shape[-1]) * self.ROWS * self.COLUMNS)
        return (matrices, size) if bank else (size,)

    def arrange(self, linear: np.ndarray, bank: bool) -> np.ndarray:
        (matrices, rows), columns = matrices_and_rows(linear.shape, bank), linear.shape[-1]
        down, across = _whole(rows, self.ROWS), self.across(columns)
        padded = np.zeros((matrices, down * self.ROWS, across * self.COLUMNS), linear.dtype)
        padded[:, :rows, :columns] = linear.reshape(matrices, rows, columns)
        tiles = padded.reshape(matrices, down, 4, 32, across, self.COLUMNS).swapaxes(2, 4)
        return tiles.reshape(self.stored_shape(linear.shape, bank))

    def to_linear(self, array: np.ndarray, shape: Sizes, bank: bool) -> np.ndarray:
        matrices, rows = matrices_and_rows(shape, bank)
        down, across = _whole(rows, self.ROWS), self.across(shape[-1])
        tiles = self.in_use(array, shape, bank).reshape(matrices, down, across, 32, 4, self.COLUMNS)
        padded = tiles.swapaxes(2, 4).reshape(matrices, down * self.ROWS, across * self.COLUMNS)
        return padded[:, :rows, : shape[-1]].reshape(shape)

    def in_use(self, array: np.ndarray, shape: Sizes, bank: bool) -> np.ndarray:
        """Without the spare room that scales in the grouped layout may have."""
        return array[..., : self.stored_shape(shape, bank)[-1]]


LINEAR = Layout("linear")
COLUMN = _Column("column")
TILED = _Tiled("tiled")
# One tiled matrix, in which each group starts a new row of tiles.
GROUPED = _Tiled("grouped", is_for_products=True)
# A weight's codes, and perhaps its scales, as its format's `packing` orders them.
PACKED = Layout("packed", is_for_products=True)

# These three say how an argument is read, whatever array the caller has.
ANY_SCALES = Layout("any", is_described=True)
# Linear integers, whose width is read at run time.
IDS = Layout("ids")
# An f32 for each matrix, which the caller may give as a plain number.
FACTOR = Layout("factor")
