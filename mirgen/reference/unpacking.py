"""Reads packed weights back into rows and columns."""

import numpy as np

from mirgen.ir.formats import Format
from mirgen.ir.packing import PANEL
from mirgen.ir.types import e4m3
from mirgen.reference.numerics import Array, convert


def unpack(format: Format, part: str, packed: Array, shape: tuple[int, ...]) -> Array:
    """`shape` is that of the part's linear array."""
    matrices = np.ascontiguousarray(packed).reshape(-1, *packed.shape[-2:])
    panels = (_codes if part == "data" else _scales)(format, matrices)
    whole = panels.reshape(len(matrices), packed.shape[-2] * PANEL, panels.shape[-1])
    return whole[:, : shape[-2], : shape[-1]].reshape(shape)


def _codes(format: Format, matrices: Array) -> Array:
    packing, halves = format.packing, matrices.view("<u2")
    fields = [(halves >> sign & 1) << 3 | halves >> low & 7 for sign, low in packing.fields]
    rows, columns = np.concatenate(packing.code_places(2 * np.arange(halves.shape[-1])), axis=-1)
    codes = _in_order(np.concatenate(fields, axis=-1).astype(np.uint8), rows, columns)
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4)


def _scales(format: Format, matrices: Array) -> Array:
    scales = _in_order(matrices, *format.packing.scale_place(np.arange(matrices.shape[-1])))
    if format.scale is not e4m3:
        return scales - np.uint8(format.packing.E8M0_BIAS)
    # Bits 7 to 14 of the f16 of 128 times the scale.
    values = (scales.astype(np.uint16) << 7).view(np.float16).astype(np.float32) / 128
    return convert(values, e4m3).view(np.uint8)


def _in_order(entries: Array, rows: Array, columns: Array) -> Array:
    """Each panel's entries, which belong at these places, as its rows and columns."""
    width = entries.shape[-1] // PANEL
    sources = np.empty((PANEL, width), np.intp)
    sources[rows, columns] = np.arange(entries.shape[-1])
    return entries.take(sources, axis=-1)
