"""One token through one expert, whose id never leaves the device, as libmir decodes."""

from typing import Any

import ml_dtypes
import numpy as np

import mirgen as mg
from mirgen import ops


def through_expert(x: Any, bank: Any, input_scales: Any, selected: Any, rank: int) -> Any:
    """x in NVFP4 times the matrix `bank[selected[rank]]`. `linear` applies both global scales."""
    expert = ops.select_expert(bank, input_scales, selected, rank)
    return ops.linear(ops.quantize(x, mg.nvfp4, expert.input_scale, layout="tiled"), expert.weight)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, weights = (
        rng.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((1, 128), (4, 64, 128))
    )
    bank = ops.quantize(weights, mg.nvfp4, "amax", bank=True)
    selected = ops.route(rng.standard_normal((1, 4), np.float32), top_k=2).ids[0]
    input_scales = np.full(4, 4 / 2688, np.float32)
    for rank, expert in enumerate(selected):
        print(
            "expert", expert, "gives", through_expert(x, bank, input_scales, selected, rank).shape
        )
