"""Rearranges FP4 weights so that one 16-byte load is a thread's share of 64 rows by 64 columns."""

import mirgen as mg

from .common import hidden

matrices = mg.Dim("matrices")
rows = mg.Dim("rows")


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


@mg.operator(
    weight=mg.Tensor(mg.Choice(mg.nvfp4, mg.mxfp4), matrices, rows, hidden),
    variants=[{"hidden": 2048}],
    # Every byte takes gathers of its own, so only a loop over single bytes fits in registers.
    schedule=mg.Schedule(threads_per_row=256, vector=1),
)
def pack_fp4(weight: mg.Value) -> dict[str, mg.Value]:
    """The codes and scales of `mg.pack`, with one row of bytes for each panel."""
    packing = weight.dtype.packing
    byte = mg.arange(packing.code_bytes(hidden))
    fields = []
    places = packing.code_places(byte)
    for (row, column), (sign_bit, magnitude_bit) in zip(places, packing.FIELDS, strict=True):
        code = _by_panel(weight.data, row, column // 2) >> column % 2 * 4 & 15
        if weight.dtype == mg.nvfp4:
            # A packed scale has no sign and no zero, so the codes take those on.
            scale = _by_panel(weight.scales, row, column // packing.block)
            code = mg.where(scale & 127 == 0, 0, code ^ (scale >> 4 & 8))
        fields.append(code >> 3 << sign_bit | (code & 7) << magnitude_bit)
    data = (fields[0] | fields[1] | fields[2] | fields[3]) >> byte % 2 * 8

    scales = _by_panel(weight.scales, *packing.scale_place(mg.arange(packing.scale_bytes(hidden))))
    if weight.dtype == mg.nvfp4:
        return {"data": data.to(mg.u8), "scales": _packed_e4m3(scales).to(mg.u8)}
    # A packed e8m0 scale decodes exactly only within this range.
    size, least = mg.abs(weight), 2.0**-packing.E8M0_BIAS
    inexact = mg.max(~((size == 0) | ((size >= least) & (size <= 2.0**15))))
    folded = mg.minimum(scales + packing.E8M0_BIAS, 254)
    return {"data": data.to(mg.u8), "scales": folded.to(mg.u8), "inexact": inexact.to(mg.u8)}
