"""Small quantized models on disk, each beside a plain one that has its decoded weights."""

import json
import re

import numpy as np
import safetensors.torch
import torch
import transformers
from quantizer_support import QUANTIZERS, bf16, f32, modelopt, mxfp4, save
from safetensors.numpy import load_file

VOCABULARY = 128
PROMPTS = np.random.default_rng(0).integers(3, VOCABULARY, (3, 16)).tolist()
# Two ranks get whole blocks of 128. Each token takes two of four experts.
_SIZES = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": VOCABULARY}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
_SIZES |= {"num_hidden_layers": 1, "max_position_embeddings": 64, "tie_word_embeddings": False}
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
FAMILIES = {
    "llama": {"num_hidden_layers": 2},
    # With biases, a shared expert and a dense layer.
    "qwen2_moe": _QWEN
    | {"shared_expert_intermediate_size": 256, "mlp_only_layers": [0]}
    | {"num_attention_heads": 2, "num_hidden_layers": 2},
    "qwen3_moe": _QWEN | {"norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 160},
}
_PRODUCT = re.compile(r"(.*\.(\w+_proj|w[123]))\.weight")


def write_models(folder, family, quantizer, **settings):
    """Returns the quantized model's folder, and the plain one's."""
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(folder / "plain")
    rng, plain, stored = np.random.default_rng(0), {}, {}
    for name, array in load_file(folder / "plain/model.safetensors").items():
        own, plain[name] = _random_tensors(rng, quantizer, name, array.shape)
        stored |= own
    config = model.config.to_diff_dict() | {"dtype": "bfloat16"}
    quantized = config | {"quantization_config": _settings(quantizer, plain)}
    return save(folder / "quantized", quantized, stored), save(folder / "plain", config, plain)


def edit_config(folder, **changes):
    """None removes a key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: one for key, one in config.items() if one is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: one.clone() for name, one in safetensors.torch.load_file(file).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, file)


def _settings(quantizer, names):
    if quantizer == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["*.self_attn", "lm_head"]}
    if quantizer.startswith(("fp8", "awq")):
        routers = [name.removesuffix(".weight") for name in names if name.endswith("gate.weight")]
        return QUANTIZERS[quantizer][0] | {"modules_to_not_convert": routers}
    if quantizer != "modelopt-mixed":
        return QUANTIZERS[quantizer][0]
    modules = [match[1] for match in map(_PRODUCT.fullmatch, names) if match]
    layers = {one: {"quant_algo": "FP8" if "attn" in one else "NVFP4"} for one in modules}
    return modelopt("MIXED_PRECISION", quantized_layers=layers)


def _random_tensors(rng, quantizer, name, shape):
    if quantizer == "gpt-oss" and name.endswith("_proj"):
        data, scales, values = mxfp4(rng, shape[0], shape[2], shape[1])
        blocks = data.reshape(*scales.shape, 16)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.swapaxes(1, 2)
    is_table = quantizer.startswith("mlx") and len(shape) == 2 and shape[1] % 64 == 0
    if quantizer != "gpt-oss" and (is_table or _PRODUCT.fullmatch(name)):
        if quantizer == "modelopt-mixed":
            quantizer = "modelopt-fp8" if "attn" in name else "modelopt-nvfp4"
        tensors, values = QUANTIZERS[quantizer][1](rng, *shape)
        return {name.removesuffix(".weight") + key: one for key, one in tensors.items()}, values
    if "norm" in name:
        values = rng.uniform(0.75, 1.25, shape)
    else:
        is_product = len(shape) > 1 and not re.search("embed|bias", name)
        values = rng.normal(0, shape[-1] ** -0.5 if is_product else 0.5, shape)
    return {name: values.astype(bf16)}, values.astype(bf16).astype(f32)


@torch.no_grad()
def log_probabilities(model, texts=PROMPTS):
    """Of each next token, after each position of the texts."""
    logits = model(torch.tensor(texts, device=model.device)).logits
    return logits.float().log_softmax(-1).cpu().numpy()


def _tolerance(quantizer):
    quantizes_rows = "fp8" in quantizer or quantizer in ("compressed-w8a8", "modelopt-mixed")
    return 0.1 if quantizes_rows else 0.02


def errors_of(ours, plain_folder, quantizer, texts=PROMPTS):
    """Each position's RMS error against transformers in f32. The values spread by about 1."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    auto = transformers.AutoModelForCausalLM
    model, gaps = auto.from_pretrained(plain_folder, dtype=torch.float32, **options), [np.inf]

    def note_gap(router, arguments, _):
        logits = torch.nn.functional.linear(
            arguments[0], router.weight, getattr(router, "bias", None)
        )
        best = logits.topk(3).values.reshape(len(PROMPTS), -1, 3)
        gaps.append((best[..., 1] - best[..., 2]).numpy())

    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "mlp.router")):
            module.register_forward_hook(note_gap)
    theirs = log_probabilities(model, texts)
    errors = np.sqrt(((ours - theirs) ** 2).mean(-1))
    # A near tie in the router may pick another expert, which no tolerance covers. Only the last
    # layer has experts, so other positions do not feel it.
    errors = errors[np.broadcast_to(gaps[-1] > 2 * _tolerance(quantizer), errors.shape)]
    print(f"{len(errors)} positions: median {np.median(errors):.4f}, largest {errors.max():.4f}")
    assert len(errors) > 24
    assert theirs.std(-1).min() > 0.5
    return errors


def assert_agree(ours, plain_folder, quantizer, texts=PROMPTS):
    errors = errors_of(ours, plain_folder, quantizer, texts)
    assert errors.max() < _tolerance(quantizer)
    return errors
