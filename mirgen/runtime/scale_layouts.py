"""How block scales are arranged in memory."""

import math

import numpy as np

from mirgen.runtime.views import plain_strides

TILE_ROWS, TILE_COLUMNS = 128, 4
# TMA reads the column layout, and wants each column to start on 16 bytes.
_COLUMN_ALIGNMENT = 4


def split(shape: tuple[int, ...], bank: bool) -> tuple[int, int]:
    """The matrices, and the rows of each, in a tensor of this shape."""
    return (shape[0], math.prod(shape[1:-1])) if bank else (1, math.prod(shape[:-1]))


def tiles_per_row(columns: int) -> int:
    return -(-columns // TILE_COLUMNS)


def tiled_bytes(rows: int, columns: int) -> int:
    return -(-rows // TILE_ROWS) * tiles_per_row(columns) * TILE_ROWS * TILE_COLUMNS


def tiled_shape(shape: tuple[int, ...], bank: bool) -> tuple[int, ...]:
    """The array that holds scales of this logical shape."""
    matrices, rows = split(shape, bank)
    size = tiled_bytes(rows, shape[-1])
    return (matrices, size) if bank else (size,)


def column_strides(shape: tuple[int, ...], bank: bool) -> tuple[tuple[int, ...], int]:
    """The strides of column-major scales of this shape, and the elements that they need."""
    matrices, rows = split(shape, bank)
    padded = -(-rows // _COLUMN_ALIGNMENT) * _COLUMN_ALIGNMENT
    strides = [math.prod(shape[axis + 1 : -1]) for axis in range(len(shape) - 1)] + [padded]
    if bank:
        strides[0] = padded * shape[-1]
    return tuple(strides), matrices * padded * shape[-1]


def is_column_major(shape: tuple[int, ...], strides: tuple[int, ...], bank: bool) -> bool:
    first = int(bank)
    wanted = plain_strides(shape, column_strides(shape, bank)[0])
    return not math.prod(shape) or (
        strides[first:-1] == wanted[first:-1] and strides[-1] % _COLUMN_ALIGNMENT == 0
    )


def tile(scales: np.ndarray, bank: bool) -> np.ndarray:
    matrices, rows = split(scales.shape, bank)
    columns = scales.shape[-1]
    down, across = -(-rows // TILE_ROWS), tiles_per_row(columns)
    padded = np.zeros((matrices, down * TILE_ROWS, across * TILE_COLUMNS), scales.dtype)
    padded[:, :rows, :columns] = scales.reshape(matrices, rows, columns)
    tiles = padded.reshape(matrices, down, 4, 32, across, TILE_COLUMNS).swapaxes(2, 4)
    return tiles.reshape(tiled_shape(scales.shape, bank))


def untile(tiled: np.ndarray, shape: tuple[int, ...], bank: bool) -> np.ndarray:
    matrices, rows = split(shape, bank)
    down, across = -(-rows // TILE_ROWS), tiles_per_row(shape[-1])
    tiles = tiled.reshape(matrices, down, across, 32, 4, TILE_COLUMNS).swapaxes(2, 4)
    padded = tiles.reshape(matrices, down * TILE_ROWS, across * TILE_COLUMNS)
    return padded[:, :rows, : shape[-1]].reshape(shape)
