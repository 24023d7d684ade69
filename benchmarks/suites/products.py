"""Matrix products with FP4 weights: dense, grouped and paired."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

import mirgen as mg
from benchmarks.cases import Case, Contender, Table, Trial, mean_over
from benchmarks.checking import (
    PEER_TOLERANCE,
    PRODUCT_TOLERANCE,
    require_close,
    sample_rows,
    values,
)
from benchmarks.inputs import in_bf16, normal, stored_bytes, weights
from benchmarks.peers.humming_products import Product, Settings, settings_to_try
from benchmarks.peers.moe_formulas import grouped_product
from benchmarks.routing import Load, Routing
from mirgen import ops

TOKEN_COUNTS = (1, 16, 256, 4096)
HUMMING, AS_STORED, BF16, TWO_CALLS = "Humming", "as stored", "torch bf16", "two calls"

_SAMPLED_ROWS = 23
# N and K of Llama 3 8B's down and output projections, and of Llama 3.2 1B's down projection.
_NARROW_SHAPES = ((4096, 14336), (4096, 4096), (2048, 8192))
# Copies of a dense matrix with so many weights in all are several times the size of L2.
_DENSE_WEIGHTS = 6 * 8192**2
# With a power of two as the global scale, decoded NVFP4 is exact in bf16.
_EXACT_SCALE = 2.0**-8


def tables() -> list[Table]:
    formats = (mg.nvfp4, mg.mxfp4)
    qwen = [Load(tokens, experts=128, top_k=8) for tokens in TOKEN_COUNTS]
    gpt_oss = [Load(tokens, experts=32, top_k=4) for tokens in TOKEN_COUNTS]
    singles = [dense(tokens, 8192, 8192, format) for format in formats for tokens in TOKEN_COUNTS]
    singles += [grouped("qwen3", load, 1536, 2048, format) for format in formats for load in qwen]
    singles += [grouped("gpt-oss", load, 5760, 2880, mg.mxfp4) for load in gpt_oss]
    short = [case for case in singles if not case.name.endswith(f"T={TOKEN_COUNTS[-1]}")]
    means = [mean_over(short, " at 1 to 256 tokens"), mean_over(singles)]
    narrow = [
        dense(tokens, n, k, mg.nvfp4, f"{n}x{k}")
        for n, k in _NARROW_SHAPES
        for tokens in TOKEN_COUNTS[:-1]
    ]
    return [
        Table("Products, with packed weights", singles, HUMMING, means),
        Table("Narrow dense products, with packed weights", narrow, HUMMING),
        Table("Paired products", [paired("qwen3", load, 768, 2048) for load in qwen], TWO_CALLS),
    ]


def _contenders(operands: Any, settings: Sequence[Settings]) -> list[Contender]:
    ours = [
        Contender("mirgen", partial(operands.ours, arrange=mg.pack), is_peer=False),
        Contender(AS_STORED, partial(operands.ours, arrange=lambda w: w), is_peer=False),
    ]
    humming = [
        Contender(HUMMING, partial(operands.humming, settings=one), str(one)) for one in settings
    ]
    return [*ours, *humming, Contender(BF16, operands.bf16)]


def dense(tokens: int, n: int, k: int, format: mg.Format, name: str = "dense") -> Case:
    return Case(
        f"{name} {format} T={tokens}",
        partial(Dense, tokens, n, k, format),
        _contenders(Dense, [*settings_to_try(tokens, n, k, "dense")]),
        traffic=stored_bytes(n * k, format) + stored_bytes(tokens * (n + k)),
        flops=2 * tokens * n * k,
    )


def grouped(model: str, load: Load, n: int, k: int, format: mg.Format) -> Case:
    settings = [*settings_to_try(load.rows, n, k, "grouped_contiguous", "indexed")]
    return Case(
        f"grouped {model} {format} T={load.tokens}",
        partial(Grouped, load, n, k, format),
        _contenders(Grouped, settings),
        traffic=stored_bytes(load.live_experts * n * k, format) + stored_bytes(load.rows * (n + k)),
        flops=2 * load.rows * n * k,
    )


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


class Dense:
    def __init__(self, tokens: int, n: int, k: int, format: mg.Format, turns: int) -> None:
        self.x = [normal(tokens, k) for _ in range(turns)]
        copies = min(turns, _DENSE_WEIGHTS // (n * k))
        self.weights = [weights(n, k, format=format) for _ in range(copies)]

    def ours(self, arrange: Callable[[Any], Any]) -> Trial:
        return self._trial(ops.linear, arrange, PRODUCT_TOLERANCE)

    def humming(self, settings: Settings) -> Trial:
        arrange = partial(Product, rows=len(self.x[0]), settings=settings)
        return self._trial(lambda x, product: product(x), arrange, PEER_TOLERANCE)

    def bf16(self) -> Trial:
        return self._trial(torch.nn.functional.linear, in_bf16, PEER_TOLERANCE)

    def _trial(
        self, multiply: Callable[[Any, Any], Any], arrange: Callable[[Any], Any], tolerance: float
    ) -> Trial:
        arranged = [arrange(weight) for weight in self.weights]

        def check(result: torch.Tensor) -> None:
            rows = sample_rows(len(result), _SAMPLED_ROWS)
            weight = self.weights[(len(self.x) - 1) % len(self.weights)]
            require_close(result[rows], values(self.x[-1], rows) @ values(weight).T, tolerance)

        return Trial(lambda turn: multiply(self.x[turn], arranged[turn % len(arranged)]), check)


class Grouped:
    """The rows are already sorted by expert. One bank serves all turns, as their experts differ."""

    def __init__(self, load: Load, n: int, k: int, format: mg.Format, turns: int) -> None:
        self.load = load
        self.routings = load.routings(turns)
        self.x = [normal(load.rows, k) for _ in range(turns)]
        self.out = [normal(load.rows, n) for _ in range(turns)]
        self.bank = weights(load.experts, n, k, format=format)

    def ours(self, arrange: Callable[[Any], Any]) -> Trial:
        bank = arrange(self.bank)
        return self._trial(lambda turn: self.multiply(turn, self.x[turn], bank), PRODUCT_TOLERANCE)

    def multiply(self, turn: int, a: Any, b: Any, alphas: Any = None, **options: Any) -> Any:
        groups = self.routings[turn].groups
        # Without `out`, the time would include zeroing a new one.
        return ops.grouped_matmul(
            a, b, alphas, *groups, max_rows=self.load.tokens, out=self.out[turn], **options
        )

    def humming(self, settings: Settings) -> Trial:
        product = Product(self.bank, self.load.rows, settings)
        calls = [
            product.indexed(routing.row_experts[:, None])
            if settings.gemm_type == "indexed"
            else partial(product, expert_layout=routing.bounds.long())
            for routing in self.routings
        ]
        return self._trial(lambda turn: calls[turn](self.x[turn]), PEER_TOLERANCE)

    def bf16(self) -> Trial:
        bank = in_bf16(self.bank)
        return self._trial(
            lambda turn: grouped_product(self.x[turn], bank, self.routings[turn].ends),
            PEER_TOLERANCE,
        )

    def check(self, result: torch.Tensor, tolerance: float) -> None:
        rows, expected = self._expected
        require_close(result[rows], expected, tolerance)
        # The next contender must not pass on this one's result.
        result.zero_()

    def _trial(self, call: Callable[[int], Any], tolerance: float) -> Trial:
        return Trial(call, partial(self.check, tolerance=tolerance))

    @cached_property
    def _expected(self) -> tuple[list[int], torch.Tensor]:
        rows = sample_rows(self.load.rows, _SAMPLED_ROWS)
        experts = self.routings[-1].row_experts[rows].tolist()
        pairs = zip(experts, values(self.x[-1], rows), strict=True)
        return rows, torch.stack([values(self.bank[expert]) @ x for expert, x in pairs])


class Paired:
    """Two grouped products of NVFP4 rows by NVFP4 banks as stored."""

    def __init__(self, load: Load, n: int, k: int, turns: int) -> None:
        self.sides = [Grouped(load, n, k, mg.nvfp4, turns) for _ in range(2)]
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
