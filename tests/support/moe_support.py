"""Experts, routings, and a mixture-of-experts layer as a float64 loop."""

import numpy as np
from product_support import random_weight, wide
from support import bf16, f32, normal

from mirgen.layers import MoE

# Neither size is whole tiles. Tests share them, since each size is another kernel to compile.
EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 5, 2, 96, 160


def swiglu(g, u):
    return g / (1 + np.exp(-g)) * u


def clamped_swiglu(g, u):
    g = np.minimum(g, 7)
    return g / (1 + np.exp(-1.702 * g)) * (np.clip(u, -7, 7) + 1)


def geglu(g, u):
    return 0.5 * g * (1 + np.tanh(0.7978845608 * (g + 0.044715 * g**3))) * u


def random_experts(kind, biased=False, experts=EXPERTS, intermediate=INTERMEDIATE):
    """The arguments of `MoE`. In NVFP4, each matrix has another global scale."""
    inward, outward = (experts, intermediate, HIDDEN), (experts, HIDDEN, intermediate)
    parts = {}
    for seed, (name, shape) in enumerate({"gate": inward, "up": inward, "down": outward}.items()):
        parts[name] = random_weight(kind, *shape, seed=seed)
        if biased:
            parts[f"{name}_bias"] = normal(*shape[:2], seed=seed)
    return parts


def random_inputs(tokens, experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, dtype=bf16, seed=0):
    """x, ids and routing weights. An expert may repeat within a token."""
    rng = np.random.default_rng([seed, tokens])
    ids = rng.integers(experts, size=(tokens, top_k), dtype=np.int32)
    routing = rng.uniform(0.1, 1, ids.shape).astype(f32)
    return normal(tokens, hidden, dtype=dtype, seed=seed), ids, routing


def layer_on(backend, parts, **options):
    return MoE(**{name: backend.put(part) for name, part in parts.items()}, **options)


def expert_product(rows, parts, name, expert):
    bias = parts.get(f"{name}_bias")
    return rows @ wide(parts[name][expert]).T + (0 if bias is None else wide(bias[expert]))


def exact_layer(x, ids, routing, parts, activation=swiglu):
    """It rounds nowhere."""
    y = np.zeros(x.shape)
    for expert in np.unique(ids[(ids >= 0) & (ids < len(parts["gate"]))]).tolist():
        tokens, slots = np.nonzero(ids == expert)
        g, u = (expert_product(wide(x[tokens]), parts, name, expert) for name in ("gate", "up"))
        p = expert_product(activation(g, u), parts, "down", expert)
        np.add.at(y, tokens, p * wide(routing[tokens, slots, None]))
    return y


def assert_close(actual, exact, tolerance=1e-2):
    """In relative norm. No row may be far off either, which the whole norm could hide."""
    assert actual.shape == exact.shape
    error = wide(actual) - exact
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(exact)
    assert (np.linalg.norm(error, axis=-1) <= 3 * tolerance * np.linalg.norm(exact, axis=-1)).all()
