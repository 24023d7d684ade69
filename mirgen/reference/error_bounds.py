"""How far a kernel may stray from the reference. docs/language.md states the same bounds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mirgen.ir.ops import Op
from mirgen.ir.pairings import PROMOTED_COLUMNS
from mirgen.ir.types import DType, bf16
from mirgen.reference.numerics import Array

ULP = 2.0**-23
SMALLEST_NORMAL = 2.0**-126
SMALLEST_SUBNORMAL = 2.0**-149
_SMALLEST_BF16 = 2.0**-133
_E4M3_STEP = 32
# In ULP: the factors that bring a part from one maximum to the next, and their products.
_RESCALING = 32
# Every function whose error grows with its argument has reached 0, 1 or infinity by here.
_SATURATED = 128


def _below_zero(x: Array) -> Any:
    return np.maximum(-x, 0)


# The relative error in ULP as a function of the argument, and an absolute error on top of it.
APPROXIMATE: dict[Op, tuple[Callable[[Array], Any], float]] = {
    Op.RSQRT: (lambda _: 3, 0),
    Op.LOG: (lambda _: 2, 0),
    Op.LOG1P: (lambda _: 2, 0),
    Op.SIN: (lambda _: 3, 0),
    Op.COS: (lambda _: 3, 0),
    Op.EXP2: (lambda _: 3, SMALLEST_NORMAL),
    Op.TANH: (lambda _: 10, 0),
    Op.EXP: (lambda x: 4 + abs(x), SMALLEST_NORMAL),
    Op.SIGMOID: (lambda x: 5 + _below_zero(x), SMALLEST_NORMAL),
    Op.SILU: (lambda x: 6 + _below_zero(x), _SATURATED * SMALLEST_NORMAL),
    Op.GELU_ERF: (lambda x: 6 + _below_zero(x) ** 2, _SATURATED * SMALLEST_NORMAL),
    Op.GELU_TANH: (
        lambda x: 6 + 3 * _below_zero(1.6 * x + x**3 / 14),
        _SATURATED * SMALLEST_NORMAL,
    ),
}


def function_error(op: Op, x: Array, result: Array) -> Array:
    ulps, absolute = APPROXIMATE[op]
    argument = np.clip(x.astype(np.float64), -_SATURATED, _SATURATED)
    return np.asarray(ulps(argument) * ULP * np.abs(result, dtype=np.float64) + absolute)


def sum_error(terms: Any, magnitude: Array) -> Array:
    """For f32 terms, or products, whose magnitudes add up to `magnitude`.

    Each addition may round by half an ULP of it, but roundings that all fall one way are too
    unlikely to allow for: such a bound would let a term of a long row go missing.
    """
    roundings = np.minimum(terms + 1, 8 + np.sqrt(terms))
    return np.asarray(roundings * ULP / 2 * magnitude + terms * SMALLEST_SUBNORMAL)


def einsum_error(terms: Any, magnitude: Array) -> Array:
    """It may run on tensor cores, which truncate."""
    return np.asarray((8 + terms / 8) * ULP * magnitude + terms * SMALLEST_NORMAL)


def weighting_error(roundings: Sequence[DType], magnitude: Array, reach: Any) -> Array:
    """What a sum gains from being made in parts, each weighted against its own maximum.

    A part rounds its weights at another scale than the reference does. `reach` bounds what the
    terms would add up to if each weight were 1, since one may underflow in only one of the two.
    """
    relative = _RESCALING * ULP + sum(2.0 ** (-7 if one is bf16 else -10) for one in roundings)
    underflow = max([SMALLEST_NORMAL, *(one.smallest for one in roundings)])
    return np.asarray(relative * magnitude + underflow * reach)


def product_error(x: Array, magnitude: Array) -> Array:
    """For each row of `x` times weights, where the terms' magnitudes add up to `magnitude`.

    Tensor cores truncate, so their errors all fall one way. A weight may underflow as a bf16.
    """
    length = x.shape[-1]
    underflow = np.abs(x).sum(-1, keepdims=True) * _SMALLEST_BF16
    return np.asarray((8 + length / 8) * ULP * magnitude + underflow + SMALLEST_NORMAL)


def e4m3_sum_error(x: Array, weights: Array) -> Array:
    """What FP8 tensor cores add to that, for `x @ weights.T`.

    A step aligns its 32 products and the sum so far to the largest, and cuts each to 13 bits after
    the point. The sum starts from zero for each PROMOTED_COLUMNS.
    """
    largest = np.zeros((len(x), len(weights)))
    for first in range(0, x.shape[-1], PROMOTED_COLUMNS):
        a, b = (one[:, first : first + PROMOTED_COLUMNS] for one in (x, weights))
        product = np.outer(abs(a).max(-1), abs(b).max(-1))
        for summed in range(0, a.shape[-1], _E4M3_STEP):
            largest += np.maximum(abs(a[:, :summed] @ b[:, :summed].T), product)
    return np.asarray((_E4M3_STEP + 2) * 2.0**-13 * largest)
