"""Random operands on the GPU."""

from typing import Any

import torch

import mirgen as mg
from mirgen import ops

DEVICE = "cuda"
# Values of up to ten standard deviations fit NVFP4's range.
GLOBAL_SCALE = 10 / (6 * 448)


def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(std=std)


def scalar(value: float) -> torch.Tensor:
    return torch.full((1,), value, dtype=torch.float32, device=DEVICE)


def integers(count: int, below: int) -> torch.Tensor:
    return torch.randint(below, (count,), dtype=torch.int32, device=DEVICE)


def permutation(count: int) -> torch.Tensor:
    return torch.randperm(count, dtype=torch.int32, device=DEVICE)


def activations(rows: int, length: int, format: mg.Format | None = None) -> Any:
    values = normal(rows, length)
    return values if format is None else ops.quantize(values, format)


def weights(*shape: int, format: mg.Format | None = None) -> Any:
    """A matrix, or with three axes a bank, whose products are about as large as their inputs."""
    std = shape[-1] ** -0.5
    values = normal(*shape, std=std)
    if format is None:
        return values
    bank = len(shape) == 3
    # Unequal, so that a check notices the wrong matrix's.
    spread = torch.linspace(1, 2, shape[0] if bank else 1, device=DEVICE)
    global_scale = GLOBAL_SCALE * std * spread if format.global_scale else None
    return ops.quantize(values, format, global_scale, bank=bank)


def in_bf16(weight: Any) -> torch.Tensor:
    return ops.dequantize(weight) if isinstance(weight, mg.QuantizedTensor) else weight


def stored_bytes(values: int, format: mg.Format | None = None) -> int:
    """The size of so many values with their scales and zero points, or in bf16 with no format."""
    if format is None:
        return 2 * values
    blocks = format.scale_columns(values) // format.block_rows
    bytes_per_block = format.scale.bits // 8 + (format.zero is not None)
    return values // format.per_byte + blocks * bytes_per_block
