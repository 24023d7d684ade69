"""Against the experts and routers of transformers, which run in f32 on the CPU."""

import numpy as np
import pytest
from moe_support import HIDDEN, INTERMEDIATE, TOP_K, assert_close, layer_on
from support import bf16, normal

from mirgen import ops
from mirgen.layers import SwiGLU

X = normal(11, HIDDEN) * bf16(3)
SIZES = {"hidden_size": HIDDEN, "num_experts_per_tok": TOP_K}


def build(model, module, config, **settings):
    """A module whose random parameters are exact in bf16, and X as its input."""
    torch = pytest.importorskip("torch")
    source = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    settings = SIZES | settings | {"experts_implementation": "eager"}
    block = getattr(source, module)(getattr(source, config)(**settings)).requires_grad_(False)
    torch.manual_seed(0)
    for tensor in block.state_dict().values():
        tensor.copy_((torch.randn(tensor.shape) / 8).bfloat16())
    return block, torch.from_numpy(X.astype(np.float32))


def in_bf16(tensor):
    return tensor.numpy().astype(bf16)


def routed_like(backend, router, x, top_k=TOP_K, **options):
    """Our routing of the router's logits, which must be its own in some order of slots."""
    logits, weights, ids = (one.numpy() for one in router(x))
    ours = backend.run(ops.route, logits, top_k, **options)
    spread = np.zeros((2, *logits.shape))
    np.put_along_axis(spread[0], ours.ids, ours.routing, axis=-1)
    np.put_along_axis(spread[1], ids, weights, axis=-1)
    np.testing.assert_allclose(*spread, rtol=1e-5)
    return ours


def test_qwen3_moe(backend):
    block, x = build(
        "qwen3_moe", "Qwen3MoeSparseMoeBlock", "Qwen3MoeConfig",
        num_experts=6, moe_intermediate_size=INTERMEDIATE, norm_topk_prob=True,
    )  # fmt: skip
    gate, up = np.split(in_bf16(block.experts.gate_up_proj), 2, axis=1)
    layer = layer_on(backend, {"gate": gate, "up": up, "down": in_bf16(block.experts.down_proj)})
    y = backend.run(layer, X, *routed_like(backend, block.gate, x))
    assert_close(y, block(x[None])[0].numpy())


def test_gpt_oss(backend):
    block, x = build(
        "gpt_oss", "GptOssMLP", "GptOssConfig", num_local_experts=6, intermediate_size=INTERMEDIATE
    )
    experts = block.experts
    fused, bias = in_bf16(experts.gate_up_proj).swapaxes(1, 2), in_bf16(experts.gate_up_proj_bias)
    parts = {
        "gate": fused[:, 0::2],
        "up": fused[:, 1::2],
        "down": in_bf16(experts.down_proj).swapaxes(1, 2),
        "gate_bias": bias[:, 0::2],
        "up_bias": bias[:, 1::2],
        "down_bias": in_bf16(experts.down_proj_bias),
    }
    layer = layer_on(backend, parts, activation=SwiGLU(1.702, 7, 1))
    y = backend.run(layer, X, *routed_like(backend, block.router, x))
    assert_close(y, block(x[None])[0][0].numpy())


def test_the_deepseek_v3_router(backend):
    router, x = build(
        "deepseek_v3", "DeepseekV3TopkRouter", "DeepseekV3Config", num_experts_per_tok=8
    )
    options = {"score": "sigmoid", "groups": 8, "top_groups": 4, "factor": 2.5}
    ours = routed_like(
        backend, router, x, 8, bias=router.e_score_correction_bias.numpy(), **options
    )
    np.testing.assert_allclose(ours.routing.sum(axis=-1), 2.5, rtol=1e-5)
