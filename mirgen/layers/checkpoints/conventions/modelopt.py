"""NVIDIA's Model Optimizer. A fused bank joins its suffixes with an underscore."""

import fnmatch

import mirgen as mg
from mirgen.layers.checkpoints.quantization import Quantization, Rule, patterns
from mirgen.layers.checkpoints.schemes import Scheme, bytes_of, factor, scales_of
from mirgen.layers.checkpoints.settings import Settings, get, names, require, word


def _scheme(format: mg.Format, inputs: mg.Format | None, axes: str | None = None) -> Scheme:
    return Scheme(
        format=format,
        data=bytes_of(format, ".weight", ""),
        scales=scales_of(format, ".weight_scale", "_weight_scale", axes=axes),
        global_scale=factor(".weight_scale_2", "_weight_scale_2") if format.global_scale else None,
        input_scale=factor(".input_scale", "_input_scale"),
        input_format=inputs,
    )


_SCHEMES = {
    "nvfp4": _scheme(mg.nvfp4, mg.nvfp4),
    "w4a16_nvfp4": _scheme(mg.nvfp4, None),
    "mxfp4": _scheme(mg.mxfp4, mg.mxfp4),
    "mxfp8": _scheme(mg.mxfp8, mg.mxfp8),
    "fp8": _scheme(mg.fp8_tensor, mg.fp8_tensor),
    "fp8_per_channel_per_token": _scheme(mg.fp8_row, mg.fp8_row, "r"),
    "fp8_pb_wo": _scheme(mg.fp8_block128, None, "r1c1"),
}


def section_of(*sources: Settings) -> Settings:
    """The first that names an algorithm. `hf_quant_config.json` nests it."""
    for source in sources:
        if "quant_algo" in (section := get(source, dict, "quantization") or source):
            return section
    raise mg.MirgenError("its quantization settings have neither quant_method nor quant_algo")


def read(stated: Settings, dtype: mg.DType) -> Quantization:
    # It is null where only the KV cache is quantized.
    if not (algorithm := word(stated, "quant_algo")):
        return Quantization()
    if algorithm == "mixed_precision":
        if not (rules := layer_rules(stated)):
            raise mg.MirgenError("quant_algo is MIXED_PRECISION, but there are no quantized_layers")
        return Quantization("modelopt", rules)
    excluded = names(stated, "exclude_modules", "ignore")
    globs = [fnmatch.translate(one) for one in excluded if "*" in one]
    rule = Rule(None, excluded, patterns(globs, "exclude_modules"))
    return Quantization("modelopt", [rule], _scheme_of(stated))


def layer_rules(stated: Settings) -> list[Rule]:
    layers = get(stated, dict, "quantized_layers") or {}
    modules: dict[str, list[str]] = {}
    for name in layers:
        modules.setdefault(word(get(layers, dict, name) or {}, "quant_algo"), []).append(name)
    return [Rule(_scheme_of({"quant_algo": one}), own) for one, own in modules.items()]


def _scheme_of(stated: Settings) -> Scheme:
    return _SCHEMES[require("ModelOpt's quant_algo", word(stated, "quant_algo"), [*_SCHEMES])]
