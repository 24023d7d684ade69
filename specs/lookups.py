"""Rows and matrices picked by ids that stay on the device."""

import mirgen as mg

from .common import FORMATS, activation, any_ids, hidden, tokens

vocabulary = mg.Dim("vocabulary")
experts = mg.Dim("experts")
rows = mg.Dim("rows")
slots = mg.Dim("slots")


@mg.operator(
    table=mg.Tensor(mg.Choice(mg.bf16, mg.f16, *FORMATS, accepts=mg.Format), vocabulary, hidden),
    ids=mg.Tensor(any_ids, tokens),
    output_scale=mg.Scalar(mg.f32),
    dtype=mg.Choice(None, mg.bf16, mg.f16),
    variants=[{"hidden": 4096, "table": type} for type in (mg.mxfp8, mg.nvfp4, mg.bf16)],
)
def embedding(
    table: mg.Value,
    ids: mg.Value,
    output_scale: mg.Value | float = 1.0,
    *,
    dtype: mg.DType | None = None,
) -> mg.Value:
    """The rows `ids` of a table, times `output_scale`. A bad id gives a zero row.

    The result is bf16, or f16 for an f16 table, unless `dtype` says otherwise.
    """
    dtype = dtype or (mg.f16 if table.dtype is mg.f16 else mg.bf16)
    # A negative output_scale must not turn a zero row into -0.
    scale = mg.where((ids >= 0) & (ids < vocabulary), output_scale, 1)
    return (table[ids] * scale[:, None]).to(dtype)


@mg.operator(
    bank=mg.Tensor(mg.Choice(mg.nvfp4, mg.mxfp4, mg.mxfp8), experts, rows, hidden),
    input_scales=mg.Tensor(mg.f32, experts),
    selected=mg.Tensor(any_ids, slots),
    rank=mg.Scalar(mg.i32, min=0, max=slots - 1),
    variants=[{"hidden": 2048}],
)
def select_expert(
    bank: mg.Value, input_scales: mg.Value, selected: mg.Value, rank: mg.Value
) -> dict[str, mg.Value]:
    """The matrix and input scale of the expert `selected[rank]`, with its scales tiled.

    A bad id gives zeros, and global scales of 1.
    """
    expert = selected[rank]
    exists = (expert >= 0) & (expert < experts)
    own_scale = mg.where(exists, bank.global_scale[expert], 1) if bank.dtype.global_scale else None
    weight = mg.assemble(
        bank.dtype, bank.data[expert], bank.scales[expert], own_scale, layout="tiled"
    )
    return {"weight": weight, "input_scale": mg.where(exists, input_scales[expert], 1)}


@mg.operator(
    x=mg.Tensor(activation, tokens, hidden),
    input_scale=mg.Tensor(mg.f32),
    weight_scale=mg.Tensor(mg.f32),
    variants=[{"hidden": 2048}],
)
def scale_selected(x: mg.Value, input_scale: mg.Value, weight_scale: mg.Value) -> mg.Value:
    """Apply both global scales to the raw output of another library's FP4 GEMM."""
    return (x * (input_scale * weight_scale)).to(x.dtype)
