"""DeepSeek's latent attention: all heads share a cached row, whose first part is also the value."""

import mirgen as mg

tokens, slots, pages = mg.Dim("tokens"), mg.Dim("slots"), mg.Dim("pages")
heads, latent, rope = (mg.Dim(name, static=True) for name in ("heads", "latent", "rope"))
PAGE = 64


@mg.operator(
    q=mg.Tensor(mg.bf16, tokens, heads, latent + rope),
    cache=mg.Tensor(mg.bf16, slots, latent + rope),
    table=mg.Tensor(mg.i32, tokens, pages),
    lengths=mg.Tensor(mg.i32, tokens),
    scale=mg.Scalar(mg.f32),
    latent=latent,
    variants=[{"heads": 16, "latent": 512, "rope": 64}],
)
def latent_attention(
    q: mg.Value, cache: mg.Value, table: mg.Value, lengths: mg.Value, scale: mg.Value,
    latent: int = 512,
) -> mg.Value:  # fmt: skip
    """q has the keys' up-projection folded in, and the result still lacks the values'."""
    j = mg.span(lengths, at_most=pages * PAGE)
    rows = cache[mg.take_along(table, j // PAGE) * PAGE + j % PAGE]
    s = mg.einsum("thd,tjd->thj", q, rows) * scale
    p = mg.exp(s - mg.max(s))
    return (mg.einsum("thj,tjd->thd", p.to(q.dtype), rows[..., :latent]) / mg.sum(p)).to(q.dtype)
