"""The checks of what may change between the calls of one plan: addresses and numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.runtime.binding import Range
from mirgen.runtime.operands import Operand
from mirgen.runtime.overlap import OverlapGuard


@attrs.frozen
class Checks:
    ranges: Sequence[Range]
    # Per array: its slot, the address bits that must be zero, and its name.
    element_masks: Sequence[tuple[int, int, str]]
    overlaps: OverlapGuard

    def run(self, numbers: Sequence[Any]) -> None:
        for limits in self.ranges:
            if not limits.low <= numbers[limits.slot] <= limits.high:
                raise limits.error(numbers[limits.slot])
        for slot, mask, name in self.element_masks:
            if numbers[slot] & mask:
                raise MirgenError(f"{name} does not start on a multiple of its element size")
        self.overlaps.check(numbers)


def element_masks(operands: Sequence[Operand]) -> list[tuple[int, int, str]]:
    return [
        (one.slot, one.view.itemsize - 1, one.name)
        for one in operands
        if one.view and one.view.itemsize > 1 and one.library and one.library.may_misalign
    ]
