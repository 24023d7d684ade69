"""`paged_attention`, against float64 and PyTorch."""

import attrs
import numpy as np
import pytest
from attention_support import assert_attends, paged
from support import assert_same, bf16, e4m3, f16, normal, shifted

import mirgen as mg
from mirgen import ops

UNEQUAL = [0, 1, 17, 700, 16, 257]


def attend(backend, case, **options):
    return backend.run(ops.paged_attention, *case.arguments, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dim", "group", "dtype", "cache"),
    [
        *((64, 1, bf16, None), (64, 16, f16, None), (128, 8, bf16, None), (128, 12, bf16, e4m3)),
        *((256, 2, bf16, None), (256, 16, f16, e4m3), (80, 7, bf16, None), (96, 3, f16, e4m3)),
    ],
)
def test_any_geometry_over_unequal_lengths(backend, dim, group, dtype, cache):
    case = paged(UNEQUAL, 2 * group, 2, dim, dtype=dtype, cache=cache)
    assert_attends(attend(backend, case), case.attend())


@pytest.mark.backends("cupy")
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("group", range(1, 17, 3))
def test_every_head_size_with_many_groups(backend, dim, group):
    case = paged([3000, 33, 1], 3 * group, 3, dim)
    assert_attends(attend(backend, case), case.attend())


@pytest.mark.backends("reference", "cupy")
def test_the_longest_context_beside_short_ones(backend):
    case = paged([5, 131_072, 0], 8, 1, 64)
    assert_attends(attend(backend, case), case.attend())


@pytest.mark.backends("emulator", "cupy")
def test_more_rows_than_a_warp_counts_at_once(backend):
    case = paged([(37 * token) % 50 for token in range(70)] + [300], 2, 1)
    assert_attends(attend(backend, case), case.attend())


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "options",
    [
        {"window": 100, "scale": 0.05},
        {"window": 1},
        {"soft_cap": 2.0, "k_scale": 0.5, "v_scale": 3.0},
        {"sinks": 4 * normal(8, dtype=np.float32), "window": 300},
    ],
    ids="-".join,
)
def test_options(backend, options):
    case = paged(UNEQUAL, page=5)
    assert_attends(attend(backend, case, **options), case.attend(**options))


def test_a_cap_of_zero_is_none_and_a_window_of_zero_is_refused(backend):
    case = paged([40, 3])
    assert_attends(attend(backend, case, soft_cap=0), case.attend())
    with pytest.raises(mg.MirgenError, match="window must be at least 1, or None"):
        attend(backend, case, window=0)


@pytest.mark.backends("torch_cpu", "torch")
def test_it_agrees_with_pytorch(backend):
    torch, case = backend.torch, paged([300, 17])
    actual = attend(backend, case)
    for token in range(2):
        k, v = (
            torch.from_numpy(case.rows(one, token)).transpose(0, 1)
            for one in (case.k_cache, case.v_cache)
        )
        q = torch.from_numpy(case.q[token].astype(np.float64))[:, None]
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        assert_attends(actual[token], expected[:, 0].numpy())


@pytest.mark.sanitize
def test_wild_lengths_are_clipped_and_wild_pages_read_as_zeros(backend):
    case = paged([32, 32, 32])
    table = case.table[:, :2].astype(np.int64)
    table[2] = -1, 2**32 + table[2, 1]
    lengths = np.array([2**62, -5, 32])
    actual = attend(backend, attrs.evolve(case, table=table, lengths=lengths))
    assert_attends(actual[0], case.attend()[0])
    assert not actual[1:].any()


@pytest.mark.backends("emulator", "cupy")
def test_a_row_has_the_same_bits_in_any_batch_table_or_alignment(backend):
    case = paged([900, 40, 1500])
    whole = attend(backend, case)
    assert_same(attend(backend, case), whole)
    wider = np.pad(case.table[:1], ((0, 0), (0, 500)))
    alone = attrs.evolve(case, q=shifted(case.q[:1]), table=wider, lengths=case.lengths[:1])
    assert_same(attend(backend, alone), whole[:1])


@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize("batch", [2, 20, 70])
def test_pieces_that_follow_the_batch(backend, batch):
    case = paged([1100, 0, *[3] * (batch - 2)], 4, 4)
    assert_attends(attend(backend, case, batch_invariant=False), case.attend())


def test_the_workspace_grows_with_the_batch_and_not_with_the_context():
    def size(lengths):
        return mg.workspace_bytes(ops.paged_attention, *paged(lengths).arguments)

    assert size([1]) == size([20_000]) < size([1, 1]) <= 2 * size([1])


@pytest.mark.backends("torch")
def test_a_captured_graph_replays_with_new_lengths(backend):
    torch, case = backend.torch, paged([2000, 2000])
    arguments = backend.put(case.arguments)
    ops.paged_attention(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.paged_attention(*arguments)
    for lengths in np.array([[3, 1999], [600, 0]], np.int32):
        backend.overwrite(arguments[-1], lengths)
        graph.replay()
        assert_attends(backend.get(result), attrs.evolve(case, lengths=lengths).attend())


@pytest.mark.backends("torch_cpu", "torch")
def test_it_runs_under_torch_compile(backend):
    case = paged([40, 3])

    def step(q, k_cache, v_cache, table, lengths, seeds):
        out = ops.paged_attention(q, k_cache, v_cache, table, lengths, window=20)
        return out, ops.sample(out.reshape(2, -1), seeds, top_k=5, temperature=0.7)

    compiled = backend.torch.compile(step, fullgraph=True, backend="aot_eager")
    arguments = (*case.arguments, np.arange(2))
    assert_same(backend.run(compiled, *arguments), backend.run(step, *arguments))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (paged([1], heads=3), "3 heads cannot share 2 KV heads"),
        (paged([1], cache=f16), "the caches are f16, but must be bf16 or e4m3"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(mg.MirgenError, match=message):
        ops.paged_attention(*case.arguments)
