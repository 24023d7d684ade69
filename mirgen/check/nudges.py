"""Moves each inexact result of the reference by up to its stated error."""

import itertools
from collections.abc import Iterator

import numpy as np

from mirgen.ir.graph import Node
from mirgen.ir.ops import Op
from mirgen.ir.types import e4m3, f32
from mirgen.ir.weighting import Weighting, weighting_of
from mirgen.reference.error_bounds import (
    APPROXIMATE,
    SMALLEST_SUBNORMAL,
    e4m3_sum_error,
    einsum_error,
    function_error,
    product_error,
    sum_error,
    weighting_error,
)
from mirgen.reference.numerics import Array
from mirgen.reference.products import multiply, rows_of
from mirgen.reference.reductions import contract, lengths, terms

_SIGNS = (np.maximum, np.minimum)
_SLIGHT = 2.0**-20


class Nudge:
    """An observer of the reference. With no seed, everything moves the same way."""

    def __init__(self, strength: float, seed: int | None = None) -> None:
        self._strength = strength
        self._rng = None if seed is None else np.random.default_rng(seed)
        self.used = False

    def __call__(self, node: Node, inputs: list[Array], result: Array) -> Array:
        if node.op in APPROXIMATE:
            # These keep their sign, and the smallest results flush to zero.
            moved = abs(result) + self._share(function_error(node.op, inputs[0], result))
            return np.asarray(np.copysign(np.maximum(moved, 0), result), np.float32)
        if node.op is Op.SUM and node.dtype is f32:
            return self._reduction(node, inputs)
        if node.op is Op.CUMSUM and node.dtype is f32:
            gains, losses = (part(inputs[0], 0).cumsum(-1, np.float64) for part in _SIGNS)
            counts = np.arange(1, result.shape[-1] + 1)
            return self._sum(gains, losses, sum_error(counts, gains - losses))
        if node.op is Op.EINSUM:
            return self._einsum(node, inputs, result)
        if node.op is Op.PRODUCT:
            return self._product(node, inputs, result)
        if node.op is Op.KERNEL:
            finite = np.where(np.isfinite(result), abs(result), 0)
            largest = finite.max(-1, keepdims=True, initial=0) if result.ndim else finite
            error = np.broadcast_to(node.value * largest, result.shape)
            return np.asarray(result + self._share(error), np.float32)
        return result

    def _share(self, error: Array) -> Array:
        self.used = True
        shares = 1 if self._rng is None else self._rng.uniform(-1, 1, error.shape)
        return np.where(np.isfinite(error), error * np.clip(self._strength * shares, -1, 1), 0)

    def _product(self, node: Node, inputs: list[Array], exact: Array) -> Array:
        magnitude = multiply(node, inputs, lambda x, weights: abs(x) @ abs(weights).T)
        error = product_error(rows_of(node, inputs), magnitude)
        if node.activation is e4m3:
            error = error + multiply(node, inputs, e4m3_sum_error)
        if node.product.takes_codes:
            # The two scales are multiplied first, and that may underflow by itself.
            error = error + inputs[0].shape[-1] * e4m3.largest**2 * SMALLEST_SUBNORMAL
        return self._unless_overflowing(exact + self._share(error), magnitude)

    def _einsum(self, node: Node, inputs: list[Array], exact: Array) -> Array:
        magnitude = contract(node, inputs, abs)
        error = einsum_error(lengths(node, inputs), magnitude)
        if isinstance(weighting := weighting_of(node), Weighting):
            reach = [contract(node, _with_ones(inputs, place), abs) for place in (0, 1)]
            error = error + weighting_error(weighting.roundings, magnitude, reach[0] + reach[1])
        return self._unless_overflowing(exact + self._share(error), magnitude)

    def _unless_overflowing(self, total: Array, magnitude: Array) -> Array:
        # Whether a partial sum overflows, and which way, depends on the order of the terms.
        outcome: Array | float = self._strength * np.inf
        if self._rng is not None:
            outcome = np.where(self._strength > 0, np.nan, total)
        return np.asarray(np.where(magnitude > f32.largest, outcome, total), np.float32)

    def _reduction(self, node: Node, inputs: list[Array]) -> Array:
        own, count = terms(node, inputs), lengths(node, inputs)
        gains, losses = (part(own, 0).sum(node.axis, np.float64, keepdims=True) for part in _SIGNS)
        error = sum_error(count, gains - losses)
        if isinstance(weighting := weighting_of(node), Weighting):
            error = error + weighting_error(weighting.roundings, gains - losses, count)
            total = self._sum(gains, losses, error)
            return self._unless_overflowing(total, gains - losses)
        return self._sum(gains, losses, error)

    def _sum(self, gains: Array, losses: Array, error: Array) -> Array:
        exact = gains + losses
        total = exact + self._share(error)
        if self._rng is not None:
            # Terms that nearly cancel may do so exactly, which no continuous nudge would find.
            cancels = (total * exact < 0) & (self._rng.random(total.shape) < 0.5)
            total = np.where(cancels, 0, total)
            # Whether a partial sum overflows, and which way, depends on the order of the terms.
            for part in (gains, losses):
                overflows = (abs(part) > f32.largest) & (self._rng.random(total.shape) < 0.5)
                total = np.where(overflows, total + part * np.inf, total)
            either = np.minimum(gains, -losses) > f32.largest
            settled = self._rng.choice([-np.inf, np.inf, np.nan], total.shape)
            total = np.where(either & ~np.isfinite(total), settled, total)
        return np.asarray(total, np.float32)


def _with_ones(inputs: list[Array], place: int) -> list[Array]:
    ones = np.broadcast_to(np.float32(1), inputs[place].shape)
    return [*inputs[:place], ones, *inputs[place + 1 :]]


def nudges() -> Iterator[Nudge]:
    """Opposite pairs, the likeliest to explain a difference first."""
    yield from (Nudge(1), Nudge(-1))
    # A sum may overflow either way while everything else stays as it is.
    yield from (Nudge(_SLIGHT), Nudge(-_SLIGHT))
    # Strong ones reach the corners. Weak ones find outcomes in which only some roundings flip.
    for seed, strength in enumerate(itertools.cycle((8, 1 / 4, 1, 1 / 8))):
        yield from (Nudge(strength, seed), Nudge(-strength, seed))
