"""Layers of real models' sizes. The weights are made on the GPU, and a few tokens are checked."""

import numpy as np
import pytest
from moe_support import (
    assert_close,
    clamped_swiglu,
    exact_layer,
    geglu,
    random_inputs,
    swiglu,
)
from product_support import random_weight, wide
from support import normal

import mirgen as mg
from mirgen.layers import GeGLU, MoE, SwiGLU

pytestmark = pytest.mark.backends("cupy")

# Experts, top-k, hidden and intermediate sizes, weights, and token counts.
MODELS = {
    "qwen3-30b-a3b": (128, 8, 2048, 768, "nvfp4", (1, 300, 2100)),
    "qwen3-30b-a3b-bf16": (128, 8, 2048, 768, "bf16", (16, 2100)),
    "qwen3-next": (512, 10, 2048, 512, "nvfp4", (16,)),
    "gpt-oss-20b": (32, 4, 2880, 2880, "mxfp4", (1, 600)),
    "gemma-4": (128, 8, 2816, 704, "nvfp4", (300,)),
    "mixtral": (8, 2, 4096, 14336, "mxfp8", (16,)),
    "deepseek-v3": (256, 8, 7168, 2048, "nvfp4", (16,)),
}
ACTIVATIONS = {"gpt-oss-20b": (SwiGLU(1.702, 7, 1), clamped_swiglu), "gemma-4": (GeGLU(), geglu)}
DISTINCT_ROWS = 509


class Bank:
    """Each matrix is a random pick from a few rows, so the host draws and decodes only those."""

    def __init__(self, kind, experts, rows, columns, seed):
        self.distinct = random_weight(kind, DISTINCT_ROWS, columns, seed=seed)
        self.decoded = wide(self.distinct)
        self.picks = np.random.default_rng(seed).integers(DISTINCT_ROWS, size=(experts, rows))

    def on_device(self, backend):
        distinct, picks = backend.put((self.distinct, self.picks))
        if not isinstance(distinct, mg.QuantizedTensor):
            return distinct.view(np.uint16)[picks].view(distinct.dtype)
        parts = distinct.data[picks], distinct.scales[picks], distinct.global_scale
        return mg.QuantizedTensor(distinct.format, *parts)

    def __len__(self):
        return len(self.picks)

    def __getitem__(self, expert):
        return self.decoded[self.picks[expert]]


@pytest.fixture(autouse=True)
def _release_memory(backend):
    """Other workers share the GPU."""
    yield
    backend.cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.parametrize("model", MODELS)
def test_a_layer_of(backend, model):
    experts, top_k, hidden, intermediate, kind, token_counts = MODELS[model]
    activation, formula = ACTIVATIONS.get(model, (SwiGLU(), swiglu))
    inward, outward = (experts, intermediate, hidden), (experts, hidden, intermediate)
    parts, placed = {}, {}
    for seed, (name, shape) in enumerate({"gate": inward, "up": inward, "down": outward}.items()):
        parts[name] = Bank(kind, *shape, seed)
        # One at a time, so that only one bank is ever held twice.
        placed[name] = mg.pack(parts[name].on_device(backend))
        if model == "gpt-oss-20b":
            parts[f"{name}_bias"] = normal(*shape[:2], seed=seed)
            placed[f"{name}_bias"] = backend.put(parts[f"{name}_bias"])
    layer = MoE(**placed, activation=activation)
    for tokens in token_counts:
        x, ids, routing = random_inputs(tokens, experts, top_k, hidden)
        ids[-1, -1] = experts - 1
        y, few = backend.run(layer, x, ids, routing), sorted({0, tokens // 2, tokens - 1})
        assert_close(y[few], exact_layer(x[few], ids[few], routing[few], parts, formula))
