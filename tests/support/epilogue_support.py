"""Dims, tensors and a gated product that the tests of epilogues share."""

from product_support import K

import mirgen as mg

N = 96
tokens, entries = mg.Dim("tokens"), mg.Dim("entries")
matrices, group_count = mg.Dim("matrices"), mg.Dim("groups")
ROWS, WEIGHT = mg.Tensor(mg.bf16, tokens, K), mg.Tensor(mg.nvfp4, N, K)
BANK, PER_GROUP = mg.Tensor(mg.mxfp4, matrices, N, K), mg.Tensor(mg.i32, group_count)
GROUPED = dict.fromkeys(("indices", "rows", "offsets"), PER_GROUP)


@mg.operator(
    x=mg.Tensor(mg.bf16, entries, K),
    ids=mg.Tensor(mg.i64, tokens),
    gate=BANK,
    up=BANK,
    bias=mg.Tensor(mg.f32, matrices, N),
    **GROUPED,
)
def gated_experts(x, ids, gate, up, bias, indices, rows, offsets):
    groups = mg.Groups(rows, offsets, indices)
    picked = x[ids // 2]
    g = mg.matmul(picked, gate, groups) + bias[groups.index]
    return (mg.silu(g) * mg.matmul(picked, up, groups)).to(mg.bf16)
