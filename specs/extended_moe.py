"""The mixture-of-experts layer with the options that some checkpoints and servers need."""

from typing import Any

import numpy as np

import mirgen as mg

from .common import activation as activation_type
from .common import any_ids, hidden, optional_format, tokens
from .dispatch import MAX_EXPERTS, expert_ids, experts, first_id, moe_dispatch, top_k
from .moe import (
    DISPATCHED,
    DOWN,
    GATE_AND_UP,
    ROUTED,
    Activation,
    activated,
    expert_product,
    intermediate,
    moe_combine,
)
from .products import operand
from .quantization import fastest_layout, quantize_rows

sources = mg.Dim("sources")

_count = mg.Choice(1, accepts=int)
_columns = mg.Tensor(any_ids, experts, hidden, optional=True)


@mg.operator(ids=expert_ids, first_expert=first_id, step=_count)
def _dealt_ids(ids: mg.Value, first_expert: mg.Value, step: int) -> mg.Value:
    """Each id's place among every `step`-th expert, or -1."""
    past = ids - first_expert
    is_dealt = (past >= 0) & (past < MAX_EXPERTS * step) & (past % step == 0)
    return mg.where(is_dealt, past // step, -1).to(mg.i32)


@mg.kernel(
    template="moe/order_columns.cu.j2",
    grid=tokens * top_k,
    block=256,
    returns=mg.Tensor(activation_type, tokens * top_k, hidden),
    x=mg.Tensor(activation_type, tokens, hidden),
    ids=expert_ids,
    columns=mg.Tensor(any_ids, experts, hidden),
    first_expert=first_id,
)
def _order_columns(x: Any, ids: Any, columns: Any, first_expert: int) -> Any:
    """Each assignment's token, in its expert's order of columns. A bad id or column gives zeros."""
    local = ids.reshape(-1).astype(np.int64) - first_expert
    rows = np.zeros((local.size, x.shape[1]), x.dtype)
    for row in np.flatnonzero((local >= 0) & (local < len(columns))):
        own = columns[local[row]].astype(np.int64)
        exists = (own >= 0) & (own < x.shape[1])
        rows[row, exists] = x[row // ids.shape[1], own[exists]]
    return rows


def _is_fused(format: mg.Format, width: int) -> bool:
    """Whether the gated product quantizes its result, which it can if a tile holds whole blocks."""
    block = format.block_columns or width
    is_local = format.block_rows == 1 and not format.global_scale
    return is_local and block in (8, 16, 32, 64, 128) and width % block == 0


def _weight_of(assignments: mg.Value, routing: mg.Value) -> mg.Value:
    token, slot = assignments // top_k, assignments % top_k
    weight = routing[:, 0][token]
    for other in range(1, top_k):
        weight = mg.where(slot == other, routing[:, other][token], weight)
    return weight[:, None]


_SOURCES: dict[str, Any] = {
    "x": operand(sources, hidden),
    "up_x": operand(sources, hidden, optional=True),
    "routing": mg.Tensor(ROUTED["routing"].type, tokens, top_k, optional=True),
}


@mg.operator(
    **GATE_AND_UP | _SOURCES,
    **DISPATCHED,
    repeats=_count,
    dtype=activation_type,
    format=optional_format,
)
def _gate_any_rows(
    x: mg.Value, up_x: mg.Value | None, repeats: int, routing: mg.Value | None,
    gate: mg.Value, up: mg.Value, gate_bias: mg.Value | None, up_bias: mg.Value | None,
    activation: Activation | None, dtype: mg.DType, format: mg.Format | None,
    counts: mg.Value, offsets: mg.Value, assignments: mg.Value, top_k: int,
) -> mg.Value:  # fmt: skip
    """The activation of each assignment's gate and up products, in dispatch order.

    A row of x serves `repeats` assignments, and `routing` multiplies it.
    """
    # A scale that several rows share must not see rows that nothing wrote.
    is_shared = format is not None and (format.block_rows > 1 or format.global_scale)
    groups = mg.Groups(counts, offsets, zero_rest=is_shared)
    source = assignments // repeats
    factor = None if routing is None else _weight_of(assignments, routing)
    rows = x[source]
    g = expert_product(rows, gate, gate_bias, groups, dtype, factor)
    u = expert_product(rows if up_x is None else up_x[source], up, up_bias, groups, dtype, factor)
    h = activated(g, u, activation)
    if format is None or not _is_fused(format, h.shape[-1]):
        return h
    return mg.quantize(h, format, layout=fastest_layout(format))


@mg.operator(h=operand(tokens * top_k, intermediate), dtype=activation_type, **DOWN, **DISPATCHED)
def _project_any_rows(
    h: mg.Value, down: mg.Value, down_bias: mg.Value | None, dtype: mg.DType,
    counts: mg.Value, offsets: mg.Value, assignments: mg.Value, top_k: int,
) -> mg.Value:  # fmt: skip
    """Each row of h times its expert's down matrix, back in [tokens, top_k, hidden] order."""
    p = expert_product(h, down, down_bias, mg.Groups(counts, offsets, zero_rest=False), dtype)
    return mg.scatter(p, at=assignments, shape=(tokens, top_k))


@mg.pipeline(
    **GATE_AND_UP,
    **DOWN,
    **ROUTED,
    input_format=optional_format,
    routing_on_input=mg.Choice(False, True),
    expert_step=_count,
    columns=_columns,
    up_columns=_columns,
    variants=[
        {"hidden": 2048, "intermediate": 768, "top_k": 8, "input_format": mg.fp8_group128}
        | dict.fromkeys(("gate", "up", "down"), mg.fp8_block128)
    ],
)
def extended_moe(
    x: mg.Value, ids: mg.Value, routing: mg.Value, gate: mg.Value, up: mg.Value, down: mg.Value,
    gate_bias: mg.Value | None = None, up_bias: mg.Value | None = None,
    down_bias: mg.Value | None = None, *, activation: Activation | None = None,
    first_expert: mg.Value | int = 0, out_dtype: mg.DType | None = None,
    input_format: mg.Format | None = None, routing_on_input: bool = False, expert_step: int = 1,
    columns: mg.Value | None = None, up_columns: mg.Value | None = None,
) -> mg.Value:  # fmt: skip
    """`moe`, with the keyword options of `layers.MoE`."""
    mg.require_at_most(1, expert_step, "expert_step must be at least 1")
    if expert_step > 1:
        ids, first_expert = _dealt_ids(ids, first_expert, expert_step), 0

    def rows_in(own: mg.Value | None) -> mg.Value:
        rows: mg.Value = x if own is None else _order_columns(x, ids, own, first_expert)
        return rows if input_format is None else quantize_rows(rows, input_format)

    if columns is None and up_columns is not None:
        raise mg.MirgenError("up_columns needs columns, which then serves gate alone")
    rows, up_rows = rows_in(columns), None if up_columns is None else rows_in(up_columns)
    order = moe_dispatch(ids, experts, first_expert=first_expert)
    dispatched = order.counts, order.offsets, order.assignments, top_k
    h = _gate_any_rows(
        rows, up_rows, int(top_k) if columns is None else 1, routing if routing_on_input else None,
        gate, up, gate_bias, up_bias, activation, x.dtype, input_format, *dispatched,
    )  # fmt: skip
    h = quantize_rows(h, input_format) if input_format and h.dtype is x.dtype else h
    p = _project_any_rows(h, down, down_bias, x.dtype, *dispatched)
    # It is 1 for each slot that counts.
    weights = (ids >= 0).to(mg.f32) if routing_on_input else routing
    y: mg.Value = moe_combine(
        p, ids, weights, experts, first_expert=first_expert, out_dtype=out_dtype
    )
    return y
