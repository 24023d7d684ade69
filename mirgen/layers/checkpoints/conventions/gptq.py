"""GPTQ as AutoGPTQ and GPTQModel write it: transposed, and perhaps with scattered groups."""

import mirgen as mg
from mirgen.layers.checkpoints.quantization import Quantization, Rule, patterns
from mirgen.layers.checkpoints.schemes import Field, Scheme, format_of, scales_of
from mirgen.layers.checkpoints.settings import Settings, flag, get, group_size, require, size, word


def read(stated: Settings, dtype: mg.DType) -> Quantization:
    rules, overrides = [], get(stated, dict, "dynamic") or {}
    for key in overrides:
        own = None if key.startswith("-:") else _scheme(stated | (get(overrides, dict, key) or {}))
        pattern = key[2:] if key.startswith(("-:", "+:")) else key
        rules.append(Rule(own, patterns=patterns([pattern], "dynamic")))
    scheme = _scheme(stated)
    rules.append(Rule(scheme if flag(stated, "lm_head") else None, {"lm_head"}))
    return Quantization("gptq", rules, scheme)


def _scheme(stated: Settings) -> Scheme:
    bits = require("GPTQ's bits", size(stated, "bits"), [4, 8])
    version = word(stated, "checkpoint_format", "format") or "gptq"
    require("GPTQ's checkpoint_format", version, ["gptq", "gptq_v2"])
    require("GPTQ's pack_dtype", word(stated, "pack_dtype") or "int32", ["int32", "torch.int32"])
    group, count = group_size(stated, "group_size"), 32 // bits
    format = format_of(mg.u4 if bits == 4 else mg.u8, group, mg.f16, "integer")
    axes = "cr" if group else "1r"
    return Scheme(
        format=format,
        data=Field((".qweight",), ("I32",), "cr", columns=count),
        scales=scales_of(format, ".scales", axes=axes),
        zeros=Field((".qzeros",), ("I32",), axes, count, group or 1, tuple(range(count))),
        groups=Field((".g_idx",), ("I32", "I64"), "c"),
        is_scattered=flag(stated, "desc_act") and not flag(stated, "static_groups") and bool(group),
        # Version 1 takes 1 from each zero point, word by word, so one of 0 borrows from the next.
        zero_shift=sum(1 << bits * place for place in range(count)) if version == "gptq" else 0,
    )
