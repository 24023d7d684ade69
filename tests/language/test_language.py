"""Each construct against an independent NumPy formula."""

import math

import numpy as np
import pytest
from support import assert_same, bf16, e4m3, f32, normal

import mirgen as mg
from mirgen.reference.error_bounds import APPROXIMATE, function_error

tokens, batch = mg.Dim("tokens"), mg.Dim("batch")
width = mg.Dim("width", static=True)


def operator_of(formulas, type, *dims):
    """One kernel with a result for each formula of x."""

    @mg.operator(x=mg.Tensor(type, *dims))
    def results(x):
        return {name: formula(x) for name, formula in formulas.items()}

    return results


def check_formulas(backend, formulas, type, x):
    """A formula is a pair, for mirgen and for NumPy, or one function for both."""
    pairs = {name: one if isinstance(one, tuple) else (one, one) for name, one in formulas.items()}
    ours = {name: pair[0] for name, pair in pairs.items()}
    results = backend.run(operator_of(ours, type, tokens, *x.shape[1:]), x)
    for (_, formula), result in zip(pairs.values(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = np.asarray(formula(x))
        # Comparisons come as bytes, and so does FP8 in CuPy.
        assert_same(result, expected.view(np.uint8) if result.dtype == np.uint8 else expected)


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.round(normal(*shape, dtype=f32) * 8) + f32(0)


def test_moves(backend):
    formulas = {
        "reverse": lambda x: x[:, ::-1, ::-1],
        "steps": lambda x: x[:, 1:, 22:2:-3],
        "entry": lambda x: x[:, -1, None, 1::2],
        "regroup": (
            lambda x: x.reshape(tokens, -1, 9)[..., 2:7],
            lambda x: x.reshape(5, 8, 9)[..., 2:7],
        ),
        "concat": (
            lambda x: mg.concat([x[..., 5:], x[..., :7]]),
            lambda x: np.concatenate([x[..., 5:], x[..., :7]], -1),
        ),
        "stack": (lambda x: mg.stack([x, -x], axis=1), lambda x: np.stack([x, -x], 1)),
        "outer": lambda x: x[:, :, :1] * x[:, :1],
    }
    check_formulas(backend, formulas, mg.f32, normal(5, 3, 24, dtype=f32))


@pytest.mark.parametrize("shape", [(3, 5, 7), (3, 4, 128), (2, 2, 40_001)])
def test_reductions(backend, shape):
    formulas = {
        "row": (mg.sum, lambda x: x.sum(-1, keepdims=True)),
        "column": (lambda x: mg.max(x, 1), lambda x: x.max(1, keepdims=True)),
        "centred": (lambda x: x - mg.mean(x), lambda x: x - x.sum(-1, keepdims=True) / shape[-1]),
        "both": (lambda x: mg.sum(mg.sum(x * x), 1), lambda x: (x * x).sum((1, 2), keepdims=True)),
        "positive": (lambda x: mg.sum(x > 0), lambda x: (x > 0).sum(-1, keepdims=True)),
    }
    check_formulas(backend, formulas, mg.f32, whole_numbers(*shape))


def test_float_arithmetic_is_as_written(backend):
    x = normal(3, 64, dtype=f32)
    x[0, :6] = np.nan, np.inf, -np.inf, 1e-42, 3e38, 7e4
    formulas = {
        "uncontracted": lambda x: x * x[:, ::-1] + x,
        "quotient": lambda x: 3 / x - x / 7,
        "cube": (lambda x: x**3, lambda x: x * x * x),
        "root": (mg.sqrt, np.sqrt),
        "clip": (lambda x: mg.clip(x, -0.5, 1), lambda x: np.clip(x, -0.5, 1)),
        "largest": (mg.max, lambda x: x.max(-1, keepdims=True)),
        "test": lambda x: ~(x < 0) & (x != 1) | (x <= -1),
        "where": (lambda x: mg.where(x >= 0, x, 0.25), lambda x: np.where(x >= 0, x, 0.25)),
        "half": (lambda x: x.to(mg.f16), lambda x: x.astype(np.float16)),
        "twice": (lambda x: x.to(mg.bf16) * 3, lambda x: x.astype(bf16).astype(f32) * 3),
        "fp8": (lambda x: x.to(mg.e4m3) * 1, lambda x: x.clip(-448, 448).astype(e4m3).astype(f32)),
        "byte": (
            lambda x: (x * 99).to(mg.u8),
            lambda x: np.nan_to_num(x * 99).clip(0, 255).astype(np.uint8),
        ),
    }
    check_formulas(backend, formulas, mg.f32, x)


def test_integers(backend):
    values = [0, 1, -1, 7, -7, 63, 64, 2**40 + 5, 2**63 - 1, -(2**63)]
    x = np.array([[(a, b) for a in values] for b in values])
    formulas = {
        "quotient": lambda x: x[..., 0] // x[..., 1],
        "remainder": lambda x: x[..., 0] % x[..., 1],
        "wrapping": lambda x: x[..., 0] * x[..., 1] - abs(x[..., 0]),
        "shifts": lambda x: (x[..., 0] << x[..., 1]) ^ (x[..., 0] >> x[..., 1]),
        "less": lambda x: x[..., 0] < x[..., 1],
        "narrow": (lambda x: x.to(mg.i32), lambda x: x.astype(np.int32)),
        "places": (
            lambda x: mg.arange(tokens)[:, None] * tokens + mg.arange(3),
            lambda x: np.arange(10)[:, None] * 10 + np.arange(3),
        ),
    }
    check_formulas(backend, formulas, mg.i64, x)


def test_gathers_read_zero_for_bad_ids(backend):
    @mg.operator(x=mg.Tensor(mg.f32, tokens, 6), ids=mg.Tensor(mg.i64, batch))
    def gathers(x, ids):
        return {"rows": (x + 1)[ids], "columns": x[:, ids], "last": x[tokens - 1]}

    x, ids = normal(4, 6, dtype=f32), np.array([3, -1, 5, 2**32, 0])
    rows, columns, last = backend.run(gathers, x, ids)
    assert_same(rows, np.vstack([x + 1, np.zeros(6, f32)])[[3, 4, 4, 4, 0]])
    assert_same(columns, np.hstack([x, np.zeros((4, 1), f32)])[:, [3, 6, 5, 6, 0]])
    assert_same(last, x[-1])


def test_run_time_dims_options_and_keyword_dims(backend):
    part = mg.Dim("part", static=True)

    @mg.operator(
        x=mg.Tensor(mg.f32, batch, tokens, width + part),
        shift=mg.Tensor(mg.f32, batch, 1, optional=True),
        negate=mg.Choice(False, True),
    )
    def tail(x, shift=None, negate=False):
        y = x[..., width:] if shift is None else x[..., width:] + shift[:, None]
        return -y if negate else y

    x, shift = normal(2, 3, 10, dtype=f32), normal(2, 1, dtype=f32)
    assert_same(backend.run(tail, x, part=4), x[..., 6:])
    assert_same(backend.run(tail, x, shift, True, width=3), -(x[..., 3:] + shift[:, None]))


def test_a_format_of_the_users(backend):
    format = mg.Format("sixes", mg.e2m1, 6, mg.f32)
    x = normal(3, 18, dtype=f32)
    (q,) = backend.run(operator_of({"q": lambda x: mg.quantize(x, format)}, mg.f32, tokens, 18), x)
    scales = abs(x).reshape(3, 3, 6).max(-1) / 6
    steps = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = abs(abs(x / scales.repeat(6, -1))[..., None] - steps).argmin(-1) + 8 * (x < 0)
    assert_same(q.scales, scales)
    assert_same(q.data, (codes[:, 0::2] + 16 * codes[:, 1::2]).astype(np.uint8))


def _logistic(x):
    return 1 / (1 + np.exp(-x))


EXACT = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rsqrt": lambda x: x**0 / np.sqrt(x),
    "sigmoid": _logistic,
    "silu": lambda x: x * _logistic(x),
    "gelu_erf": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * _logistic(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
}


@pytest.mark.parametrize("name", APPROXIMATE)
def test_approximate_functions_keep_their_stated_bounds(backend, name):
    rng = np.random.default_rng(0)
    every_bf16 = np.arange(2**16, dtype=np.uint16).view(bf16).astype(f32)
    dense = [rng.uniform(-reach, reach, 2**16).astype(f32) for reach in (0.5, 12, 105)]
    x = np.concatenate([every_bf16, *dense]).reshape(-1, 1024)
    (result,) = backend.run(operator_of({"y": getattr(mg, name)}, mg.f32, tokens, 1024), x)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.float64))
        finite = np.isfinite(exact.astype(f32))
        assert_same(result[~finite], exact.astype(f32)[~finite])
        wrong = finite & ~(abs(result - exact) <= function_error(name, x, exact))
    assert not wrong.any(), f"{name}({x[wrong][0]}) is {result[wrong][0]}, not {exact[wrong][0]}"


def launches(operator):
    return len(operator._launcher.listed_variants[0].plan.kernels)


@pytest.mark.parametrize(("size", "expected_launches"), [(4096, 1), (131_072, 2)])
def test_a_row_reverses_in_place(backend, size, expected_launches):
    @mg.operator(x=mg.Tensor(mg.f32, tokens, size, mutable=True))
    def reverse(x):
        x.store(x[:, ::-1])

    x = normal(3, size, dtype=f32)
    held = backend.put(x)
    reverse(held)
    assert_same(backend.get(held), x[:, ::-1])
    assert launches(reverse) == expected_launches


def test_loads_see_rows_as_they_were_before_the_call(backend):
    @mg.operator(
        x=mg.Tensor(mg.f32, tokens, 256, mutable=True), ids=mg.Tensor(mg.i32, tokens, mutable=True)
    )
    def permute(x, ids):
        x.store(x * 2, at=ids)
        ids.store(ids[ids])
        return x[0]

    x, ids = normal(301, 256, dtype=f32), np.random.default_rng(0).permutation(301).astype(np.int32)
    held = backend.put((x, ids))
    assert_same(backend.get(permute(*held)), x[0])
    assert_same(backend.get(held), (2 * x[np.argsort(ids)], ids[ids]))
    assert launches(permute) == 2


@mg.operator(x=mg.Tensor(mg.f32, tokens, width, mutable=True), step=mg.Scalar(mg.f32))
def advance(x, step):
    return mg.max(x.store(x + step))


def test_a_pipeline_step_sees_earlier_stores(backend):
    @mg.pipeline(x=mg.Tensor(mg.f32, tokens, 40, mutable=True))
    def twice(x):
        first = advance(x, 1.0)
        return {"first": first, "gain": advance(x, 2.0) - first, "now": x}

    x = whole_numbers(3, 40)
    first, gain, now = backend.run(twice, x)
    assert_same((first, now), (x.max(-1, keepdims=True) + 1, x + 3))
    assert (gain == 2).all()
    assert launches(twice) == 3


def test_an_operator_fuses_those_that_it_calls(backend):
    @mg.operator(x=mg.Tensor(mg.f32, tokens, 40, mutable=True))
    def fused(x):
        return advance(x, 1.0) - x

    x = whole_numbers(3, 40)
    assert_same(backend.run(fused, x), x.max(-1, keepdims=True) + 1 - x)
    assert launches(fused) == 1


def test_reductions_take_turns_once_shared_memory_runs_short(backend):
    @mg.operator(x=mg.Tensor(mg.f32, tokens, 1024), schedule=mg.Schedule(threads_per_row=1024))
    def reflect(x):
        for _ in range(40):
            x = mg.max(x) - x
        return x

    x = whole_numbers(2, 1024)
    assert_same(backend.run(reflect, x), x - x.min(-1, keepdims=True))


def test_repeated_rearrangements(backend):
    def shuffle(x, rows):
        for _ in range(12):
            x = x.reshape(rows, 3, -1)[:, ::-1].reshape(rows, -1, 20)[:, :, ::-1].reshape(rows, -1)
        return x

    formulas = {"y": (lambda x: shuffle(x, tokens), lambda x: shuffle(x, 2))}
    check_formulas(backend, formulas, mg.f32, normal(2, 840, dtype=f32))
