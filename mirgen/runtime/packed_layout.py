"""Reads packed FP4 weights back into rows and columns, for the reference.

A matrix is padded to panels of 64 rows and units of 64 columns. Each panel is one row of bytes:
its units in turn, each ordered as templates/device/weights.cuh reads it.
"""

import numpy as np

from mirgen.compiler.products.tiling import PANEL
from mirgen.ir.types import e4m3
from mirgen.reference.numerics import convert

# The sign bit, and the lowest magnitude bit, of each of the four codes in 16 bits.
_FIELDS = ((15, 6), (9, 0), (13, 3), (14, 10))


def unpack_data(packed: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`shape` is that of the linear bytes."""
    matrices = packed.reshape(-1, *packed.shape[-2:])
    count, panels, units = *matrices.shape[:2], packed.shape[-1] // (PANEL * PANEL // 2)
    halves = np.ascontiguousarray(matrices).view("<u2")
    pairs = [(halves >> sign & 1) << 3 | halves >> magnitude & 7 for sign, magnitude in _FIELDS]
    nibbles = np.stack(pairs, axis=-1).astype(np.uint8)
    # matrix, panel, unit, warp, g, lane of the quad, step, odd column, right half, lower row
    nibbles = nibbles.reshape(count, panels, units, 4, 8, 4, 4, 2, 2, 2)
    codes = nibbles.transpose(0, 1, 3, 9, 4, 2, 6, 8, 5, 7).reshape(
        count, panels * PANEL, units * PANEL
    )
    return _cut(codes[..., 0::2] | codes[..., 1::2] << 4, shape)


def unpack_scales(packed: np.ndarray, shape: tuple[int, ...], block: int) -> np.ndarray:
    matrices = packed.reshape(-1, *packed.shape[-2:])
    blocks = PANEL // block
    count, panels, units = *matrices.shape[:2], packed.shape[-1] // (PANEL * blocks)
    # matrix, panel, unit, warp, g, pair of blocks, lower row, odd block
    scales = matrices.reshape(count, panels, units, 4, 8, blocks // 2, 2, 2)
    scales = scales.transpose(0, 1, 3, 6, 4, 2, 5, 7).reshape(count, panels * PANEL, units * blocks)
    if block == 16:
        values = (scales.astype(np.uint16) << 7).view(np.float16).astype(np.float32) / 128
        scales = convert(values, e4m3).view(np.uint8)
    else:
        scales = scales - np.uint8(110)
    return _cut(scales, shape)


def _cut(matrices: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return matrices[:, : shape[-2], : shape[-1]].reshape(shape)
