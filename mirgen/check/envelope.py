"""The range in which each element of a correct result lies."""

import numpy as np

from mirgen.ir.types import DType, e8m0
from mirgen.reference.numerics import Array, unpack


def elements_of(array: Array, dtype: DType) -> Array:
    """The elements that an array stores, of which a byte may hold two."""
    return (unpack(array, 4) if dtype.bits == 4 else array).view(dtype.numpy)


def _ranks(elements: Array, dtype: DType) -> tuple[Array, Array]:
    """Integers that order as the elements do, with -0 below +0; and which elements are NaN."""
    if dtype.kind != "float":
        return elements.astype(np.int64), np.zeros(elements.shape, bool)
    bits = elements.view(f"u{elements.itemsize}").astype(np.int64)
    sign = 0 if dtype is e8m0 else 1 << (dtype.bits - 1)
    with np.errstate(invalid="ignore"):
        return np.where(bits & sign, sign - 1 - bits, bits), np.isnan(elements)


class Envelope:
    """Until `widen` is called, it admits the same bits only, and any NaN for a NaN."""

    def __init__(self, expected: Array, dtype: DType) -> None:
        self._dtype = dtype
        limits = np.iinfo(np.int64)
        self._low = np.full(expected.shape, limits.max)
        self._high = np.full(expected.shape, limits.min)
        self._may_be_nan = np.zeros(expected.shape, bool)
        self.widen(expected)

    def widen(self, elements: Array) -> None:
        ranks, is_nan = _ranks(elements, self._dtype)
        np.minimum(self._low, ranks, out=self._low, where=~is_nan)
        np.maximum(self._high, ranks, out=self._high, where=~is_nan)
        self._may_be_nan |= is_nan

    def outside(self, elements: Array) -> Array:
        ranks, is_nan = _ranks(elements, self._dtype)
        return np.where(is_nan, ~self._may_be_nan, (ranks < self._low) | (ranks > self._high))
