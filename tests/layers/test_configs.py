import json

import pytest

import mirgen as mg
from mirgen.layers import GeGLU, SwiGLU
from mirgen.layers.checkpoints.configs import read_config

DENSE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


def read(folder, settings):
    (folder / "config.json").write_text(json.dumps(settings))
    return read_config(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows(tmp_path, encoding):
    for name, settings in [("config", DENSE), ("hf_quant_config", {"quant_algo": "NVFP4"})]:
        text = json.dumps(settings, indent=2)
        (tmp_path / f"{name}.json").write_text(text, encoding, newline="\r\n")
    config = read_config(tmp_path / "config.json")
    assert (config.hidden_size, config.head_dim, config.kv_heads) == (64, 16, 4)
    assert (config.method, config.format) == ("modelopt", mg.nvfp4)


def test_values_typed_by_hand(tmp_path):
    config = read(tmp_path, {"hidden_size": "64", "head_dim": 8.0, "hidden_act": " SiLU "})
    assert (config.hidden_size, config.head_dim, config.activation) == (64, 8, SwiGLU())


def test_a_nested_text_config(tmp_path):
    text = DENSE | {"hidden_activation": "gelu_pytorch_tanh", "dtype": None}
    outer = {"hidden_size": 8, "dtype": "float16", "quantization": {"mode": "mxfp8"}}
    config = read(tmp_path, outer | {"text_config": text, "vision_config": {"hidden_size": 16}})
    assert (config.hidden_size, config.activation) == (64, GeGLU())
    assert (config.dtype, config.format) == (mg.f16, mg.mxfp8)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"num_experts": 0}, (None, None, None, None)),
        ({"num_local_experts": 8, "experts_per_token": 4}, (8, 4, 96, None)),
        (
            {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
            (8, 2, 32, None),
        ),
        ({"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 2}, (8, 2, 96, 192)),
    ],
)
def test_each_family_names_its_experts(tmp_path, settings, expected):
    config = read(tmp_path, DENSE | settings)
    sizes = config.expert_intermediate_size, config.shared_intermediate_size
    assert (config.experts, config.top_k, *sizes) == expected


def test_gpt_oss_has_its_own_activation_and_biases(tmp_path):
    config = read(tmp_path, DENSE | {"model_type": "gpt_oss", "swiglu_limit": 5})
    assert (config.activation, config.expert_bias) == (SwiGLU(1.702, 5, 1), True)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("stated", "name"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_algo": "NVFP4_AWQ"}, "nvfp4_awq"),
        ({"group_size": 64, "bits": 4, "mode": "vector"}, "vector"),
        (compressed(type="int", num_bits=3, group_size=128), "int3/128"),
    ],
)
def test_an_unsupported_method_is_named(tmp_path, stated, name):
    with pytest.raises(mg.MirgenError, match=f"config.json: .*'{name}' is not supported"):
        read(tmp_path, DENSE | {"quantization_config": stated})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not valid JSON"),
        ("[]", "must hold a JSON object"),
        ("{}", "has no hidden_size"),
        ('{"hidden_size": 6.4}', "hidden_size must be a whole number, not 6.4"),
        ('{"hidden_size": "n/a"}', "hidden_size must be a positive number, not 'n/a'"),
        ('{"hidden_size": 8, "swiglu_limit": NaN}', "swiglu_limit must be a positive number"),
        ('{"text_config": 3}', "text_config must be an object"),
        ('{"dim": 8, "ffn_dim": 8, "num_experts": 2}', "num_experts_per_tok must be from 1 to 2"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(mg.MirgenError, match=f"config.json:? {message}"):
        read_config(tmp_path)
