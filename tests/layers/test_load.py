"""A quantized checkpoint opens as a transformers model."""

import json
import tracemalloc

import pytest
from quantizer_support import save

import mirgen as mg

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from model_support import (  # noqa: E402
    PROMPTS,
    assert_agree,
    edit_config,
    edit_tensors,
    log_probabilities,
    write_models,
)

from mirgen.layers.transformers import load  # noqa: E402


@pytest.mark.backends("torch_cpu", "torch")
@pytest.mark.parametrize(
    ("family", "quantizer", "settings"),
    [
        ("qwen2_moe", "modelopt-mixed", {}),
        ("qwen3_moe", "fp8-block", {}),
        ("mixtral", "awq", {}),
        ("llama", "gptq-scattered", {}),
        ("gpt_oss", "gpt-oss", {}),
        ("qwen3_moe", "mlx-4", {"tie_word_embeddings": True}),
    ],
)
def test_it_matches_transformers_on_the_decoded_weights(
    backend, tmp_path, family, quantizer, settings
):
    quantized, plain = write_models(tmp_path, family, quantizer, **settings)
    model = load(quantized, str(backend.device))
    assert_agree(log_probabilities(model), plain, quantizer)
    large = [name for name, one in model.named_parameters() if one.numel() >= 256 * 256]
    assert not [name for name in large if quantizer != "gpt-oss" or "attn" not in name]
    prompt = torch.tensor(PROMPTS[:1], device=model.device)
    assert model.generate(prompt, max_new_tokens=2, min_new_tokens=2).shape == (1, 18)


def test_the_host_holds_about_one_layer(tmp_path, monkeypatch):
    quantized, _ = write_models(tmp_path, "qwen3_moe", "fp8-block", num_hidden_layers=6)
    # A copy of PyTorch's own, as on a GPU. Only NumPy's arrays are traced.
    monkeypatch.setattr(torch, "from_numpy", torch.tensor)
    load(quantized, "cpu")
    tracemalloc.start()
    try:
        load(quantized, "cpu")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * (quantized / "model.safetensors").stat().st_size / 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda own: own.update({"model.norm.weight": torch.ones(3)}),
            r"norm.weight has shape \(3,",
        ),
        (lambda own: own.pop("model.norm.weight"), "nothing .* for model.norm.weight"),
        (lambda own: own.pop("model.layers.0.mlp.up_proj.scales"), "has no .*up_proj.scales"),
        (lambda own: own.update({"model.layers.0.mlp.act.scales": torch.ones(256)}), "mlp.act"),
        (lambda own: own.update({"lm_head.pre_quant_scale": torch.ones(256)}), "pre_quant_scale"),
    ],
)
def test_a_tensor_that_is_missing_or_passed_over_is_named(tmp_path, change, message):
    quantized, _ = write_models(tmp_path, "llama", "awq")
    edit_tensors(quantized, change)
    with pytest.raises(mg.MirgenError, match=message):
        load(quantized, "cpu")


def test_a_device_or_a_family_that_does_not_exist(tmp_path):
    save(tmp_path, {"hidden_size": 8, "model_type": "of_tomorrow"}, {})
    for device, message in [
        ("tpu", "device must be"),
        ("cuda:99", "no GPU"),
        ("cpu", "of_tomorrow"),
    ]:
        with pytest.raises(mg.MirgenError, match=message):
            load(tmp_path, device)


def test_it_keeps_the_settings_for_generating(tmp_path):
    quantized, _ = write_models(tmp_path, "llama", "fp8-block")
    (quantized / "generation_config.json").write_text(json.dumps({"eos_token_id": [5, 6]}))
    assert load(quantized, "cpu").generation_config.eos_token_id == [5, 6]
    (quantized / "generation_config.json").write_text("{")
    with pytest.raises(mg.MirgenError, match="GenerationConfig"):
        load(quantized, "cpu")


def test_a_head_that_is_stored_is_used_even_if_the_config_ties_it(tmp_path):
    quantized, plain = write_models(tmp_path, "llama", "mlx-4", num_hidden_layers=1)
    edit_config(quantized, tie_word_embeddings=True, architectures=["AutoModel"])
    assert_agree(log_probabilities(load(quantized, "cpu")), plain, "mlx-4")
    edit_config(quantized, num_attention_heads=3)
    with pytest.raises(mg.MirgenError, match="attention heads"):
        load(quantized, "cpu")
