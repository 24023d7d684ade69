"""The parts of a mixture-of-experts layer in PyTorch. Gate and up are the halves of one bank."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# gpt-oss's.
ALPHA, LIMIT, UP_SHIFT = 1.702, 7.0, 1.0


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    return (functional.silu(gate) * up).bfloat16()


def clamped_swiglu(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, -1)
    gate = gate.clamp(max=LIMIT)
    return (gate * torch.sigmoid(ALPHA * gate) * (up.clamp(-LIMIT, LIMIT) + UP_SHIFT)).bfloat16()


def weighted_sum(expert_outputs: Tensor, routing: Tensor) -> Tensor:
    # Written out, the sum is elementwise and joins its neighbours' kernel.
    return sum(expert_outputs[:, slot] * routing[:, slot, None] for slot in range(routing.shape[1]))


def combine(projected: Tensor, routing: Tensor) -> Tensor:
    return weighted_sum(projected.unflatten(0, routing.shape), routing).bfloat16()


def grouped_product(x: Tensor, bank: Tensor, ends: Tensor) -> Tensor:
    return functional.grouped_mm(x, bank.transpose(1, 2), offs=ends)


def grouped_mm_layer(
    x: Tensor, ids: Tensor, routing: Tensor, activation: Callable[[Tensor], Tensor],
    gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
) -> Tensor:  # fmt: skip
    """A sort, two grouped products and a combine, with no read by the host."""
    experts, order = ids.flatten().sort()
    every_expert = torch.arange(len(down), device=ids.device)
    ends = (experts <= every_expert[:, None]).sum(1, dtype=torch.int32)

    def product(rows: Tensor, bank: Tensor, bias: Tensor | None) -> Tensor:
        result = grouped_product(rows, bank, ends)
        return result if bias is None else result + bias[experts]

    gated = activation(product(x[order // ids.shape[1]], gate_up, gate_up_bias))
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=ids.device))
    return combine(product(gated, down, down_bias)[places], routing)
