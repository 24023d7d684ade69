"""The short specs of examples/specs, each against a formula of its own."""

import numpy as np
import pytest
from attention_support import assert_attends, paged
from folders import ROOT
from spec_support import assert_close, kernels_of, notes_of
from spec_texts import load_operators
from support import assert_same, f32, normal

import mirgen as mg
from mirgen import ops

FOLDER = ROOT / "examples" / "specs"
# One rounding to bf16.
ROUNDED = 2**-8
pytestmark = pytest.mark.sanitize


def example(name):
    [operator] = load_operators(FOLDER / f"{name}.py")
    return operator


def wide(*arrays):
    return [one.astype(np.float64) for one in arrays]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_each_is_short_and_nothing_in_it_is_slow(path):
    operator = example(path.stem)
    assert len(path.read_text().splitlines()) <= 32
    assert not notes_of(operator)
    assert len(kernels_of(operator)) == (2 if "attention" in path.stem else 1)


def test_nvfp4_attention(backend):
    case = paged([300, 5], dim=128)
    stored = [
        ops.quantize(np.fmax(one, one.dtype.type(-3)).reshape(-1, 2, 128), mg.nvfp4, 0.01)
        for one in (case.k_cache, case.v_cache)
    ]
    decoded = [ops.dequantize(one, mg.f32).reshape(case.k_cache.shape) for one in stored]
    actual = backend.run(example("nvfp4_attention"), case.q, *stored, case.table, case.lengths)
    assert_attends(actual, type(case)(case.q, *decoded, case.table, case.lengths).attend())


def test_latent_attention(backend):
    case = paged([300, 5], heads=16, kv_heads=1, dim=576, page=64)
    cache = case.k_cache.reshape(-1, 576)
    actual = backend.run(example("latent_attention"), case.q, cache, case.table, case.lengths, 0.04)
    shared = type(case)(case.q, case.k_cache, case.k_cache, case.table, case.lengths)
    assert_attends(actual, shared.attend(scale=0.04)[..., :512])


def test_delta_rule(backend):
    q, k, v = (normal(2, 4, 128, seed=seed) for seed in range(3))
    log_decay, beta = -abs(normal(2, 4, dtype=f32)), abs(normal(2, 4, dtype=f32, seed=1))
    state, ids = normal(3, 4, 128, 128, dtype=f32), np.array([2, 0], np.int32)
    held = backend.put(state)
    out = example("delta_rule")(*backend.put((q, k, v, log_decay, beta)), held, backend.put(ids))
    q, k, v, expected = wide(q, k, v, state)
    for token, head in np.ndindex(2, 4):
        own, key = expected[ids[token], head], k[token, head]
        own *= np.exp(log_decay[token, head])
        own += beta[token, head] * np.outer(key, v[token, head] - key @ own)
    assert_close(backend.get(held), expected)
    assert_close(backend.get(out), (q[:, :, None] @ expected[ids])[:, :, 0] / 128**0.5, ROUNDED)


def test_causal_convolution(backend):
    x, weight, history = normal(2, 8192), normal(4, 8192), normal(3, 3, 8192)
    held, ids = backend.put(history), np.array([2, 0], np.int32)
    out = example("causal_convolution")(*backend.put((x, weight)), held, backend.put(ids))
    window = np.concatenate([history[ids], x[:, None]], 1)
    history[ids] = window[:, 1:]
    total = np.einsum("tkc,kc->tc", *wide(window, weight))
    assert_same(backend.get(held), history)
    assert_close(backend.get(out), total / (1 + np.exp(-total)), ROUNDED)


def test_rope(backend):
    x, positions = normal(3, 32, 128), np.array([0, 77, 1_000_000], np.int32)
    frequencies = (1e6 ** -np.linspace(0, 1, 64, endpoint=False)).astype(f32)
    first, second, angles = wide(
        x[..., :64], x[..., 64:], positions.astype(f32)[:, None] * frequencies
    )
    turned = (first + 1j * second) * np.exp(1j * angles)[:, None]
    actual = backend.run(example("rope"), x, positions, frequencies)
    assert_close(actual, np.concatenate([turned.real, turned.imag], -1), ROUNDED)


def test_lora(backend):
    y, x, ids = normal(3, 2048), normal(3, 2048, seed=1), np.array([1, -1, 0], np.int32)
    down, up, held = normal(2, 16, 2048), normal(2, 2048, 16), backend.put(y)
    example("lora")(held, *backend.put((x, down, up, ids)), 0.01)
    update = np.einsum("ti,tri,tor->to", *wide(x, down[ids], up[ids]), optimize=True)
    assert_close(backend.get(held), y + 0.01 * update * (ids >= 0)[:, None], ROUNDED)


def test_int8_quantizer(backend):
    x = normal(3, 4096)
    x[1], x[2] = abs(x[1]), 0
    codes, scale, zero = backend.run(example("int8_quantizer"), x)
    assert (codes.dtype, codes[0].min(), codes[0].max(), zero[1, 0]) == (np.int8, -128, 127, -128)
    assert (abs((codes - zero) * scale - x) <= 0.501 * scale).all()
