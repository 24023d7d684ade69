"""Quantizing a product's result in the product's own kernel."""

import numpy as np
import pytest
from format_support import INT4_ZERO, random_tensor
from product_support import each_schedule, everywhere, plan_of, scattered_groups
from support import f32, normal

import mirgen as mg
from mirgen import ops
from mirgen.check.devices import REFERENCE

tokens, groups, experts = mg.Dim("tokens"), mg.Dim("groups"), mg.Dim("experts")
N, K = 384, 128
ids = mg.Tensor(mg.i32, groups)


def whole_numbers(*shape, seed=0):
    """Their products sum exactly in any order, so that every schedule gives the same codes."""
    return np.round(normal(*shape, dtype=f32, seed=seed) * 3).astype(np.float16)


def quantizing(format, layout="linear"):
    @mg.operator(x=mg.Tensor(mg.f16, tokens, K), weight=mg.Tensor(mg.f16, N, K))
    def project(x, weight):
        y = mg.matmul(x, weight).to(mg.f16)
        return mg.quantize(y, format, 0.25 if format.global_scale else None, layout=layout)

    return project


def steps(plan):
    return plan.kernels[-1].step + 1


def schedules(backend, operator, *args):
    for result in each_schedule(backend, operator, *args, sample=True):
        yield [part.tobytes() for part in result._parts[:-1] if part is not None]


def parts_of(q):
    return [part.tobytes() for part in q._parts[:-1] if part is not None]


@pytest.mark.sanitize
@everywhere
@pytest.mark.parametrize(
    ("format", "layout"),
    [(mg.fp8_group128, "column"), (mg.mxfp4, "tiled"), (INT4_ZERO, "linear")],
    ids=str,
)
def test_it_gives_the_bytes_of_two_calls_in_one_launch(backend, format, layout):
    x, weight, project = (
        whole_numbers(37, K),
        whole_numbers(N, K, seed=1),
        quantizing(format, layout),
    )
    plan = plan_of(project, x, weight)
    assert (steps(plan), plan.temporaries) == (1, ())
    expected = parts_of(ops.quantize(ops.linear(x, weight), format, layout=layout))
    assert all(parts == expected for parts in schedules(backend, project, x, weight))


@pytest.mark.parametrize(
    ("format", "parked"), [(mg.nvfp4, 0), (mg.mxfp8, 0), (mg.fp8_row, 1)], ids=str
)
def test_only_a_block_that_fits_no_tile_takes_a_round_trip(backend, format, parked):
    x, weight, project = whole_numbers(5, K), whole_numbers(N, K, seed=1), quantizing(format)
    assert len(plan_of(project, x, weight).temporaries) == parked
    expected = ops.quantize(ops.linear(x, weight), format, 0.25 if format.global_scale else None)
    assert parts_of(backend.run(project, x, weight)) == parts_of(expected)


@mg.operator(
    x=mg.Tensor(mg.int8_row, tokens, K),
    gate=mg.Tensor(mg.int8_row, experts, N, K),
    up=mg.Tensor(mg.int8_row, experts, N, K),
    picks=mg.Tensor(mg.i32, mg.Dim("capacity")),
    indices=ids,
    rows=ids,
    offsets=ids,
)
def gated(x, gate, up, picks, indices, rows, offsets):
    groups = mg.Groups(rows, offsets, indices)
    h = mg.matmul(x[picks], gate, groups) * mg.matmul(x[picks], up, groups)
    return mg.quantize(h, mg.fp8_group128)


@everywhere
def test_two_teams_share_a_block_of_a_gated_product(backend):
    """INT8 sums of one unit are exact, and so are scales that are powers of two."""
    metadata, capacity = scattered_groups([3, 0, 50, 9], 2)
    operands = [random_tensor(mg.int8_row, 20, K)]
    operands += [random_tensor(mg.int8_row, 2, N, K, seed=seed) for seed in (1, 2)]
    for one in operands:
        one.scales[...] = np.exp2(np.round(np.log2(one.scales)))
    arguments = *operands, np.arange(capacity, dtype=np.int32) % 23 - 1, *metadata
    assert steps(plan_of(gated, *arguments)) == 1
    with REFERENCE.selected():
        expected = parts_of(gated(*arguments))
    assert all(parts == expected for parts in schedules(backend, gated, *arguments))


def test_a_sum_over_runs_of_columns_is_fused_too(backend):
    @mg.operator(x=mg.Tensor(mg.f16, tokens, K), weight=mg.Tensor(mg.f16, N, K))
    def centred(x, weight):
        y = mg.matmul(x, weight).reshape(tokens, -1, 32)
        return (y - mg.mean(y)).reshape(tokens, N)

    x, weight = whole_numbers(9, K), whole_numbers(N, K, seed=1)
    assert steps(plan_of(centred, x, weight)) == 1
    y = (x.astype(f32) @ weight.astype(f32).T).reshape(9, -1, 32)
    assert np.array_equal(
        backend.run(centred, x, weight).reshape(y.shape), y - y.mean(-1)[..., None]
    )
