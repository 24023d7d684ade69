"""Chooses each token's experts from the router's logits."""

from typing import Any

import numpy as np

import mirgen as mg

from .common import tokens
from .dispatch import experts, top_k

# A warp has a lane for each group, as it has for each slot.
groups = mg.Dim("groups", static=True, max=32)
top_groups = mg.Dim("top_groups", static=True)

_WARPS = 4

_PARAMETERS: dict[str, Any] = {
    "logits": mg.Tensor(mg.Choice(mg.bf16, mg.f16, mg.f32), tokens, experts),
    "top_k": top_k,
    "score": mg.Choice("softmax", "sigmoid"),
    "renormalize": mg.Choice(True, False),
    "bias": mg.Tensor(mg.Choice(mg.f32, mg.bf16, mg.f16), experts, optional=True),
    "groups": groups,
    "top_groups": top_groups,
    "factor": mg.Scalar(mg.f32),
}


def _scores(logits: Any, score: str) -> Any:
    if score == "sigmoid":
        return 1 / (1 + np.exp(-logits))
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _best(merits: Any, count: int) -> Any:
    """Indices from the highest merit down. The lower index wins a tie, and NaN comes last."""
    return np.argsort(-merits, axis=-1, kind="stable")[:, :count]


def _in_top_groups(merits: Any, groups: int, top_groups: int) -> Any:
    size = merits.shape[-1] // groups
    best_two = np.sort(merits.reshape(-1, groups, size))[..., -2:].sum(axis=-1)
    kept = np.zeros(best_two.shape, bool)
    np.put_along_axis(kept, _best(np.fmax(best_two, -np.inf), top_groups), True, axis=-1)
    return kept.repeat(size, axis=-1)


@mg.kernel(
    template="moe/route.cu.j2",
    grid=(tokens + _WARPS - 1) // _WARPS,
    block=32 * _WARPS,
    shared_bytes=4 * _WARPS * ((experts + 127) // 128 * 128),
    returns={"ids": mg.Tensor(mg.i32, tokens, top_k), "routing": mg.Tensor(mg.f32, tokens, top_k)},
    tolerance=1e-5,
    **_PARAMETERS,
)
def _route(
    logits: Any, top_k: int, score: str, renormalize: bool,
    bias: Any, groups: int, top_groups: int, factor: float,
) -> dict[str, Any]:  # fmt: skip
    """Each token's best experts, and their weights."""
    with np.errstate(all="ignore"):
        scores = _scores(logits.astype(np.float64), score).astype(np.float32)
        if bias is not None:
            merits = scores + bias.astype(np.float32)
        else:
            merits = scores if top_groups < groups else logits.astype(np.float32)
        merits = np.fmax(merits, -np.inf)
        ids = _best(np.where(_in_top_groups(merits, groups, top_groups), merits, np.nan), top_k)
        routing = np.take_along_axis(scores, ids, axis=-1)
        if renormalize:
            routing /= routing.sum(axis=-1, keepdims=True) + 1e-20
        return {"ids": ids.astype(np.int32), "routing": routing * np.float32(factor)}


@mg.pipeline(
    **_PARAMETERS,
    variants=[
        {"top_k": 8},
        {"top_k": 8, "logits": mg.f32, "score": "sigmoid", "bias": mg.f32}
        | {"groups": 8, "top_groups": 4},
    ],
)
def route(
    logits: mg.Value, top_k: int, *, score: str = "softmax", renormalize: bool = True,
    bias: mg.Value | None = None, groups: int = 1, top_groups: int = 1,
    factor: mg.Value | float = 1.0,
) -> dict[str, mg.Value]:  # fmt: skip
    """Each token's `top_k` experts, best first, and their scores times `factor`.

    `bias` counts for selection only. The experts form equal `groups`, ranked by the sum of their
    best two, and only those in the `top_groups` can be chosen. The lower index wins a tie.
    """
    size = experts // groups
    mg.require_at_most(top_groups, groups, f"top_groups is {top_groups}, but groups is {groups}")
    mg.require_at_most(experts, size * groups, f"the experts do not form {groups} equal groups")
    mg.require_at_most(top_k, size * top_groups, f"top_k is {top_k}, but there are fewer to choose")
    if top_groups < groups:
        mg.require_at_most(2, size, "each group must have at least two experts")
    return dict(_route(logits, top_k, score, renormalize, bias, groups, top_groups, factor))
