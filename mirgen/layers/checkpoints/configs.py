"""Reads a model's `config.json`, under each family's own key names."""

import os
from collections.abc import Mapping
from typing import Any

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.arithmetic import Arithmetic, KnownActivation, known, read_arithmetic
from mirgen.layers.checkpoints.config_keys import SIZES, SWITCHES, keys_of
from mirgen.layers.checkpoints.conventions import read_quantization, stated_quantization
from mirgen.layers.checkpoints.families import Refusal
from mirgen.layers.checkpoints.model_paths import model_path
from mirgen.layers.checkpoints.quantization import Quantization
from mirgen.layers.checkpoints.rotations import Rotation, read_rotations
from mirgen.layers.checkpoints.settings import Settings, flag, get, read_json, size, word

_SECTIONS = ("text_config", "llm_config", "language_config")
_LATENT_KEYS = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_TYPES = {"bfloat16": mg.bf16, "float16": mg.f16, "half": mg.f16}


@attrs.frozen(kw_only=True)
class ModelConfig:
    """What decides a model's kernels. A size that the model does not have is None.

    A setting of the router that mirgen cannot vouch for raises when it is read, so that it keeps
    nobody from the weights.
    """

    model_type: str | None
    hidden_size: int
    # Of a dense MLP, of one routed expert, and of the shared experts together.
    intermediate_size: int | None
    expert_intermediate_size: int | None
    shared_intermediate_size: int | None
    # The width of the experts' input, which some families project down from hidden_size.
    expert_hidden_size: int | None
    vocab_size: int | None
    heads: int | None
    kv_heads: int | None
    head_dim: int | None
    experts: int | None
    top_k: int | None
    attention_bias: bool
    mlp_bias: bool
    expert_bias: bool
    # The type of activations: f16 if the config says so, else bf16.
    dtype: mg.DType
    # The rest are for mirgen's own readers.
    quantization: Quantization
    # Those of latent attention, by their keys. Other models have none.
    latent_sizes: Mapping[str, int] = attrs.field(hash=False)
    arithmetic: Arithmetic
    rotations: tuple[Rotation, ...]
    # The keys that give sizes which differ from layer to layer.
    uneven_keys: tuple[str, ...]

    @property
    def method(self) -> str | None:
        """One of "awq", "compressed-tensors", "fp8", "gpt-oss", "gptq", "mlx" and "modelopt"."""
        return self.quantization.method

    @property
    def format(self) -> mg.Format | None:
        """That of the quantized weights. None if there are none, or several formats."""
        formats = {one.format for one in self.quantization.schemes}
        return formats.pop() if len(formats) == 1 else None

    @property
    def activation_name(self) -> str:
        return self.arithmetic.activation_name

    @property
    def activation(self) -> KnownActivation | None:
        """None where mirgen has no such activation, or is in doubt about it."""
        activation = self.arithmetic.activation
        return None if isinstance(activation, Refusal) else activation

    @property
    def router_score(self) -> str:
        return known(self.arithmetic.router.score, "the router")

    @property
    def router_groups(self) -> int:
        return known(self.arithmetic.router.groups, "the router")

    @property
    def router_top_groups(self) -> int:
        return known(self.arithmetic.router.top_groups, "the router")

    @property
    def router_renormalize(self) -> bool:
        return known(self.arithmetic.router.renormalize, "the router")

    @property
    def router_factor(self) -> float:
        return known(self.arithmetic.router.factor, "the router")


def read_config(path: str | os.PathLike[str]) -> ModelConfig:
    """Reads a config file, or a folder's `config.json`, and any `hf_quant_config.json` by it."""
    found = model_path(path)
    file = found / "config.json" if found.is_dir() else found
    settings = read_json(file)
    beside = file.with_name("hf_quant_config.json")
    modelopt = read_json(beside) if beside.exists() else None
    try:
        return _describe(with_text_section(settings), modelopt)
    except mg.MirgenError as error:
        raise mg.MirgenError(f"{file}: {error}") from None


def with_text_section(settings: Settings) -> Settings:
    """A multimodal model's settings, with those of its language model in front."""
    for key in _SECTIONS:
        inner = get(settings, dict, key) or {}
        settings = settings | {name: value for name, value in inner.items() if value is not None}
    return settings


def activation_type(settings: Settings) -> mg.DType:
    return _TYPES.get(word(settings, "dtype", "torch_dtype").removeprefix("torch."), mg.bf16)


def _describe(settings: Settings, modelopt: Settings | None) -> ModelConfig:
    dtype = activation_type(settings)
    quantization = read_quantization(settings, modelopt, dtype)
    model_type = word(settings, "model_type") or None
    sizes, uneven = _sizes(settings)
    if (hidden := sizes["hidden"]) is None:
        raise mg.MirgenError("has no hidden_size")
    arithmetic = read_arithmetic(settings)
    if keys := [key for name, key in uneven.items() if name in ("experts", "top_k", "expert")]:
        refusal = Refusal(f"{keys[0]} gives several sizes")
        arithmetic = attrs.evolve(arithmetic, experts_refusal=refusal)
    experts, top_k = sizes["experts"], sizes["top_k"]
    if any(settings.get(key) is False for key in SWITCHES):
        experts, arithmetic = None, attrs.evolve(arithmetic, experts_refusal=None)
    expert = None if "expert" in uneven else sizes["expert"] or sizes["intermediate"]
    # Experts that are refused may well have their sizes under other keys.
    if experts and not arithmetic.experts_refusal:
        _check_experts(experts, expert, top_k)
    count = sizes["shared_count"] or arithmetic.family.shared_experts
    each_shared = sizes["each_shared"] or expert
    heads = sizes["heads"]
    attention_bias = get(settings, bool, "attention_bias", "qkv_bias")
    if attention_bias is None:
        attention_bias = model_type in ("gpt_oss", "qwen2", "qwen2_moe")
    return ModelConfig(
        model_type=model_type,
        hidden_size=hidden,
        intermediate_size=sizes["dense"] or sizes["intermediate"],
        expert_intermediate_size=experts and expert,
        shared_intermediate_size=sizes["shared"] or (count and each_shared and count * each_shared),
        expert_hidden_size=experts and (sizes["expert_hidden"] or hidden),
        vocab_size=size(settings, "vocab_size"),
        heads=heads,
        kv_heads=sizes["kv_heads"] or heads,
        head_dim=sizes["head_dim"] or (heads and hidden // heads),
        experts=experts,
        top_k=experts and top_k,
        attention_bias=attention_bias,
        mlp_bias=flag(settings, "mlp_bias"),
        expert_bias=arithmetic.family.expert_bias,
        dtype=dtype,
        quantization=quantization,
        latent_sizes={key: one for key in _LATENT_KEYS if (one := size(settings, key))},
        arithmetic=arithmetic,
        rotations=read_rotations(stated_quantization(settings)),
        uneven_keys=(*uneven.values(), *filter(settings.get, ["block_configs"])),
    )


def _sizes(settings: Settings) -> tuple[dict[str, int | None], dict[str, str]]:
    """Each size, and the keys of those that are a list of different values, which count as None."""
    sizes, uneven = {}, {}
    for name in SIZES:
        values: dict[str, Any] = {key: settings.get(key) for key in keys_of(name)}
        for key, value in values.items():
            if isinstance(value, list):
                values[key] = value[0] if value else None
                if any(one != value[0] for one in value):
                    uneven[name] = key
        sizes[name] = None if name in uneven else size(values, *values)
    return sizes, uneven


def _check_experts(experts: int, intermediate: int | None, top_k: int | None) -> None:
    if not intermediate:
        raise mg.MirgenError("has experts, but no moe_intermediate_size or intermediate_size")
    if not (top_k and top_k <= experts):
        raise mg.MirgenError(f"num_experts_per_tok must be from 1 to {experts}, not {top_k}")
