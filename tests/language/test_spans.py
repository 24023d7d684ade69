"""Reductions over spans and run-time axes, and the single pass that serves a softmax."""

import numpy as np
import pytest
from spec_support import (
    assert_agrees,
    assert_close,
    kernels_of,
    like,
    notes_of,
    operator,
    slots,
    tokens,
    variant_of,
    width,
)
from support import assert_same, bf16, f32, normal

import mirgen as mg
from mirgen import ops

WORDS = {"total": mg.sum, "mean": mg.mean, "high": mg.max, "low": mg.min, "best": mg.argmax}
OVER_NOTHING = (0, np.nan, -np.inf, np.inf, -1)


def every_reduction(x, axis=-1):
    return {name: word(x, axis) for name, word in WORDS.items()}


def expected_of(x, first=0):
    """Along the first axis."""
    if not len(x):
        return [np.full(x.shape[1:], one) for one in OVER_NOTHING]
    wide = x.astype(np.float64)
    return [wide.sum(0), wide.mean(0), wide.max(0), wide.min(0), first + wide.argmax(0)]


@pytest.mark.sanitize
@pytest.mark.parametrize("most", [40, width], ids=["in_the_row", "in_pieces"])
def test_reductions_over_a_span(backend, most):
    def body(x, start, stop):
        return every_reduction(mg.take_along(x, mg.span(stop, start=start, at_most=most)))

    x = normal(6, 40 if most == 40 else 9000)
    start, stop = np.array([[0, -7, 30, 5, 2**40, 39], [2**40, 17, 30, 2, 2**41, 5000]])
    x[1, 17:] = x[5, :39] = np.nan
    reduce = operator(body, x=like(x, tokens, width), start=like(start), stop=like(stop))
    actual = backend.run(reduce, x, start, stop)
    for row, (first, end) in enumerate(zip(start.clip(0), stop, strict=True)):
        for own, expected in zip(actual, expected_of(x[row, first:end], first), strict=True):
            assert_close(own[row, 0], expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [1, 13, 520])
def test_reductions_over_the_rows_of_a_call(backend, columns):
    reduce = operator(lambda x: every_reduction(x, 0), x=mg.Tensor(mg.bf16, tokens, columns))
    for x in (normal(rows, columns) for rows in (0, 1, 333)):
        for own, expected in zip(backend.run(reduce, x), expected_of(x), strict=True):
            assert_close(own[0], expected)


def test_a_softmax_over_a_run_time_last_axis(backend):
    def body(x):
        p = mg.exp(x - mg.max(x))
        return p / mg.sum(p)

    x = 4 * normal(2, 4500, dtype=f32)
    x[1, :4200] = -np.inf
    p = np.exp(x.astype(np.float64))
    actual = backend.run(operator(body, x=like(x, tokens, width)), x)
    assert_close(actual, p / p.sum(-1, keepdims=True))


def test_each_head_may_have_its_own_bounds_wherever_it_is_moved(backend):
    def body(table, lengths):
        j = mg.span(lengths, at_most=slots)
        return mg.sum(table[j].transpose(0, 2, 3, 1) * 2, axis=1)[:, 0]

    table, lengths = normal(400, 8, dtype=f32), np.array([[3, 400, 0], [150, 1, 77]])
    prefixes = np.concatenate([np.zeros((1, 8)), 2 * table.astype(np.float64).cumsum(0)])
    sums = operator(body, table=like(table, slots), lengths=like(lengths))
    assert_close(backend.run(sums, table, lengths), prefixes[lengths].transpose(0, 2, 1))


def test_a_span_within_a_span(backend):
    def body(lengths):
        outer = mg.span(lengths, at_most=200)
        return mg.sum(mg.sum(mg.span(outer, at_most=200))[..., 0])[:, 0]

    lengths = np.array([0, 5, 150])
    expected = np.array([sum(n * (n - 1) // 2 for n in range(one)) for one in lengths])
    assert_same(backend.run(operator(body, lengths=like(lengths)), lengths), expected)


def test_none_of_no_truth_values_is_true_and_all_are(backend):
    def body(lengths):
        is_odd = (mg.span(lengths, at_most=99) % 2).to(mg.bool)
        return {"some": mg.max(is_odd), "every": mg.min(is_odd)}

    lengths = np.array([0, 1, 2])
    some, every = backend.run(operator(body, lengths=like(lengths)), lengths)
    assert_same((some[:, 0], every[:, 0]), (lengths > 1, lengths < 1))


@pytest.mark.parametrize("hidden", [200, np.inf, np.nan])
def test_masked_scores_do_not_set_the_scale_of_the_others(backend, hidden):
    def body(x, keep):
        peak = mg.max(mg.where(keep, x, -np.inf))
        return mg.sum(mg.where(keep, mg.exp(x - peak), 0))

    keep = np.arange(300)[None] % 2 == 0
    x = np.where(keep, 1, hidden).astype(f32)
    masked = operator(body, x=like(x, tokens, width), keep=mg.Tensor(mg.bool, tokens, width))
    assert backend.run(masked, x, keep).tolist() == [[150]]


def test_a_factor_of_zero_does_not_hide_the_scores_that_count(backend):
    def body(x):
        peak = mg.max(mg.where(x < 9, x, -np.inf))
        return mg.sum(((x < 9) * mg.exp(x - peak)).to(mg.f16))

    x = (np.arange(300)[None] % 2 * 30).astype(f32)
    assert backend.run(operator(body, x=like(x, tokens, width)), x).tolist() == [[150]]


def test_a_row_whose_weights_are_all_masked_sums_to_zero(backend):
    def body(x):
        return mg.sum(mg.where(x > -np.inf, mg.exp(x - mg.max(x)), 0))

    x = np.full((1, 300), -np.inf, f32)
    assert backend.run(operator(body, x=like(x, tokens, width)), x).tolist() == [[0]]


def test_long_terms_are_not_written_out_for_many_entries():
    def body(q, k, lengths):
        s = mg.einsum("tgd,tjsd->tgjs", q, k[mg.span(lengths, at_most=slots)])
        return mg.max(mg.max(s), axis=2)

    q, k = mg.Tensor(mg.bf16, tokens, 4, 64), mg.Tensor(mg.bf16, slots, 16, 64)
    fold, _ = kernels_of(operator(body, q=q, k=k, lengths=mg.Tensor(mg.i32, tokens)))
    assert "ENTRIES = 1;" in fold.source


def attention(weigh, dtype=mg.bf16, cache=None):
    """`weigh` takes the scores, the span, and what sums the values under given weights."""

    def body(q, k, v, lengths):
        j = mg.span(lengths, at_most=slots)
        scores = mg.einsum("thgd,tjhd->thgj", q, k[j]) * 0.25
        return weigh(scores, j[:, None, None], lambda p: mg.einsum("thgj,tjhd->thgd", p, v[j]))

    rows = mg.Tensor(cache or dtype, slots, 2, 32)
    q, lengths = mg.Tensor(dtype, tokens, 2, 3, 32), mg.Tensor(mg.i32, tokens)
    return operator(body, q=q, k=rows, v=rows, lengths=lengths)


def plain(s, _, values):
    p = mg.exp(s - mg.max(s))
    return values(p.to(mg.bf16)) / mg.sum(p)


def unrounded_with_a_log_sum(s, _, values):
    p = mg.exp2(s - mg.max(s))
    return {"out": values(p) / mg.sum(p), "lse": mg.max(s) + mg.log(mg.sum(p))}


def biased_and_masked(s, j, values):
    s = mg.where(j % 7 == 3, -np.inf, s + 0.01 * mg.arange(3)[:, None] * j)
    peak = mg.max(s)
    p = (j % 5 > 0) * mg.exp(s - mg.where(peak > -np.inf, peak, 0))
    return values(p.to(mg.bf16)) / mg.sum(p) + mg.sum(p * j) + mg.sum(j)


def normalized_first(s, _, values):
    p = mg.exp(s - mg.max(s))
    return values((p / mg.sum(p)).to(mg.bf16))


def squared_distance(s, _, values):
    return values((s - mg.max(s)) ** 2)


def heads_mixed(s, _, values):
    return plain(s + s[:, :, ::-1], _, values)


def no_maximum(s, _, values):
    return values(mg.sigmoid(s).to(mg.bf16))


FORMULAS = {
    plain: (1, ""),
    unrounded_with_a_log_sum: (1, ""),
    biased_and_masked: (2, "another shape"),
    no_maximum: (1, ""),
    normalized_first: (2, "takes another pass over its axis: it needs the sum at"),
    squared_distance: (2, "not only through a factor exp(s - max)"),
    heads_mixed: (1, "no tensor cores: its products are used by other heads"),
}


def attention_arrays(dtype=bf16):
    k, v = (normal(600, 2, 32, dtype=dtype, seed=seed) for seed in (1, 2))
    return normal(4, 2, 3, 32, dtype=dtype), k, v, np.array([600, 0, 1, 70], np.int32)


@pytest.mark.sanitize
@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize("weigh", FORMULAS, ids=lambda weigh: weigh.__name__)
def test_other_formulas_of_attention_agree_with_the_reference(backend, weigh):
    assert_agrees(backend, attention(weigh), *attention_arrays())


@pytest.mark.parametrize("weigh", FORMULAS, ids=lambda weigh: weigh.__name__)
def test_the_passes_are_few_and_a_slow_one_says_why(weigh):
    passes, note = FORMULAS[weigh]
    folds = [one for one in kernels_of(attention(weigh)) if "fold_piece" in one.source]
    assert len(folds) == passes
    assert [note in one for one in notes_of(attention(weigh))] == [True] * bool(note)
    assert ("mma.sync" in folds[0].source) == (weigh is not heads_mixed)


@pytest.mark.sanitize
@pytest.mark.backends("emulator", "cupy")
def test_f32_attention_takes_one_pass_without_tensor_cores(backend):
    wide = attention(unrounded_with_a_log_sum, mg.f32)
    assert len(kernels_of(wide)) == 2
    assert "has no tensor cores: it has f32 and f32" in notes_of(wide)[0]
    assert_agrees(backend, wide, *attention_arrays(f32), arrangement="unaligned")


@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize("format", [mg.nvfp4, mg.mxfp8, mg.int8_row], ids=str)
def test_quantized_caches_reach_the_tensor_cores_unrounded(backend, format):
    quantized = attention(unrounded_with_a_log_sum, cache=format)
    assert not notes_of(quantized)
    q, *caches, lengths = attention_arrays()
    caches = [ops.quantize(one, format, 0.013 if format.global_scale else None) for one in caches]
    k, v = (ops.dequantize(one, mg.f32).astype(np.float64) for one in caches)
    p = np.exp2(np.einsum("hgd,jhd->hgj", q[0].astype(np.float64), k) / 4)
    expected = np.einsum("hgj,jhd->hgd", p / p.sum(-1, keepdims=True), v)
    assert_close(backend.run(quantized, q, *caches, lengths).out[0], expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, j: x[j], "is returned, stored or passed"),
        (lambda x, j: x.store(mg.sum(j), at=j), "cannot store along a span"),
        (lambda x, j: mg.sum(j, axis=0), "reduces the rows of the span"),
        (lambda x, j: mg.sum(j[0]), "the rows of the span"),
        (lambda x, j: j[:, 0], "cannot index a span"),
        (lambda x, j: j[:, :4], "cannot index a span"),
        (lambda x, j: mg.take_along(j, mg.sum(j)), "cannot index a span"),
        (lambda x, j: mg.sum(j) / j.shape[-1], "a span has no one size"),
        (lambda x, j: mg.arange(j.shape[-1]), "a span has no one size"),
        (lambda x, j: mg.sum(j[:, None] + j), "different rows of the span"),
        (lambda x, j: j + mg.span(3, at_most=9), "cannot add shapes"),
        (lambda x, j: mg.cumsum(j), "not static"),
        (lambda x, j: mg.top_k(x[j], 40), "too long for mg.top_k"),
        (lambda x, j: mg.span(x, at_most=9), "the bounds of a span are integers"),
        (lambda x, j: mg.span(3, at_most=mg.sum(j)), "at_most must be a dim or an int"),
        (lambda x, j: mg.span(3, at_most=2**31), "at_most must be at most"),
    ],
)
def test_misuse_is_refused_with_its_line(body, message):
    tensors = {"x": mg.Tensor(mg.f32, slots, 64, mutable=True), "n": mg.Tensor(mg.i32, tokens)}
    misused = operator(lambda x, n: body(x, mg.span(n, at_most=99)), **tensors)
    with pytest.raises(
        mg.MirgenError, match=f"test_spans.py:{body.__code__.co_firstlineno}: .*{message}"
    ):
        _ = variant_of(misused).plan
