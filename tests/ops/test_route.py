import numpy as np
import pytest
from support import bf16, f16, f32, normal, spaced

import mirgen as mg
from mirgen import ops

DEEPSEEK = {"score": "sigmoid", "groups": 8, "top_groups": 4, "factor": 2.5}


def best(merits, candidates, count):
    return sorted(candidates, key=lambda index: (-merits[index], index))[:count]


def exact_route(
    row, top_k, score="softmax", renormalize=True, bias=0, groups=1, top_groups=1, factor=1
):
    powers = np.exp(row.astype(np.float64))
    scores = powers / (powers.sum() if score == "softmax" else 1 + powers)
    merits = scores + np.asarray(bias, np.float64)
    members = np.arange(len(row)).reshape(groups, -1)
    sums = [merits[best(merits, group, 2)].sum() for group in members]
    ids = best(merits, members[best(sums, range(groups), top_groups)].flat, top_k)
    return ids, scores[ids] / (scores[ids].sum() if renormalize else 1) * factor


def assert_routes(backend, logits, top_k, **options):
    ids, routing = backend.run(ops.route, logits, top_k, **options)
    exact = [exact_route(row, top_k, **options) for row in logits]
    assert (ids.dtype, routing.dtype) == (np.int32, f32)
    assert ids.tolist() == [one[0] for one in exact]
    np.testing.assert_allclose(routing, [one[1] for one in exact], rtol=1e-5)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("experts", "top_k", "dtype"),
    [(128, 8, bf16), (8, 8, bf16), (1025, 8, bf16), (8, 2, f16), (4096, 32, f32)],
)
def test_softmax(backend, experts, top_k, dtype):
    assert_routes(backend, normal(9, experts, dtype=dtype), top_k)


@pytest.mark.sanitize
@pytest.mark.parametrize("experts", [256, 24])
def test_deepseek(backend, experts):
    bias = normal(experts, dtype=f32) / 4
    assert_routes(backend, normal(9, experts, dtype=f32), 8, bias=bias, **DEEPSEEK)


@pytest.mark.parametrize(
    "options",
    [
        {"renormalize": False, "bias": normal(80)[::2] / bf16(64)},
        {"score": "sigmoid", "renormalize": False},
        {"groups": 5, "top_groups": 2},
    ],
    ids=["biased", "sigmoid", "grouped"],
)
def test_other_options(backend, options):
    assert_routes(backend, normal(5, 40), 3, **options)


def test_views_and_no_tokens(backend):
    assert_routes(backend, spaced(normal(5, 40)), 8)
    assert_routes(backend, normal(40, 5).T, 8)
    assert backend.run(ops.route, normal(0, 40), 8).ids.shape == (0, 8)


def test_the_lower_index_wins_a_tie(backend):
    logits = np.zeros((2, 128), f32)
    logits[0, ::2], logits[1, [100, 68, 37]] = -0.0, 1
    expected = [[0, 1, 2, 3, 4, 5, 6, 7], [37, 68, 100, 0, 1, 2, 3, 4]]
    assert backend.run(ops.route, logits.astype(bf16), 8).ids.tolist() == expected
    grouped = backend.run(ops.route, logits, 8, bias=np.zeros(128, f32), **DEEPSEEK)
    assert grouped.ids.tolist() == expected


def test_nan_and_infinite_logits_give_distinct_valid_ids(backend):
    logits = np.repeat(f32([np.nan, -np.inf, np.inf, np.nan]), 64).reshape(4, 64)
    logits[3, 50] = -3
    plain = backend.run(ops.route, logits.astype(bf16), 8)
    grouped = backend.run(ops.route, logits, 8, bias=np.zeros(64, f32), **DEEPSEEK)
    assert plain.ids.tolist() == [[*range(8)]] * 3 + [[50, *range(7)]]
    assert grouped.ids.tolist() == [[*range(8)]] * 4


@pytest.mark.parametrize(
    ("top_k", "options", "message"),
    [
        (13, {}, "top_k is 13, but there are fewer"),
        (33, {}, "top_k is 33, but must be at most 32"),
        (4, {"groups": 4}, "top_k is 4, but there are fewer"),
        (2, {"groups": 5}, "do not form 5 equal groups"),
        (2, {"groups": 2, "top_groups": 3}, "top_groups is 3, but groups is 2"),
        (2, {"groups": 12, "top_groups": 3}, "at least two experts"),
        (2, {"bias": normal(11)}, r"bias has shape \(11,\)"),
        (2, {"score": "tanh"}, "score must be 'softmax' or 'sigmoid'"),
    ],
)
def test_impossible_choices_are_refused(top_k, options, message):
    with pytest.raises(mg.MirgenError, match=message):
        ops.route(normal(3, 12), top_k, **options)


def test_a_pipeline_may_know_the_number_of_experts(backend):
    @mg.pipeline(x=mg.Tensor(mg.f32, mg.Dim("tokens"), 6))
    def best_two(x):
        return ops.route(-x, 2).ids

    x = np.array([[5, 1, 4, 0, 3, 2], [0, 1, 2, 3, 4, 5]], np.float32)
    assert backend.run(best_two, x).tolist() == [[3, 1], [0, 1]]
