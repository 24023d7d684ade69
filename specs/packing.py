"""Rearranges 4-bit weights so that 16 bytes are a thread's share of 64 rows by 64 columns."""

from typing import Any

import mirgen as mg

from .common import hidden

matrices = mg.Dim("matrices")
rows = mg.Dim("rows")
row_bytes = mg.Dim("row_bytes", static=True)

_ANY_NIBBLES = mg.Format("nibbles", mg.u4, None, mg.f32)
# Every byte takes gathers of its own, so only a loop over single bytes fits in registers.
_BYTE_BY_BYTE = mg.Schedule(threads_per_row=256, vector=1)


def _by_panel(part: mg.Value, row: mg.Value, column: mg.Value) -> mg.Value:
    """From each panel of 64 rows, the entries at `row` and `column`. Past an edge they are 0."""
    width = part.shape[-1]
    panels = (rows + 63) // 64
    panel_rows = part[:, mg.arange(panels)[:, None] * 64 + mg.arange(64)]
    places = mg.where(column < width, row * width + column, -1)
    return panel_rows.reshape(matrices, panels, 64 * width)[:, :, places]


def _packed_e4m3(scale: mg.Value) -> mg.Value:
    """Bits 7 to 14 of the f16 of 128 * |scale|, in which even a subnormal e4m3 is normal."""
    bits = scale & 127
    shift = mg.where(bits >= 4, 1, mg.where(bits >= 2, 2, 3))
    subnormal = (bits << shift) + (15 - shift) * 8
    return mg.where(bits == 127, 255, mg.where(bits >= 8, bits + 120, subnormal))


def _packed_codes(packing: Any, data: mg.Value, e4m3_scales: mg.Value | None = None) -> mg.Value:
    byte = mg.arange(packing.code_bytes(2 * data.shape[-1]))
    fields: list[mg.Value] = []
    places = packing.code_places(byte)
    for (row, column), (top_bit, low_bit) in zip(places, packing.fields, strict=True):
        code = _by_panel(data, row, column // 2) >> column % 2 * 4 & 15
        if e4m3_scales is not None:
            # A packed scale has no sign and no zero, so the codes take those on.
            scale = _by_panel(e4m3_scales, row, column // packing.block)
            code = mg.where(scale & 127 == 0, 0, code ^ (scale >> 4 & 8))
        fields.append(code >> 3 << top_bit | (code & 7) << low_bit)
    return ((fields[0] | fields[1] | fields[2] | fields[3]) >> byte % 2 * 8).to(mg.u8)


@mg.operator(
    data=mg.Tensor(mg.u8, matrices, rows, row_bytes),
    variants=[{"row_bytes": 1024}],
    schedule=_BYTE_BY_BYTE,
)
def pack_nibbles(data: mg.Value) -> mg.Value:
    """The codes of `mg.pack` for a 4-bit format whose scales stay as they are stored."""
    return _packed_codes(_ANY_NIBBLES.packing, data)


@mg.operator(
    weight=mg.Tensor(mg.Choice(mg.nvfp4, mg.mxfp4, accepts=mg.Format), matrices, rows, hidden),
    variants=[{"hidden": 2048}],
    schedule=_BYTE_BY_BYTE,
)
def pack_fp4(weight: mg.Value) -> dict[str, mg.Value]:
    """The codes and scales of `mg.pack`, with one row of bytes for each panel."""
    format, packing = weight.dtype, weight.dtype.packing
    if not (format.packs and format.has_staged_scales):
        raise mg.MirgenError(f"the scales of {format} are not packed; call mg.pack")
    data = _packed_codes(packing, weight.data, weight.scales if format.scale is mg.e4m3 else None)
    scales = _by_panel(weight.scales, *packing.scale_place(mg.arange(packing.scale_bytes(hidden))))
    if format.scale is mg.e4m3:
        return {"data": data, "scales": _packed_e4m3(scales).to(mg.u8)}
    # A packed e8m0 scale decodes exactly only within this range.
    size, least = mg.abs(weight), 2.0**-packing.E8M0_BIAS
    inexact = mg.max(~((size == 0) | ((size >= least) & (size <= 2.0**15))))
    folded = mg.minimum(scales + packing.E8M0_BIAS, 254)
    return {"data": data, "scales": folded.to(mg.u8), "inexact": inexact.to(mg.u8)}
