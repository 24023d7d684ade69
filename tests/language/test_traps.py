"""What Python and NumPy have taught people gives the same value here, or a refusal."""

import copy
import operator
import pickle
import types
import warnings

import numpy as np
import pytest
from support import assert_same, f32, normal

import mirgen as mg

tokens, other, width = mg.Dim("tokens"), mg.Dim("other"), mg.Dim("width", static=True)
rows = mg.Tensor(mg.f32, tokens, width)
masks = mg.Tensor(mg.bool, tokens, width)
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


@mg.operator(x=rows, y=mg.Tensor(mg.f32, other))
def compare_sizes(x, y):
    pairs = [(tokens, 2), (2, x.shape[0]), (tokens, other), (tokens + 1, 3.0)]
    pairs += [(tokens, np.int64(2))]
    return mg.stack([mg.where(one(*pair), x, 0) for one in COMPARISONS for pair in pairs])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_comparing_a_run_time_dim_gives_the_value(backend, count):
    pairs = [(count, 2), (2, count), (count, 3), (count + 1, 3.0), (count, 2)]
    result = backend.run(compare_sizes, np.ones((count, 1), f32), np.ones(3, f32))
    assert result[0, 0].tolist() == [one(*pair) for one in COMPARISONS for pair in pairs]


def branching_on(test):
    @mg.operator(x=rows, y=mg.Tensor(mg.f32, other, width), bias=mg.Tensor(mg.f32, width))
    def branch(x, y, bias):
        return x * (2 if test(x, y, bias) else 3)

    return branch(np.ones((1, 4), f32), np.ones((1, 4), f32), np.ones(4, f32))[0, 0] == 2


@pytest.mark.parametrize(
    "test",
    [
        lambda x, y, bias: x.shape[0] == 1,
        lambda x, y, bias: tokens != 1,
        lambda x, y, bias: tokens in (1, 2),
        lambda x, y, bias: tokens == other,
        lambda x, y, bias: x.shape != (1, 4),
        lambda x, y, bias: x.shape[:1] == (1,),
        lambda x, y, bias: list(x.shape) == [1, 4],
        lambda x, y, bias: min(tokens, 4),
    ],
)
def test_python_cannot_branch_on_a_run_time_dim(test):
    with pytest.raises(mg.MirgenError, match=r"test_traps.py:\d+: .*Python cannot branch on it"):
        branching_on(test)


@pytest.mark.parametrize(
    ("test", "holds"),
    [
        (lambda x, y, bias: x.shape == (tokens, width), True),
        (lambda x, y, bias: x.shape[0] == tokens, True),
        (lambda x, y, bias: x.shape != (x * 2).shape, False),
        (lambda x, y, bias: x.shape == bias.shape, False),
        (lambda x, y, bias: x.shape == y.shape, False),
        (lambda x, y, bias: x.shape == (1, 5), False),
        (lambda x, y, bias: x.shape == y[:, :2].shape, False),
        (lambda x, y, bias: x.shape[0] == -1, False),
        (lambda x, y, bias: width == 4.0, True),
        (lambda x, y, bias: width > 4, False),
    ],
)
def test_a_comparison_that_holds_for_every_call_is_a_bool(test, holds):
    assert branching_on(test) == holds


def kept_by(xp, a, b, ids):
    """Every way in which NumPy makes bools of bools."""
    top = mg.max(a) if xp is mg else a.max(-1, keepdims=True)
    return [
        *(a, top, xp.maximum(a, b), xp.minimum(a, b), xp.clip(a, b, None), abs(a), a * b),
        *(a & top, top | b, top ^ b, ~top, xp.where(b, a, top), xp.where(b, top, False)),
        *(top[:, ::-1], (a * b)[:, ids], xp.concat([top, b], -1), xp.stack([a * a, b], -1)[..., 0]),
    ]


@pytest.mark.parametrize("source", ["comparisons", "masks"])
def test_truth_values_stay_so_wherever_numpy_keeps_them(backend, source):
    @mg.operator(x=rows, a=masks, b=masks)
    def inverted(x, a, b):
        pair = (a, b) if source == "masks" else (x > 1, x < 0)
        return {f"r{i}": ~one for i, one in enumerate(kept_by(mg, *pair, 3 - mg.arange(4)))}

    x = normal(9, 4, dtype=f32)
    results = backend.run(inverted, x, x > 1, x < 0)
    for result, kept in zip(results, kept_by(np, x > 1, x < 0, [3, 2, 1, 0]), strict=True):
        assert result.tolist() == (~kept).tolist()
        assert (result.dtype == bool) == (source == "masks")


def test_released_results_keep_their_types():
    @mg.operator(x=rows)
    def flags(x):
        any_one = mg.max(x > 0)
        return {"a": x > 0, "b": any_one, "c": (x > 0) + (x > -1), "d": ~any_one.to(mg.i64)}

    results = flags(np.ones((1, 2), f32))
    assert [one.dtype for one in results] == [np.uint8, np.int64, np.int64, np.int64]
    assert [one[0, 0] for one in results] == [1, 1, 2, -2]


def test_a_sum_of_truth_values_is_not_inverted():
    @mg.operator(x=rows)
    def neither(x):
        return ~((x > 0) + (x < -1))[:, ::-1]

    with pytest.raises(mg.MirgenError, match=r"\+ counts truth values"):
        neither(np.ones((1, 2), f32))


@mg.operator(x=rows)
def positive(x):
    return x > 0


@mg.operator(keep=masks, x=rows)
def masked(keep, x):
    return mg.where(keep, x, 0)


@mg.operator(bytes=mg.Tensor(mg.u8, tokens, width))
def complement(bytes):
    return ~bytes


def test_truth_values_pass_between_the_steps_of_a_pipeline(backend):
    @mg.pipeline(x=rows)
    def steps(x):
        flags = positive(x)
        return {"a": masked(flags, x), "b": masked(~flags, x), "c": complement(flags)}

    x = normal(3, 8, dtype=f32)
    expected = (np.where(x > 0, x, 0), np.where(x > 0, 0, x), ~(x > 0).astype(np.int64))
    assert_same(tuple(backend.run(steps, x)), expected)


@pytest.mark.backends("reference", "emulator", "torch_emulator", "cupy", "torch")
def test_bool_tensors_are_read_converted_and_stored(backend):
    @mg.operator(x=rows, a=masks, seen=mg.Tensor(mg.bool, tokens, width, mutable=True))
    def update(x, a, seen):
        seen.store(seen & a)
        return {"nonzero": x.to(mg.bool), "total": mg.sum(a), "scaled": a * x}

    x = np.array([[0, -0.0, 0.25, np.nan]], f32)
    # Any byte but 0 is true, as in NumPy.
    a = np.array([[0, 2, 1, 0]], np.uint8).view(bool)
    seen = backend.put(np.array([[True, True, False, True]]))
    result = backend.get(update(backend.put(x), backend.put(a), seen))
    assert_same(tuple(result), (np.array([[False, False, True, True]]), np.array([[2]]), a * x))
    assert backend.get(seen).view(np.uint8).tolist() == [[0, 1, 0, 0]]


GOLDEN = 0x9E3779B97F4A7C15


def test_a_constant_may_use_all_64_bits_where_its_sign_cannot_matter(backend):
    def mix(a, k):
        return ((a * k + k) ^ k) & (k - a) | (a & k)

    @mg.operator(a=mg.Tensor(mg.i64, tokens, width))
    def hashed(a):
        return {"bits": mix(a, GOLDEN), "real": a.to(mg.f32) / GOLDEN}

    a = np.array([[1, 3, -5, 2**40]])
    result = backend.run(hashed, a)
    assert_same(result.bits.view(np.uint64), mix(a.view(np.uint64), np.uint64(GOLDEN)))
    assert_same(result.real, a.astype(f32) / f32(GOLDEN))


@pytest.mark.parametrize(
    "formula",
    [
        *(lambda a, one=one: one(a, GOLDEN) for one in (operator.lt, operator.mod, mg.minimum)),
        lambda a: GOLDEN >> a,
        lambda a: a / GOLDEN,
        lambda a: a * 2**64,
    ],
)
def test_elsewhere_it_is_refused(formula):
    refused = mg.operator(a=mg.Tensor(mg.i64, tokens))(lambda_named(formula))
    with pytest.raises(mg.MirgenError, match="does not fit in i64"):
        refused(np.array([1]))


def lambda_named(formula):
    def named(a):
        return formula(a)

    return named


GAIN = 2.0
SETTINGS = types.SimpleNamespace(gain=2.0, unused=1)
TABLE = {"gains": [2.0]}


def from_global():
    return GAIN


@pytest.mark.parametrize(
    ("read", "change", "name"),
    [
        (lambda: GAIN, lambda patch: patch.setitem(globals(), "GAIN", 5.0), "GAIN"),
        (lambda: from_global(), lambda patch: patch.setitem(globals(), "GAIN", 5.0), "GAIN"),  # noqa: PLW0108
        (lambda: SETTINGS.gain, lambda patch: patch.setattr(SETTINGS, "gain", 5), "SETTINGS.gain"),
        (lambda: TABLE["gains"][0], lambda patch: patch.setitem(TABLE, "gains", [5]), "TABLE"),
    ],
)
def test_a_changed_global_is_named(monkeypatch, read, change, name):
    traces = []

    @mg.operator(x=rows)
    def amplify(x):
        traces.append(1)
        return x * read()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        amplify(np.ones((1, 2), f32))
        monkeypatch.setattr(SETTINGS, "unused", 2)
        amplify(np.ones((1, 3), f32))
    change(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f" {name} has changed since amplify first ran"):
        amplify(np.ones((1, 4), f32))


def halves(x):
    return {"left": x[:, : width // 2], "right": x[:, width // 2 :] > 0}


def made_by_a_factory():
    @mg.operator(x=rows)
    def local(x):
        return halves(x)

    return local


held_by_another_name = made_by_a_factory()


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("own", [held_by_another_name, mg.operator(x=rows)(halves)])
def test_operators_and_their_results_pickle_and_copy(backend, own, clone):
    x = normal(3, 4, dtype=f32)
    expected = (x[:, :2], (x[:, 2:] > 0).astype(np.uint8))
    for _ in range(3):
        backend.run(own, x)
    results = clone(backend.run(clone(own), x))
    assert_same((results.left, results.right), expected)
    assert clone(mg.bool) is mg.bool


def test_a_star_import_leaves_pythons_bool():
    names = {}
    exec("from mirgen import *", names)
    assert "bool" not in names
