"""Between them, these use every part of a format 2 plan."""

import numpy as np

import mirgen as mg

tokens, entries = mg.Dim("tokens"), mg.Dim("entries")
hidden = mg.Dim("hidden", static=True)


@mg.operator(
    table=mg.Tensor(mg.nvfp4, entries, hidden),
    ids=mg.Tensor(mg.Choice(mg.i32, mg.i64), tokens),
    total=mg.Tensor(mg.f32, tokens, hidden, mutable=True),
    bias=mg.Tensor(mg.f32, 2, hidden),
    factor=mg.Scalar(mg.f32),
    variants=[{"hidden": 32}],
)
def look_up(table, ids, total, bias, factor=2.0):
    rows = total.store(total + table[ids] * factor + bias[1])
    return {"packed": mg.quantize(rows, mg.mxfp8, layout="tiled"), "peak": mg.max(rows)}


@mg.kernel(
    template="first_column.cu.j2",
    grid=tokens,
    block=1,
    returns=mg.Tensor(mg.f32, tokens, hidden),
    zeroed=True,
    x=mg.Tensor(mg.f32, tokens, hidden),
    shift=mg.Scalar(mg.f32),
)
def _first_column(x, shift):
    return np.where(np.arange(x.shape[-1]) == 0, x + np.float32(shift), np.float32(0))


@mg.pipeline(x=mg.Tensor(mg.f32, tokens, hidden), variants=[{"hidden": 32}])
def two_steps(x):
    return _first_column(x, 1.0) + x


per_group = mg.Tensor(mg.i32, mg.Dim("groups"))


@mg.operator(
    x=mg.Tensor(mg.bf16, tokens, hidden),
    packed=mg.Tensor(mg.nvfp4, entries, 24, hidden),
    stored=mg.Tensor(mg.mxfp4, entries, 24, hidden),
    rows=per_group,
    offsets=per_group,
    variants=[{"hidden": 96, "packed": mg.nvfp4.packed}],
    schedule=mg.Schedule(tile=(16, 64)),
)
def two_products(x, packed, stored, rows, offsets):
    groups = mg.Groups(rows, offsets)
    return mg.matmul(x, packed, groups) + mg.matmul(x, stored, groups)
