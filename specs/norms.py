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
    x=mg.Tensor(activation, tokens, hidden),
    weight=mg.Tensor(activation, hidden),
    eps=mg.Scalar(mg.f32, min=0),
    residual=mg.Tensor(activation, tokens, hidden, mutable=True, optional=True),
    unit_offset=mg.Choice(False, True),
    round_before_weight=mg.Choice(False, True),
    variants=[{"hidden": 4096}, {"hidden": 4096, "residual": mg.bf16}],
)
def rms_norm(
    x: mg.Value, weight: mg.Value, eps: mg.Value | float = 1e-6, *,
    residual: mg.Value | None = None, unit_offset: bool = False, round_before_weight: bool = False,
) -> mg.Value:  # fmt: skip
    """RMS-normalize each row. With a `residual`, add x to it in place and normalize the sum.

    `unit_offset` multiplies by 1 + weight, as Gemma does. `round_before_weight` rounds the
    normalized row first, as Llama does.
    """
    row = x if residual is None else residual.store(residual + x)
    inverse = mg.rsqrt(mg.mean(row * row) + eps)
    normal = (row * inverse).to(x.dtype) if round_before_weight else row * inverse
    return (normal * (1 + weight if unit_offset else weight)).to(x.dtype)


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
