"""The scratch memory that holds a plan's temporaries."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mirgen.errors import MirgenError
from mirgen.plan.signature import Array
from mirgen.runtime.inputs import shape_of
from mirgen.runtime.operands import Operand, QuantizedOperand
from mirgen.runtime.outputs import fresh_view
from mirgen.runtime.placement import Bindings, Placement

ALIGNMENT = 256


def place_workspace(given: Operand | QuantizedOperand) -> Placement:
    if isinstance(given, Operand) and (view := given.view) and view.is_contiguous and view.writable:
        return Placement(given.name, given.slot, view, view.shape)
    raise MirgenError("workspace must be a contiguous, writable array")


class Workspace:
    def __init__(
        self,
        temporaries: Sequence[Array],
        bindings: Bindings,
        first_slot: int,
        device: int,
        given: Placement | None,
    ) -> None:
        self.placements: dict[str, Placement] = {}
        # By slot.
        self.offsets: dict[int, Any] = {}
        # The temporaries that share another array's memory.
        self.views: set[str] = set()
        end = 0
        for slot, one in enumerate(temporaries, first_slot):
            shape = shape_of(one, bindings.sizes)
            view = fresh_view(one, shape, device)
            source = self.placements.get(one.view_of) or bindings.placements.get(one.view_of)
            if source and source.array.is_contiguous:
                self.placements[one.name] = Placement(one.name, source.slot, view, shape)
                self.views.add(one.name)
                continue
            self.placements[one.name] = Placement(one.name, slot, view, shape, one.layout, one.bank)
            self.offsets[slot] = end
            size = one.layout.elements(shape, one.bank) * view.itemsize
            end += (size + (ALIGNMENT - 1)) // ALIGNMENT * ALIGNMENT
        # With room to align a workspace that starts anywhere.
        self.size = end + ALIGNMENT if self.offsets else 0
        if given and given.array.extent[1] < self.size:
            raise MirgenError(f"workspace has {given.array.extent[1]} bytes, but needs {self.size}")
