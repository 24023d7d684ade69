"""The eight fusions, each against its own NumPy formula."""

import importlib.util

import formulas
import numpy as np
import pytest
from folders import ROOT
from formulas import assert_near
from support import assert_same, bf16, e4m3, f16, f32, normal, shifted

import mirgen as mg
from mirgen import ops
from mirgen.specs import fusions as stock

_spec = importlib.util.spec_from_file_location("example_fusions", ROOT / "examples" / "fusions.py")
examples = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(examples)

sanitize = pytest.mark.sanitize


def normalize(x):
    return x.astype(f32) * formulas.rms_inverse(x)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(np.float64)))


@pytest.mark.parametrize("module", [stock, examples], ids=["stock", "examples"])
def test_each_fusion_is_one_kernel_with_no_workspace(module):
    fusions = [one for one in vars(module).values() if isinstance(one, mg.Operator)]
    plans = [variant.plan for one in fusions for variant in one._launcher.listed_variants]
    assert len(fusions) >= 4
    assert {(plan.kernels[-1].step, plan.temporaries) for plan in plans} == {(0, ())}


@pytest.mark.parametrize(
    ("format", "layout", "length", "unit_offset", "round_first"),
    [
        pytest.param(mg.nvfp4, "tiled", 2880, False, False, marks=sanitize),
        (mg.fp8_group128, "column", 384, True, False),
        (mg.mxfp8, "linear", 704, False, True),
    ],
    ids=str,
)
def test_add_rms_norm_quantize(backend, format, layout, length, unit_offset, round_first):
    x, residual, weight = normal(37, length), normal(37, length, seed=1), normal(length)
    g = 0.004 if format.global_scale else None
    total = (x.astype(f32) + residual.astype(f32)).astype(bf16)
    y = normalize(total).astype(bf16 if round_first else f32).astype(f32)
    y = (y * (weight.astype(f32) + unit_offset)).astype(bf16)
    options = {"layout": layout, "unit_offset": unit_offset, "round_before_weight": round_first}
    for view in (residual, shifted(residual)):
        arrays = backend.put((x, view, weight))
        q = backend.get(ops.add_rms_norm_quantize(*arrays, format, g, **options))
        assert_same(backend.get(arrays[1]), total)
        assert q.layout == layout
        assert_near(q, formulas.quantize(y, format, g))


ACTIVATIONS = {
    "swiglu": lambda g, u: g * sigmoid(g) * u,
    "geglu": lambda g, u: g * sigmoid(2 * 0.7978845608 * (g + 0.044715 * g**3)) * u,
    "clamped_swiglu": lambda g, u: (
        g.clip(None, 7) * sigmoid(1.702 * g.clip(None, 7)) * (u.clip(-7, 7) + 1)
    ),
}


@pytest.mark.parametrize(
    ("act", "interleaved", "format", "dtype"),
    [
        pytest.param("swiglu", False, mg.nvfp4, bf16, marks=sanitize),
        ("geglu", False, mg.mxfp4, f16),
        pytest.param("clamped_swiglu", True, mg.mxfp8, bf16, marks=sanitize),
    ],
    ids=str,
)
def test_gated_quantize(backend, act, interleaved, format, dtype):
    x = (3 * normal(67, 2 * 704, dtype=f32)).astype(dtype)
    wide, g = x.astype(np.float64), 0.05 if format.global_scale else None
    gate, up = (wide[:, 0::2], wide[:, 1::2]) if interleaved else np.split(wide, 2, axis=1)
    expected = formulas.quantize(ACTIVATIONS[act](gate, up).astype(f32).astype(dtype), format, g)
    for view in (x, shifted(x)):
        q = backend.run(ops.gated_quantize, view, format, g, act=act, interleaved=interleaved)
        assert_near(q, expected)


@sanitize
def test_qk_norm_rope_cache(backend):
    tokens, heads, kv_heads, size = 21, 6, 2, 64
    qkv = normal(tokens, heads + 2 * kv_heads, size)
    q_weight, k_weight = normal(size), normal(size, seed=1)
    rng = np.random.default_rng(2)
    angles = np.arange(50)[:, None] * 1e4 ** -np.linspace(0, 1, size // 2, endpoint=False)
    cos_sin = np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(f32)
    positions, slots = rng.integers(0, 50, tokens), rng.permutation(32)[:tokens].astype(np.int32)
    slots[[3, 20]] = -1, 32
    live = (slots >= 0) & (slots < 32)

    def rotate(x):
        cos, sin = np.split(cos_sin[positions, None].astype(np.float64), 2, axis=-1)
        pairs = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * (cos + 1j * sin)
        return np.concatenate([pairs.real, pairs.imag], axis=-1).astype(f32)

    def split(qkv):
        return qkv[:, :heads], qkv[:, heads:-kv_heads], qkv[:, -kv_heads:]

    def cache_of(values):
        cache = np.full((32, kv_heads, size), 0x55, np.uint8)
        cache[slots[live]] = formulas.nearest_code(values[live], mg.e4m3)
        return cache

    q, k, v = split(qkv)
    pages = np.full((4, 8, kv_heads, size), 0x55, np.uint8).view(e4m3)
    placed, *caches = backend.put((qkv, pages, pages))
    others = backend.put((q_weight, k_weight, cos_sin, positions))
    new_q = ops.qk_norm_rope_cache(*split(placed), *others, *caches, backend.put(slots), 0.5, 2**-8)

    k_cache, v_cache = (backend.get(one).view(np.uint8).reshape(32, -1, size) for one in caches)
    assert_near(backend.get(new_q), rotate(normalize(q) * q_weight.astype(f32)).astype(bf16))
    assert_near(k_cache, cache_of(rotate(normalize(k) * k_weight.astype(f32)) * 2))
    assert_same(v_cache, cache_of(v.astype(f32) * 256))


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_rope_into_a_16_bit_cache_with_no_norm(backend, dtype):
    q, k, v = (normal(3, 2, 8, dtype=dtype, seed=seed) for seed in range(3))
    # A quarter turn.
    cos_sin, slots = np.repeat(np.array([[0, 1]], f32), 4, axis=1), np.array([2, 0, 1])
    caches = backend.put((np.zeros_like(k), np.zeros_like(v)))
    others = backend.put((cos_sin, np.zeros(3, np.int32)))
    new_q = ops.qk_norm_rope_cache(
        *backend.put((q, k, v)), None, None, *others, *caches, backend.put(slots)
    )
    turned_q, turned_k = (np.concatenate([-x[..., 4:], x[..., :4]], -1) for x in (q, k))
    assert_same(backend.get(new_q), turned_q)
    assert_same(tuple(one[slots] for one in backend.get(caches)), (turned_k, v))


@sanitize
@pytest.mark.parametrize("has_residual", [False, True])
def test_rms_norm(backend, has_residual):
    x, residual, weight = normal(9, 1000), normal(9, 1000, seed=1), normal(1000)
    held, total = backend.put(residual), (x.astype(f32) + residual).astype(bf16)
    options = {"residual": held, "unit_offset": True, "round_before_weight": True}
    y = backend.get(ops.rms_norm(*backend.put((x, weight)), **options if has_residual else {}))
    if has_residual:
        assert_same(backend.get(held), total)
        assert_near(y, (normalize(total).astype(bf16) * (1 + weight.astype(f32))).astype(bf16))
    else:
        assert_near(y, (normalize(x) * weight.astype(f32)).astype(bf16))


@pytest.mark.parametrize(
    ("heads", "size", "layout"), [pytest.param(3, 128, "column", marks=sanitize), (4, 96, "linear")]
)
def test_gated_rms_norm_fp8(backend, heads, size, layout):
    x, gate, weight = normal(67, heads, size), normal(67, heads, size, seed=1), normal(size)
    y = normalize(x) * weight.astype(f32) * (gate.astype(f32) * sigmoid(gate)).astype(f32)
    expected = formulas.quantize(y.astype(bf16).reshape(67, -1), mg.fp8_group128)
    for view in (x, shifted(x)):
        assert_near(
            backend.run(ops.gated_rms_norm_fp8, view, gate, weight, layout=layout), expected
        )


@pytest.mark.parametrize("block", [16, 32, 64, pytest.param(128, marks=sanitize)])
def test_hadamard_mxfp4(backend, block):
    x, index = normal(67, 384), np.arange(block)
    hadamard = (-1.0) ** np.bitwise_count(index[:, None] & index)
    sums = (x.astype(np.float64).reshape(-1, block) @ hadamard).reshape(x.shape)
    expected = formulas.quantize(sums.astype(f32) * f32(block**-0.5), mg.mxfp4)
    for view in (x, shifted(x)):
        assert_near(backend.run(examples.hadamard_mxfp4, view, block), expected)


@sanitize
def test_combine_add_rms_norm(backend):
    outputs, routing = normal(37, 3, 704), abs(normal(37, 3, dtype=f32))
    shared, gate, residual, weight = (
        normal(37, 704),
        normal(37, 1),
        normal(37, 704, seed=1),
        normal(704),
    )
    routed = np.einsum("tkh,tk->th", outputs.astype(np.float64), routing)
    total = residual.astype(f32) + routed + sigmoid(gate) * shared.astype(f32)
    arrays = backend.put((outputs, routing, shifted(shared), gate, residual, weight))
    y = backend.get(examples.combine_add_rms_norm(*arrays))
    stored = backend.get(arrays[4])
    assert_near(stored, total.astype(f32).astype(bf16))
    assert_near(y, (normalize(stored) * weight.astype(f32)).astype(bf16))


@sanitize
def test_ada_layer_norm_nvfp4(backend):
    x, scale, shift = normal(3, 45, 704) + bf16(5), normal(3, 704), normal(3, 704, seed=1)
    wide = x.astype(np.float64)
    y = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-6)
    y = y * (1 + scale.astype(f32)[:, None]) + shift.astype(f32)[:, None]
    expected = formulas.quantize(y.astype(f32).astype(bf16), mg.nvfp4, 0.01)
    for view in (x, shifted(x)):
        assert_near(backend.run(examples.ada_layer_norm_nvfp4, view, scale, shift, 0.01), expected)


@sanitize
@pytest.mark.parametrize("vocabulary", [1001, 151_936])
def test_soft_capped_softmax(backend, vocabulary):
    logits = normal(2, vocabulary) * bf16(10)
    logits[1, :2] = -np.inf, np.inf
    weights = np.exp(30 * np.tanh(logits.astype(np.float64) / 30))
    expected = (weights / weights.sum(-1, keepdims=True)).astype(f32)
    result = backend.run(examples.soft_capped_softmax, logits)
    # An exponent of up to 60 carries an f32 error of some 1e-5 into the result.
    np.testing.assert_allclose(result, expected, rtol=5e-5, strict=True)
