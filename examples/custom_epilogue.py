"""A matrix product with an epilogue of your own: both halves of a gated MLP in one kernel.

Run this file, or `mirgen check examples/custom_epilogue.py`.
"""

import numpy as np

import mirgen as mg
from mirgen import ops

tokens = mg.Dim("tokens")
hidden = mg.Dim("hidden", static=True)
width = mg.Dim("width", static=True)
# As checkpoints store them, or as `mg.pack` returns them.
weight = mg.Tensor(mg.Choice(mg.nvfp4, mg.mxfp4), width, hidden)


@mg.operator(
    x=mg.Tensor(mg.f16, tokens, hidden),
    gate=weight,
    up=weight,
    cap=mg.Scalar(mg.f32, min=1),
    variants=[{"hidden": 256, "width": 192, "gate": mg.nvfp4.packed, "up": mg.nvfp4.packed}],
)
def capped_geglu(
    x: mg.Value, gate: mg.Value, up: mg.Value, cap: mg.Value | float = 30.0
) -> mg.Value:
    """GeGLU under a soft cap. Neither product is ever written to memory."""
    y = mg.gelu_tanh(mg.matmul(x, gate)) * mg.matmul(x, up)
    return (cap * mg.tanh(y / cap)).to(mg.f16)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, *matrices = (rng.standard_normal((rows, 256)).astype(np.float16) for rows in (8, 192, 192))
    gate, up = (mg.pack(ops.quantize(one, mg.nvfp4, "amax")) for one in matrices)
    y = capped_geglu(x, gate, up)
    print(f"{y.shape} of {y.dtype}, from {y.min()} to {y.max()}")
