"""A stable counting sort of assignments by expert.

Assignment `token * top_k + slot` is one token's turn at one expert. A block sorts one chunk of
them. With several chunks, two launches first find what the others hold.
"""

from typing import Any

import numpy as np

import mirgen as mg

from .common import any_ids, tokens

MAX_TOP_K, MAX_EXPERTS = 32, 4096

top_k = mg.Dim("top_k", static=True, max=MAX_TOP_K)
experts = mg.Dim("experts", max=MAX_EXPERTS)
chunks = mg.Dim("chunks")

expert_ids = mg.Tensor(any_ids, tokens, top_k)
first_id = mg.Scalar(mg.i32, min=0, max=2**30)

_CHUNK = 2048
_WARPS = 8
_SCALE_TILE_ROWS = 128

_chunk_count = (tokens * top_k + _CHUNK - 1) // _CHUNK
_per_expert = mg.Tensor(mg.i32, experts)
_per_assignment = mg.Tensor(mg.i32, tokens * top_k)


def _if_several(count: Any) -> Any:
    """A factor of 1 or 0 for a grid. An empty grid launches nothing."""
    return mg.minimum(count // 2, 1)


def _local_experts(ids: Any, experts: int, first_expert: int) -> Any:
    """Each assignment's expert, counted from the first, or `experts` if it is dropped."""
    flat = ids.reshape(-1).astype(np.int64)
    kept = (flat >= first_expert) & (flat < first_expert + experts)
    return np.where(kept, flat - first_expert, experts)


def _sums_before(counts: Any) -> Any:
    return np.cumsum(counts, axis=0) - counts


@mg.kernel(
    template="moe/count_chunks.cu.j2",
    grid=_chunk_count * _if_several(_chunk_count),
    block=1024,
    shared_bytes=4 * experts,
    returns=mg.Tensor(mg.i32, _chunk_count, experts),
    ids=expert_ids,
    experts=experts,
    first_expert=first_id,
    chunk=mg.Choice(_CHUNK),
)
def _count_chunks(ids: Any, experts: int, first_expert: int, chunk: int = _CHUNK) -> Any:
    """How many assignments of each chunk go to each expert."""
    counts = np.zeros((-(-ids.size // chunk), experts + 1), np.int32)
    np.add.at(counts, (np.arange(ids.size) // chunk, _local_experts(ids, experts, first_expert)), 1)
    return counts[:, :experts]


@mg.kernel(
    template="moe/sum_chunks.cu.j2",
    grid=(experts + _WARPS - 1) // _WARPS * _if_several(chunks),
    block=32 * _WARPS,
    returns={"earlier": mg.Tensor(mg.i32, chunks, experts), "totals": _per_expert},
    counts=mg.Tensor(mg.i32, chunks, experts),
)
def _sum_chunks(counts: Any) -> dict[str, Any]:
    """Each expert's assignments before each chunk, and in all."""
    return {
        "earlier": _sums_before(counts).astype(np.int32),
        "totals": counts.sum(axis=0, dtype=np.int32),
    }


@mg.kernel(
    template="moe/sort_chunks.cu.j2",
    # With no tokens, one block still writes the counts.
    grid=_chunk_count + 1 - mg.minimum(_chunk_count, 1),
    block=32 * _WARPS,
    shared_bytes=(4 + 2 * _WARPS) * experts,
    returns=dict.fromkeys(("counts", "offsets", "scale_offsets"), _per_expert)
    | dict.fromkeys(("assignments", "owners"), _per_assignment),
    ids=expert_ids,
    earlier=mg.Tensor(mg.i32, chunks, experts),
    totals=_per_expert,
    first_expert=first_id,
    chunk=mg.Choice(_CHUNK),
)
def _sort_chunks(
    ids: Any, earlier: Any, totals: Any, first_expert: int, chunk: int = _CHUNK
) -> dict[str, Any]:
    """Puts each assignment in its row, and finds where each expert's rows start."""
    local = _local_experts(ids, len(totals), first_expert)
    order = np.argsort(local, kind="stable")
    kept = local[order] < len(totals)
    results = {
        "counts": totals,
        "offsets": _sums_before(totals),
        "scale_offsets": _sums_before(totals + -totals % _SCALE_TILE_ROWS),
        "assignments": np.where(kept, order, -1),
        "owners": np.where(kept, local[order], -1),
    }
    return {key: value.astype(np.int32) for key, value in results.items()}


@mg.pipeline(ids=expert_ids, experts=experts, first_expert=first_id, variants=[{"top_k": 8}])
def moe_dispatch(
    ids: mg.Value, experts: int, *, first_expert: mg.Value | int = 0
) -> dict[str, mg.Value]:
    """Sorts the assignments `token * top_k + slot` by expert, keeping their order within each.

    Ids outside `first_expert` to `first_expert + experts` are dropped, and the rest count from 0.
    The unused tail of `assignments` and `experts` is -1.
    """
    mg.require_at_most(tokens * top_k, 2**30, "there must be at most 2^30 assignments")
    sums = _sum_chunks(_count_chunks(ids, experts, first_expert))
    results = dict(_sort_chunks(ids, sums.earlier, sums.totals, first_expert))
    # In the kernel, this name is the dim's.
    results["experts"] = results.pop("owners")
    return results
