"""Random operands on the GPU."""

import torch

import mirgen as mg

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


def stored_bytes(values: int, format: mg.Format | None = None) -> int:
    """The size of so many values with their scales, or in bf16 where there is no format."""
    if format is None:
        return 2 * values
    return values // format.per_byte + format.scale_columns(values) * format.scale.bits // 8
