"""The checks of what changes from call to call whatever the sizes are: addresses and numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.dims import evaluate
from mirgen.ir.parameters import Scalar
from mirgen.ir.types import f32
from mirgen.plan.signature import Signature
from mirgen.runtime.arrays import library_of
from mirgen.runtime.code import Code, SizedValues
from mirgen.runtime.formulas import HasFormulas, plain
from mirgen.runtime.operands import Operand
from mirgen.runtime.placement import Placement
from mirgen.runtime.quantized import SMALLEST_SCALE

# Whether an output may be the very same array as an input.
MayCoincide = Callable[[Placement, Placement], bool]


@attrs.frozen
class Range(HasFormulas):
    name: str
    slot: int
    low: Any
    high: Any
    # Says what is wrong with a number outside the range. None for a global scale.
    scalar: Scalar | None

    def refuse(self, values: Sequence[int], number: float) -> None:
        if self.scalar is None:
            raise MirgenError(f"{self.name} must be finite and positive, not {number}")
        problem = self.scalar.problem(number, *plain((self.low, self.high), values))
        raise MirgenError(f"{self.name} {problem}")


def number_ranges(
    signature: Signature,
    slots: Mapping[str, int],
    placements: Mapping[str, Placement],
    sizes: Mapping[str, Any],
    given: Mapping[str, Any],
) -> Iterator[Range]:
    for number in signature.numbers:
        scalar = Scalar(number.dtype)
        low, high = (
            evaluate(bound, sizes) if isinstance(bound, str | tuple) else bound
            for bound in (number.low, number.high)
        )
        if problem := scalar.problem(given[number.name], *plain((low, high))):
            raise MirgenError(f"{number.name} {problem}")
        yield Range(number.name, slots[number.name], *scalar.limits, scalar)
        if (low, high) != (None, None):
            yield Range(number.name, slots[number.name], low, high, scalar)
    for array in signature.arrays:
        if (one := placements[array.name]).is_number and array.divides:
            yield Range(one.name, one.slot, SMALLEST_SCALE, f32.largest, None)
        elif one.is_number:
            yield Range(one.name, one.slot, -f32.largest, f32.largest, Scalar(f32))


def any_bits(masks: Iterable[tuple[int, int]]) -> list[str]:
    """Conditions under which the address in a slot has a bit of its mask."""
    slots: dict[int, dict[str, None]] = {}
    for slot, mask in masks:
        slots.setdefault(mask, {})[f"n{slot}"] = None
    return [f"({' | '.join(names)}) & {mask}" for mask, names in slots.items()]


@attrs.frozen
class Checks:
    """Of what the caller gave. New arrays are aligned, and overlap nothing."""

    ranges: Sequence[Range]
    operands: Sequence[Operand]
    written: Sequence[Placement]
    read: Sequence[Placement]
    may_coincide: MayCoincide

    def write(self, code: Code, sized: SizedValues) -> None:
        self._write_storage(code)
        for one in self.ranges:
            bounds = [
                f"{sized.of(bound)} {sign} n{one.slot}"
                for bound, sign in ((one.low, "<="), (one.high, ">="))
                if bound is not None
            ]
            refuse = f"{code.name(one.refuse, 'refuse')}(sized[0], n{one.slot})"
            code.add_if([f"not ({' and '.join(bounds)})"], refuse)
        uneven = [
            (one.slot, one.view.itemsize - 1)
            for one in self.operands
            if one.view and one.view.itemsize > 1 and one.library and one.library.may_misalign
        ]
        refuse = code.name(partial(_refuse_uneven, uneven, [one.name for one in self.operands]))
        code.add_if(any_bits(uneven), f"{refuse}(given[1:])")
        self._write_overlaps(code, sized)

    def _write_storage(self, code: Code) -> None:
        floors = {
            one.slot: one.library.suspect_below
            for one in self.operands
            if one.library and one.library.suspect_below
        }
        arrays = ", ".join(f"v{slot}" for slot in floors)
        low = " or ".join(f"n{slot} < {floor}" for slot, floor in floors.items())
        code.add_if([f"({low}) and not {code.name(_hold_data)}({arrays})"] if floors else [])

    def _write_overlaps(self, code: Code, sized: SizedValues) -> None:
        for place, first in enumerate(self.written):
            for second in [*self.written[place + 1 :], *self.read]:
                if first.view and second.view and first.view.size and second.view.size:
                    (low, high), (other_low, other_high) = first.view.extent, second.view.extent
                    before, after = sized.of(low - other_high), sized.of(high - other_low)
                    distance = f"n{second.slot} - n{first.slot}"
                    # A closer look costs more than a launch, and calls in place take one each time.
                    look = lru_cache(maxsize=64)(
                        partial(_look_closer, first, second, self.may_coincide)
                    )
                    closer = f"{code.name(look, 'look')}(sized[0], {distance})"
                    code.add_if([f"{before} < {distance} < {after}"], closer)


def _hold_data(*arrays: Any) -> bool:
    try:
        for array in arrays:
            if library := library_of(type(array)):
                library.address(array)
    except MirgenError:
        return False
    return True


def _refuse_uneven(
    masks: Sequence[tuple[int, int]], names: Sequence[str], addresses: Sequence[int]
) -> None:
    name = next(names[slot] for slot, mask in masks if addresses[slot] & mask)
    raise MirgenError(f"{name} does not start on a multiple of its element size")


def _look_closer(
    first: Placement,
    second: Placement,
    may_coincide: MayCoincide,
    values: Sequence[int],
    distance: int,
) -> None:
    """Spans also meet when views interleave, as the Q and K columns of one buffer do."""
    one, other = plain((first.array, second.array), values)
    if not one.overlaps(other, distance):
        return
    if distance or not one.walks_like(other):
        raise MirgenError(f"{first.name} overlaps {second.name}")
    if not may_coincide(first, second):
        raise MirgenError(
            f"{first.name} is the same array as {second.name}, "
            "and this operator cannot work in place on it"
        )
