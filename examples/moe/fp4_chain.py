"""Gate and up products of NVFP4 activations by NVFP4 weights, as mircuda chains them.

`layers.MoE` leaves activations unquantized. This is for a model calibrated with input scales.
"""

from typing import Any

import ml_dtypes
import numpy as np

import mirgen as mg
from mirgen import ops


def gate_and_up(
    x: Any, ids: Any, gate: Any, up: Any, input_scales: Any, indices: Any
) -> tuple[Any, Any, Any]:
    """Both products in dispatch order, and the assignment of each row. `indices` is arange(E)."""
    order = ops.moe_dispatch(ids, len(gate))
    groups = indices, order.counts, order.offsets
    rows = ops.embedding(x, order.assignments // ids.shape[-1])
    a = ops.quantize_grouped(rows, input_scales, *groups, scale_offsets=order.scale_offsets)

    def side(bank: Any) -> tuple[Any, Any, Any]:
        # alphas is the only global factor, so the bank gives its own up.
        bare = mg.QuantizedTensor(bank.format, bank.data, bank.scales, None, bank.layout)
        return a, bare, input_scales * bank.global_scale

    both = ops.paired_grouped_matmul(
        *side(gate), *side(up), *groups, scale_offsets=order.scale_offsets
    )
    return both.left, both.right, order.assignments


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, *banks = (
        rng.standard_normal(shape).astype(ml_dtypes.bfloat16)
        for shape in ((6, 128), (4, 64, 128), (4, 64, 128))
    )
    gate, up = (ops.quantize(bank, mg.nvfp4, "amax", bank=True) for bank in banks)
    ids = ops.route(rng.standard_normal((6, 4), np.float32), top_k=2).ids
    input_scales = np.full(4, 4 / 2688, np.float32)
    g, u, assignments = gate_and_up(x, ids, gate, up, input_scales, np.arange(4))
    print("gate", g.shape, "and up", u.shape, "for assignments", assignments)
