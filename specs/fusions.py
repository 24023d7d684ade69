"""Fusions that transformer layers need on the way into a quantized product."""

import mirgen as mg

from .common import (
    activation,
    any_format,
    any_ids,
    any_layout,
    cache_type,
    head_dim,
    heads,
    hidden,
    kv_heads,
    tokens,
)
from .norms import rms_norm

positions_seen = mg.Dim("max_positions")
cache_slots = mg.Dim("cache_slots")

optional_scale = mg.Tensor(mg.f32, optional=True)


def _normalize(x: mg.Value, eps: mg.Value | float) -> mg.Value:
    inverse = mg.rsqrt(mg.mean(x * x) + eps)
    return x * inverse


@mg.operator(
    x=mg.Tensor(activation, tokens, hidden),
    residual=mg.Tensor(activation, tokens, hidden, mutable=True),
    weight=mg.Tensor(activation, hidden),
    format=any_format,
    global_scale=optional_scale,
    eps=mg.Scalar(mg.f32, min=0),
    layout=any_layout,
    unit_offset=mg.Choice(False, True),
    round_before_weight=mg.Choice(False, True),
    variants=[
        {"hidden": 4096, "format": mg.nvfp4, "global_scale": mg.f32, "layout": "tiled"},
        {"hidden": 4096, "format": mg.fp8_group128, "layout": "column"},
    ],
)
def add_rms_norm_quantize(
    x: mg.Value, residual: mg.Value, weight: mg.Value, format: mg.Format,
    global_scale: mg.Value | None = None, eps: mg.Value | float = 1e-6, *,
    layout: str = "linear", unit_offset: bool = False, round_before_weight: bool = False,
) -> mg.Value:  # fmt: skip
    """Add x to the residual in place, then RMS-normalize the sum and quantize it.

    `unit_offset` multiplies by 1 + weight, as Gemma does. `round_before_weight` rounds the
    normalized row first, as Llama does.
    """
    y = rms_norm(
        x, weight, eps,
        residual=residual, unit_offset=unit_offset, round_before_weight=round_before_weight,
    )  # fmt: skip
    return mg.quantize(y, format, global_scale, layout=layout)


@mg.operator(
    x=mg.Tensor(activation, tokens, 2 * hidden),
    format=any_format,
    global_scale=optional_scale,
    layout=any_layout,
    act=mg.Choice("swiglu", "geglu", "clamped_swiglu"),
    interleaved=mg.Choice(False, True),
    alpha=mg.Scalar(mg.f32),
    limit=mg.Scalar(mg.f32, min=0),
    variants=[
        {"hidden": 14336, "format": mg.nvfp4, "global_scale": mg.f32, "layout": "tiled"},
        {"hidden": 2880, "format": mg.mxfp8, "act": "clamped_swiglu", "interleaved": True},
    ],
)
def gated_quantize(
    x: mg.Value, format: mg.Format, global_scale: mg.Value | None = None, *,
    layout: str = "linear", act: str = "swiglu", interleaved: bool = False,
    alpha: mg.Value | float = 1.702, limit: mg.Value | float = 7.0,
) -> mg.Value:  # fmt: skip
    """Apply a gated activation to the gate and up columns of x, and quantize the result.

    Gate is the first half, or the even columns. `alpha` and `limit` are for "clamped_swiglu".
    """
    gate, up = (x[:, 0::2], x[:, 1::2]) if interleaved else (x[:, :hidden], x[:, hidden:])
    if act == "clamped_swiglu":
        gate = mg.minimum(gate, limit)
        h = gate * mg.sigmoid(alpha * gate) * (mg.clip(up, -limit, limit) + 1)
    else:
        h = (mg.silu(gate) if act == "swiglu" else mg.gelu_tanh(gate)) * up
    return mg.quantize(h.to(x.dtype), format, global_scale, layout=layout)


def _normalize_heads(x: mg.Value, weight: mg.Value | None, eps: mg.Value | float) -> mg.Value:
    return x if weight is None else _normalize(x, eps) * weight


def _rotate(normalized: mg.Value, angles: mg.Value) -> mg.Value:
    """`angles` holds each token's cosines, then its sines."""
    halves = normalized.reshape(tokens, -1, 2, head_dim // 2)
    cos, sin = (angles.reshape(tokens, 1, 2, -1)[:, :, None, part] for part in (0, 1))
    signs = mg.where(mg.arange(2) == 0, -1.0, 1.0)[:, None]
    return (halves * cos + halves[:, :, ::-1] * (signs * sin)).reshape(normalized.shape)


@mg.operator(
    q=mg.Tensor(activation, tokens, heads, head_dim),
    k=mg.Tensor(activation, tokens, kv_heads, head_dim),
    v=mg.Tensor(activation, tokens, kv_heads, head_dim),
    q_weight=mg.Tensor(activation, head_dim, optional=True),
    k_weight=mg.Tensor(activation, head_dim, optional=True),
    cos_sin=mg.Tensor(mg.Choice(mg.f32, mg.bf16, mg.f16), positions_seen, head_dim),
    positions=mg.Tensor(any_ids, tokens),
    k_cache=mg.Tensor(cache_type, cache_slots, kv_heads, head_dim, mutable=True),
    v_cache=mg.Tensor(cache_type, cache_slots, kv_heads, head_dim, mutable=True),
    slots=mg.Tensor(any_ids, tokens),
    k_scale=mg.Tensor(mg.f32),
    v_scale=mg.Tensor(mg.f32),
    eps=mg.Scalar(mg.f32, min=0),
    variants=[{"heads": 32, "kv_heads": 8, "head_dim": 128}],
)
def qk_norm_rope_cache(
    q: mg.Value, k: mg.Value, v: mg.Value, q_weight: mg.Value | None, k_weight: mg.Value | None,
    cos_sin: mg.Value, positions: mg.Value, k_cache: mg.Value, v_cache: mg.Value, slots: mg.Value,
    k_scale: mg.Value | float = 1.0, v_scale: mg.Value | float = 1.0,
    eps: mg.Value | float = 1e-6,
) -> mg.Value:  # fmt: skip
    """Normalize and rotate each head of q and k, write k and v to a cache, and return q.

    A row of `cos_sin` holds cosines, then sines. The caches may be [pages, page size, heads, head
    size], and take k * (1 / k_scale) and v * (1 / v_scale). A slot of -1 is skipped. With a
    weight of None, those heads are not normalized.
    """
    angles = cos_sin[positions]
    k_cache.store(_rotate(_normalize_heads(k, k_weight, eps), angles) * (1 / k_scale), at=slots)
    v_cache.store(v * (1 / v_scale), at=slots)
    return _rotate(_normalize_heads(q, q_weight, eps), angles).to(q.dtype)


@mg.operator(
    x=mg.Tensor(activation, tokens, heads, head_dim),
    gate=mg.Tensor(activation, tokens, heads, head_dim),
    weight=mg.Tensor(activation, head_dim),
    eps=mg.Scalar(mg.f32, min=0),
    layout=mg.Choice("linear", "column"),
    variants=[{"heads": 32, "head_dim": 128}],
)
def gated_rms_norm_fp8(
    x: mg.Value, gate: mg.Value, weight: mg.Value, eps: mg.Value | float = 1e-6, *,
    layout: str = "linear",
) -> mg.Value:  # fmt: skip
    """RMS-normalize each head, gate it with SiLU, and quantize rows to FP8 in groups of 128."""
    y = (_normalize(x, eps) * weight * mg.silu(gate)).to(x.dtype)
    return mg.quantize(y.reshape(tokens, heads * head_dim), mg.fp8_group128, layout=layout)
