"""To and from the quantized formats."""

from typing import Any

import numpy as np

import mirgen as mg

from .common import activation, any_format, any_layout, hidden

matrices = mg.Dim("matrices", only_if="bank")
rows = mg.Dim("rows")

_VALUES_PER_BLOCK = 256 * 8 * 8


@mg.kernel(
    template="largest_finite.cu.j2",
    grid=matrices * ((rows * hidden + _VALUES_PER_BLOCK - 1) // _VALUES_PER_BLOCK),
    block=256,
    returns=mg.Tensor(mg.f32, matrices),
    zeroed=True,
    x=mg.Tensor(activation, matrices, rows, hidden),
    bank=mg.Choice(False, True),
)
def _largest_finite(x: Any, bank: bool) -> Any:
    """The largest finite magnitude in each matrix."""
    magnitudes = np.abs(x.astype(np.float32))
    return magnitudes.max(axis=(-2, -1), where=np.isfinite(magnitudes), initial=0)


@mg.pipeline(
    x=mg.Tensor(activation, matrices, rows, hidden),
    format=any_format,
    global_scale=mg.Tensor(mg.f32, matrices, optional=True, keywords=("amax",)),
    layout=any_layout,
    rule=mg.Choice(None, "rceil", "floor"),
    bank=mg.Choice(False, True),
    variants=[
        {"hidden": 4096, "format": mg.nvfp4, "global_scale": mg.f32},
        {"hidden": 4096, "format": mg.nvfp4, "global_scale": mg.f32, "layout": "tiled"},
        {"hidden": 4096, "format": mg.nvfp4, "global_scale": "amax"},
        {"hidden": 4096, "format": mg.mxfp4},
        {"hidden": 4096, "format": mg.mxfp8},
        {"hidden": 4096, "format": mg.fp8_group128, "layout": "column"},
        {"hidden": 4096, "format": mg.fp8_row},
    ],
)
def quantize(
    x: mg.Value,
    format: mg.Format,
    global_scale: mg.Value | str | None = None,
    *,
    layout: str = "linear",
    rule: str | None = None,
    bank: bool = False,
) -> mg.Value:
    """Quantize each row of x.

    NVFP4 needs a global scale: a one-element array, a float, or "amax" to find one on the device
    that fits the largest finite magnitude. Leading axes are rows of one matrix; with `bank`, the
    first counts matrices, each with its own global scale and tiles.
    """
    if isinstance(global_scale, str):
        largest = _largest_finite(x, bank)
        # Only an e4m3 scale has a range to fill; the others are best left near 1.
        top = format.element.largest * (mg.e4m3.largest if format.scale is mg.e4m3 else 1)
        if format.zero:
            # The codes then span both signs.
            top /= 2
        global_scale = mg.where(largest > 0, largest / top, 1)
    return mg.quantize(x, format, global_scale, layout=layout, rule=rule, bank=bank)


def quantize_rows(x: mg.Value, format: mg.Format) -> mg.Value:
    """A pipeline's step that quantizes activations, with a global scale of their own if need be."""
    global_scale = "amax" if format.global_scale else None
    q: mg.Value = quantize(x, format, global_scale, layout=fastest_layout(format))
    return q


def fastest_layout(format: mg.Format) -> str:
    """A product copies the scales of many rows at once."""
    return "column" if "column" in format.layouts and format.block_columns else "linear"


@mg.operator(
    q=mg.Tensor(any_format, rows, hidden),
    dtype=mg.Choice(mg.bf16, mg.f16, mg.f32),
    variants=[{"hidden": 4096, "q": format} for format in (mg.nvfp4, mg.mxfp4, mg.mxfp8)],
)
def dequantize(q: mg.Value, dtype: mg.DType = mg.bf16) -> mg.Value:
    """The values of a quantized tensor, in any layout."""
    return q.to(dtype)
