import numpy as np
import pytest
from product_support import plan_of
from support import assert_same, shifted, spaced

import mirgen as mg
from mirgen import ops
from mirgen.backends.cuda.nvrtc import compile_cubin
from mirgen.ir.dims import evaluate
from mirgen.plan.targets import TARGETS
from mirgen.specs.dispatch import moe_dispatch


def exact_dispatch(ids, experts, first=0):
    rows = [np.flatnonzero(ids == first + expert) for expert in range(experts)]
    counts = np.array([len(one) for one in rows])
    tiles = -(-counts // 128) * 128
    tail = np.full(ids.size - counts.sum(), -1)
    results = (
        counts,
        counts.cumsum() - counts,
        tiles.cumsum() - tiles,
        np.concatenate([*rows, tail]),
        np.concatenate([np.repeat(range(experts), counts), tail]),
    )
    return tuple(one.astype(np.int32) for one in results)


def random_ids(tokens, experts, top_k=8):
    """With a few that are out of range on each side."""
    return np.random.default_rng(tokens).integers(-1, experts + 1, (tokens, top_k), np.int32)


def assert_dispatches(backend, ids, experts, first=0):
    result = backend.run(ops.moe_dispatch, ids, experts, first_expert=first)
    assert result._fields == ("counts", "offsets", "scale_offsets", "assignments", "experts")
    assert_same(result, exact_dispatch(ids, experts, first))
    return result


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("tokens", "experts"),
    [(0, 3), (1, 128), (33, 1), (100, 512), (256, 128), (257, 7), (700, 4096)],
)
def test_assignments_are_sorted_by_expert_and_then_in_order(backend, tokens, experts):
    assert_dispatches(backend, random_ids(tokens, experts), experts)


@pytest.mark.parametrize("experts", [1, 5, 33, 300, 4096])
@pytest.mark.parametrize("tokens", [1, 3, 4, 5])
def test_a_few_tokens_around_one_warp_of_ids(backend, tokens, experts):
    assert_dispatches(backend, random_ids(tokens, experts + 2), experts, first=1)


def test_8192_tokens_and_one_more_chunk(backend):
    assert_dispatches(backend, random_ids(8192 + 5, 6), 6)


@pytest.mark.parametrize("tokens", [256, 600])
def test_every_token_on_one_expert(backend, tokens):
    assert assert_dispatches(backend, np.full((tokens, 8), 2), 4).counts[2] == 8 * tokens


def test_repeated_and_high_ids_are_counted(backend):
    assert assert_dispatches(backend, np.zeros((2, 2), np.int32), 2).counts[0] == 4
    counts = assert_dispatches(backend, np.array([[1024, 0]], np.int32), 1025).counts
    assert counts[0] == counts[1024] == 1


@pytest.mark.parametrize("experts", [5, 2100, 4096])
def test_chunks_that_keep_all_some_or_none_of_their_ids(backend, experts):
    """At 2,100 experts, only the sorted chunk takes shared memory past the default 48 KiB."""
    ids = np.random.default_rng(0).integers(experts, size=(4 * 256 + 1, 8), dtype=np.int32)
    ids[:256], ids[512:768:2], ids[768:1024], ids[-1] = -1, experts, experts - 1, -1
    assert_dispatches(backend, ids, experts)
    assert_dispatches(backend, np.full_like(ids, -1), experts)


def test_the_most_experts_fit_in_the_shared_memory_of_every_target():
    kernel = plan_of(moe_dispatch, random_ids(1, 4), 4096).kernels[-1]
    fixed = compile_cubin(kernel.source, TARGETS[0]).resources[kernel.entry].shared_bytes
    assert 0 < fixed <= 99 * 1024 - evaluate(kernel.shared_bytes, {"experts": 4096})


def test_scale_offsets_start_whole_tiles(backend):
    ids = np.array([0] * 3 + [2] * 130 + [-1]).reshape(-1, 2)
    assert assert_dispatches(backend, ids, 3).scale_offsets.tolist() == [0, 128, 128]


@pytest.mark.parametrize("tokens", [3, 9, 300])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_ids_compare_at_full_width(backend, dtype, tokens):
    ids = random_ids(tokens, 12).astype(dtype)
    ids[0, :2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype is np.int64:
        ids[1, :2] = 2**32 + 5, 5 - 2**32
    assert_dispatches(backend, ids, 4, first=3)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [3, 12, 300])
def test_views_of_ids(backend, tokens):
    ids = random_ids(tokens, 9, top_k=10)
    for view in (spaced(ids, 3), shifted(ids), ids.reshape(3, -1, 10)[:, 1:]):
        assert_dispatches(backend, view, 9)


@pytest.mark.backends("cupy")
def test_a_million_tokens(backend):
    assert_dispatches(backend, random_ids(1_000_000, 128), 128)


def test_too_many_experts_or_assignments_are_refused():
    ids = random_ids(1, 4)
    with pytest.raises(mg.MirgenError, match="experts is 4097, but must be at most 4096"):
        ops.moe_dispatch(ids, 4097)
    with pytest.raises(mg.MirgenError, match=r"at most 2\^30 assignments"):
        ops.moe_dispatch(np.broadcast_to(ids, (2**27 + 1, 8)), 4)
