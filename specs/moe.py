"""A mixture-of-experts layer. Assignment `token * top_k + slot` is one token's turn at one expert."""

from collections.abc import Callable
from typing import Any

import mirgen as mg

from .common import activation as activation_type
from .common import any_ids, hidden, tokens
from .products import biases, weights

intermediate = mg.Dim("intermediate", static=True)
top_k = mg.Dim("top_k", static=True)
experts = mg.Dim("experts", max=4096)

per_expert = mg.Tensor(any_ids, experts)


@mg.operator(
    x=mg.Tensor(activation_type, tokens, hidden),
    gate=weights(experts, intermediate, hidden),
    up=weights(experts, intermediate, hidden),
    counts=per_expert,
    offsets=per_expert,
    assignments=mg.Tensor(any_ids, tokens * top_k),
    gate_bias=biases(experts, intermediate),
    up_bias=biases(experts, intermediate),
    top_k=top_k,
    activation=mg.Choice(None, accepts=Callable),
)
def moe_gated(
    x: mg.Value, gate: mg.Value, up: mg.Value, counts: mg.Value, offsets: mg.Value,
    assignments: mg.Value, gate_bias: mg.Value | None = None, up_bias: mg.Value | None = None,
    *, top_k: int, activation: Any = None,
) -> mg.Value:  # fmt: skip
    """The activation of each assignment's gate and up products, in dispatch order."""
    groups = mg.Groups(counts, offsets)
    token_rows = x[assignments // top_k]
    g, u = mg.matmul(token_rows, gate, groups), mg.matmul(token_rows, up, groups)
    g = (g if gate_bias is None else g + gate_bias[groups.index]).to(x.dtype)
    u = (u if up_bias is None else u + up_bias[groups.index]).to(x.dtype)
    h: mg.Value = mg.silu(g) * u if activation is None else activation(g, u)
    return h.to(x.dtype)


@mg.operator(
    h=mg.Tensor(activation_type, tokens * top_k, intermediate),
    down=weights(experts, hidden, intermediate),
    counts=per_expert,
    offsets=per_expert,
    assignments=mg.Tensor(any_ids, tokens * top_k),
    down_bias=biases(experts, hidden),
    top_k=top_k,
)
def moe_project(
    h: mg.Value, down: mg.Value, counts: mg.Value, offsets: mg.Value, assignments: mg.Value,
    down_bias: mg.Value | None = None, *, top_k: int,
) -> mg.Value:  # fmt: skip
    """Each row of h times its expert's down matrix, back in [tokens, top_k, hidden] order."""
    groups = mg.Groups(counts, offsets)
    p = mg.matmul(h, down, groups)
    p = (p if down_bias is None else p + down_bias[groups.index]).to(h.dtype)
    return mg.scatter(p, at=assignments, shape=(tokens, top_k))
