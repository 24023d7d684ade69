"""`grouped_matmul`, `paired_grouped_matmul` and `quantize_grouped`, against float64."""

import formulas
import numpy as np
import pytest
from product_support import (
    K,
    N,
    arranged,
    assert_product,
    each_schedule,
    everywhere,
    grouped_product,
    live_groups,
    on_gpu,
    random_weight,
    scattered_groups,
    tiled,
    without_global_scale,
)
from support import assert_same, bf16, f16, f32, normal, shifted, spaced

import mirgen as mg
from mirgen import ops
from mirgen.specs.products import grouped_matmul, paired_grouped_matmul

pytestmark = everywhere

MATRICES = 4
GROUPS, CAPACITY = scattered_groups([3, 0, 130, 1, 0, 33], MATRICES)
A, BANK = normal(CAPACITY, K), random_weight("mxfp4", MATRICES, N, K)
ALPHAS = np.array([0.5, 1.25, -2, 3], f32)


def check(backend, a, groups, **options):
    y = backend.run(ops.grouped_matmul, a, BANK, None, *groups, **options)
    assert_product(y, grouped_product(a, BANK, *groups, **options)[0])


def scale_offsets_of(rows):
    padded = -(-rows // 128) * 128
    return (np.cumsum(padded) - padded).astype(rows.dtype)


def quantize_groups(x, factors, groups, max_rows=None, scale_offsets=None, fill=0):
    """The result in the grouped layout, and the same values in the linear one."""
    (capacity, length), count = x.shape, len(groups[0])
    row_bytes = -(-length // 64) * 4
    if scale_offsets is None:
        pitch = -(-max_rows // 128) * 128
        starts, size = np.arange(count) * pitch, count * pitch
    else:
        starts, size = scale_offsets.tolist(), (capacity + 127 * count) // 128 * 128
    data = np.full((capacity, length // 2), fill, np.uint8)
    tiles = np.full(size * row_bytes, fill, np.uint8)
    linear = np.zeros((capacity, length // 16), np.uint8)
    for number, matrix, own in live_groups(*groups, capacity, len(factors), max_rows):
        q = formulas.quantize(x[own], mg.nvfp4, factors[matrix, None])
        data[own], linear[own], own_tiles = q.data, q.scales, formulas.tile(q.scales)
        tiles[starts[number] * row_bytes :][: own_tiles.size] = own_tiles
    grouped = mg.QuantizedTensor(mg.nvfp4, data, tiles, layout="grouped")
    return grouped, mg.QuantizedTensor(mg.nvfp4, data, linear)


ARRANGEMENTS = pytest.mark.parametrize(
    "arrangement",
    [{"max_rows": 130}, {"max_rows": 20}, {"scale_offsets": scale_offsets_of(GROUPS[1])}],
    ids=["max_rows", "cut", "scale_offsets"],
)


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4_packed", "bf16"])
def test_every_schedule(backend, kind):
    bank = random_weight(kind, MATRICES, N, K)
    for y in each_schedule(backend, grouped_matmul, A, arranged(kind, bank), None, *GROUPS):
        assert_product(y, grouped_product(A, bank, *GROUPS)[0])


@pytest.mark.parametrize(("kind", "dtype"), [("bf16", bf16), ("mxfp8", f16), ("nvfp4", f16)])
def test_alphas_go_by_matrix(backend, kind, dtype):
    a, bank = A.astype(dtype), random_weight(kind, MATRICES, N, K)
    bank = without_global_scale(bank) if kind == "nvfp4" else bank
    exact, matrix = grouped_product(a, bank, *GROUPS)
    y = backend.run(ops.grouped_matmul, a, bank, ALPHAS, *GROUPS)
    assert_product(y, exact * ALPHAS[matrix, None], dtype)


@pytest.mark.parametrize(
    "counts",
    [[], [0, 0], [1], [8, 8, 9], [128, 129, 127], [0] * 200 + [5], [1, 0, 0, 0, 2] * 60],
    ids=["none", "empty", "one", "small", "large", "last_of_201", "300"],
)
def test_group_sizes(backend, counts):
    groups, capacity = scattered_groups(np.array(counts, int), MATRICES)
    check(backend, normal(capacity, K), groups)


def test_no_rows(backend):
    check(backend, normal(0, K), GROUPS)


@pytest.mark.parametrize("dtype", [np.uint32, np.int64])
def test_the_other_id_types(backend, dtype):
    indices, rows, offsets = GROUPS
    check(backend, A, (indices.astype(dtype), rows, offsets.astype(dtype)))
    check(backend, A, (indices, rows.astype(dtype).repeat(2)[::2], offsets))


@pytest.mark.parametrize("max_rows", [0, 1, 32, 10**6])
def test_max_rows_cuts_each_group(backend, max_rows):
    check(backend, A, GROUPS, max_rows=max_rows)


def wild_groups(dtype):
    """Only the first and last have rows. Several would, if they were cut to 32 bits."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    bad = [one for one in (-1, low, high, 2**31, 2**32, 1 - 2**32) if one and low <= one <= high]
    groups = [(1, 5, 0), *((index, 5, 10) for index in [MATRICES, *bad])]
    groups += [(0, count, offset) for count in (5, high) for offset in [CAPACITY, *bad]]
    groups += [(0, count, 20) for count in bad if count < 0]
    return tuple(np.array([*groups, (2, high, CAPACITY - 9)], dtype).T.copy())


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_wild_metadata(backend, dtype):
    check(backend, A, wild_groups(dtype))


def test_overlapping_groups_stay_inside_the_arrays(backend):
    groups = (np.full(9, one, np.int32) for one in (1, CAPACITY, 0))
    room = backend.put(np.full((CAPACITY + 2, N), 7, bf16))
    ops.grouped_matmul(*backend.put((A, BANK, None, *groups)), out=room[1:-1])
    assert (backend.get(room)[[0, -1]] == 7).all()


def test_rows_in_no_group_are_neither_used_nor_stored(backend):
    exact, matrix = grouped_product(A, BANK, *GROUPS)
    a = np.where(matrix[:, None] < 0, bf16("nan"), A)
    y = backend.run(ops.grouped_matmul, a, BANK, None, *GROUPS, out=np.full(exact.shape, 7, bf16))
    assert (y[matrix < 0] == 7).all()
    assert_product(y[matrix >= 0], exact[matrix >= 0])


def test_views_and_tiled_scales(backend):
    larger = random_weight("mxfp4", 2 * MATRICES, 2 * N, K + 32)
    for a, bank in [(spaced(A), larger[::2, 1::2, 32:]), (A, tiled(BANK)), (shifted(A), BANK)]:
        y = backend.run(ops.grouped_matmul, a, bank, None, *GROUPS)
        assert_product(y, grouped_product(a, bank, *GROUPS)[0])


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4_packed"])
def test_every_other_matrix_of_a_bank(backend, kind):
    bank = random_weight(kind, 2 * MATRICES, N, K)
    y = backend.run(ops.grouped_matmul, A, arranged(kind, bank)[1::2], None, *GROUPS)
    assert_product(y, grouped_product(A, bank[1::2], *GROUPS)[0])


def test_the_leading_axes_of_a_bank_count_its_matrices(backend):
    parts = (part.reshape(2, 2, N, -1) for part in (BANK.data, BANK.scales))
    y = backend.run(ops.grouped_matmul, A, mg.QuantizedTensor(mg.mxfp4, *parts), None, *GROUPS)
    assert_product(y, grouped_product(A, BANK, *GROUPS)[0])
    groups = (GROUPS[0] % 2, *GROUPS[1:])
    y = backend.run(ops.grouped_matmul, A, BANK[3], None, *groups)
    assert_product(y, grouped_product(A, BANK[3:], *groups)[0])


@ARRANGEMENTS
@pytest.mark.parametrize("length", [64, K])
def test_quantizing_groups_byte_for_byte(backend, arrangement, length):
    x, factors = normal(CAPACITY, length), abs(ALPHAS) / 100
    x[GROUPS[2] + GROUPS[1]] = np.nan
    q = backend.run(ops.quantize_grouped, x, factors, *GROUPS, **arrangement)
    assert q.global_scale is None
    assert_same(q, quantize_groups(x, factors, GROUPS, **arrangement)[0])
    kept = quantize_groups(x, factors, GROUPS, **arrangement, fill=0x7F)[0]
    parts = (np.full_like(part, 0x7F) for part in (kept.data, kept.scales))
    out = mg.QuantizedTensor(mg.nvfp4, *parts, layout="grouped")
    q = backend.run(ops.quantize_grouped, x, factors, *GROUPS, **arrangement, out=out)
    assert_same(q, kept)


def test_where_a_scale_of_the_third_group_goes(backend):
    x = np.zeros((133, 64), bf16)
    x[3 + 129, 0] = 12
    groups = np.array([[0, 0, 0], [3, 0, 130], [0, 3, 3]], np.int32)
    starts = np.array([0, 128, 128], np.int32)
    q = backend.run(ops.quantize_grouped, x, np.ones(1, f32), *groups, scale_offsets=starts)
    assert np.flatnonzero(q.scales == 0x40).tolist() == [1040]


def test_wild_scale_offsets_store_no_scales(backend):
    starts = np.array([-256, 0, 2**40, 2**63 - 128, 0, -(2**63)])
    q = backend.run(ops.quantize_grouped, A, abs(ALPHAS), *GROUPS, scale_offsets=starts)
    assert not q.scales.any()


@ARRANGEMENTS
def test_a_in_the_grouped_layout(backend, arrangement):
    a, linear = quantize_groups(A, np.full(MATRICES, 0.01, f32), GROUPS, **arrangement, fill=0x7F)
    y = backend.run(ops.grouped_matmul, a, BANK, ALPHAS, *GROUPS, **arrangement)
    exact, matrix = grouped_product(linear, BANK, *GROUPS, arrangement.get("max_rows"))
    assert_product(y, exact * ALPHAS[matrix, None])


def nvfp4_side(seed):
    """One side's arguments, and its product."""
    x, alphas = normal(CAPACITY, K, seed=seed), np.roll(ALPHAS, seed)
    a, linear = quantize_groups(x, np.ones(MATRICES, f32), GROUPS, max_rows=130)
    bank = without_global_scale(random_weight("nvfp4", MATRICES, N, K, seed=seed))
    exact, matrix = grouped_product(linear, bank, *GROUPS)
    return (a, bank, alphas), exact * alphas[matrix, None]


def test_every_schedule_of_the_paired_product(backend):
    (left, exact_left), (right, exact_right) = nvfp4_side(1), nvfp4_side(2)
    arguments = (*left, *right, *GROUPS)
    for y in each_schedule(backend, paired_grouped_matmul, *arguments, max_rows=130):
        assert_product(y.left, exact_left)
        assert_product(y.right, exact_right)


def test_a_pair_of_different_formats(backend):
    other, bank = normal(CAPACITY, K, seed=1), random_weight("nvfp4", MATRICES, N, K)
    y = backend.run(ops.paired_grouped_matmul, A, BANK, None, other, mg.pack(bank), None, *GROUPS)
    assert_product(y.left, grouped_product(A, BANK, *GROUPS)[0])
    assert_product(y.right, grouped_product(other, bank, *GROUPS)[0])


@on_gpu
def test_a_replay_sees_new_routing(backend):
    a, bank, groups = backend.put((A, BANK, GROUPS))
    stream = backend.new_stream()
    stream.begin_capture()
    y = ops.grouped_matmul(a, bank, None, *groups, stream=stream)
    graph = stream.end_capture()
    for seed, counts in enumerate([[27] * 6, [0, 0, 0, 0, 160, 0], [0] * 6]):
        routing = scattered_groups(counts, MATRICES, seed=seed)[0]
        for target, values in zip(groups, routing, strict=True):
            backend.overwrite(target, values)
        graph.launch(stream)
        assert_product(backend.get(y), grouped_product(A, BANK, *routing)[0])


@on_gpu
def test_a_bank_past_4_gib(backend):
    cupy, count = backend.cupy, 2**32 // BANK.data[0].size + 1 + MATRICES
    if cupy.cuda.runtime.memGetInfo()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of GPU memory")
    parts = [cupy.zeros((count, *one.shape[1:]), np.uint8) for one in (BANK.data, BANK.scales)]
    for part, values in zip(parts, (BANK.data, BANK.scales), strict=True):
        backend.overwrite(part[-MATRICES:], values)
    bank = mg.QuantizedTensor(mg.mxfp4, *parts)
    a, groups = backend.put((A, (GROUPS[0] + count - MATRICES, *GROUPS[1:])))
    for weights in (bank, mg.pack(bank)):
        for rows in (CAPACITY, 4):
            y = backend.get(ops.grouped_matmul(a[:rows], weights, None, *groups))
            assert_product(y, grouped_product(A[:rows], BANK, *GROUPS)[0])
