"""PyTorch's products of two FP8 matrices, with their default accumulation."""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch.nn import functional

import mirgen as mg
from benchmarks.peers.formats import Quantized, by_column, pad_rows


@attrs.frozen
class Recipe:
    """`multiply` takes what the other two make, ahead of the timing, of x and of the weight."""

    rows: Callable[[mg.QuantizedTensor[Any]], Any]
    weight: Callable[[mg.QuantizedTensor[Any]], Quantized]
    multiply: Callable[[Any, Quantized], torch.Tensor]


def _plain(x: mg.QuantizedTensor[Any]) -> Quantized:
    return x.data.view(torch.float8_e4m3fn), x.scales


def _transposed(weight: mg.QuantizedTensor[Any]) -> Quantized:
    codes, scales = _plain(weight)
    return codes.T, scales.T


def _multiply_by_row(x: Quantized, weight: Quantized) -> torch.Tensor:
    return torch._scaled_mm(x[0], weight[0], x[1], weight[1], out_dtype=torch.bfloat16)


def _padded(x: mg.QuantizedTensor[Any]) -> tuple[int, Quantized]:
    """PyTorch takes no gap between columns of scales, so the codes get their padding too."""
    return len(x), (pad_rows(x.data).view(torch.float8_e4m3fn), by_column(x.scales).T)


def _multiply_by_block(x: tuple[int, Quantized], weight: Quantized) -> torch.Tensor:
    tokens, (codes, scales) = x
    scaling = functional.ScalingType
    return functional.scaled_mm(
        codes, weight[0], scales, scaling.BlockWise1x128, weight[1], scaling.BlockWise128x128,
        output_dtype=torch.bfloat16,
    )[:tokens]  # fmt: skip


BY_ROW = Recipe(_plain, _transposed, _multiply_by_row)
# This one is cuBLASLt's, and needs K to be a multiple of 512.
BY_BLOCK = Recipe(_padded, _transposed, _multiply_by_block)
