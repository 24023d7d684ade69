"""AutoAWQ's GEMM layout: transposed, with eight rows in each word."""

import mirgen as mg
from mirgen.layers.checkpoints.quantization import Quantization, Rule
from mirgen.layers.checkpoints.schemes import Field, Scheme, format_of, scales_of
from mirgen.layers.checkpoints.settings import Settings, group_size, names, require, size, word

# The even rows fill the low half of a word, and the odd ones the high half.
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read(stated: Settings, dtype: mg.DType) -> Quantization:
    require("AWQ's bits", size(stated, "bits", "w_bit") or 4, [4])
    require("AWQ's version", word(stated, "version", "format") or "gemm", ["gemm"])
    require("AWQ's zero_point", stated.get("zero_point", True), [True])
    group = group_size(stated, "group_size", "q_group_size")
    format = format_of(mg.u4, group, mg.f16, "integer")
    scheme = Scheme(
        format=format,
        data=Field((".qweight",), ("I32",), "cr", rows=8, places=_PLACES),
        scales=scales_of(format, ".scales", axes="cr" if group else "1r"),
        zeros=Field((".qzeros",), ("I32",), "cr" if group else "1r", 8, group or 1, _PLACES),
    )
    return Quantization("awq", [Rule(None, names(stated, "modules_to_not_convert"))], scheme)
