"""Everything about a call that its shapes, strides and types decide, worked out once."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

from mirgen.api.reference import cpu_backend, run_reference
from mirgen.api.variant import Variant
from mirgen.backends.cuda.driver import Gpu, gpu
from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Settings
from mirgen.runtime.arrays import NUMPY, Library, device_name, stream_on
from mirgen.runtime.binding import number_ranges, place_inputs, read_inputs, scalar_slots
from mirgen.runtime.checks import Checks, element_masks
from mirgen.runtime.execution import Emulator, KernelRunner
from mirgen.runtime.operands import Operand, describe, leaves_of
from mirgen.runtime.outputs import Assembler, Outputs, describe_outs
from mirgen.runtime.overlap import guard_overlaps
from mirgen.runtime.placement import Bindings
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
        results: type | None,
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
        self.library, self.device = _home(operands)

        placements = place_inputs(program, inputs)
        ranges = number_ranges(program, inputs, placements, given)
        outputs = Outputs(inputs.sizing, self.library, self.device, slots, placements)
        outputs.plan(program, outs)
        self.allocators = outputs.allocators
        self.assemble = _assembler(self.keys, outputs.assemblers, results)
        self.bindings = Bindings(
            placements, scalar_slots(declaration, inputs), inputs.sizing.sizes, outputs.copies
        )
        self._scratch = None if scratch is None else place_workspace(scratch)
        given_slots = {one.slot for one in operands}
        overlaps = guard_overlaps(self.variant, self.bindings, self._scratch, given_slots)
        self.checks = Checks(ranges, element_masks(operands), overlaps)
        self.arrays = {one.slot: one.library for one in operands if one.library}
        self.lender = next((one for one in self.arrays.values() if one.borrows), None)
        # What to tell of writes, with the slots of the arrays that it counts them for.
        self.counted: dict[Callable[[Sequence[Any]], None], list[int]] = {}
        for slot in overlaps.written_slots:
            if note_writes := self.arrays[slot].note_writes:
                self.counted.setdefault(note_writes, []).append(slot)
        self._first_free_slot = next(slots)
        self._runners: dict[Hashable, KernelRunner] = {}
        self.shortcut: Callable[..., Any] | None = None

    @cached_property
    def workspace(self) -> Workspace:
        """Laid out on first use, since it takes the kernels, which the reference does without."""
        return Workspace(
            self.variant.plan.temporaries,
            self.bindings.sizes,
            self._first_free_slot,
            self.library,
            self.device,
            self._scratch,
        )

    @property
    def runner(self) -> KernelRunner | None:
        """The launches that an earlier call has prepared, unless the reference is to run."""
        if self.device != CPU:
            return self._runners.get(Gpu.options)
        return self._runners.get(Emulator.arch) if cpu_backend() == "emulator" else None

    def run(self, numbers: list[Any], leaves: list[Any], stream: Any) -> None:
        """Checks what may change between calls, allocates into `leaves`, and launches."""
        self.checks.run(numbers)
        for note_writes, slots in self.counted.items():
            note_writes([leaves[slot] for slot in slots])
        device = self.device
        if device == CPU:
            self._run_on_cpu(numbers, leaves, stream)
            return
        handle = (
            self.library.current_stream(device) if stream is None else stream_on(device, stream)
        )
        runner = self.runner or self._new_runner(Gpu.options, gpu(device))
        if self.allocators or self.workspace.size:
            with self.library.allocating(device, stream):
                self._allocate_outputs(numbers, leaves)
                self.workspace.provide(numbers, leaves)
        if self.lender is None:
            runner.run(numbers, handle)
            return
        # The owner of a DLPack array readied it for CuPy's stream, and knows of no launch.
        gpu(device).order(self.lender.current_stream(device), handle)
        runner.run(numbers, handle)
        gpu(device).hold([leaves[slot] for slot, own in self.arrays.items() if own.borrows], handle)

    def _run_on_cpu(self, numbers: list[Any], leaves: list[Any], stream: Any) -> None:
        if stream is not None:
            raise MirgenError("stream is for arrays on a GPU, but these are on the CPU")
        self._allocate_outputs(numbers, leaves)
        if cpu_backend() == "emulator":
            runner = self.runner or self._new_runner(Emulator.arch, Emulator())
            self.workspace.provide(numbers, leaves)
            runner.run(numbers, runner.regions(numbers))
            return
        if self._scratch is not None:
            # It goes unused, but one that is too small should fail here as it would on a GPU.
            self.workspace.provide(numbers, leaves)
        run_reference(self.variant.program, self.bindings, numbers, leaves)

    def _new_runner(self, key: Hashable, device: Gpu | Emulator) -> KernelRunner:
        bindings = self.bindings.with_placements(self.workspace.placements)
        return self._runners.setdefault(key, KernelRunner(device, self.variant, bindings))

    def _allocate_outputs(self, numbers: list[Any], leaves: list[Any]) -> None:
        for allocate in self.allocators:
            array = allocate()
            leaves.append(array)
            numbers.append(self.library.address(array))


def _assembler(keys: tuple[str, ...], parts: list[Assembler], results: type | None) -> Assembler:
    """What makes the call's whole result: one value, a named tuple, or None."""
    if keys == ("",):
        return parts[0]
    if not keys:
        return lambda leaves, out: None
    kind, nones = results_type(keys, results), [None] * len(keys)
    return lambda leaves, out: kind(
        *[make(leaves, one) for make, one in zip(parts, out or nones, strict=True)]
    )


def results_type(keys: tuple[str, ...], declared: type | None) -> Any:
    """A generated package's own class for these results, if it has one."""
    return declared if getattr(declared, "_fields", None) == keys else _named_tuple(keys)


@cache
def _named_tuple(keys: tuple[str, ...]) -> Any:
    make: Any = collections.namedtuple
    kind = make("Results", keys)
    # No module holds the class, so pickle could not find it.
    kind.__reduce__ = lambda results: (_results, (keys, *results))
    return kind


def _results(keys: tuple[str, ...], *values: Any) -> Any:
    return _named_tuple(keys)(*values)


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
