"""gpt-oss: only the experts are quantized, in MXFP4 banks with an axis for each block's bytes."""

import attrs

import mirgen as mg
from mirgen.layers.checkpoints.quantization import Quantization, Rule
from mirgen.layers.checkpoints.schemes import Scheme, bytes_of, scales_of
from mirgen.layers.checkpoints.settings import Settings

_SCHEME = Scheme(
    format=mg.mxfp4,
    data=attrs.evolve(bytes_of(mg.mxfp4, "_blocks"), axes="rcb"),
    scales=scales_of(mg.mxfp4, "_scales"),
)


def read(stated: Settings, dtype: mg.DType) -> Quantization:
    return Quantization("gpt-oss", [Rule(_SCHEME, {"experts"})])
