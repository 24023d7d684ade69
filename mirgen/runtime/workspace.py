"""The scratch memory that holds a plan's temporaries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mirgen.errors import MirgenError
from mirgen.ir.dims import evaluate
from mirgen.ir.types import u8
from mirgen.plan.kernels import Temporary
from mirgen.runtime.arrays import Library
from mirgen.runtime.binding import TYPES_BY_NAME
from mirgen.runtime.operands import Operand, QuantizedOperand
from mirgen.runtime.outputs import fresh_view, layout_of
from mirgen.runtime.placement import Placement

_ALIGNMENT = 256


def place_workspace(given: Operand | QuantizedOperand) -> Placement:
    if isinstance(given, Operand) and (view := given.view) and view.is_contiguous and view.writable:
        return Placement(given.name, given.slot, view, view.shape)
    raise MirgenError("workspace must be a contiguous, writable array")


class Workspace:
    def __init__(
        self,
        temporaries: Sequence[Temporary],
        sizes: Mapping[str, int],
        first_slot: int,
        library: Library,
        device: int,
        given: Placement | None,
    ) -> None:
        self.placements: dict[str, Placement] = {}
        self.offsets: list[int] = []
        end = 0
        for slot, one in enumerate(temporaries, first_slot):
            shape = tuple(evaluate(term, sizes) for term in one.shape)
            dtype, layout = TYPES_BY_NAME[one.dtype], layout_of(one.addressing)
            view, elements = fresh_view(shape, dtype, one.addressing, one.bank, device)
            self.placements[one.name] = Placement(one.name, slot, view, shape, layout, one.bank)
            self.offsets.append(end)
            end = aligned(end + elements * view.itemsize)
        # With room to align a workspace that starts anywhere.
        self.size = end + _ALIGNMENT if temporaries else 0
        if given and given.array.extent[1] < self.size:
            raise MirgenError(f"workspace has {given.array.extent[1]} bytes, but needs {self.size}")
        self._given = given
        self._library = library
        self.allocate = library.allocator((self.size,), u8, device)

    def provide(self, numbers: list[Any], leaves: list[Any]) -> None:
        """Appends each temporary's address to `numbers`."""
        if not self.size:
            return
        if self._given is None:
            # Held until the launch is queued; the library then reuses it only in stream order.
            leaves.append(self.allocate())
            start = self._library.address(leaves[-1])
        else:
            start = numbers[self._given.slot]
        numbers += [aligned(start) + offset for offset in self.offsets]


def aligned(position: int) -> int:
    return position + -position % _ALIGNMENT
