"""The spec that examples/demo.py takes from source to a checked call."""

import mirgen as mg

tokens = mg.Dim("tokens")
hidden = mg.Dim("hidden", static=True, multiple_of=16)


@mg.operator(
    x=mg.Tensor(mg.f16, tokens, hidden),
    weight=mg.Tensor(mg.f16, hidden),
    global_scale=mg.Tensor(mg.f32),
    variants=[{"hidden": 2880}, {"hidden": 4096}],
)
def norm_to_nvfp4(x: mg.Value, weight: mg.Value, global_scale: mg.Value) -> mg.Value:
    """RMS-normalize each row and quantize it to NVFP4."""
    y = x * mg.rsqrt(mg.mean(x * x) + 1e-6) * weight
    return mg.quantize(y, mg.nvfp4, global_scale)
