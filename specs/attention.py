"""Attention for a decode step, over a paged cache."""

from typing import Any

import mirgen as mg

from .common import activation, any_ids, cache_type, head_dim, heads, kv_heads, tokens

pages, max_pages, window = mg.Dim("pages"), mg.Dim("max_pages"), mg.Dim("window")
page_size = mg.Dim("page_size", static=True)


@mg.operator(
    q=mg.Tensor(activation, tokens, heads, head_dim),
    k_cache=mg.Tensor(cache_type, pages, page_size, kv_heads, head_dim),
    v_cache=mg.Tensor(cache_type, pages, page_size, kv_heads, head_dim),
    page_table=mg.Tensor(any_ids, tokens, max_pages),
    lengths=mg.Tensor(any_ids, tokens),
    scale=mg.Tensor(mg.f32, optional=True),
    window=window,
    soft_cap=mg.Tensor(mg.f32, optional=True),
    sinks=mg.Tensor(mg.Choice(mg.f32, mg.bf16, mg.f16), heads, optional=True),
    k_scale=mg.Tensor(mg.f32),
    v_scale=mg.Tensor(mg.f32),
    batch_invariant=mg.Choice(True, False),
    variants=[
        {"heads": 32, "kv_heads": 4, "head_dim": 128, "page_size": 16, "k_cache": cache}
        for cache in (mg.bf16, mg.e4m3)
    ],
)
def paged_attention(
    q: mg.Value, k_cache: mg.Value, v_cache: mg.Value, page_table: mg.Value, lengths: mg.Value, *,
    scale: mg.Value | float | None = None, window: Any = None,
    soft_cap: mg.Value | float | None = None, sinks: mg.Value | None = None,
    k_scale: mg.Value | float = 1.0, v_scale: mg.Value | float = 1.0, batch_invariant: bool = True,
) -> mg.Value:  # fmt: skip
    """Each token attends to the last `window` of its first `lengths[t]` keys.

    `scale` is 1 / sqrt(head_dim) by default. `sinks` join the softmax and add no value. The caches
    hold k / k_scale and v / v_scale. A row with no keys gives zeros. Without `batch_invariant`, a
    row's last bits may depend on the number of rows, which is faster.
    """
    if k_cache.dtype not in (q.dtype, mg.e4m3):
        raise mg.MirgenError(f"the caches are {k_cache.dtype}, but must be {q.dtype} or e4m3")
    if heads % kv_heads:
        raise mg.MirgenError(f"{int(heads)} heads cannot share {int(kv_heads)} KV heads evenly")
    mg.require_at_most(1, window, "window must be at least 1, or None to see every key")
    room = max_pages * page_size
    length = mg.clip(lengths, 0, room)
    j = mg.span(length, start=length - window, at_most=room, batch_invariant=batch_invariant)
    page, slot = mg.take_along(page_table, j // page_size), j % page_size
    queries = q.reshape(tokens, kv_heads, -1, head_dim)
    scores = mg.einsum("thgd,tjhd->thgj", queries, k_cache[page, slot])
    scores *= k_scale * (head_dim**-0.5 if scale is None else scale)
    if soft_cap is not None:
        scores = mg.where(soft_cap == 0, scores, soft_cap * mg.tanh(scores * (1 / soft_cap)))
    sink = None if sinks is None else sinks.reshape(kv_heads, -1, 1)
    peak = mg.max(scores) if sink is None else mg.maximum(mg.max(scores), sink)
    weights = mg.exp(scores - peak)
    total = mg.sum(weights) if sink is None else mg.sum(weights) + mg.exp(sink - peak)
    values = mg.einsum("thgj,tjhd->thgd", weights.to(q.dtype), v_cache[page, slot])
    has_keys = (mg.minimum(length, window) > 0)[:, None, None, None]
    return mg.where(has_keys, values * (v_scale / total), 0).to(q.dtype).reshape(q.shape)
