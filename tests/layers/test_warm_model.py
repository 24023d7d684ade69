import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoint_support import MODELOPT, SAMPLES, config_of, expert_shards, write_checkpoint
from moe_support import random_experts, random_inputs
from product_support import random_weight
from serving_support import output_of, start_python
from support import e4m3, normal

import mirgen as mg
from mirgen import ops
from mirgen.api.launcher import Launcher
from mirgen.backends.cache.cubins import is_cached
from mirgen.backends.cuda.driver import gpu
from mirgen.backends.emulator.device import Emulator
from mirgen.layers import Checkpoint, Linear
from mirgen.layers.checkpoints.model_variants import model_variants
from mirgen.layers.checkpoints.vllm_shapes import Ranks

pytest.importorskip("safetensors")

SERVER = """
import sys, cupy, ml_dtypes, numpy
from mirgen import ops
from mirgen.layers import Checkpoint

checkpoint = Checkpoint(sys.argv[1])
layer, config = checkpoint.moe(0), checkpoint.config
x, logits = (
    cupy.asarray(numpy.tile(numpy.linspace(-1, 1, width), (4097, 1)).astype(ml_dtypes.bfloat16))
    for width in (config.hidden_size, config.experts)
)
last_rows = [
    layer(x[:tokens], *ops.route(logits[:tokens], config.top_k))[-1].get().astype("f4")
    for tokens in range(1, 4098)
]
errors = numpy.linalg.norm(last_rows - last_rows[0], axis=1) / numpy.linalg.norm(last_rows[0])
print((errors < 1e-2).sum(), "agree")
"""


@pytest.fixture
def prove(mirgen, instant_compiler, tmp_path, monkeypatch):
    """Warms a model, and then proves that what the test has run needs no other kernel."""
    monkeypatch.setenv("MIRGEN_RECORD", str(tmp_path / "run.jsonl"))
    for one in vars(ops).values():
        if isinstance(one, Launcher):
            one._calls.clear()

    def prove(model):
        mirgen(f"warm --arch sm_90a --arch sm_80 --model {model}")
        monkeypatch.setenv("MIRGEN_NO_COMPILE", "1")
        return mirgen("warm run.jsonl --arch sm_90a --arch sm_80")

    return prove


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "compressed-tensors-mxfp4/config.json"])
@pytest.mark.parametrize("out_dtype", [None, mg.f32])
def test_a_checkpoints_experts_need_nothing_else(name, out_dtype, prove):
    layer = Checkpoint(SAMPLES / Path(name).parts[0], "cpu").moe(0, range(1, 3))
    layer(normal(5, 64), *ops.route(normal(5, 3), 2), out_dtype=out_dtype)
    assert "0 compiled" in prove(SAMPLES / name)


def test_every_kernel_that_1_to_4097_tokens_select_is_cached(prove, monkeypatch):
    layer = Checkpoint(SAMPLES / "gpt-oss-mxfp4", "cpu").moe(0)
    prove(SAMPLES / "gpt-oss-mxfp4")
    selected = set()
    monkeypatch.setenv("MIRGEN_BACKEND", "emulator")
    monkeypatch.setattr(Emulator, "arch", 900)
    monkeypatch.setattr(Emulator, "function", lambda _, source, *rest: selected.add(source))
    monkeypatch.setattr(Emulator, "launcher", lambda *_: (lambda _: None, [0] * 7))
    inputs = random_inputs(4097, experts=3, hidden=64)
    for tokens in range(1, 4098):
        layer(*(one[:tokens] for one in inputs))
    ops._launch_moe._calls.clear()
    assert len(selected) > 6
    assert all(is_cached(source, Emulator().target) for source in selected)


def test_a_folder_gives_shapes_that_its_config_does_not(prove):
    fused = random_weight("nvfp4", 80, 64)
    tensors = {
        "qkv.weight": fused.data,
        "qkv.weight_scale": fused.scales.view(e4m3),
        "qkv.weight_scale_2": np.ones((), np.float32),
        "qkv.bias": normal(80),
        "model.embed_tokens.weight": normal(50, 64),
    }
    checkpoint = Checkpoint(
        write_checkpoint(Path(), {"hidden_size": 64} | MODELOPT, tensors), "cpu"
    )
    table = checkpoint.weight("model.embed_tokens")
    x = ops.embedding(table, np.arange(3))
    Linear(checkpoint.weight("qkv"), tensors["qkv.bias"])(x)
    Linear(table)(x)
    assert "0 compiled" in prove(".")


@pytest.mark.parametrize(
    "sample", ["awq", "compressed-tensors-w8a8", "fp8-block", "gptq-desc-act", "mlx-affine"]
)
def test_the_layers_of_other_formats_need_nothing_else(sample, prove):
    checkpoint, name = Checkpoint(SAMPLES / sample, "cpu"), "model.layers.0.self_attn.q_proj"
    for input_format in {None, checkpoint.input_format(name)}:
        checkpoint.linear(name, input_format=input_format)(normal(3, 256))
        layer = checkpoint.moe(0, range(1, 2), input_format=input_format)
        layer(*random_inputs(3, hidden=256))
    assert "0 compiled" in prove(SAMPLES / sample)


def test_one_of_vllms_ranks_holds_its_share_of_latent_attention(tmp_path):
    config = {"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 2048}
    config |= {"q_lora_rank": 384, "kv_lora_rank": 512, "v_head_dim": 128}
    config |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    variants = model_variants(write_checkpoint(tmp_path, config), ranks=Ranks(2))
    shapes = {(one.settings["out_features"], one.settings["in_features"]) for one in variants}
    assert shapes == {(960, 1024), (768, 384), (1024, 512), (2048, 1024), (1024, 1024)}


def test_a_grouped_router_is_warmed(prove):
    config = {"hidden_size": 64, "moe_intermediate_size": 32, "n_routed_experts": 8}
    config |= {"num_experts_per_tok": 2, "n_group": 4, "topk_group": 2}
    Path("config.json").write_text(json.dumps(config))
    bias = np.zeros(8, np.float32)
    ops.route(normal(3, 8), 2, score="sigmoid", bias=bias, groups=4, top_groups=2)
    assert "0 compiled" in prove("config.json")


def test_experts_with_no_gate_in_a_latent_space_are_warmed(prove):
    parts = random_experts("nvfp4")
    shards = [
        {name: array for name, array in one.items() if "gate_proj" not in name}
        for one in expert_shards(parts)
    ]
    config = config_of(parts, model_type="nemotron_h", **MODELOPT)
    config |= {"moe_latent_size": config["hidden_size"], "hidden_size": 32}
    Checkpoint(write_checkpoint(Path(), config, *shards), "cpu").moe(0)(*random_inputs(3, top_k=2))
    assert "0 compiled" in prove(".")


def test_a_softmax_router_with_a_bias_is_warmed(prove):
    config = {"model_type": "ernie4_5_moe", "hidden_size": 64, "moe_intermediate_size": 32}
    Path("config.json").write_text(json.dumps(config | {"moe_num_experts": 8, "moe_k": 2}))
    ops.route(normal(3, 8), 2, bias=np.zeros(8, np.float32))
    assert "0 compiled" in prove("config.json")


@pytest.mark.parametrize(
    ("settings", "status", "message"),
    [
        ({"model_type": "phimoe"}, 0, "Skipped ops.route"),
        ({"scoring_func": "sqrtsoftplus"}, 0, "it has no 'sqrtsoftplus' score"),
        ({"model_type": "muse_spark"}, 1, "goes through a norm"),
        ({"swiglu_limits": [0, 7]}, 1, "swiglu_limits"),
        ({"num_experts": None, "n_experts": 8}, 1, "n_experts"),
        ({"num_experts": None, "block_configs": [{"ffn": {}}]}, 1, "block_configs"),
    ],
)
def test_what_cannot_be_warmed_is_named(settings, status, message, mirgen, instant_compiler):
    config = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": 8, "moe_k": 2}
    Path("config.json").write_text(json.dumps(config | settings))
    assert message in mirgen("warm --arch sm_80 --model config.json", status)


def test_a_folder_under_the_home_folder(mirgen, instant_compiler, monkeypatch):
    monkeypatch.setenv("HOME", str(SAMPLES))
    assert "inferred" not in mirgen("warm --arch sm_80 --model ~/mlx-mxfp8")


@pytest.mark.parametrize(
    ("family", "format", "dtype"),
    [
        ("qwen3_moe", mg.nvfp4, "bfloat16"),
        ("qwen3_moe", mg.mxfp8, "float16"),
        ("gpt_oss", None, "bfloat16"),
    ],
)
def test_a_converted_transformers_model_needs_nothing_else(family, format, dtype, prove):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    import transformers_support as client

    from mirgen.layers.transformers import convert

    model = client.random_model(family, getattr(torch, dtype), num_key_value_heads=1)
    model.config.save_pretrained(".")
    convert(model, format)(client.TEXT)
    assert "0 compiled" in prove(f"config.json --quantize {format}" if format else "config.json")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("warm --model absent", "cannot read absent"),
        ("warm --model config.json", "describes no linear or expert layer"),
        ("warm --model config.json --quantize int4", "must be nvfp4, mxfp4, mxfp8, fp8_"),
        ("warm --tensor-parallel-size 2", "needs --model"),
        ("warm --quantize nvfp4", "needs --model"),
        ("warm config.json", "--model"),
        ("warm .", "--model"),
    ],
)
def test_an_error_names_its_cause(command, message, mirgen):
    Path("config.json").write_text('{"hidden_size": 64}')
    assert message in mirgen(command, 1)


@pytest.mark.gpu
def test_a_cache_warmed_with_no_gpu_serves_1_to_4097_tokens(tmp_path):
    pytest.importorskip("cupy")
    model, built, copy = SAMPLES / "gpt-oss-mxfp4", tmp_path / "built", tmp_path / "copy"
    warm = ["-m", "mirgen", "warm", "--model", model, "--arch", gpu(0).target]
    output_of(start_python(*warm, CUDA_VISIBLE_DEVICES="", MIRGEN_CACHE_DIR=str(built)))
    shutil.copytree(built, copy)
    paths = [copy, *copy.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    # Root ignores permission bits, so the times are compared too.
    before = [path.stat().st_mtime_ns for path in paths]
    strict = {"MIRGEN_CACHE_DIR": str(copy), "MIRGEN_NO_COMPILE": "1"}
    assert output_of(start_python("-c", SERVER, model, **strict)) == "4097 agree\n"
    assert [path.stat().st_mtime_ns for path in paths] == before
    assert gpu(0).name in output_of(start_python("-m", "mirgen", "doctor", **strict))
