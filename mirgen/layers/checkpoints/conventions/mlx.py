"""MLX, which quantizes tables and heads too, and may give any module settings of its own."""

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.quantization import Quantization, Rule, patterns
from mirgen.layers.checkpoints.schemes import Field, Scheme, format_of, scales_of
from mirgen.layers.checkpoints.settings import Settings, require, size, word

_MODES = {"nvfp4": mg.nvfp4, "mxfp4": mg.mxfp4, "mxfp8": mg.mxfp8}


def read(stated: Settings, dtype: mg.DType) -> Quantization:
    modules: dict[Scheme | None, set[str]] = {}
    for name, own in stated.items():
        if isinstance(own, dict) or own is False:
            modules.setdefault(_scheme(own, dtype) if own else None, set()).add(name)
    scheme = _scheme(stated, dtype)
    rules = [Rule(own, names) for own, names in modules.items()]
    everything = Rule(scheme, patterns=patterns([".*", ".*switch_mlp"], "quantization"))
    return Quantization("mlx", [*rules, everything], scheme)


def _scheme(stated: Settings, dtype: mg.DType) -> Scheme:
    mode = require("the MLX mode", word(stated, "mode") or "affine", ["affine", *_MODES])
    if not (format := _MODES.get(mode)):
        element = {4: mg.u4, 8: mg.u8}[require("MLX's bits", size(stated, "bits"), [4, 8])]
        format = format_of(element, size(stated, "group_size") or 64, dtype, "offset")
    scales = scales_of(format, ".scales")
    return Scheme(
        format=format,
        data=Field((".weight",), ("U32", "U8"), columns=4 * format.per_byte),
        scales=scales,
        zeros=attrs.evolve(scales, suffixes=(".biases",)) if format.zero else None,
    )
