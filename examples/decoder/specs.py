"""What a decoder step needs besides the stock operators.

At a few tokens a launch costs more than its bytes do, so each spec does all that one kernel can.
"""

from typing import Any, cast

import mirgen as mg
from mirgen import ops

tokens, experts, columns = mg.Dim("tokens"), mg.Dim("experts"), mg.Dim("columns")
hidden, width, top_k = (mg.Dim(name, static=True) for name in ("hidden", "width", "top_k"))
rows = tokens * top_k

stream = mg.Tensor(mg.bf16, tokens, hidden)
per_token = mg.Tensor(mg.i32, tokens)
# The residual stream, which changes in place, and the norm that reads it next.
NORM: dict[str, Any] = {
    "residual": mg.Tensor(mg.bf16, tokens, hidden, mutable=True),
    "norm": mg.Tensor(mg.bf16, hidden),
    "eps": mg.Scalar(mg.f32, min=0),
}
# Each token's experts, and what a dispatch makes of them if there is one.
ROUTED: dict[str, Any] = {
    "ids": mg.Tensor(mg.i32, tokens, top_k),
    "counts": mg.Tensor(mg.i32, experts, optional=True),
    "offsets": mg.Tensor(mg.i32, experts, optional=True),
    "order": mg.Tensor(mg.i32, rows, optional=True),
}


def weights(*dims: Any) -> mg.Tensor:
    return mg.Tensor(mg.Choice(mg.bf16, accepts=mg.Format), *dims)


@mg.operator(
    ids=per_token,
    positions=per_token,
    pages=mg.Tensor(mg.i32, tokens, columns),
    table=mg.Tensor(mg.bf16, mg.Dim("vocabulary"), hidden),
    norm=NORM["norm"],
    eps=NORM["eps"],
    page_size=mg.Dim("page_size", static=True),
)
def embed(
    ids: mg.Value, positions: mg.Value, pages: mg.Value, table: mg.Value, norm: mg.Value,
    eps: Any, page_size: int,
) -> dict[str, mg.Value]:  # fmt: skip
    """The first layer's inputs, and each token's place in the cache."""
    page = mg.take_along(pages, positions[:, None] // page_size)[:, 0]
    return {
        "x": ops.rms_norm(table[ids], norm, eps),
        "residual": table[ids],
        "slots": (page * page_size + positions % page_size).to(mg.i32),
        "lengths": (positions + 1).to(mg.i32),
    }


@mg.operator(x=stream, gate=weights(width, hidden), up=weights(width, hidden))
def gated(x: mg.Value, gate: mg.Value, up: mg.Value) -> mg.Value:
    return (mg.silu(mg.matmul(x, gate)) * mg.matmul(x, up)).to(x.dtype)


@mg.operator(x=stream, weight=weights(width, hidden))
def logits(x: mg.Value, weight: mg.Value) -> mg.Value:
    """In f32, since bf16 would make ties."""
    return mg.matmul(x, weight)


@mg.operator(
    x=stream, gate=weights(experts, width, hidden), up=weights(experts, width, hidden), **ROUTED
)
def _expand(
    x: mg.Value, gate: mg.Value, up: mg.Value, ids: mg.Value,
    counts: mg.Value | None, offsets: mg.Value | None, order: mg.Value | None,
) -> mg.Value:  # fmt: skip
    groups, order = _groups(ids, counts, offsets, order)
    picked = x[order // top_k]
    return (mg.silu(mg.matmul(picked, gate, groups)) * mg.matmul(picked, up, groups)).to(x.dtype)


@mg.operator(h=mg.Tensor(mg.bf16, rows, width), down=weights(experts, hidden, width), **ROUTED)
def _project(
    h: mg.Value, down: mg.Value, ids: mg.Value,
    counts: mg.Value | None, offsets: mg.Value | None, order: mg.Value | None,
) -> mg.Value:  # fmt: skip
    groups, order = _groups(ids, counts, offsets, order)
    return mg.scatter(mg.matmul(h, down, groups).to(h.dtype), at=order, shape=(tokens, top_k))


def _groups(ids: mg.Value, counts: Any, offsets: Any, order: Any) -> tuple[mg.Groups, mg.Value]:
    """As a dispatch has sorted them, or else a group for each row."""
    if order is not None:
        return mg.Groups(counts, offsets, zero_rest=False), order
    row = mg.arange(rows)
    return mg.Groups(row * 0 + 1, row, ids[row // top_k, row % top_k], zero_rest=False), row


@mg.operator(
    parts=mg.Tensor(mg.bf16, tokens, top_k, hidden),
    routing=mg.Tensor(mg.f32, tokens, top_k),
    **NORM,
)
def _combine(
    parts: mg.Value, routing: mg.Value, residual: mg.Value, norm: mg.Value, eps: Any
) -> mg.Value:
    total = mg.sum(parts * routing[:, :, None], axis=1)[:, 0].to(parts.dtype)
    x: mg.Value = ops.rms_norm(total, norm, eps, residual=residual)
    return x


@mg.pipeline(
    x=stream,
    router=weights(mg.Dim("choices", static=True), hidden),
    gate=weights(experts, width, hidden),
    up=weights(experts, width, hidden),
    down=weights(experts, hidden, width),
    top_k=top_k,
    renormalize=mg.Choice(True, False),
    sorts=mg.Choice(True, False),
    **NORM,
)
def mixture(
    x: mg.Value, router: mg.Value, gate: mg.Value, up: mg.Value, down: mg.Value,
    residual: mg.Value, norm: mg.Value, eps: Any, top_k: int, renormalize: bool, sorts: bool,
) -> mg.Value:  # fmt: skip
    """Adds the experts' outputs to the residual, and normalizes it.

    `sorts` brings the tokens of each expert together, so that its weights are read once.
    """
    route = ops.route(logits(x, router), top_k, renormalize=renormalize)
    ids, routing = route.ids, route.routing
    dispatch = ops.moe_dispatch(ids, cast(int, experts)) if sorts else None
    sort = (dispatch.counts, dispatch.offsets, dispatch.assignments) if dispatch else [None] * 3
    parts = _project(_expand(x, gate, up, ids, *sort), down, ids, *sort)
    normal: mg.Value = _combine(parts, routing, residual, norm, eps)
    return normal


@mg.operator(positions=mg.Tensor(mg.i32, tokens, mutable=True), seeds=mg.Tensor(mg.i64, tokens))
def advance(positions: mg.Value, seeds: mg.Value) -> mg.Value:
    """Moves each sequence on, and gives the seed of its next token."""
    return (seeds << 32) + positions.store(positions + 1)
