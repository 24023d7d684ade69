"""Layers with any weight format, with quantized rows, and with stacked matrices."""

import numpy as np
import pytest
from format_support import INT4, INT4_ZERO, assert_within, random_format, random_tensor, values_of
from product_support import each_schedule, everywhere, on_gpu, plan_of
from support import bf16, f16, f32, normal

import mirgen as mg
from mirgen import ops
from mirgen.layers import Linear, MoE
from mirgen.specs import moe, products
from mirgen.specs.extended_moe import extended_moe

K = 384


def rounded(x, format):
    if format is None:
        return values_of(x)
    return values_of(ops.quantize(x, format, "amax" if format.global_scale else None))


@everywhere
@pytest.mark.parametrize(
    ("format", "input_format", "dtype"),
    [
        (mg.fp8_block128, mg.fp8_group128, bf16),
        (mg.fp8_tensor, mg.fp8_tensor, f16),
        (INT4_ZERO, mg.fp8_row, f16),
        (mg.nvfp4, mg.nvfp4, bf16),
    ],
    ids=str,
)
def test_linear_quantizes_x_when_asked(backend, format, input_format, dtype):
    x, weight, bias = normal(2, 9, K, dtype=dtype), random_tensor(format, 75, K), normal(75, seed=2)
    layer = Linear(*backend.put((weight, bias)), input_format=input_format)
    y = backend.get(layer(backend.put(x)))
    assert y.dtype == dtype
    exact = rounded(x.reshape(-1, K), input_format) @ values_of(weight).T + values_of(bias)
    assert_within(y.reshape(exact.shape), exact)


def exact_moe(x, ids, routing, banks, input_format):
    gate, up, down = map(values_of, banks)
    tokens, slots = np.nonzero((ids >= 0) & (ids < len(gate)))
    rows, chosen = rounded(x, input_format)[tokens], ids[tokens, slots]
    g, u = (values_of(np.einsum("rk,rnk->rn", rows, w[chosen]).astype(x.dtype)) for w in (gate, up))
    order = np.argsort(chosen, kind="stable")
    h = rounded((g / (1 + np.exp(-g)) * u).astype(x.dtype)[order], input_format)[order.argsort()]
    y = np.zeros(x.shape)
    np.add.at(y, tokens, np.einsum("rk,rnk->rn", h, down[chosen]) * routing[tokens, slots, None])
    return y


def moe_case(format, dtype=bf16):
    rng = np.random.default_rng(0)
    banks = [random_tensor(format, 3, K, K, seed=seed) for seed in range(3)]
    x = (normal(11, K) / 16).astype(dtype)
    return x, rng.integers(-1, 3, (11, 2), np.int32), rng.random((11, 2), f32), banks


@pytest.mark.sanitize
@everywhere
@pytest.mark.parametrize(
    ("format", "input_format", "dtype"),
    [(mg.fp8_block128, mg.fp8_group128, bf16), (INT4, mg.fp8_row, f16), (INT4_ZERO, None, f16)],
    ids=str,
)
def test_moe(backend, format, input_format, dtype):
    x, ids, routing, banks = moe_case(format, dtype)
    if input_format:
        # With few bits, the first sums are exact on FP8 tensor cores. Else their error would move
        # some codes of h by a whole step.
        x = (np.sign(x) / 16).astype(dtype)
        for bank in banks[:2] * (format.element is mg.e4m3):
            bank.data[...] = bank.data & 0x80 | 0x70 | bank.data & 0x0C
    layer = MoE(*backend.put(tuple(banks)), input_format=input_format)
    exact = exact_moe(x, ids, routing, banks, input_format)
    assert_within(backend.get(layer(*backend.put((x, ids, routing)))), exact)
    if format is mg.fp8_block128 and backend.name in ("emulator900", "cupy"):
        arguments = x, ids, routing, *banks
        for y in each_schedule(backend, extended_moe, *arguments, input_format=input_format):
            assert_within(y, exact)


@pytest.mark.parametrize("input_format", [mg.fp8_tensor, mg.nvfp4], ids=str)
def test_a_scale_that_rows_share_ignores_those_of_dropped_ids(backend, input_format):
    x, ids, routing, banks = moe_case(mg.fp8_tensor)
    layer = MoE(*backend.put(tuple(banks)), input_format=input_format)
    dirty = backend.put(np.full(layer.workspace_bytes(11, 2), 0x7B, np.uint8))
    y = backend.get(layer(*backend.put((x, ids, routing)), workspace=dirty))
    assert_within(y, exact_moe(x, ids, routing, banks, input_format), 3e-2)


@pytest.mark.parametrize("seed", range(21))
def test_any_format_makes_an_moe_layer(seed):
    x, ids, routing, banks = moe_case(random_format(seed))
    y = MoE(*banks)(x, ids, routing)
    assert_within(y, exact_moe(x, ids, routing, banks, None), 1e-2)


def test_the_gated_product_quantizes_its_own_result():
    x, ids, routing, banks = moe_case(mg.fp8_block128)
    plan = plan_of(extended_moe, x, ids, routing, *banks, input_format=mg.fp8_group128)
    plain = plan_of(moe.moe, x, ids, routing, *banks)
    assert plan.kernels[-1].step == plain.kernels[-1].step + 1
    assert not any(one.dtype is mg.f32 and one.shape[-1] == K for one in plan.temporaries)


@pytest.mark.backends("reference", "emulator900", "torch_cpu", "cupy", "torch")
@pytest.mark.parametrize("format", [mg.nvfp4, mg.fp8_tensor, mg.fp8_block128, INT4_ZERO], ids=str)
def test_stacked_matrices_keep_their_own_scales_in_one_launch(backend, format):
    weights = [random_tensor(format, rows, K, seed=rows) for rows in (128, 40, 41)]
    biases, x = [normal(128, seed=1), None, normal(41, seed=2)], normal(5, K)
    layer = Linear([*backend.put(tuple(weights))], [*backend.put(tuple(biases))])
    exact = [values_of(x) @ values_of(one).T for one in weights]
    exact = [
        y if bias is None else y + values_of(bias) for y, bias in zip(exact, biases, strict=True)
    ]
    assert_within(backend.get(layer(backend.put(x))), np.concatenate(exact, 1))
    assert mg.workspace_bytes(layer, backend.put(x)) == 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: Linear([]), "empty"),
        (lambda w: Linear([w, w[:, :128]]), r"weight\[1\] has shape"),
        (lambda w: Linear([w, random_tensor(mg.fp8_row, 8, K)]), r"weight\[1\] is linear fp8_row"),
        (lambda w: Linear([mg.pack(w)]), "must be linear int4"),
        (lambda w: Linear([w, w], [None]), "2 weights, but 1 biases"),
        (lambda w: Linear(w, input_format="fp8"), "input_format must be a format"),
        (lambda w: Linear(normal(8, 96), input_format=mg.fp8_group128), "a multiple of 128"),
        (lambda w: Linear(normal(8, 96, dtype=f16), input_format=mg.fp8_row), "need bf16"),
    ],
)
def test_a_layer_that_cannot_work_is_refused_when_it_is_built(make, message):
    with pytest.raises(mg.MirgenError, match=message):
        make(random_tensor(INT4, 8, K))


def test_a_weight_may_pass_2_to_the_30_elements():
    launcher, sizes = products.linear._launcher, {"in_features": 5120, "out_features": 248_320}
    for weight in (mg.bf16, mg.nvfp4.packed, mg.fp8_row):
        variant = launcher.variant(launcher.declaration.complete(sizes | {"weight": weight}))
        assert variant.plan.kernels


@on_gpu
@pytest.mark.parametrize("format", [None, mg.fp8_row, INT4], ids=str)
def test_rows_past_2_to_the_31_elements_are_found(backend, format):
    some, x, rows = normal(1001, 5120), normal(3, 5120, seed=1), 440 * 1001
    bits = backend.cupy.tile(backend.put(some).view(np.uint16), (440, 1))
    weight = bits.view(bf16) if format is None else ops.quantize(bits.view(bf16), format)
    y = backend.get(Linear(weight)(backend.put(x)))
    assert y.shape == (3, rows)
    assert_within(y[:, -1001:], values_of(x) @ rounded(some, format).T)
