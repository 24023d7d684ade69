"""Makes sure that what is timed is the right result."""

import math
from typing import Any

import torch

import mirgen as mg
from benchmarks.peers import formats

# A peer rounds at other points, which moves some FP4 codes by a step.
PEER_TOLERANCE = 0.08
PRODUCT_TOLERANCE = 3e-3
# FP8 tensor cores keep fewer bits of a sum, and a scaled integer weight is rounded to bf16.
FORMAT_TOLERANCE = 5e-3
LAYER_TOLERANCE = 1e-2
# Where a layer quantizes between its products, any rounding before that moves some codes a step.
QUANTIZING_LAYER_TOLERANCE = 3e-2


class WrongResultError(Exception):
    pass


def require_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    """`tolerance` is on the relative norm of the difference."""
    if actual.shape != expected.shape:
        raise WrongResultError(f"shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    expected = expected.to(actual.device).double()
    error = float((actual.double() - expected).norm() / expected.norm())
    if not error <= tolerance:
        raise WrongResultError(f"relative error {error:.2g}, above {tolerance:g}")


def sample_rows(rows: int, count: int) -> list[int]:
    """At most `count` rows, evenly spread, with the last among them."""
    return list(range(rows - 1, -1, -math.ceil(rows / count)))


def values(result: Any, rows: Any = slice(None)) -> torch.Tensor:
    """Those entries of the first axis of an array or a quantized matrix, in f32."""
    if not isinstance(result, mg.QuantizedTensor):
        return result[rows].float()
    format, scales, zeros = result.format, result.scales, result.zeros
    if result.layout == "tiled":
        columns = format.scale_columns(result.shape[-1])
        scales = formats.untile(scales, (*result.shape[:-1], columns))

    def of_rows(per_block: torch.Tensor) -> torch.Tensor:
        if format.block_rows > 1:
            blocks = torch.arange(result.shape[-2], device=per_block.device) // format.block_rows
            per_block = per_block[..., blocks, :]
        return per_block[rows]

    decoded = formats.decode_as(
        format, result.data[rows], of_rows(scales), None if zeros is None else of_rows(zeros)
    )
    return decoded if result.global_scale is None else decoded * result.global_scale
