"""Tiny random models of the families in the installed transformers."""

import copy
import dataclasses
import importlib
import re
from pathlib import Path

import torch
import transformers

HIDDEN, EXPERTS, TOP_K, VOCABULARY = 64, 16, 2, 96
TEXT = torch.arange(3, 27).reshape(2, 12)

_MODELS = Path(transformers.__file__).parent / "models"
_EXPERT_COUNT = r"(moe_)?(num|n)_(local_|routed_)?experts"
# Values for a config's fields, by the first pattern that a name matches.
_SMALL = {
    _EXPERT_COUNT: EXPERTS,
    r"num_experts_per_tok|top_k_experts|moe_k|moe_topk": TOP_K,
    r"hidden_size|d_model": HIDDEN,
    r"\w*vocab_size\w*": VOCABULARY,
    r"moe_intermediate_size|expert_ffn_hidden_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|share_expert_dim": 96,
    r"num_(hidden_|decoder_)?layers|n_layers|(en|de)coder_layers": 2,
    r"first_k_dense_replace|num_dense_layers|num_sparse_(en|de)coder_layers": 1,
    r"(en|de)coder_sparse_step": 2,
    r"mamba_(n|num)_heads": 4,
    r"n_groups|o_groups|index_num_heads|indexer_kv_heads": 1,
    r"\w*_heads": 2,
    r"qk_(rope|nope)_head_dim": 16,
    r"\w*head_dim|d_kv|kv_channels|mamba_d_head|\w*_rank|(moe|router)_hidden_size": 32,
    r"mamba_d_state|ssm_state_size|(mamba_)?chunk_size": 8,
    r"(pad|bos|eos|decoder_start)_token_id": 0,
    r"max_position_embeddings|max_seq_len": 64,
    r"depth": 1,
    r"is_moe|enable_moe_block": True,
}
_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_QWEN_4 = {"indexer_budget": 16, "indexer_compress_ratio": 4, "output_gate_type": "silu"}
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4}
# What a family needs beyond that, to be valid and to have experts within two layers.
_SPECIAL = {
    "beam": _SPARSE,
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": EXPERTS, "moe_top_k": TOP_K},
    },
    "deepseek_ocr2_text": _SPARSE,
    # Its layer with experts does not run in transformers 5.17.
    "doge": {"is_moe": transformers.__version__ >= "5.27"},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_vision_encoder": _SPARSE | {"adapter_in_dim": HIDDEN, "adapter_out_dim": HIDDEN},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 96],
        "rope_parameters": _THREE_AXES | {"mrope_section": [6, 6, 4]},
    },
    "flint": {"mlp_only_layers": [0]},
    "glm4v_moe_text": {"rope_parameters": _THREE_AXES | {"mrope_section": [2, 3, 3]}},
    "glm5_next_text": _SPARSE | {"qk_rope_head_dim": 0},
    "hy_v4_vl_text": {"rope_parameters": _THREE_AXES | {"mrope_section": [2, 3, 3]}},
    "kolibri1_1": {"mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 96},
    "qwen4_exp_text": _QWEN_4,
    "qwen4_moe_text": _QWEN_4,
    "step3p5": _SPARSE | {"sliding_window": 16},
    "vitpose_backbone": {"part_features": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_packages():
    """The folders in transformers that count experts, or have a module for them."""
    marks = {"configuration": rf"\b{_EXPERT_COUNT}:", "modeling": r"\nclass \w+Experts\("}
    return sorted(
        {
            file.parent.name
            for kind, mark in marks.items()
            for file in _MODELS.glob(f"*/{kind}_*.py")
            if b"xperts" in (text := file.read_bytes()) and re.search(mark, text.decode())
        }
    )


def _classes(package, kind, base):
    for file in sorted((_MODELS / package).glob(f"{kind}_*.py")):
        module = importlib.import_module(f"transformers.models.{package}.{file.stem}")
        for one in vars(module).values():
            if (
                isinstance(one, type)
                and issubclass(one, base)
                and one.__module__ == module.__name__
            ):
                yield one


def fields(config_class):
    """With their defaults."""
    return {one.name: one.default for one in dataclasses.fields(config_class)}


def moe_config_classes(package):
    """One for each model_type that counts experts, itself or in a part with no type of its own."""
    found = {}
    for one in _classes(package, "configuration", transformers.PreTrainedConfig):
        parts = [part for part in one.sub_configs.values() if getattr(part, "model_type", 1) == ""]
        names = [name for config in (one, *parts) for name in fields(config)]
        if one.model_type and any(re.fullmatch(_EXPERT_COUNT, name) for name in names):
            found.setdefault(one.model_type, one)
    assert found, f"no config of {package} counts its experts under a name that this test knows"
    return list(found.values())


def tiny_config(config_class, **settings):
    small = {}
    for name in fields(config_class):
        values = [value for pattern, value in _SMALL.items() if re.fullmatch(pattern, name)]
        small |= {name: values[0]} if values else {}
    special = _SPECIAL.get(config_class.model_type, {})
    return config_class(**copy.deepcopy(small | special | settings))


def tiny_multimodal_config(model_type):
    whole = transformers.CONFIG_MAPPING[model_type]
    parts = {name: getattr(whole(), name) for name in ("text_config", "vision_config")}
    return whole(**{name: part and tiny_config(type(part)) for name, part in parts.items()})


def _model_class(config_class):
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    ):
        if config_class in mapping:
            return mapping[config_class]
    package = config_class.__module__.split(".")[-2]
    models = _classes(package, "modeling", transformers.PreTrainedModel)
    runnable = [one for one in models if "forward" in vars(one)]
    return [one for one in runnable if one.config_class is config_class][-1]


def tiny_model(config):
    """In bf16, but for what the family keeps in f32."""
    torch.manual_seed(0)
    model = _model_class(type(config))._from_config(
        config, dtype=torch.bfloat16, attn_implementation="eager", experts_implementation="eager"
    )
    # Some of these start as zeros, and would then prove nothing.
    for name, tensor in model.state_dict().items():
        if re.search(r"\.(experts|gate|router)\.|_bias$", name) and tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape) / 8)
    return model.eval().requires_grad_(False)


def output_of(model):
    """Its logits, or else its last hidden states."""
    config = model.config
    torch.manual_seed(0)
    if config.model_type == "vitpose_backbone":
        pixels = torch.randn(1, 3, *config.image_size).to(model.dtype)
        return model(pixels, dataset_index=torch.tensor([1])).feature_maps[0].float()
    if config.model_type == "qwen3_omni_moe_talker_text":
        embeddings = torch.randn(*TEXT.shape, HIDDEN).to(model.dtype)
        return model(inputs_embeds=embeddings, use_cache=False)[0].float()
    if config.model_type == "dots3_note_vision_encoder":
        patches = torch.randn(16, 3 * config.patch_size**2).to(model.dtype)
        return model(patches, torch.tensor([[1, 4, 4]]))[0].float()
    more = {"decoder_input_ids": TEXT} if config.is_encoder_decoder else {}
    return model(input_ids=TEXT, use_cache=False, **more)[0].float()


def assert_near(ours, theirs, tolerance=2e-2):
    assert (ours.float() - theirs.float()).norm() < tolerance * theirs.float().norm()
