"""A mixture-of-experts layer, and its steps after dispatch."""

from collections.abc import Callable
from typing import Any

import mirgen as mg

from .common import activation as activation_type
from .common import any_ids, hidden, tokens
from .dispatch import expert_ids, experts, first_id, moe_dispatch, top_k
from .products import biases, operand

Activation = Callable[[mg.Value, mg.Value], mg.Value]

intermediate = mg.Dim("intermediate", static=True)

GATE_AND_UP: dict[str, Any] = {
    "x": mg.Tensor(activation_type, tokens, hidden),
    "gate": operand(experts, intermediate, hidden),
    "up": operand(experts, intermediate, hidden),
    "gate_bias": biases(experts, intermediate),
    "up_bias": biases(experts, intermediate),
    "activation": mg.Choice(None, accepts=Callable),  # type: ignore[arg-type]
}
DOWN: dict[str, Any] = {
    "down": operand(experts, hidden, intermediate),
    "down_bias": biases(experts, hidden),
}
DISPATCHED: dict[str, Any] = {
    "counts": mg.Tensor(any_ids, experts),
    "offsets": mg.Tensor(any_ids, experts),
    "assignments": mg.Tensor(any_ids, tokens * top_k),
    "top_k": top_k,
}
ROUTED: dict[str, Any] = {
    "ids": expert_ids,
    "routing": mg.Tensor(mg.Choice(mg.f32, mg.bf16, mg.f16), tokens, top_k),
    "first_expert": first_id,
    "out_dtype": mg.Choice(None, mg.bf16, mg.f16, mg.f32),
}
_gated_rows = mg.Tensor(activation_type, tokens * top_k, intermediate)


def expert_product(
    rows: mg.Value, bank: mg.Value, bias: mg.Value | None, groups: mg.Groups,
    dtype: mg.DType | None = None, factor: mg.Value | None = None,
) -> mg.Value:  # fmt: skip
    y = mg.matmul(rows, bank, groups)
    y = y if factor is None else y * factor
    return (y if bias is None else y + bias[groups.index]).to(dtype or rows.dtype)


def _gated(
    rows: mg.Value, gate: mg.Value, up: mg.Value, gate_bias: mg.Value | None,
    up_bias: mg.Value | None, activation: Activation | None, groups: mg.Groups,
) -> mg.Value:  # fmt: skip
    g = expert_product(rows, gate, gate_bias, groups)
    u = expert_product(rows, up, up_bias, groups)
    return activated(g, u, activation)


def activated(g: mg.Value, u: mg.Value, activation: Activation | None) -> mg.Value:
    return (mg.silu(g) * u if activation is None else activation(g, u)).to(g.dtype)


@mg.operator(**GATE_AND_UP, **DISPATCHED)
def moe_gated(
    x: mg.Value, gate: mg.Value, up: mg.Value, counts: mg.Value, offsets: mg.Value,
    assignments: mg.Value, gate_bias: mg.Value | None = None, up_bias: mg.Value | None = None,
    *, top_k: int, activation: Activation | None = None,
) -> mg.Value:  # fmt: skip
    """The activation of each assignment's gate and up products, in dispatch order.

    `activation` is a function of the two, and by default `silu(gate) * up`.
    """
    groups = mg.Groups(counts, offsets)
    return _gated(x[assignments // top_k], gate, up, gate_bias, up_bias, activation, groups)


@mg.operator(h=_gated_rows, **DOWN, **DISPATCHED)
def moe_project(
    h: mg.Value, down: mg.Value, counts: mg.Value, offsets: mg.Value, assignments: mg.Value,
    down_bias: mg.Value | None = None, *, top_k: int,
) -> mg.Value:  # fmt: skip
    """Each row of h times its expert's down matrix, back in [tokens, top_k, hidden] order."""
    p = expert_product(h, down, down_bias, mg.Groups(counts, offsets))
    return mg.scatter(p, at=assignments, shape=(tokens, top_k))


@mg.operator(
    p=mg.Tensor(activation_type, tokens, top_k, hidden),
    experts=experts,
    **ROUTED,
    # At a few tokens its time is latency, so a thread should have few loads, all in flight at once.
    schedule=mg.Schedule(threads_per_row=256, rows_per_block=1),
    variants=[{"top_k": 8, "hidden": 2048}],
)
def moe_combine(
    p: mg.Value, ids: mg.Value, routing: mg.Value, experts: int,
    *, first_expert: mg.Value | int = 0, out_dtype: mg.DType | None = None,
) -> mg.Value:  # fmt: skip
    """The sum of p times `routing` over each token's slots, in f32 and in slot order.

    A slot whose id dispatch drops adds nothing, whatever p and `routing` hold there.
    """
    local = ids - first_expert
    kept = (local >= 0) & (local < experts)
    terms = mg.where(kept[:, :, None], p * routing[:, :, None], 0)
    total = terms[:, 0]
    for slot in range(1, top_k):
        total = total + terms[:, slot]
    return total.to(out_dtype or p.dtype)


# The layer's own two products leave the rows of dropped ids unwritten, which saves two memsets.


@mg.operator(**GATE_AND_UP, **DISPATCHED)
def _gate_live_rows(
    x: mg.Value, gate: mg.Value, up: mg.Value, gate_bias: mg.Value | None,
    up_bias: mg.Value | None, activation: Activation | None,
    counts: mg.Value, offsets: mg.Value, assignments: mg.Value, top_k: int,
) -> mg.Value:  # fmt: skip
    """The activation of each assignment's gate and up products, in dispatch order."""
    groups = mg.Groups(counts, offsets, zero_rest=False)
    return _gated(x[assignments // top_k], gate, up, gate_bias, up_bias, activation, groups)


@mg.operator(h=_gated_rows, **DOWN, **DISPATCHED)
def _project_live_rows(
    h: mg.Value, down: mg.Value, down_bias: mg.Value | None,
    counts: mg.Value, offsets: mg.Value, assignments: mg.Value, top_k: int,
) -> mg.Value:  # fmt: skip
    """Each row of h times its expert's down matrix, back in [tokens, top_k, hidden] order."""
    p = expert_product(h, down, down_bias, mg.Groups(counts, offsets, zero_rest=False))
    return mg.scatter(p, at=assignments, shape=(tokens, top_k))


@mg.pipeline(
    **GATE_AND_UP,
    **DOWN,
    **ROUTED,
    variants=[
        {"hidden": 2048, "intermediate": 768, "top_k": 8}
        | dict.fromkeys(("gate", "up", "down"), mg.nvfp4.packed)
    ],
)
def moe(
    x: mg.Value, ids: mg.Value, routing: mg.Value, gate: mg.Value, up: mg.Value, down: mg.Value,
    gate_bias: mg.Value | None = None, up_bias: mg.Value | None = None,
    down_bias: mg.Value | None = None, *, activation: Activation | None = None,
    first_expert: mg.Value | int = 0, out_dtype: mg.DType | None = None,
) -> mg.Value:  # fmt: skip
    """Dispatch, the gated product, the projection and combine. `layers.MoE` calls it."""
    order = moe_dispatch(ids, experts, first_expert=first_expert)
    dispatched = order.counts, order.offsets, order.assignments, top_k
    h = _gate_live_rows(x, gate, up, gate_bias, up_bias, activation, *dispatched)
    p = _project_live_rows(h, down, down_bias, *dispatched)
    y: mg.Value = moe_combine(
        p, ids, routing, experts, first_expert=first_expert, out_dtype=out_dtype
    )
    return y
