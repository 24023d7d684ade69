"""Cases of dense and grouped products, for any formats of the weights and of x."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import attrs
import torch

import mirgen as mg
from benchmarks.cases import Case, Contender, Trial
from benchmarks.checking import PEER_TOLERANCE, require_close, sample_rows, values
from benchmarks.inputs import activations, in_bf16, normal, stored_bytes, weights
from benchmarks.peers.formats import by_column
from benchmarks.peers.humming_products import Product, Settings, arguments_for, settings_to_try
from benchmarks.peers.moe_formulas import grouped_product
from benchmarks.peers.torch_fp8 import Recipe
from benchmarks.routing import Load
from mirgen import ops

TOKEN_COUNTS = (1, 16, 256, 4096)
HUMMING, AS_STORED = "Humming", "as stored"

_SAMPLED_ROWS = 23
# Copies of a dense matrix with so many weights in all are several times the size of L2.
_DENSE_WEIGHTS = 6 * 8192**2


@attrs.frozen
class Pairing:
    """The formats of the weights and of x, with None for bf16."""

    weight: mg.Format | None
    x: mg.Format | None = None

    def __str__(self) -> str:
        return f"{self.weight} x {self.x}" if self.x else str(self.weight or mg.bf16)

    def traffic(self, rows: int, n: int, k: int, matrices: int = 1) -> int:
        operands = stored_bytes(matrices * n * k, self.weight) + rows * stored_bytes(k, self.x)
        return operands + stored_bytes(rows * n)

    def flops(self, rows: int, n: int, k: int) -> int:
        return at_bf16_rate(2 * rows * n * k, self.x)


def at_bf16_rate(flops: int, input_format: mg.Format | None) -> int:
    """The card's limit is measured in bf16, and its 8-bit tensor cores have twice that rate."""
    return flops // 2 if input_format else flops


@attrs.frozen
class Lineup:
    """Who runs a case beside Humming and mirgen's packed product."""

    # For mirgen's results.
    tolerance: float
    as_stored: bool = False
    others: Sequence[Contender] = ()

    def contenders(self, operands: Any, settings: Sequence[Settings]) -> list[Contender]:
        def ours(column: str, packed: bool) -> Contender:
            prepare = partial(operands.ours, packed=packed, tolerance=self.tolerance)
            return Contender(column, prepare, is_peer=False)

        stored = [ours(AS_STORED, packed=False)] if self.as_stored else []
        humming = [
            Contender(HUMMING, partial(operands.humming, settings=one), str(one))
            for one in settings
        ]
        return [ours("mirgen", packed=True), *stored, *humming, *self.others]


def dense(
    tokens: int, n: int, k: int, pairing: Pairing, lineup: Lineup, name: str = "dense"
) -> Case:
    settings = [*settings_to_try(tokens, n, k, "dense", input_format=pairing.x)]
    return Case(
        f"{name} {pairing} T={tokens}",
        partial(Dense, tokens, n, k, pairing),
        lineup.contenders(Dense, settings if pairing.weight else []),
        traffic=pairing.traffic(tokens, n, k),
        flops=pairing.flops(tokens, n, k),
    )


def grouped(model: str, load: Load, n: int, k: int, pairing: Pairing, lineup: Lineup) -> Case:
    gemm_types = "grouped_contiguous", "indexed"
    settings = [*settings_to_try(load.rows, n, k, *gemm_types, input_format=pairing.x)]
    return Case(
        f"grouped {model} {pairing} T={load.tokens}",
        partial(Grouped, load, n, k, pairing),
        lineup.contenders(Grouped, settings),
        traffic=pairing.traffic(load.rows, n, k, load.live_experts),
        flops=pairing.flops(load.rows, n, k),
    )


def _unchanged(operand: Any) -> Any:
    return operand


def _packer(pairing: Pairing, packed: bool) -> Callable[[Any], Any]:
    return partial(mg.pack, input_format=pairing.x) if packed else _unchanged


def _as_layers_have(x: Any) -> Any:
    """With several f32 scales in a row, those are column-major, as the peers' are."""
    if not isinstance(x, mg.QuantizedTensor) or x.format != mg.fp8_group128:
        return x
    return mg.QuantizedTensor(x.format, x.data, by_column(x.scales).T[: len(x)], layout="column")


class Dense:
    def __init__(self, tokens: int, n: int, k: int, pairing: Pairing, turns: int) -> None:
        self.pairing = pairing
        self.x = [activations(tokens, k, pairing.x) for _ in range(turns)]
        copies = min(turns, max(_DENSE_WEIGHTS // (n * k), 1))
        self.weights = [weights(n, k, format=pairing.weight) for _ in range(copies)]

    def ours(self, packed: bool, tolerance: float) -> Trial:
        return self._trial(ops.linear, _packer(self.pairing, packed), _as_layers_have, tolerance)

    def humming(self, settings: Settings) -> Trial:
        return self._trial(
            lambda arguments, product: product(*arguments),
            partial(Product, rows=len(self.x[0]), settings=settings, input_format=self.pairing.x),
            partial(arguments_for, settings=settings),
        )

    def torch_fp8(self, recipe: Recipe) -> Trial:
        return self._trial(recipe.multiply, recipe.weight, recipe.rows)

    def bf16(self) -> Trial:
        return self._trial(torch.nn.functional.linear, in_bf16)

    def _trial(
        self,
        multiply: Callable[[Any, Any], Any],
        arrange_weight: Callable[[Any], Any],
        arrange_x: Callable[[Any], Any] = _unchanged,
        tolerance: float = PEER_TOLERANCE,
    ) -> Trial:
        x, arranged = [*map(arrange_x, self.x)], [*map(arrange_weight, self.weights)]

        def check(result: torch.Tensor) -> None:
            rows = sample_rows(len(self.x[-1]), _SAMPLED_ROWS)
            weight = self.weights[(len(self.x) - 1) % len(self.weights)]
            require_close(result[rows], values(self.x[-1], rows) @ values(weight).T, tolerance)

        return Trial(lambda turn: multiply(x[turn], arranged[turn % len(arranged)]), check)


class Grouped:
    """The rows are already sorted by expert. One bank serves all turns, as their experts differ."""

    def __init__(self, load: Load, n: int, k: int, pairing: Pairing, turns: int) -> None:
        self.load, self.pairing = load, pairing
        self.routings = load.routings(turns)
        self.x = [activations(load.rows, k, pairing.x) for _ in range(turns)]
        self.out = [normal(load.rows, n) for _ in range(turns)]
        self.bank = weights(load.experts, n, k, format=pairing.weight)

    def ours(self, packed: bool, tolerance: float) -> Trial:
        bank, x = _packer(self.pairing, packed)(self.bank), [*map(_as_layers_have, self.x)]
        return self._trial(lambda turn: self.multiply(turn, x[turn], bank), tolerance)

    def multiply(self, turn: int, a: Any, b: Any, alphas: Any = None, **options: Any) -> Any:
        groups = self.routings[turn].groups
        # Without `out`, the time would include zeroing a new one.
        return ops.grouped_matmul(
            a, b, alphas, *groups, max_rows=self.load.tokens, out=self.out[turn], **options
        )

    def humming(self, settings: Settings) -> Trial:
        product = Product(self.bank, self.load.rows, settings, input_format=self.pairing.x)
        calls = [
            product.indexed(routing.row_experts[:, None])
            if settings.gemm_type == "indexed"
            else partial(product, expert_layout=routing.bounds.long())
            for routing in self.routings
        ]
        arguments = [arguments_for(x, settings) for x in self.x]
        return self._trial(lambda turn: calls[turn](*arguments[turn]), PEER_TOLERANCE)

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
