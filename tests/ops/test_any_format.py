"""Formats drawn at random, in every operator that takes one."""

import numpy as np
import pytest
from format_support import (
    assert_within,
    global_scales,
    levels,
    per_element,
    random_format,
    random_tensor,
    row_length,
    scale_values,
    values_of,
)
from product_support import each_schedule, everywhere, grouped_product, scattered_groups
from support import bf16, f16, f32, normal

import mirgen as mg
from mirgen import ops
from mirgen.specs import products

N = 139


def seeds(many, few):
    """The reference takes `many` seeds. The emulator compiles slowly, so it takes `few`."""
    cases = [("reference", seed) for seed in range(many)]
    cases += [(["emulator", "emulator900"][seed % 2], seed) for seed in range(few)]
    cases += [pytest.param("cupy", seed, marks=pytest.mark.gpu) for seed in range(2 * few)]
    return pytest.mark.parametrize(("backend", "seed"), cases, indirect=["backend"])


@seeds(70, 14)
def test_dequantize_and_embedding(backend, seed):
    format = random_format(seed)
    bank = random_tensor(format, 2, N, row_length(format, 150), seed=seed)
    close = {"rtol": 1e-6, "atol": 1e-6 * abs(values_of(bank)).max() * bool(format.zero)}
    np.testing.assert_allclose(backend.run(ops.dequantize, bank, mg.f32), values_of(bank), **close)
    ids = np.array([N - 1, 0, -1, 128, N], np.int32)
    expected = values_of(bank[1])[ids % N] * ((ids >= 0) & (ids < N))[:, None]
    rows = backend.run(ops.embedding, bank[1], ids).astype(float)
    np.testing.assert_allclose(rows, expected, **close | {"rtol": 2**-8})


@seeds(70, 14)
def test_quantize_gives_the_nearest_code_under_a_tight_scale(backend, seed):
    format, bank = random_format(seed), seed % 3 == 0
    shape = (2, N, row_length(format, 150))[1 - bank :]
    x = (normal(*shape, dtype=f32, seed=seed) * np.linspace(1, 4, N)[:, None] + 0.5).astype(bf16)
    arguments = x, format, "amax" if format.global_scale else None
    q = backend.run(ops.quantize, *arguments, bank=bank)
    own, x = levels(format.element), x.astype(float)
    own = own[np.isfinite(own)]

    step = per_element(scale_values(q.scales, format), format, shape) * global_scales(q)
    base = 0
    if format.zero == "integer":
        base = -step * per_element(q.zeros, format, shape)
    elif format.zero:
        base = per_element(scale_values(q.zeros, format), format, shape) * global_scales(q)
    wanted, order = (x - base) / step, np.sort(own)
    above = np.clip(np.searchsorted(order, wanted), 1, len(own) - 1)
    least = np.minimum(abs(order[above] - wanted), abs(order[above - 1] - wanted))
    assert np.all(abs(values_of(q) - x) / step <= least + 1e-5 * abs(own).max())

    # Each block fills the range of its codes, as nearly as its scale's type allows.
    blocks = per_element(np.arange(q.scales.size).reshape(q.scales.shape), format, shape)
    high, low = np.full((2, q.scales.size), -np.inf)
    np.maximum.at(high, blocks, x), np.maximum.at(low, blocks, -x)
    if format.zero == "integer":
        high, low = np.maximum(high, 0), np.maximum(low, 0)
    spread = high + low if format.zero else np.maximum(high, low)
    top = abs(own).max() if isinstance(format.element, mg.Table) else own.max()
    ideal = np.maximum(spread, 1e-4)[blocks] / (np.ptp(own) if format.zero else top)
    slack = {mg.e8m0: (1, 2), mg.e4m3: (0.93, 1.07)}.get(format.scale, (0.996, 1.004))
    is_normal = (ideal / global_scales(q) > 2**-6) | (format.scale in (mg.f32, mg.bf16))
    ratios = (step / ideal)[is_normal & (spread[blocks] > 1e-3)]
    assert np.all((ratios >= slack[0] - 1e-6) & (ratios <= slack[1]))

    for part, expected in zip(q._parts, ops.quantize(*arguments, bank=bank)._parts, strict=True):
        assert part is expected is None or part.tobytes() == expected.tobytes()


@seeds(70, 14)
def test_dense_products(backend, seed):
    format, dtype = random_format(seed), [bf16, bf16, f16][seed % 3]
    k = row_length(format, 600)
    x, weight = (
        (normal(21, k, seed=seed) / 16).astype(dtype),
        random_tensor(format, N, k, seed=seed),
    )
    exact = values_of(x) @ values_of(weight).T
    for given in [weight, mg.pack(weight)][: 1 + format.packs]:
        for y in each_schedule(backend, products.linear, x, given, sample=seed, repeats=1):
            assert_within(y, exact)


@seeds(35, 7)
def test_grouped_products(backend, seed):
    format = random_format(seed + 100)
    groups, capacity = scattered_groups([3, 0, 40, 9], 3, seed=seed)
    k = row_length(format, 300)
    x, bank = normal(capacity, k, seed=seed), random_tensor(format, 3, N, k, seed=seed)
    exact, _ = grouped_product(x, values_of(bank), *groups)
    bank = mg.pack(bank) if seed % 2 else bank
    for y in each_schedule(backend, products.grouped_matmul, x, bank, None, *groups, sample=seed):
        assert_within(y, exact)


@pytest.mark.parametrize("seed", range(35))
def test_any_format_serves_as_x(seed):
    format = random_format(seed)
    k = row_length(format, 300)
    x, weight = random_tensor(format, 9, k, seed=seed), random_tensor(mg.fp8_row, N, k)
    assert_within(ops.linear(x, weight), values_of(x) @ values_of(weight).T)


@everywhere
@pytest.mark.parametrize("scale", [mg.bf16, mg.f16], ids=str)
def test_any_byte_is_a_zero_point(backend, scale):
    weight = random_tensor(mg.Format("wild", mg.u4, 64, scale, zero="integer"), 128, 128)
    weight.zeros[...] = np.arange(256).reshape(128, 2)
    y = backend.run(ops.linear, np.eye(128, dtype=bf16), mg.pack(weight))
    # The rest of an f16 scale is rounded, where a zero point is far outside the codes.
    is_exact = np.repeat(weight.zeros < 16, 64, -1) | (scale is mg.bf16)
    assert np.array_equal(y.T[is_exact], values_of(weight).astype(bf16)[is_exact])
    np.testing.assert_allclose(y.T.astype(float), values_of(weight), rtol=1.05 * 2**-8)


@everywhere
def test_large_e4m3_scales_do_not_overflow_f16(backend):
    format = mg.Format("wide", mg.e4m3, 64, mg.e4m3, global_scale=True)
    weight, x = ops.quantize(normal(40, 128), format, "amax"), normal(5, 128, dtype=f16)
    assert_within(backend.run(ops.linear, x, weight), values_of(x) @ values_of(weight).T, 1e-3)
