"""Matrix products with FP4 weights: dense, grouped and paired."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch

import mirgen as mg
from benchmarks.cases import Case, Contender, Table, Trial, mean_over
from benchmarks.checking import PEER_TOLERANCE, PRODUCT_TOLERANCE
from benchmarks.inputs import stored_bytes
from benchmarks.product_cases import HUMMING, TOKEN_COUNTS, Grouped, Lineup, Pairing, dense, grouped
from benchmarks.routing import Load, Routing
from mirgen import ops

BF16, TWO_CALLS = "torch bf16", "two calls"

_LINEUP = Lineup(PRODUCT_TOLERANCE, as_stored=True, others=[Contender(BF16, methodcaller("bf16"))])
# N and K of Llama 3 8B's down and output projections, and of Llama 3.2 1B's down projection.
_NARROW_SHAPES = ((4096, 14336), (4096, 4096), (2048, 8192))
# With a power of two as the global scale, decoded NVFP4 is exact in bf16.
_EXACT_SCALE = 2.0**-8


def tables() -> list[Table]:
    nvfp4, mxfp4 = pairings = Pairing(mg.nvfp4), Pairing(mg.mxfp4)
    qwen = [Load(tokens, experts=128, top_k=8) for tokens in TOKEN_COUNTS]
    gpt_oss = [Load(tokens, experts=32, top_k=4) for tokens in TOKEN_COUNTS]
    singles = [
        dense(tokens, 8192, 8192, one, _LINEUP) for one in pairings for tokens in TOKEN_COUNTS
    ]
    singles += [
        grouped("qwen3", load, 1536, 2048, one, _LINEUP) for one in pairings for load in qwen
    ]
    singles += [grouped("gpt-oss", load, 5760, 2880, mxfp4, _LINEUP) for load in gpt_oss]
    short = [case for case in singles if not case.name.endswith(f"T={TOKEN_COUNTS[-1]}")]
    means = [mean_over(short, " at 1 to 256 tokens"), mean_over(singles)]
    narrow = [
        dense(tokens, n, k, nvfp4, _LINEUP, f"{n}x{k}")
        for n, k in _NARROW_SHAPES
        for tokens in TOKEN_COUNTS[:-1]
    ]
    return [
        Table("Products, with packed weights", singles, HUMMING, means),
        Table("Narrow dense products, with packed weights", narrow, HUMMING),
        Table("Paired products", [paired("qwen3", load, 768, 2048) for load in qwen], TWO_CALLS),
    ]


def paired(model: str, load: Load, n: int, k: int) -> Case:
    ours = [
        Contender("mirgen", Paired.together, is_peer=False),
        Contender(TWO_CALLS, Paired.apart, is_peer=False),
    ]
    quantized = (load.live_experts * n + load.rows) * k
    return Case(
        f"paired {model} nvfp4 T={load.tokens}",
        partial(Paired, load, n, k),
        [*ours, Contender(BF16, Paired.bf16)],
        traffic=2 * (stored_bytes(quantized, mg.nvfp4) + stored_bytes(load.rows * n)),
        flops=2 * 2 * load.rows * n * k,
    )


class Paired:
    """Two grouped products of NVFP4 rows by NVFP4 banks as stored."""

    def __init__(self, load: Load, n: int, k: int, turns: int) -> None:
        self.sides = [Grouped(load, n, k, Pairing(mg.nvfp4), turns) for _ in range(2)]
        for side in self.sides:
            # Rows that NVFP4 holds exactly, so that every contender has the same product.
            side.x = [ops.dequantize(ops.quantize(x, mg.nvfp4, _EXACT_SCALE)) for x in side.x]

    def together(self) -> Trial:
        left, right = self.sides
        lefts, rights = map(_quantized_operands, self.sides)

        def call(turn: int) -> Any:
            routing = left.routings[turn]
            return ops.paired_grouped_matmul(
                *lefts[turn], *rights[turn], *routing.groups, max_rows=left.load.tokens,
                scale_offsets=routing.scale_offsets, out=(left.out[turn], right.out[turn]),
            )  # fmt: skip

        return self._trial(call, PRODUCT_TOLERANCE)

    def apart(self) -> Trial:
        operands = {side: _quantized_operands(side) for side in self.sides}

        def call(turn: int) -> Any:
            offsets = self.sides[0].routings[turn].scale_offsets
            return [
                side.multiply(turn, *operands[side][turn], scale_offsets=offsets)
                for side in self.sides
            ]

        return self._trial(call, PRODUCT_TOLERANCE)

    def bf16(self) -> Trial:
        trials = [side.bf16() for side in self.sides]
        return self._trial(lambda turn: [trial.call(turn) for trial in trials], PEER_TOLERANCE)

    def _trial(self, call: Callable[[int], Any], tolerance: float) -> Trial:
        def check(results: Sequence[torch.Tensor]) -> None:
            for side, result in zip(self.sides, results, strict=True):
                side.check(result, tolerance)

        return Trial(call, check)


def _quantized_operands(side: Grouped) -> list[tuple[Any, Any, torch.Tensor]]:
    """The `a`, `b` and `alphas` of each turn."""
    weight_scales: torch.Tensor = side.bank.global_scale
    input_scales = torch.full_like(weight_scales, _EXACT_SCALE)
    b = mg.QuantizedTensor(mg.nvfp4, side.bank.data, side.bank.scales)

    def quantize(x: torch.Tensor, routing: Routing) -> Any:
        return ops.quantize_grouped(
            x, input_scales, *routing.groups,
            max_rows=side.load.tokens, scale_offsets=routing.scale_offsets,
        )  # fmt: skip

    alphas = input_scales * weight_scales
    return [(a, b, alphas) for a in map(quantize, side.x, side.routings)]
