"""`sample`, against the exact distribution."""

import math

import numpy as np
import pytest
from support import assert_same, bf16, f16, f32, normal, shifted

import mirgen as mg
from mirgen import ops

VOCABULARY = 300


def distribution(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    logits = logits.astype(np.float64)
    p = np.exp((logits - logits.max()) / temperature)
    if top_k:
        p[(logits[:, None] < logits).sum(-1) >= top_k] = 0
    if top_p:
        p[(logits[:, None] < logits) @ p >= top_p * p.sum()] = 0
    if min_p:
        p[p < min_p] = 0
    return p / p.sum()


def assert_follows(tokens, p):
    """A chi-square test, at a level that a right sampler fails once in 10^5 seeds."""
    counts, expected = np.bincount(tokens, minlength=len(p)), len(tokens) * p
    assert not counts[p == 0].any()
    rare = expected < 5
    counts, expected = ([*one[~rare], one[rare].sum()] for one in (counts, expected))
    terms = [(c - e) ** 2 / e for c, e in zip(counts, expected, strict=True) if e]
    freedom = max(len(terms) - 1, 1)
    spread = 2 / (9 * freedom)
    assert sum(terms) < freedom * (1 - spread + 4.3 * math.sqrt(spread)) ** 3


OPTIONS = [
    {},
    {"temperature": 0.6, "top_k": 20},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.2},
]


@pytest.mark.backends("reference", "cupy")
@pytest.mark.parametrize("options", OPTIONS, ids="-".join)
def test_tokens_follow_the_exact_distribution(backend, options):
    logits, draws = 2 * normal(VOCABULARY), 4000 if backend.name == "reference" else 200_000
    tokens = backend.run(ops.sample, np.tile(logits, (draws, 1)), np.arange(draws), **options)
    assert tokens.dtype == np.int32
    assert_follows(tokens, distribution(logits, **options))


def test_the_chi_square_test_notices_another_temperature():
    logits = 2 * normal(VOCABULARY)
    tokens = ops.sample(np.tile(logits, (4000, 1)), np.arange(4000), temperature=1.2)
    with pytest.raises(AssertionError):
        assert_follows(tokens, distribution(logits))


@pytest.mark.sanitize
@pytest.mark.backends("emulator", "cupy")
@pytest.mark.parametrize(("dtype", "vocabulary"), [(bf16, 20_480), (f16, 50_257), (f32, 100)])
def test_the_kernels_draw_what_the_reference_draws(backend, monkeypatch, dtype, vocabulary):
    logits, seeds = 3 * normal(10, vocabulary, dtype=dtype), np.arange(-5, 5) * 2**60
    logits[7] = np.round(logits[7])
    options = {
        "temperature": np.array([1, 0, 0.5, 2, 1, 1, 1, 1, 1e-30, 1e30], f32),
        "top_k": np.array([50, 50, 0, 5000, 1, -1, 2**40, 30, 7, 7]),
        "top_p": np.array([0.9, 0.9, 0.5, 0.99, 1, 1, 0, 0.7, 0.5, 0.5], f32),
        "min_p": np.array([0, 0, 0, 0.01, 0, 0.05, 0, 0, 0, 2], f32),
    }
    actual = backend.run(ops.sample, logits, seeds, **options)
    later = {name: one[3:] for name, one in options.items()}
    assert_same(backend.run(ops.sample, shifted(logits[3:]), seeds[3:], **later), actual[3:])
    monkeypatch.setenv("MIRGEN_BACKEND", "reference")
    assert_same(actual, ops.sample(logits, seeds, **options))


@pytest.mark.backends("reference", "cupy")
@pytest.mark.parametrize("options", [{"top_k": 2}, {"top_p": 0.5}, {"min_p": math.exp(-1.01)}])
def test_ties_at_a_cut_are_kept(backend, options):
    logits = np.full((400, VOCABULARY), -20, bf16)
    logits[:, 7], logits[:, [0, 130, 299]] = 1, 0
    assert {*backend.run(ops.sample, logits, np.arange(400), **options)} == {0, 7, 130, 299}


@pytest.mark.parametrize("temperature", [0, 1])
def test_rows_that_are_not_finite_give_valid_tokens(backend, temperature):
    logits = normal(5, VOCABULARY)
    logits[0], logits[1], logits[2], logits[3] = np.nan, -np.inf, np.nan, -np.inf
    logits[2, 200], logits[3, 299], logits[4, 150] = -5, -1e30, np.inf
    options = {"temperature": temperature, "top_k": 50, "top_p": 0.9}
    assert [*backend.run(ops.sample, logits, np.arange(5), **options)] == [0, 0, 200, 299, 150]


def test_a_temperature_of_zero_takes_the_first_of_the_largest(backend):
    logits = np.round(normal(6, VOCABULARY))
    tokens = backend.run(ops.sample, logits, np.arange(6), temperature=0, top_k=50, top_p=0.9)
    assert np.array_equal(tokens, logits.argmax(-1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"top_p": 90}, "top_p must be at most 1"),
        ({"top_k": 0.5}, "top_k must be an int"),
        ({"top_k": "number"}, "top_k must be an array, a number or None"),
        ({"min_p": np.ones(3, f32)}, "min_p has shape"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(mg.MirgenError, match=message):
        ops.sample(normal(2, VOCABULARY), np.arange(2), **options)
