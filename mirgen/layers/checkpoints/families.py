"""What each family's experts and router compute. A test compares it with transformers."""

from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class Refusal:
    """Stands for a setting that mirgen does not know, or cannot compute."""

    reason: str


@attrs.frozen(kw_only=True)
class Family:
    """Settings have the names in `config_keys.SETTINGS`."""

    # What the family's code does, whatever a config says. A config that disagrees is refused.
    fixed: Mapping[str, Any] = attrs.Factory(dict)
    # What it takes from the config, and its value where the config is silent.
    defaults: Mapping[str, Any] = attrs.Factory(dict)
    # The activation of a family whose configs give it a wrong name, such as "silu".
    activation: str | None = None
    has_gate: bool = True
    # Whether gate and up take turns along a fused bank. None where that is not known.
    interleaved: bool | None = False
    # Whether it has a limit for each layer, which applies after SiLU.
    has_late_limits: bool = False
    routing_on_input: bool = False
    expert_bias: bool = False
    # Whether the router adds a bias to the scores, to choose by.
    selection_bias: bool = False
    # Shared experts that the config does not count.
    shared_experts: int | None = None
    experts_refusal: str | None = None

    def fixing(self, **settings: Any) -> "Family":
        return attrs.evolve(self, fixed={**self.fixed, **settings})

    def reading(self, **defaults: Any) -> "Family":
        fixed = {name: value for name, value in self.fixed.items() if name not in defaults}
        return attrs.evolve(self, fixed=fixed, defaults={**self.defaults, **defaults})

    def having(self, **traits: Any) -> "Family":
        return attrs.evolve(self, **traits)


# A config of no known family is taken at its word.
PLAIN = Family(interleaved=None)

# Softmax, the best k, and weights that sum to 1. The other families are told from this one.
_MIXTRAL = Family().fixing(
    score="softmax", renormalize=True, factor=1.0, groups=1, top_groups=1, limit=None, alpha=None
)
_QWEN = _MIXTRAL.reading(renormalize=False)
_QWEN_NEXT = _MIXTRAL.reading(renormalize=True)
_SIGMOID = _MIXTRAL.fixing(score="sigmoid").having(selection_bias=True)
_SWIGLU_OAI = {"alpha": 1.702, "limit": 7.0}
_GPT_OSS = _MIXTRAL.reading(**_SWIGLU_OAI).having(activation="swigluoai", expert_bias=True)
_UNNORMALIZED = _MIXTRAL.fixing(renormalize=False)
_DEEPSEEK_V2 = _UNNORMALIZED.reading(factor=1.0, groups=1, top_groups=1, method="greedy")
_GROUPED = _MIXTRAL.fixing(method="noaux_tc").reading(groups=1, top_groups=1)
_MISTRAL = _GROUPED.reading(factor=1.0)
_POST_NORM = "each expert's output goes through a norm"


def _deepseek(factor: float, groups: int = 1, top_groups: int = 1) -> Family:
    family = _GROUPED.fixing(score="sigmoid").having(selection_bias=True)
    return family.reading(renormalize=True, factor=factor, groups=groups, top_groups=top_groups)


def _routed_otherwise(reason: str) -> Family:
    settings = ("score", "renormalize", "factor", "groups", "top_groups")
    return _MIXTRAL.fixing(**dict.fromkeys(settings, Refusal(reason)))


def _refused(reason: str) -> Family:
    return _routed_otherwise(reason).having(experts_refusal=reason)


# By model_type, less any "_text".
_TABLE = {
    "aria": _MIXTRAL.fixing(activation="silu"),
    "granitemoe granitemoe_swa granitemoehybrid granitemoeshared": _MIXTRAL,
    "minimax mixtral qwen3_5_moe qwen3_vl_moe": _MIXTRAL,
    "hunyuan_v1_moe": _MIXTRAL.having(shared_experts=1),
    "flex_olmo olmoe qwen2_moe qwen3_moe qwen3_omni_moe_talker": _QWEN,
    "lara_mini mellum qwen3_next qwen3_omni_moe qwen4_exp qwen4_moe": _QWEN_NEXT,
    "cohere2_moe": _MIXTRAL.reading(score="softmax"),
    "ernie4_5_moe ernie4_5_vl_moe": _MIXTRAL.having(selection_bias=True),
    "jamba": _UNNORMALIZED,
    "longcat_flash": _UNNORMALIZED.reading(factor=6.0, identity_experts=256).having(
        selection_bias=True
    ),
    "flint": _QWEN_NEXT.fixing(score="sigmoid"),
    "gpt_oss": _GPT_OSS.having(interleaved=True),
    "openai_privacy_filter": _GPT_OSS,
    "diffusion_gemma gemma4": _MIXTRAL.reading(activation="gelu_pytorch_tanh").fixing(
        factor=Refusal("each expert has its own factor, in the router's per_expert_scale")
    ),
    "deepseek_ocr2 deepseek_v2 unlimited_ocr": _DEEPSEEK_V2,
    "mistral4": _MISTRAL.reading(renormalize=True),
    "mistral_large4": _MISTRAL,
    "axk1 beam deepseek_v3 deepseek_v32 kimi_k2": _deepseek(2.5, 8, 4),
    "bailing_hybrid": _deepseek(2.5, 8, 4).having(has_late_limits=True),
    "axk2 exaone_moe glm_moe_dsa param2moe sarvam_mla sarvam_moe": _deepseek(2.5),
    "dots3_note glm4_moe glm4v_moe mimo_v2_flash solar_open": _deepseek(1.0),
    "dots1": _deepseek(1.0).reading(renormalize=False),
    "glm4_moe_lite": _deepseek(1.8),
    "kimi_linear": _deepseek(2.446),
    "minicpm5_moe": _deepseek(3.66),
    "glm5_next": _deepseek(2.5).reading(limit=10.0).fixing(activation="silu"),
    "hy_v4 hy_v4_vl": _deepseek(2.827).reading(limit=10.0).fixing(activation="silu"),
    "nemotron_h": _deepseek(1.0).reading(activation="relu2").having(has_gate=False),
    "minimax_m2": _SIGMOID,
    "afmoe dots3_note_vision_encoder laguna": _SIGMOID.reading(factor=1.0),
    "step3p5 step3p7": _SIGMOID.reading(factor=1.0).having(has_late_limits=True),
    "hy_v3": _SIGMOID.reading(factor=2.826),
    "lfm2_moe": _SIGMOID.reading(renormalize=True, factor=1.0).fixing(activation="silu"),
    "minimax_m3 minimax_m3_vl": _SIGMOID.reading(factor=2.0, **_SWIGLU_OAI).having(
        activation="swigluoai"
    ),
    "deepseek_v4": _SIGMOID.reading(score="sqrtsoftplus", factor=1.5, limit=10.0).fixing(
        groups=Refusal("its first layers choose their experts by token, from tid2eid")
    ),
    "llama4": _UNNORMALIZED.fixing(score="sigmoid").having(shared_experts=1, routing_on_input=True),
    "inkling": _routed_otherwise("its router weighs the shared experts with the routed ones"),
    "kolibri1 kolibri1_1": _routed_otherwise("its router adds its bias before the sigmoid"),
    "phimoe": _routed_otherwise("its router is SparseMixer"),
    "zaya": _routed_otherwise("its router may choose no expert"),
    "dbrx": _refused("its experts are described in ffn_config"),
    "doge": _refused("its experts are rows of two tables, chosen by product keys"),
    "ergo": _SIGMOID.reading(factor=8**0.5).having(experts_refusal=_POST_NORM),
    "muse_spark": _routed_otherwise("its router applies output_multiplier").having(
        experts_refusal=_POST_NORM
    ),
    "inkling2 inkling2_loop": _SIGMOID.reading(score="sigmoid", factor=8.0).fixing(
        activation=Refusal("its experts apply mlp_gate_softcap and mlp_up_softcap")
    ),
    "jetmoe": _refused("its attention has experts too, and each set of them shares one bias"),
    "nllb-moe switch_transformers": _refused("it drops the tokens beyond expert_capacity"),
    "vitpose_backbone": _refused("its experts are chosen by data set, and not by a router"),
}
_FAMILIES = {name: family for names, family in _TABLE.items() for name in names.split()}


def family_of(model_type: str | None) -> Family:
    return _FAMILIES.get((model_type or "").removesuffix("_text"), PLAIN)
