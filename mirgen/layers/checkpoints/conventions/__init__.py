"""A reader for the settings of each quantizer."""

from collections.abc import Callable

import mirgen as mg
from mirgen.errors import either
from mirgen.layers.checkpoints.conventions import (
    awq,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    mlx,
    modelopt,
)
from mirgen.layers.checkpoints.quantization import Quantization
from mirgen.layers.checkpoints.settings import Settings, get, word

# By quant_method. Each takes the settings, and the type of the model's activations.
_READERS: dict[str, Callable[[Settings, mg.DType], Quantization]] = {
    "awq": awq.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "gptq": gptq.read,
    "modelopt": modelopt.read,
    "mxfp4": gpt_oss.read,
}


def stated_quantization(settings: Settings) -> Settings:
    return get(settings, dict, "quantization_config", "quantization", "compression_config") or {}


def read_quantization(settings: Settings, beside: Settings | None, dtype: mg.DType) -> Quantization:
    """`settings` is the model's config, and `beside` what `hf_quant_config.json` holds."""
    stated = stated_quantization(settings)
    method = word(stated, "quant_method")
    if method.startswith("modelopt") or not (method or "bits" in stated or "mode" in stated):
        if not stated and beside is None:
            return Quantization()
        return modelopt.read(modelopt.section_of(beside or {}, stated), dtype)
    if method and method not in _READERS:
        raise mg.MirgenError(
            f"the quantization method {method!r} is not supported; "
            f"mirgen reads {either([*_READERS, 'MLX'])}"
        )
    # DeepSeek-V4 has this key outside the quantizer's settings.
    outer = {"expert_dtype": settings.get("expert_dtype")}
    return _READERS.get(method, mlx.read)(outer | stated, dtype)
