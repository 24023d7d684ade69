"""Decode attention over a cache in NVFP4, which the tensor cores read as it is decoded."""

import mirgen as mg

tokens, slots, pages = mg.Dim("tokens"), mg.Dim("slots"), mg.Dim("pages")
heads, kv_heads, dim = (mg.Dim(name, static=True) for name in ("heads", "kv_heads", "dim"))
PAGE = 16


@mg.operator(
    q=mg.Tensor(mg.bf16, tokens, heads, dim),
    k_cache=mg.Tensor(mg.nvfp4, slots, kv_heads, dim),
    v_cache=mg.Tensor(mg.nvfp4, slots, kv_heads, dim),
    table=mg.Tensor(mg.i32, tokens, pages),
    lengths=mg.Tensor(mg.i32, tokens),
    variants=[{"heads": 8, "kv_heads": 2, "dim": 128}],
)
def nvfp4_attention(
    q: mg.Value, k_cache: mg.Value, v_cache: mg.Value, table: mg.Value, lengths: mg.Value
) -> mg.Value:
    j = mg.span(lengths, at_most=pages * PAGE)
    slot = mg.take_along(table, j // PAGE) * PAGE + j % PAGE
    queries = q.reshape(tokens, kv_heads, -1, dim)
    s = mg.einsum("thgd,tjhd->thgj", queries, k_cache[slot]) * dim**-0.5
    p = mg.exp(s - mg.max(s))
    out = mg.einsum("thgj,tjhd->thgd", p.to(q.dtype), v_cache[slot]) / mg.sum(p)
    return out.to(q.dtype).reshape(q.shape)
