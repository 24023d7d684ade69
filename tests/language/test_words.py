"""Scans, lookups, einsums and the smaller words, against NumPy."""

import numpy as np
import pytest
from spec_support import assert_close, like, notes_of, operator, slots, tokens, variant_of
from support import assert_same, bf16, e4m3, f16, f32, normal

import mirgen as mg
from mirgen import ops

NAN, INF = np.nan, np.inf


def apply(backend, body, *arrays):
    tensors = {name: like(array) for name, array in zip("xyz", arrays, strict=False)}
    return backend.run(operator(body, **tensors), *arrays)


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, limits.max - 1], dtype)
    return np.random.default_rng(0).choice(edges, shape)


def test_rounding_keeps_floats_and_signs(backend):
    x = np.array([[-2.5, -0.4, 0.5, 1.5, 2.5, 1e30, -INF, NAN]], f32)
    words = {"near": mg.round, "down": mg.floor, "up": mg.ceil}
    result = apply(backend, lambda x: {name: word(x) for name, word in words.items()}, x)
    assert_same(result, (np.rint(x), np.floor(x), np.ceil(x)))


def test_min_passes_nan_and_keeps_the_ends_of_integers(backend):
    x = np.array([[3, -0.0, 0.0, 5], [1, NAN, -INF, 2], [4, 2, 9, 7]], f32)
    y = integers(np.int64, 3, 4)
    result = apply(backend, lambda x, y: {"x": mg.min(x), "y": mg.min(y, 1)}, x, y)
    assert_same(result, (np.array([[-0.0], [NAN], [2]], f32), y.min(-1, keepdims=True)))


def test_truth_values_stay_so_through_min(backend):
    x = np.array([[True, True], [True, False]])
    assert_same(apply(backend, lambda x: ~mg.min(x), x), np.array([[False], [True]]))


def test_argmax_takes_the_first_of_a_tie_and_ranks_nan_last(backend):
    x = np.array([[1, 7, 7, 2], [NAN, -INF, NAN, -INF], [NAN] * 4, [-0.0, 0.0, -1, NAN]], f32)
    assert [*apply(backend, mg.argmax, x)[:, 0]] == [1, 1, 0, 0]


@pytest.mark.parametrize("dtype", [np.int64, np.uint32, np.int8])
def test_argmax_and_top_k_rank_all_integers(backend, dtype):
    def body(x):
        values, places = mg.top_k(x, 5)
        return {"first": mg.argmax(x, 1), "values": values, "places": places}

    x = integers(dtype, 4, 3, 9)
    order = np.argsort(~x, -1, kind="stable")[..., :5]
    expected = x.argmax(1, keepdims=True), np.take_along_axis(x, order, -1), order
    assert_same(apply(backend, body, x), expected)


@pytest.mark.sanitize
@pytest.mark.parametrize(("length", "k"), [(128, 8), (256, 256), (3001, 1), (20_000, 50)])
def test_top_k_is_a_stable_sort_cut_short(backend, length, k):
    x = normal(5, length)
    x[1], x[2, ::3], x[3], x[4] = 1, NAN, np.sort(x[3]), NAN
    names = ("values", "places")
    values, places = apply(backend, lambda x: dict(zip(names, mg.top_k(x, k), strict=True)), x)
    assert_same(places, np.argsort(-x.astype(f32), -1, kind="stable")[:, :k])
    assert_same(values, np.take_along_axis(x, places, -1))


def test_top_50_of_a_vocabulary_is_one_small_kernel():
    top = operator(lambda x: mg.top_k(x, 50)[0], x=mg.Tensor(mg.bf16, tokens, 151_936))
    [kernel] = variant_of(top).plan.kernels
    assert kernel.source.count("\n") < 300


@pytest.mark.sanitize
@pytest.mark.parametrize("length", [7, 33, 40_000])
def test_cumsum_of_floats_and_of_counts(backend, length):
    x = normal(3, 2, length, dtype=f32)
    x[0, 0, -2] = INF
    sums, counts = apply(backend, lambda x: {"sums": mg.cumsum(x), "n": mg.cumsum(x > 0)}, x)
    assert_close(sums, x.astype(np.float64).cumsum(-1))
    assert_same(counts, (x > 0).cumsum(-1))


def test_a_nucleus_is_top_k_and_a_running_sum(backend):
    def body(x):
        p = mg.exp(x - mg.max(x))
        return mg.sum(mg.cumsum(mg.top_k(p / mg.sum(p), 64)[0]) < 0.5)

    x = 3 * normal(4, 500, dtype=f32)
    p = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    expected = (np.sort(p)[:, ::-1].cumsum(-1) < 0.5).sum(-1, keepdims=True)
    assert_same(apply(backend, body, x), expected)


@pytest.mark.parametrize(("axis", "shape"), [(-1, (5, 3, 4)), (1, (5, 2, 1)), (0, (5, 1, 8))])
def test_take_along_reads_zero_out_of_range(backend, axis, shape):
    x, ids = normal(5, 3, 8), np.random.default_rng(0).integers(-2, 10, shape)
    fits = (ids >= 0) & (ids < x.shape[axis])
    expected = np.where(fits, np.take_along_axis(x, ids * fits, axis), bf16(0))
    assert_same(apply(backend, lambda x, ids: mg.take_along(x, ids, axis), x, ids), expected)


@pytest.mark.parametrize("format", [None, mg.nvfp4])
def test_ids_index_neighbouring_axes_together(backend, format):
    table = normal(6, 4, 32, dtype=bf16 if format else f32)
    first, second = np.array([[0], [5], [6]]), np.array([[3, -1], [0, 2], [1, 1]])
    given = ops.quantize(table, format, 0.01) if format else table
    table = ops.dequantize(given, mg.f32) if format else table
    declared = mg.Tensor(format or mg.f32, slots, 4, 32)
    pick = operator(lambda t, a, b: t[a, b], t=declared, a=like(first), b=like(second))
    expected = np.where(((first < 6) & (second >= 0))[..., None], table[first % 6, second], 0)
    assert_same(backend.run(pick, given, first, second), expected)


@pytest.mark.parametrize("axes", [(0, 2, 1), (1, 0, 2), (), (-1, 0, 1)])
def test_transpose(backend, axes):
    x = normal(3, 4, 16)
    assert np.array_equal(apply(backend, lambda x: x.transpose(*axes), x), x.transpose(*axes))


@pytest.mark.parametrize(
    ("source", "target"), [(f32, mg.i32), (np.uint32, mg.f32), (bf16, mg.f16), (e4m3, mg.i8)]
)
def test_view_keeps_every_bit(backend, source, target):
    size = 64 * np.dtype(source).itemsize
    x = np.random.default_rng(0).integers(256, size=(4, size), dtype=np.uint8).view(source)
    assert apply(backend, lambda x: x.view(target), x).tobytes() == x.tobytes()


def test_i8_is_signed_and_saturates(backend):
    x, y = np.array([[-128, -1, 0, 127]], np.int8), np.array([[-300, -1.9, NAN, 300]], f32)
    result = apply(
        backend, lambda x, y: {"a": x * 2, "b": (x + 1).to(mg.i8), "c": y.to(mg.i8)}, x, y
    )
    assert_same(result, (x * np.int64(2), x + np.int8(1), x))


def test_uniform_is_even_uncorrelated_and_the_same_everywhere(backend):
    seeds = np.array([[0], [1], [-1], [2**40]])
    u = apply(backend, lambda seed: mg.uniform(seed, mg.arange(4096)), seeds)
    # SplitMix64's first output from a state of 0 is the state that a seed of 0 starts from.
    state = 0xE220A8397B1DCDAF
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> shift) * factor % 2**64
    assert u[0, 0] == f32(state / 2**64)
    assert 0 < u.min() <= u.max() < 1
    assert abs(np.sort(u.ravel()) - np.linspace(0, 1, u.size)).max() < 0.015
    assert abs(np.corrcoef([*u[:, 1:], u[0, :-1]]) - np.eye(5)).max() < 0.06


@pytest.mark.parametrize(
    ("formula", "first", "second"),
    [
        ("td,tjd->tj", (64,), (5, 64)),
        ("tj,tjd->td", (5,), (5, 64)),
        ("tab,tcab->ct", (3, 8), (2, 3, 8)),
        ("tab,tba->t", (3, 8), (8, 3)),
        ("ta,tb->tba", (3,), (8,)),
        ("tab,tcd->ta", (3, 4), (2, 1)),
        ("ta, tb -> ab", (3,), (16,)),
        ("thd,thd->th", (1, 8), (4, 8)),
    ],
)
def test_einsum(backend, formula, first, second):
    a, b = normal(70, *first, dtype=f16), normal(70, *second, dtype=f32, seed=1)
    actual = apply(backend, lambda a, b: mg.einsum(formula, a, b), a, b)
    assert_close(actual, np.einsum(formula, a.astype(np.float64), b.astype(np.float64)))


def test_an_einsum_with_a_weight_is_a_matrix_product_or_says_that_it_is_slow():
    def product(dtype):
        tensors = {"x": mg.Tensor(dtype, tokens, 512), "w": mg.Tensor(dtype, 256, 512)}
        return operator(lambda x, w: mg.einsum("tk,nk->tn", x, w), **tensors)

    assert "mma" in variant_of(product(mg.bf16)).plan.kernels[-1].source
    assert "without tensor cores" in notes_of(product(mg.f32))[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: mg.top_k(x, 9), "k must be an int from 1 to 8"),
        (lambda x: mg.top_k(x, tokens), "known at compile time"),
        (lambda x: mg.cumsum(x.transpose()), "tokens, which is not static"),
        (lambda x: mg.take_along(x, mg.arange(2)), "as many axes"),
        (lambda x: mg.take_along(x, x), "ids must be integers"),
        (lambda x: mg.uniform(x, 0), "two integers"),
        (lambda x: x.view(mg.bf16), "another width"),
        (lambda x: x.view(-1, 4), "see .reshape"),
        (lambda x: (x > 0).view(mg.u8), "no bits to view"),
        (lambda x: x.transpose(0, 0), "each axis of"),
        (lambda x: mg.einsum("ta,ta", x, x), "a formula such as"),
        (lambda x: mg.einsum("...a,...a->...", x, x), "a letter for each axis"),
        (lambda x: mg.einsum("aa,ta->t", x, x), "names an axis twice"),
        (lambda x: mg.einsum("t,ta->t", x, x), "does not name the axes"),
        (lambda x: mg.einsum("ta,at->t", x, x), "differs between"),
        (lambda x: mg.einsum("ta,ta->z", x, x), "which neither operand has"),
        (lambda x: x.store(x, unique=True), "needs at="),
        (lambda x: mg.min(x, x), "mg.minimum"),
    ],
)
def test_misuse_is_refused_with_its_line(body, message):
    with pytest.raises(
        mg.MirgenError, match=f"test_words.py:{body.__code__.co_firstlineno}: .*{message}"
    ):
        _ = variant_of(operator(body, x=mg.Tensor(mg.f32, tokens, 8, mutable=True))).program
