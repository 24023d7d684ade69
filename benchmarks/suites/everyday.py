"""Everyday row operators, as a user would write them, on shapes that are drawn from a seed."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import mirgen as mg
from benchmarks.cases import Case, Table, mean_over
from benchmarks.checking import LAYER_TOLERANCE
from benchmarks.drawing import SEED, between
from benchmarks.inputs import normal
from benchmarks.row_cases import COMPILED, RowOperator
from mirgen import ops

_DRAWN_SHAPES = 3
_WIDEST, _NARROWEST, _MOST_ROWS, _MOST_VALUES = 262_144, 128, 65_536, 2**26

tokens, hidden = mg.Dim("tokens"), mg.Dim("hidden", static=True)
rows, row = mg.Tensor(mg.bf16, tokens, hidden), mg.Tensor(mg.bf16, hidden)


@mg.operator(x=rows, weight=row, bias=row)
def layer_norm(x: mg.Value, weight: mg.Value, bias: mg.Value) -> mg.Value:
    centred = x - mg.mean(x)
    return (centred * mg.rsqrt(mg.mean(centred * centred) + 1e-5) * weight + bias).to(x.dtype)


@mg.operator(x=rows)
def softmax(x: mg.Value) -> mg.Value:
    p = mg.exp(x - mg.max(x))
    return (p * (1 / mg.sum(p))).to(x.dtype)


@mg.operator(x=rows)
def log_softmax(x: mg.Value) -> mg.Value:
    shifted = x - mg.max(x)
    return (shifted - mg.log(mg.sum(mg.exp(shifted)))).to(x.dtype)


@mg.operator(x=rows, bias=row)
def biased_gelu(x: mg.Value, bias: mg.Value) -> mg.Value:
    return mg.gelu_erf(x + bias).to(x.dtype)


@mg.operator(x=rows, up=rows)
def swiglu(x: mg.Value, up: mg.Value) -> mg.Value:
    return (mg.silu(x) * up).to(x.dtype)


# Each has its PyTorch twin, and its arguments besides x.
_OPERATORS: dict[Any, tuple[Callable[..., Any], tuple[str, ...]]] = {
    ops.rms_norm: (
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, 1e-6),
        ("weight",),
    ),
    layer_norm: (
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        ("weight", "bias"),
    ),
    softmax: (lambda x: x.softmax(-1), ()),
    log_softmax: (lambda x: x.log_softmax(-1), ()),
    biased_gelu: (lambda x, bias: functional.gelu(x + bias), ("bias",)),
    swiglu: (lambda x, up: functional.silu(x) * up, ("up",)),
}
# The ends of the range, and the shapes of some models.
_FIXED = {
    ops.rms_norm: ((1, _WIDEST), (_MOST_ROWS, _NARROWEST)),
    softmax: ((1, _WIDEST), (_MOST_ROWS, _NARROWEST)),
    log_softmax: ((1, 151_936), (512, 50_257)),
    biased_gelu: ((7, 28_672), (8192, 4304)),
}


def tables() -> list[Table]:
    rng = random.Random(SEED)
    cases = [
        case(operator, *shape)
        for operator in _OPERATORS
        for shape in (*_FIXED.get(operator, ()), *_drawn(rng))
    ]
    return [Table(f"Everyday row operators, seed {SEED}", cases, COMPILED, [mean_over(cases)])]


def _drawn(rng: random.Random) -> Iterator[tuple[int, int]]:
    """One width in three is odd, and the others are multiples of 8."""
    for number in range(_DRAWN_SHAPES):
        width = between(rng, _NARROWEST, _WIDEST - 1)
        width = width // 8 * 8 if number % 3 else width | 1
        yield between(rng, 1, min(_MOST_ROWS, _MOST_VALUES // width)), width


def case(operator: Any, count: int, width: int) -> Case:
    formula, others = _OPERATORS[operator]
    per_row = ["x", *(name for name in others if name == "up")]

    def arguments() -> dict[str, torch.Tensor]:
        own = partial(normal, count, width)
        return {name: own() if name in per_row else normal(width) for name in ("x", *others)}

    described = RowOperator(operator, formula, arguments, per_row, LAYER_TOLERANCE)
    traffic = 2 * count * width * (len(per_row) + 1)
    return described.case(f"{operator.__name__} {count}x{width}", traffic)
