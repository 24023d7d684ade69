"""The geometry of an array in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace

import attrs
import numpy as np

from mirgen.runtime.formulas import HasFormulas

CPU = -1
# Enough to settle any two views of one buffer that slicing can make.
_OVERLAP_EFFORT = 100_000


@attrs.frozen
class View(HasFormulas):
    shape: tuple[int, ...]
    # In elements; 0 along an axis that has one entry.
    strides: tuple[int, ...]
    # One of mirgen's type names, or else the library's own name for it.
    dtype: str
    itemsize: int
    device: int = CPU
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The offsets of its first byte and of the one past its last."""
        reach = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(min(0, one) for one in reach), sum(max(0, one) for one in reach)
        return (low * self.itemsize, (high + 1) * self.itemsize) if self.size else (0, 0)

    @property
    def is_contiguous(self) -> bool:
        return not self.size or self.strides == dense_strides(self.shape)

    @property
    def repeats_elements(self) -> bool:
        """Whether two indices may name the same memory, as in a broadcast."""
        covered = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < covered:
                return self.size > 0
            covered += stride * (size - 1)
        return False

    def runs(self, axes: int) -> list[tuple[int, int]]:
        """The first `axes` axes as (size, stride), with those that can be merged made one."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape[:axes], self.strides[:axes], strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        return runs if runs and self.size else [(math.prod(self.shape[:axes]), 0)]

    def walks_like(self, other: View) -> bool:
        """Whether both visit the same offsets in the same order, whatever their shapes."""
        mine, theirs = self.runs(len(self.shape)), other.runs(len(other.shape))
        return self.itemsize == other.itemsize and mine == theirs

    def overlaps(self, other: View, distance: int) -> bool:
        """Whether two views that are not empty meet, with `other` `distance` bytes later."""
        if not distance:
            return True
        try:
            first, second = self._stand_in(0), other._stand_in(distance)
            return bool(np.shares_memory(first, second, max_work=_OVERLAP_EFFORT))  # type: ignore[arg-type,unused-ignore]
        except np.exceptions.TooHardError:
            return True

    def _stand_in(self, address: int) -> np.ndarray:
        """An array with this geometry, which is never read."""
        interface = {
            "version": 3,
            "shape": self.shape,
            "strides": tuple(stride * self.itemsize for stride in self.strides),
            "typestr": f"|V{self.itemsize}",
            "data": (2**56 + address, True),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))


def plain_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Libraries put anything in the stride of an axis that has one entry."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return plain_strides(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
