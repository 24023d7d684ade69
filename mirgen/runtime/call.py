"""Everything about a call that its shapes, strides and types decide, worked out once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

from mirgen.errors import MirgenError
from mirgen.language.declaration import Declaration, Settings
from mirgen.runtime.arrays import NUMPY, Library, device_name, stream_on
from mirgen.runtime.binding import number_ranges, place_inputs, read_inputs, scalar_slots
from mirgen.runtime.cpu import cpu_backend, run_reference
from mirgen.runtime.driver import Gpu, gpu
from mirgen.runtime.execution import Emulator, KernelRunner
from mirgen.runtime.operands import Operand, describe, leaves_of
from mirgen.runtime.outputs import Outputs, describe_outs
from mirgen.runtime.overlap import guard_overlaps
from mirgen.runtime.placement import Bindings
from mirgen.runtime.variant import Variant
from mirgen.runtime.views import CPU
from mirgen.runtime.workspace import Workspace, place_workspace


class Call:
    """Slots go to the arguments, `out` and `workspace`; then to allocations and temporaries."""

    def __init__(
        self,
        declaration: Declaration,
        find_variant: Callable[[Settings], Variant],
        given: Mapping[str, Any],
        out: Any,
        workspace: Any,
    ) -> None:
        slots = itertools.count()
        inputs = read_inputs(declaration, given, slots)
        self.variant = find_variant(inputs.settings)
        program = self.variant.program
        self.keys = tuple(program.results)
        outs = describe_outs(self.keys, out, slots)
        scratch = None if workspace is None else describe("workspace", workspace, slots)
        operands = [
            leaf for one in (*inputs.operands.values(), *outs, scratch) for leaf in leaves_of(one)
        ]
        self._library, self._device = _home(operands)
        self._element_masks = [
            (one.slot, one.view.itemsize - 1, one.name)
            for one in operands
            if one.view and one.view.itemsize > 1 and one.library and one.library.may_misalign
        ]

        placements = place_inputs(program, inputs)
        self._ranges = number_ranges(program, inputs, placements, given)
        outputs = Outputs(inputs.sizing, self._library, self._device, slots, placements)
        outputs.plan(program, outs)
        self._allocators = outputs.allocators
        self.assemblers = outputs.assemblers
        self._bindings = Bindings(
            placements, scalar_slots(declaration, inputs), inputs.sizing.sizes, outputs.copies
        )
        self._scratch = None if scratch is None else place_workspace(scratch)
        given_slots = {one.slot for one in operands}
        self._guard = guard_overlaps(self.variant, self._bindings, self._scratch, given_slots)
        self._first_free_slot = next(slots)
        self._runners: dict[Hashable, KernelRunner] = {}

    @cached_property
    def workspace(self) -> Workspace:
        """Laid out on first use, since it takes the kernels, which the reference does without."""
        return Workspace(
            self.variant.plan.temporaries,
            self._bindings.sizes,
            self._first_free_slot,
            self._library,
            self._device,
            self._scratch,
        )

    def run(self, numbers: list[Any], leaves: list[Any], stream: Any) -> None:
        """Checks what may change between calls, allocates into `leaves`, and launches."""
        for limits in self._ranges:
            if not limits.low <= numbers[limits.slot] <= limits.high:
                raise limits.error(numbers[limits.slot])
        for slot, mask, name in self._element_masks:
            if numbers[slot] & mask:
                raise MirgenError(f"{name} does not start on a multiple of its element size")
        self._guard.check(numbers)
        device = self._device
        if device == CPU:
            self._run_on_cpu(numbers, leaves, stream)
            return
        handle = (
            self._library.current_stream(device) if stream is None else stream_on(device, stream)
        )
        runner = self._runners.get(Gpu.options) or self._new_runner(Gpu.options, gpu(device))
        if self._allocators or self.workspace.size:
            with self._library.allocating(device, stream):
                self._allocate_outputs(numbers, leaves)
                self.workspace.provide(numbers, leaves)
        runner.run(numbers, handle)

    def _run_on_cpu(self, numbers: list[Any], leaves: list[Any], stream: Any) -> None:
        if stream is not None:
            raise MirgenError("stream is for arrays on a GPU, but these are on the CPU")
        self._allocate_outputs(numbers, leaves)
        if cpu_backend() == "emulator":
            runner = self._runners.get(Emulator.arch) or self._new_runner(Emulator.arch, Emulator())
            self.workspace.provide(numbers, leaves)
            runner.run(numbers, runner.regions(numbers))
            return
        if self._scratch is not None:
            # It goes unused, but one that is too small should fail here as it would on a GPU.
            self.workspace.provide(numbers, leaves)
        run_reference(self.variant.program, self._bindings, numbers, leaves)

    def _new_runner(self, key: Hashable, device: Gpu | Emulator) -> KernelRunner:
        temporaries = self.workspace.placements
        bindings = self._bindings.with_placements(temporaries)
        first_constant = self._first_free_slot + len(temporaries)
        runner = KernelRunner(device, self.variant, bindings, first_constant)
        return self._runners.setdefault(key, runner)

    def _allocate_outputs(self, numbers: list[Any], leaves: list[Any]) -> None:
        for allocate in self._allocators:
            array = allocate()
            leaves.append(array)
            numbers.append(self._library.address(array))


def _home(operands: Sequence[Operand]) -> tuple[Library, int]:
    """The library of the first array, and the device that all must share."""
    arrays = [
        (one.name, one.library, one.view.device) for one in operands if one.view and one.library
    ]
    if not arrays:
        return NUMPY, CPU
    first, library, device = arrays[0]
    for name, _, other in arrays:
        if other != device:
            raise MirgenError(
                f"{name} is on {device_name(other)}, but {first} is on {device_name(device)}"
            )
    return library, device
