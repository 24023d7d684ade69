"""The keys of a config that mirgen understands, and a search for others that could matter."""

import re
from collections.abc import Iterator
from typing import Any

from mirgen.layers.checkpoints.settings import Settings

# The names that families give each size. The first that a config has is taken.
SIZES = {
    "hidden": "hidden_size d_model n_embd dim",
    "heads": "num_attention_heads n_head n_heads",
    "kv_heads": "num_key_value_heads n_kv_heads",
    "head_dim": "head_dim",
    "dense": "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size "
    "mlp_only_intermediate_size",
    "intermediate": "intermediate_size ffn_hidden_size ffn_dim n_inner",
    "experts": "num_experts num_local_experts n_routed_experts moe_num_experts",
    "top_k": "num_experts_per_tok num_experts_per_token experts_per_token top_k_experts "
    "moe_k moe_topk moe_top_k",
    "expert_hidden": "moe_latent_size",
    "expert": "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size",
    "shared": "shared_expert_intermediate_size shared_intermediate_size share_expert_dim "
    "moe_shared_expert_intermediate_size",
    "each_shared": "shared_experts_intermediate_size",
    "shared_count": "n_shared_experts num_shared_experts moe_num_shared_experts",
}
# The same for the settings of the arithmetic. Where a config has several, they must agree.
SETTINGS = {
    "activation": "mlp_hidden_act hidden_activation hidden_act activation_function",
    "alpha": "swiglu_alpha",
    "limit": "swiglu_limit",
    "identity_experts": "zero_expert_num",
    "score": "scoring_func score_func score_function expert_selection_fn "
    "moe_router_activation moe_router_activation_func",
    "renormalize": "norm_topk_prob moe_renormalize route_norm norm_expert_weight",
    "factor": "routed_scaling_factor route_scale router_scaling_factor "
    "moe_routed_scaling_factor moe_router_scaling_factor",
    "groups": "n_group num_expert_group num_expert_groups",
    "top_groups": "topk_group num_limited_groups",
    "method": "topk_method",
}
# A model has no experts where one of these is false.
SWITCHES = ("enable_moe_block", "is_moe", "use_moe")

_UNDERSTOOD = {*" ".join([*SIZES.values(), *SETTINGS.values()]).split(), *SWITCHES}


def _words(words: str) -> re.Pattern[str]:
    """Matches a key that has one of them between its underscores."""
    return re.compile(rf"(^|_)({'|'.join(words.split())})(_|$)")


# Keys that leave the routed experts and their router alone.
_ELSEWHERE = _words(
    # Other parts of a model.
    "attn attention qk qkv kv index indexer rope mamba ssm kda conv time_step shared? mtp "
    "final_logits? ^logits? lm_head embed embedding pooler summary classifier vision image video "
    "audio projector multimodal mm layernorm_mlp mlp_(alpha|beta)_factor "
    # Training, and precision.
    "aux loss jitter dropout init initializer output_router_logits dtype fp32 eps moe_norm_min "
    # Which layers have experts.
    "layer_(types|freq|step|period|offset|interval|start|end) moe_layers only_layers "
    # What the tensors or other keys say too.
    "mlp_bias (use|enable)_(routing|expert|moe_router)_bias use_grouped_topk use_swiglu"
)
_ROUTER = _words("router routing route gating scoring topk")
_EXPERTS = _words("experts? moe routed")
_MLP = _words("mlp ffn")
_ACTIVATION = _words(r"act activation \w*glu limits? clamp clip soft_?cap(ping)?")
_ARITHMETIC = _words("scale scaling multipliers? alpha beta norm latent hidden_size input")


def keys_of(name: str) -> list[str]:
    return (SIZES | SETTINGS)[name].split()


def unknown_keys(settings: Settings, is_plain: bool) -> Iterator[tuple[str, str]]:
    """Pairs of "activation", "experts" or "router" and a key that may change it.

    A known family's code is in the table, so only a key that names arithmetic casts doubt on it.
    """
    has_experts = any(settings.get(key) for key in keys_of("experts"))
    for key, value in settings.items():
        is_suspect = key not in _UNDERSTOOD and not _is_off(value)
        if is_suspect and (part := _part_changed(key, is_plain, has_experts)):
            yield part, key
    overrides = settings.get("per_layer_config")
    layers = overrides.values() if isinstance(overrides, dict) else ()
    for key in sorted({key for layer in layers if isinstance(layer, dict) for key in layer}):
        if part := _part_changed(key, True, has_experts):
            yield part, f"{key} in per_layer_config"


def _part_changed(key: str, any_key: bool, has_experts: bool) -> str | None:
    if _ELSEWHERE.search(key):
        return None
    # Weights that are applied to the input change the experts' result, not the router's.
    is_routers = _ROUTER.search(key) and not key.endswith("_input")
    if _ACTIVATION.search(key):
        return "router" if is_routers else "activation"
    subjects = (_EXPERTS, _ROUTER, _MLP) if has_experts else (_EXPERTS,)
    if (any_key or _ARITHMETIC.search(key)) and any(one.search(key) for one in subjects):
        return "router" if is_routers else "experts"
    return None


def _is_off(value: Any) -> bool:
    return all(map(_is_off, value)) if isinstance(value, list) else not value
