"""Reads a model's `config.json`, under each family's own key names."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

import attrs

import mirgen as mg
from mirgen.layers.activations import GeGLU, SwiGLU

Settings = dict[str, Any]

_SECTIONS = ("text_config", "llm_config", "language_config")
_TYPES = {"bfloat16": mg.bf16, "float16": mg.f16, "half": mg.f16}
_FORMATS = {"nvfp4": mg.nvfp4, "mxfp4": mg.mxfp4, "mxfp8": mg.mxfp8}
_MODELOPT_FORMATS = _FORMATS | {"w4a16_nvfp4": mg.nvfp4}
# By element type, bits and block length.
_COMPRESSED_FORMATS = {"float4/16": mg.nvfp4, "float4/32": mg.mxfp4, "float8/32": mg.mxfp8}


@attrs.frozen(kw_only=True)
class ModelConfig:
    """What decides a model's kernels. A size that the model does not have is None."""

    model_type: str | None
    hidden_size: int
    # Of a dense MLP, of one routed expert, and of the shared experts together.
    intermediate_size: int | None
    expert_intermediate_size: int | None
    shared_intermediate_size: int | None
    vocab_size: int | None
    heads: int | None
    kv_heads: int | None
    head_dim: int | None
    experts: int | None
    top_k: int | None
    router_score: str
    router_groups: int
    router_top_groups: int
    activation_name: str
    # None where mirgen has no such activation.
    activation: SwiGLU | GeGLU | None
    attention_bias: bool
    mlp_bias: bool
    expert_bias: bool
    # The type of activations: f16 if the config says so, else bf16.
    dtype: mg.DType
    # "modelopt", "compressed-tensors", "gpt-oss" or "mlx". Both are None for plain weights.
    method: str | None
    format: mg.Format | None


def read_config(path: str | os.PathLike[str]) -> ModelConfig:
    """Reads a config file, or a folder's `config.json`, and any `hf_quant_config.json` by it."""
    file = Path(path) / "config.json" if Path(path).is_dir() else Path(path)
    settings = read_json(file)
    beside = file.with_name("hf_quant_config.json")
    modelopt = read_json(beside) if beside.exists() else None
    try:
        for key in _SECTIONS:
            inner = _get(settings, dict, key) or {}
            settings |= {name: value for name, value in inner.items() if value is not None}
        return _describe(settings, *_quantization(settings, modelopt))
    except mg.MirgenError as error:
        raise mg.MirgenError(f"{file}: {error}") from None


def read_json(file: Path) -> Settings:
    try:
        # Given bytes, json knows UTF-8, UTF-16 and their byte order marks.
        settings = json.loads(file.read_bytes())
    except OSError as error:
        raise mg.MirgenError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise mg.MirgenError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise mg.MirgenError(f"{file} must hold a JSON object")
    return settings


def _describe(settings: Settings, method: str | None, format: mg.Format | None) -> ModelConfig:
    model_type = _word(settings, "model_type") or None
    hidden = _size(settings, "hidden_size", "d_model", "n_embd", "dim")
    if hidden is None:
        raise mg.MirgenError("has no hidden_size")
    dense = _size(settings, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner")
    experts = _size(
        settings, "num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"
    )
    expert = _size(settings, "moe_intermediate_size", "expert_intermediate_size") or dense
    top_k = _size(settings, "num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k")
    if experts and not expert:
        raise mg.MirgenError("has experts, but no moe_intermediate_size or intermediate_size")
    if experts and not (top_k and top_k <= experts):
        raise mg.MirgenError(f"num_experts_per_tok must be from 1 to {experts}, not {top_k}")
    groups = _size(settings, "n_group")
    shared = _size(settings, "shared_expert_intermediate_size", "shared_intermediate_size")
    shared_count = _size(settings, "n_shared_experts", "num_shared_experts")
    heads = _size(settings, "num_attention_heads", "n_head", "n_heads")
    activation = _word(settings, "hidden_activation", "hidden_act", "activation_function") or "silu"
    attention_bias = _get(settings, bool, "attention_bias", "qkv_bias")
    if attention_bias is None:
        attention_bias = model_type in ("gpt_oss", "qwen2", "qwen2_moe")
    return ModelConfig(
        model_type=model_type,
        hidden_size=hidden,
        intermediate_size=_size(settings, "intermediate_size_mlp") or dense,
        expert_intermediate_size=experts and expert,
        shared_intermediate_size=shared or (shared_count and expert and shared_count * expert),
        vocab_size=_size(settings, "vocab_size"),
        heads=heads,
        kv_heads=_size(settings, "num_key_value_heads", "n_kv_heads") or heads,
        head_dim=_size(settings, "head_dim") or (heads and hidden // heads),
        experts=experts,
        top_k=experts and top_k,
        router_score=_word(settings, "scoring_func") or ("sigmoid" if groups else "softmax"),
        router_groups=groups or 1,
        router_top_groups=_size(settings, "topk_group") or groups or 1,
        activation_name=activation,
        activation=_gated_activation(activation, model_type, settings),
        attention_bias=attention_bias,
        mlp_bias=bool(_get(settings, bool, "mlp_bias")),
        expert_bias=model_type == "gpt_oss",
        dtype=_TYPES.get(_word(settings, "dtype", "torch_dtype").removeprefix("torch."), mg.bf16),
        method=method,
        format=format,
    )


def _gated_activation(
    name: str, model_type: str | None, settings: Settings
) -> SwiGLU | GeGLU | None:
    limit = _number(settings, "swiglu_limit")
    if model_type == "gpt_oss":
        return SwiGLU(_number(settings, "swiglu_alpha") or 1.702, limit or 7, 1)
    if name in ("silu", "swish"):
        return SwiGLU(limit=limit)
    return GeGLU() if name in ("gelu_pytorch_tanh", "gelu_new", "gelu_fast") else None


def _quantization(
    settings: Settings, modelopt: Settings | None
) -> tuple[str | None, mg.Format | None]:
    stated = _get(settings, dict, "quantization_config", "quantization", "compression_config") or {}
    method = _word(stated, "quant_method")
    if method == "compressed-tensors":
        return method, _compressed_format(stated)
    if method == "mxfp4":
        return "gpt-oss", mg.mxfp4
    if method and not method.startswith("modelopt"):
        raise _unsupported(f"the quantization method {method!r}")
    if "bits" in stated or "mode" in stated:
        return "mlx", _look_up(_FORMATS, _word(stated, "mode") or "affine", "the MLX mode")
    if not stated and modelopt is None:
        return None, None
    for source in (modelopt or {}, stated):
        section = _get(source, dict, "quantization") or source
        if "quant_algo" in section:
            # ModelOpt writes null when it has quantized only the KV cache.
            if not (algorithm := _word(section, "quant_algo")):
                return None, None
            return "modelopt", _look_up(_MODELOPT_FORMATS, algorithm, "ModelOpt's quant_algo")
    raise mg.MirgenError("its quantization settings have neither quant_method nor quant_algo")


def _compressed_format(stated: Settings) -> mg.Format:
    groups = _get(stated, dict, "config_groups") or {}
    schemes = [_get(_get(groups, dict, name) or {}, dict, "weights") for name in groups]
    kinds = {
        f"{_word(one, 'type')}{_size(one, 'num_bits')}/"
        f"{_size(one, 'group_size') or _word(one, 'strategy')}"
        for one in schemes
        if one
    }
    if len(kinds) != 1:
        raise mg.MirgenError(f"config_groups must have one weight format, not {sorted(kinds)}")
    return _look_up(_COMPRESSED_FORMATS, kinds.pop(), "the compressed-tensors scheme")


def _look_up(formats: dict[str, mg.Format], name: str, what: str) -> mg.Format:
    if name not in formats:
        raise _unsupported(f"{what} {name!r}")
    return formats[name]


def _unsupported(what: str) -> mg.MirgenError:
    return mg.MirgenError(f"{what} is not supported; use NVFP4, MXFP4, MXFP8 or plain weights")


def _get(settings: Settings, kind: type, *keys: str) -> Any:
    """The value of the first of `keys` that has one."""
    key = next((key for key in keys if settings.get(key) is not None), None)
    if key is not None and not isinstance(settings[key], kind):
        wanted = {dict: "an object", str: "a string", bool: "true or false"}[kind]
        raise mg.MirgenError(f"{key} must be {wanted}, not {settings[key]!r}")
    return None if key is None else settings[key]


def _word(settings: Settings, *keys: str) -> str:
    return (_get(settings, str, *keys) or "").strip().lower()


def _size(settings: Settings, *keys: str) -> int | None:
    for key in keys:
        if number := _number(settings, key):
            if number % 1:
                raise mg.MirgenError(f"{key} must be a whole number, not {number}")
            return int(number)
    return None


def _number(settings: Settings, key: str) -> float | None:
    """None for 0 too, which some families write for a part that they do not have."""
    value = settings.get(key)
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (number := float(str(value))) < math.inf:
            return number or None
    raise mg.MirgenError(f"{key} must be a positive number, not {value!r}")
