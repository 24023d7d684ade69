"""Picks each step's kernel for a call, and prepares its launch."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from itertools import groupby
from typing import Any

import attrs

from mirgen.backends.device import GRID, SHARED_BYTES, Device
from mirgen.errors import MirgenError
from mirgen.ir.dims import evaluate, least
from mirgen.plan.kernels import Kernel, Plan, choose
from mirgen.runtime.formulas import Formula
from mirgen.runtime.parameters import Parameters, Store
from mirgen.runtime.placement import Bindings

_MAX_GRID = 2**31 - 1


@attrs.frozen
class Launch:
    run: Callable[[Any], None]
    parameters: Parameters
    # Those of its parameters, and of its grid and shared memory.
    stores: Sequence[Store]


@attrs.frozen
class Step:
    # None if its grid is empty.
    launch: Launch | None
    # The slot and bytes of each buffer to zero first.
    clears: Sequence[tuple[int, Any]]
    # Per slot, the address bits that the fast kernel needs to be zero, and whether they are.
    masks: Sequence[tuple[int, int]]
    is_aligned: bool


@attrs.frozen
class StepPlanner:
    device: Device
    label: str
    bindings: Bindings
    # Of the arrays that the caller gave, by slot.
    addresses: Mapping[int, int]
    # A schedule to run on sizes, or on a GPU, that it is not chosen for.
    forced: str | None

    def steps(self, plan: Plan, views: Container[str]) -> list[Step]:
        usable = [
            one
            for one in plan.kernels
            if one.copies not in views
            if one.runs_on(self.device.target.capability)
            or (one.schedule == self.forced and one.needs is None)
        ]
        return [self._step([*kernels]) for _, kernels in groupby(usable, lambda one: one.step)]

    def _step(self, kernels: list[Kernel]) -> Step:
        placements, sizes, fallback = self.bindings.placements, self.bindings.sizes, kernels[-1]
        for name in fallback.contiguous:
            if not placements[name].array.is_contiguous:
                raise MirgenError(f"{placements[name].name} must be contiguous")
        cleared = [placements[name] for name in fallback.cleared]
        cleared += [placements[name] for name in fallback.partial if not placements[name].is_out]
        clears = [(one.slot, one.array.extent[1]) for one in cleared if one.array.size]
        forced = [one for one in kernels if one.schedule == self.forced]
        kernel = forced[0] if forced else choose(kernels, self.device.card, sizes)
        wanted = [(placements[name], size) for name, size in kernel.alignments.items()]
        mapped = [placements[str(field.source)] for field in kernel.fields if field.kind == "map"]
        strides_suit = all(one.strides_align(size) for one, size in wanted) and all(
            one.matrices().is_mappable for one in mapped
        )
        masks = [
            (one.slot, size - 1)
            for one, size in wanted
            if strides_suit and size > one.array.itemsize and one.slot in self.addresses
        ]
        is_aligned = not any(self.addresses[slot] & mask for slot, mask in masks)
        if strides_suit and is_aligned:
            launch = self._launch(kernel, kernel.entry)
        else:
            launch = self._launch(fallback, fallback.general_entry or fallback.entry)
        return Step(launch, clears, masks, is_aligned)

    def _launch(self, kernel: Kernel, entry: str) -> Launch | None:
        device, sizes = self.device, self.bindings.sizes
        grid, shared_bytes = evaluate(kernel.grid, sizes), evaluate(kernel.shared_bytes, sizes)
        if grid > _MAX_GRID:
            raise MirgenError(f"needs {grid} blocks, more than a launch can have")
        if grid <= 0:
            return None
        if kernel.blocks_per_sm:
            room = kernel.blocks_per_sm * device.card.multiprocessors
            grid = least(grid, room - room % kernel.grid_step)
        function = device.function(kernel.source, entry, shared_bytes, self.label)
        parameters = Parameters(kernel, self.bindings, device)
        run, geometry = device.launcher(function, kernel.block, parameters.address)
        stores = [*parameters.stores]
        for place, value in ((GRID, grid), (SHARED_BYTES, shared_bytes)):
            if isinstance(value, Formula):
                stores.append(Store(geometry, place, value))
            else:
                geometry[place] = value
        return Launch(run, parameters, stores)
