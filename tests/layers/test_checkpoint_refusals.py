"""What bears on a checkpoint's result is applied, or refused by name."""

import numpy as np
import pytest
from checkpoint_support import (
    MODELOPT,
    PREFIX,
    SAMPLES,
    config_of,
    expert_shards,
    write_checkpoint,
)
from moe_support import assert_close, clamped_swiglu, exact_layer, random_experts, random_inputs
from product_support import random_weight
from support import assert_same, bf16, e4m3, f32, normal

import mirgen as mg
from mirgen.layers import Checkpoint, SwiGLU

pytest.importorskip("safetensors")

PARTS = random_experts("bf16")
EXPERTS = {name: array for shard in expert_shards(PARTS) for name, array in shard.items()}
DENSE, HEAD = "model.layers.0.self_attn.o_proj", {"lm_head.weight": normal(7, 96)}
WEIGHT = random_weight("nvfp4", 8, 64)
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"a": {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}},
}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"


def opened(folder, tensors=EXPERTS, **settings):
    return Checkpoint(write_checkpoint(folder, config_of(PARTS, **settings), tensors | HEAD), "cpu")


def compressed(folder, others, **stated):
    tensors = {
        ".weight_packed": WEIGHT.data,
        ".weight_scale": WEIGHT.scales.view(e4m3),
        ".weight_global_scale": np.ones(1, f32),
    }
    named = {DENSE + suffix: array for suffix, array in (tensors | others).items()}
    return opened(folder, EXPERTS | named, quantization_config=COMPRESSED | stated)


def rotating(location, targets, ignore=()):
    step = {"location": location, "targets": targets, "ignore": list(ignore)}
    return {"transform_config": {"config_groups": {"R4": {"type": "hadamard", "apply": [step]}}}}


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "minimax_m3_vl_text", "hidden_act": "silu", "swiglu_alpha": 1.702},
        {"model_type": "minimax_m3_vl", "text_config": {"hidden_act": "swigluoai"}},
        {"model_type": "of_tomorrow", "hidden_act": "swigluoai", "swiglu_limit": 7},
    ],
)
def test_the_activation_of_minimax_m3(tmp_path, settings):
    x, ids, routing = random_inputs(9)
    inputs = x * bf16(8), ids, routing
    y = opened(tmp_path, **settings).moe(0)(*inputs)
    assert_close(y, exact_layer(*inputs, PARTS, clamped_swiglu))


@pytest.mark.backends("reference", "emulator", "emulator900", "cupy")
@pytest.mark.parametrize("kind", ["bf16", "nvfp4"])
def test_experts_with_no_gate(backend, tmp_path, kind):
    parts = random_experts(kind)
    each = [item for shard in expert_shards(parts) for item in shard.items()]
    tensors = {name: array for name, array in each if "gate_proj" not in name}
    config = config_of(parts, model_type="nemotron_h", mlp_hidden_act="relu2", **MODELOPT)
    write_checkpoint(tmp_path, config, tensors)
    layer = Checkpoint(tmp_path, "cuda" if backend.name == "cupy" else "cpu").moe(0)
    inputs = random_inputs(9)
    exact = exact_layer(*inputs, parts, lambda _, up: np.maximum(up, 0) ** 2)
    assert_close(backend.run(layer, *inputs), exact)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"swiglu_alpha": 1.702}, "swiglu_alpha"),
        ({"swiglu_limit": [7, 5]}, "swiglu_limit is given by layer"),
        ({"swiglu_limits": [0, 7]}, "swiglu_limits"),
        ({"swiglu_limit": 7, "hidden_act": "gelu_new"}, "swiglu_limit"),
        ({"swiglu_limit": 7, "model_type": "mixtral"}, "swiglu_limit is 7, but mixtral"),
        ({"mlp_up_softcap": 25, "model_type": "qwen3_moe"}, "mlp_up_softcap"),
        ({"activation_situ_beta": 4, "model_type": "kimi_linear"}, "activation_situ_beta"),
        ({"expert_output_scale": 2, "model_type": "qwen3_moe"}, "expert_output_scale"),
        ({"moe_apply_router_weight_on_input": True}, "moe_apply_router_weight_on_input"),
        ({"hidden_act": "silu", "mlp_hidden_act": "gelu_new"}, "'gelu_new', but hidden_act"),
        ({"moe_novelty": "on"}, "moe_novelty"),
        ({"num_experts_per_tok": None, "moe_active": 2}, "moe_active"),
        ({"zero_expert_num": 4}, "zero_expert_num"),
        ({"moe_intermediate_size": [160, 32]}, "moe_intermediate_size gives several sizes"),
        ({"per_layer_config": {"0": {"hidden_act": "relu"}}}, "hidden_act in per_layer_config"),
        ({"model_type": "muse_spark"}, "'muse_spark', and .* goes through a norm"),
        ({"model_type": "nemotron_h", "mlp_hidden_act": "silu"}, "'silu' is not supported"),
    ],
)
def test_refused_experts_leave_the_dense_weights(tmp_path, settings, message):
    checkpoint = opened(tmp_path, **settings)
    with pytest.raises(mg.MirgenError, match=message):
        checkpoint.moe(0)
    assert_same(checkpoint.weight("lm_head"), HEAD["lm_head.weight"])


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ({"moe_router_logit_softcapping": 30}, "score", "moe_router_logit_softcapping"),
        ({"routed_scaling_factor": "n/a"}, "factor", "must be a positive number"),
        ({"router_novelty": 3}, "score", "router_novelty"),
        ({"model_type": "mixtral", "scoring_func": "sigmoid"}, "score", "scoring_func is"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "renormalize", "norm_topk_prob"),
        ({"route_scale": 2, "routed_scaling_factor": 3}, "factor", "is 3, but route_scale is 2"),
        ({"model_type": "gemma4_text"}, "factor", "per_expert_scale"),
        ({"topk_method": "group_limited_greedy", "n_group": 5, "topk_group": 2}, "groups", "topk_"),
        ({}, "renormalize", "no norm_topk_prob"),
    ],
)
def test_a_refused_router_leaves_the_experts(tmp_path, settings, name, message):
    checkpoint = opened(tmp_path, **settings)
    with pytest.raises(mg.MirgenError, match=message):
        getattr(checkpoint.config, f"router_{name}")
    assert checkpoint.moe(0).up.shape == PARTS["up"].shape


@pytest.mark.parametrize("model_type", [None, "of_tomorrow"])
def test_a_plain_config_is_taken_at_its_word(tmp_path, model_type):
    understood = {"swiglu_limit": 9, "scoring_func": "sigmoid", "norm_topk_prob": False}
    understood |= {"routed_scaling_factor": 2.5, "num_experts_per_tok": [2, 2]}
    harmless = {"router_aux_loss_coef": 0.1, "attn_logit_softcapping": 50, "mlp_only_layers": [3]}
    harmless |= {"swiglu_limits": [0, 0], "moe_novelty": None, "rope_novelty": 1}
    checkpoint = opened(tmp_path, model_type=model_type, **understood, **harmless)
    config = checkpoint.config
    assert checkpoint.moe(0).activation == SwiGLU(limit=9)
    router = config.router_score, config.router_renormalize, config.router_factor, config.top_k
    assert router == ("sigmoid", False, 2.5, 2)


@pytest.mark.parametrize(
    ("suffix", "array"),
    [
        (".weight_g_idx", np.arange(64, dtype=np.int32) % 4),
        (".weight_zero_point", np.ones((8, 4), e4m3)),
        (".pre_quant_scale", np.ones(64, f32)),
        (".R4_input.weight", np.eye(16, dtype=f32)),
        (".novelty", np.ones(1, f32)),
        (".weight", normal(8, 64)),
    ],
)
def test_a_tensor_beside_a_quantized_weight_is_named(tmp_path, suffix, array):
    with pytest.raises(mg.MirgenError, match=rf"{DENSE}{suffix}\b"):
        compressed(tmp_path, {suffix: array}).weight(DENSE)


def test_tensors_that_change_nothing(tmp_path):
    others = {
        ".weight_g_idx": np.arange(64, dtype=np.int32) // 16,
        ".weight_zero_point": np.zeros((8, 4), e4m3),
        ".weight_shape": np.array([8, 64]),
        ".input_global_scale": np.ones(1, f32),
        ".k_scale": np.ones(1, f32),
        ".bias": normal(8),
        "_b.novelty": normal(8),
    }
    assert_same(compressed(tmp_path, others).weight(DENSE).data, WEIGHT.data)


def test_the_global_scale_of_mlx_is_named(tmp_path):
    tensors = {"q.weight": WEIGHT.data.view(np.uint32), "q.scales": WEIGHT.scales}
    tensors["q.global_scale"] = np.ones(1, f32)
    with pytest.raises(mg.MirgenError, match=r"q\.global_scale"):
        opened(tmp_path, tensors, quantization={"mode": "nvfp4"}).weight("q")


def test_only_a_quantizers_tensors_count_beside_a_plain_weight(tmp_path):
    tensors = {name: normal(5, 96) for name in ("gate.weight", "gate.tid2eid", "q.weight")}
    checkpoint = opened(tmp_path, tensors | {"q.pre_quant_scale": normal(96)})
    assert_same(checkpoint.weight("gate"), tensors["gate.weight"])
    with pytest.raises(mg.MirgenError, match=r"q\.pre_quant_scale"):
        checkpoint.weight("q")


@pytest.mark.parametrize("name", ["norm.weight", "2.up_proj.novelty", "2.w3.weight", "scale"])
def test_a_tensor_among_the_experts_is_named(tmp_path, name):
    with pytest.raises(mg.MirgenError, match=f"{PREFIX}.{name}$"):
        opened(tmp_path, EXPERTS | {f"{PREFIX}.{name}": normal(96)}).moe(0)


@pytest.mark.parametrize(
    ("others", "settings", "message"),
    [
        (EXPERTS, {}, f"{PREFIX}.0.down_proj.weight"),
        ({f"{PREFIX}.down_proj_scale": normal(5)}, {}, "down_proj_scale"),
        ({f"{PREFIX}.gate_up_proj_bias": normal(5, 320)}, {"swiglu_limit": 7}, "interleaved"),
    ],
)
def test_fused_experts_in_doubt(tmp_path, others, settings, message):
    both = np.concatenate([PARTS["gate"], PARTS["up"]], axis=1)
    tensors = {f"{PREFIX}.gate_up_proj": both, f"{PREFIX}.down_proj": PARTS["down"]}
    with pytest.raises(mg.MirgenError, match=message):
        opened(tmp_path, tensors | others, **settings).moe(0)


@pytest.mark.parametrize("location", ["input", "output"])
@pytest.mark.parametrize("targets", [["re:.*o_proj$"], [DENSE], ["Linear"], "Linear"])
def test_a_rotation_at_run_time_is_named(tmp_path, location, targets):
    checkpoint = compressed(tmp_path, {}, **rotating(location, targets, ["lm_head"]))
    with pytest.raises(mg.MirgenError, match=f"transform_config applies 'R4' to its {location}"):
        checkpoint.weight(DENSE)
    assert_same(checkpoint.weight("lm_head"), HEAD["lm_head.weight"])


def test_a_rotation_of_experts_under_other_names(tmp_path):
    shards = expert_shards(PARTS, names=("w1", "w3", "w2"))
    stated = COMPRESSED | rotating("input", ["re:.*down_proj$"])
    write_checkpoint(tmp_path, config_of(PARTS, quantization_config=stated), *shards)
    with pytest.raises(mg.MirgenError, match="transform_config"):
        Checkpoint(tmp_path, "cpu").moe(0)


def test_a_rotation_that_is_in_the_weights_already(tmp_path):
    checkpoint = compressed(tmp_path, {}, **rotating("weight_input", ["Linear"]))
    assert_same(checkpoint.weight(DENSE).data, WEIGHT.data)


def test_a_tensor_in_two_shards(tmp_path):
    first, second = ({"q.weight": np.full((2, 8), one, f32)} for one in (1, 2))
    write_checkpoint(tmp_path, config_of(PARTS), first | HEAD, second | HEAD)
    assert_same(Checkpoint(tmp_path, "cpu").weight("q"), second["q.weight"])
    (tmp_path / "model.safetensors.index.json").unlink()
    checkpoint = Checkpoint(tmp_path, "cpu")
    assert_same(checkpoint.weight("lm_head"), HEAD["lm_head.weight"])
    with pytest.raises(mg.MirgenError, match=r"q\.weight is stored twice.*model-1.*model-2"):
        checkpoint.weight("q")


@pytest.mark.parametrize("file", ["model-2.safetensors", "model.safetensors.index.json"])
def test_a_git_lfs_pointer_is_named(tmp_path, file):
    write_checkpoint(tmp_path, config_of(PARTS), *expert_shards(PARTS))
    (tmp_path / file).write_text(LFS_POINTER)
    with pytest.raises(mg.MirgenError, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        Checkpoint(tmp_path, "cpu").moe(0)


def test_the_root_of_a_cache_entry_names_its_snapshots(tmp_path):
    (tmp_path / "snapshots" / "4f2a").mkdir(parents=True)
    with pytest.raises(mg.MirgenError, match=r"Hugging Face cache entry.*snapshots/4f2a"):
        Checkpoint(tmp_path, "cpu")


def test_a_folder_under_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(SAMPLES))
    assert Checkpoint("~/mlx-mxfp8", "cpu").config.format is mg.mxfp8
    with pytest.raises(mg.MirgenError, match="~nobody-of-that-name/model is not a folder"):
        Checkpoint("~nobody-of-that-name/model", "cpu")
