"""Refuses a call in which something that is written shares memory with another operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from mirgen.errors import MirgenError
from mirgen.runtime.placement import Placement
from mirgen.runtime.views import View

_overlaps = lru_cache(maxsize=1024)(View.overlaps)


class OverlapGuard:
    def __init__(
        self,
        written: Sequence[Placement],
        read: Sequence[Placement],
        may_coincide: Callable[[Placement, Placement], bool],
    ) -> None:
        self._may_coincide = may_coincide
        # Per pair: the two slots, and the distances between addresses at which their spans meet.
        self._pairs = []
        for place, first in enumerate(written):
            for second in [*written[place + 1 :], *read]:
                if first.view and second.view and first.view.size and second.view.size:
                    (low, high), (other_low, other_high) = first.view.extent, second.view.extent
                    reach = (low - other_high, high - other_low)
                    self._pairs.append((first.slot, second.slot, *reach, first, second))

    def check(self, addresses: Sequence[Any]) -> None:
        for slot, other_slot, low, high, first, second in self._pairs:
            if low < addresses[other_slot] - addresses[slot] < high:
                self._look_closer(first, second, addresses[other_slot] - addresses[slot])

    def _look_closer(self, first: Placement, second: Placement, distance: int) -> None:
        """Spans also meet when views interleave, as the Q and K columns of one buffer do."""
        if not _overlaps(first.array, second.array, distance):
            return
        one, other = first.array, second.array
        same = (
            distance == 0
            and one.itemsize == other.itemsize
            and (one.runs(len(one.shape)) == other.runs(len(other.shape)))
        )
        if not (same and self._may_coincide(first, second)):
            reason = "is the same array as" if same else "overlaps"
            advice = ", and this operator cannot work in place on it" if same else ""
            raise MirgenError(f"{first.name} {reason} {second.name}{advice}")
