"""The FP8 of DeepSeek, Qwen and transformers. Its `weight_scale_inv` multiplies, like any scale."""

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.conventions import modelopt
from mirgen.layers.checkpoints.quantization import Quantization, Rule
from mirgen.layers.checkpoints.schemes import (
    FLOATS,
    Scheme,
    bytes_of,
    factor,
    format_of,
    scales_of,
)
from mirgen.layers.checkpoints.settings import Settings, block_shape, names, require, word

_SCALES = (".weight_scale_inv", ".weight_scale", "_scale_inv", ".scale")
_FP4_EXPERTS = Scheme(
    format=mg.mxfp4,
    data=bytes_of(mg.mxfp4, ".weight", ""),
    scales=scales_of(mg.mxfp4, *_SCALES),
    input_format=mg.fp8_group128,
)


def read(stated: Settings, dtype: mg.DType) -> Quantization:
    require("FP8's fmt", word(stated, "fmt") or "e4m3", ["e4m3", "float8_e4m3fn"])
    experts = require("expert_dtype", word(stated, "expert_dtype") or "fp8", ["fp8", "fp4"])
    # ModelOpt may have quantized the experts of such a model again.
    rules = modelopt.layer_rules(stated)
    rules.append(Rule(None, names(stated, "modules_to_not_convert", "ignored_layers")))
    rules += [Rule(_FP4_EXPERTS, {"experts"})] * (experts == "fp4")
    return Quantization("fp8", rules, _scheme(block_shape(stated, "weight_block_size")))


def _scheme(block: tuple[int, int] | None) -> Scheme:
    format = format_of(mg.e4m3, block or "matrix", mg.f32)
    # Without blocks, the usual name is the second.
    scales = scales_of(format, *(_SCALES if block else _SCALES[1::-1] + _SCALES[2:]))
    return Scheme(
        format=format,
        data=bytes_of(format, ".weight", ""),
        scales=attrs.evolve(scales, dtypes=(*FLOATS, "F8_E8M0", "U8")),
        input_scale=factor(".input_scale", ".activation_scale"),
        input_format=format_of(mg.e4m3, block[1], mg.f32) if block else mg.fp8_tensor,
    )
