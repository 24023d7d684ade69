"""Refuses a call in which something that is written shares memory with another operand."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from mirgen.api.variant import Variant
from mirgen.errors import MirgenError
from mirgen.runtime.placement import Bindings, Placement

_MAX_REMEMBERED = 256


class Pair(NamedTuple):
    slot: int
    other_slot: int
    # Their spans meet when the distance from the first address to the second is between these.
    low: int
    high: int
    first: Placement
    second: Placement


class OverlapGuard:
    def __init__(
        self,
        written: Sequence[Placement],
        read: Sequence[Placement],
        may_coincide: Callable[[Placement, Placement], bool],
    ) -> None:
        self._may_coincide = may_coincide
        self.written_slots = [one.slot for one in written]
        self.pairs: list[Pair] = []
        for place, first in enumerate(written):
            for second in [*written[place + 1 :], *read]:
                if first.view and second.view and first.view.size and second.view.size:
                    (low, high), (other_low, other_high) = first.view.extent, second.view.extent
                    reach = (low - other_high, high - other_low)
                    self.pairs.append(Pair(first.slot, second.slot, *reach, first, second))
        # A closer look costs more than a launch, and in-place calls would take one every time.
        self._harmless: set[tuple[int, int, int]] = set()

    def check(self, addresses: Sequence[Any]) -> None:
        for slot, other_slot, low, high, first, second in self.pairs:
            distance = addresses[other_slot] - addresses[slot]
            if low < distance < high and (slot, other_slot, distance) not in self._harmless:
                self._look_closer(first, second, distance)
                if len(self._harmless) < _MAX_REMEMBERED:
                    self._harmless.add((slot, other_slot, distance))

    def _look_closer(self, first: Placement, second: Placement, distance: int) -> None:
        """Spans also meet when views interleave, as the Q and K columns of one buffer do."""
        one, other = first.array, second.array
        if not one.overlaps(other, distance):
            return
        if distance or not one.walks_like(other):
            raise MirgenError(f"{first.name} overlaps {second.name}")
        if not self._may_coincide(first, second):
            raise MirgenError(
                f"{first.name} is the same array as {second.name}, "
                "and this operator cannot work in place on it"
            )


def guard_overlaps(
    variant: Variant, bindings: Bindings, workspace: Placement | None, given_slots: Collection[int]
) -> OverlapGuard:
    """The guard for the arrays that the caller gave. Fresh ones can overlap nothing."""
    inputs = {buffer.name for buffer in variant.program.buffers if buffer.role == "input"}
    given = {one: name for name, one in bindings.placements.items() if one.slot in given_slots}
    written = [one for one, name in given.items() if name not in inputs]
    written += [target for target, _ in bindings.copies]
    written += [workspace] if workspace else []

    def may_coincide(output: Placement, source: Placement) -> bool:
        pair = (given.get(output), given.get(source))
        return (output, source) in bindings.copies or pair in variant.plan.in_place

    return OverlapGuard(written, [one for one in given if given[one] in inputs], may_coincide)
