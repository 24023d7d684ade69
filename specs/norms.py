"""RMS normalization."""

import mirgen as mg

from .common import activation, hidden, tokens

blocks_of_16 = mg.Dim("hidden", static=True, multiple_of=16)


@mg.operator(
    x=mg.Tensor(activation, tokens, hidden),
    eps=mg.Scalar(mg.f32, min=0),
    variants=[{"hidden": 4096}],
)
def rms_inverse(x: mg.Value, eps: mg.Value | float = 1e-6) -> mg.Value:
    """The f32 factor that RMS-normalizes each row."""
    return mg.rsqrt(mg.mean(x * x) + eps)


@mg.operator(
    x=mg.Tensor(activation, tokens, blocks_of_16),
    weight=mg.Tensor(activation, blocks_of_16),
    global_scale=mg.Tensor(mg.f32),
    eps=mg.Scalar(mg.f32, min=0),
    variants=[{"hidden": 2880}, {"hidden": 4096}, {"hidden": 7168}],
)
def rms_norm_nvfp4(
    x: mg.Value, weight: mg.Value, global_scale: mg.Value, eps: mg.Value | float = 1e-6
) -> mg.Value:
    """RMS-normalize each row and quantize it to tiled NVFP4."""
    inverse = mg.rsqrt(mg.mean(x * x) + eps)
    y = (x * inverse * weight).to(x.dtype)
    return mg.quantize(y, mg.nvfp4, global_scale, layout="tiled")
