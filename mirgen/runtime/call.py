"""Writes a planned call as one function with no loops.

Slot 3 has the object `v3`, and the address or number `n3`. `sized` has what the sizes decide.
"""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from mirgen.backends.cuda.driver import Gpu, gpu
from mirgen.backends.device import Device
from mirgen.backends.emulator.device import Emulator, cpu_backend
from mirgen.errors import MirgenError
from mirgen.ir.types import u8
from mirgen.runtime.arrays import stream_on
from mirgen.runtime.binding import Binding, Runnable
from mirgen.runtime.checks import any_bits
from mirgen.runtime.code import Code, SizedValues, tuple_of
from mirgen.runtime.formulas import Assumptions, plain
from mirgen.runtime.operands import Operand, plain_number
from mirgen.runtime.parameters import Slot
from mirgen.runtime.placement import Bindings
from mirgen.runtime.steps import Step, StepPlanner
from mirgen.runtime.views import CPU
from mirgen.runtime.workspace import ALIGNMENT, Workspace


@attrs.frozen
class Call:
    """It serves all sizes for which a binding holds and the same kernels are chosen."""

    # Takes the varying sizes. Gives `sized`, or None if they are not among those.
    resize: Callable[[tuple[int, ...]], Any]
    # Takes `sized`, each slot's object, `out` and `stream`. It may give MISS for their addresses.
    run: Callable[..., Any]


def write_call(
    binding: Binding,
    assumptions: Assumptions,
    leaves: Sequence[Any],
    results: type | None,
    forced: str | None,
) -> Call:
    """For a call with these objects in its slots, none of which it keeps."""
    with assumptions.noting():
        writer = _Writer(binding, leaves, forced)
        run = writer.write(results)
    return Call(writer.sized.finder(assumptions), run)


class _Writer:
    def __init__(self, binding: Binding, leaves: Sequence[Any], forced: str | None) -> None:
        self._binding, self._operands = binding, binding.operands
        self._code = Code(
            "run", ["sized", *(f"v{one.slot}" for one in self._operands), "out", "stream"]
        )
        self.sized = SizedValues(self._code)
        self._device: Device = Emulator() if binding.device == CPU else gpu(binding.device)
        self._interprets = binding.device == CPU and cpu_backend() == "reference"
        self._steps: Sequence[Step] = ()
        self._bindings, self._workspace = (
            binding.bindings,
            Workspace((), binding.bindings, 0, CPU, None),
        )
        if not self._interprets:
            self._workspace = binding.workspace()
            placements = {**self._bindings.placements, **self._workspace.placements}
            self._bindings = attrs.evolve(self._bindings, placements=placements)
            addresses = {
                one.slot: one.library.address(leaves[one.slot])
                for one in self._operands
                if one.library
            }
            planner = StepPlanner(
                self._device, binding.variant.label, self._bindings, addresses, forced
            )
            self._steps = planner.steps(binding.variant.plan, self._workspace.views)
        elif binding.scratch:
            # It goes unused, but one that is too small should fail here as it would on a GPU.
            binding.workspace()

    def write(self, results: type | None) -> Callable[..., Any]:
        code, device = self._code, self._device
        code.state("checked", "resized", "written")
        code.add_if([f"{code.name(device, 'device')}.options != {code.name(device.options)}"])
        self._check()
        if isinstance(device, Gpu):
            ordinal, own = self._binding.device, self._binding.library.current_stream
            code.add(
                f"handle = {code.name(own, 'current_stream')}({ordinal}) if stream is None "
                f"else {code.name(stream_on, 'stream_on')}({ordinal}, stream)"
            )
        else:
            code.add_if(["stream is not None"], f"{code.name(_refuse_stream)}()")
        self._note_writes()
        self._allocate()
        if self._interprets:
            self._interpret()
        elif isinstance(device, Gpu):
            self._launch_on_gpu(device)
        else:
            code.add(f"handle = {self._regions()}")
            self._launch()
        code.add(f"return {self._binding.outputs.result_code(code, results)}")
        return code.function()

    def _check(self) -> None:
        code = self._code
        for one in self._operands:
            code.add(f"n{one.slot} = {self._number(one)}")
        given = tuple_of(["sized", *(f"n{one.slot}" for one in self._operands)])
        code.add(f"given, addresses = {given}, checked")
        with code.block("if given != addresses"):
            self._binding.checks.write(code, self.sized)
            code.add_if(
                any_bits(mask for one in self._steps if one.is_aligned for mask in one.masks)
            )
            for step in (one for one in self._steps if not one.is_aligned):
                code.add_if([f"not ({' or '.join(any_bits(step.masks))})"])
            code.add("checked = addresses = given")

    def _number(self, operand: Operand) -> str:
        if operand.library:
            return f"v{operand.slot}.{operand.library.address_attribute}"
        if operand.kind in (int, float):
            return f"v{operand.slot}"
        return f"{self._code.name(plain_number)}(v{operand.slot})" if operand.is_number else "0"

    def _note_writes(self) -> None:
        counted: dict[Callable[..., None], list[str]] = {}
        for one in self._binding.checks.written:
            library = self._operands[one.slot].library
            if library and library.note_writes:
                counted.setdefault(library.note_writes, []).append(f"v{one.slot}")
        for note, arrays in counted.items():
            self._code.add(f"{self._code.name(note, 'note_writes')}({tuple_of(arrays)})")

    def _allocate(self) -> None:
        code, binding, library = self._code, self._binding, self._binding.library
        needs_scratch = bool(self._workspace.offsets) and binding.scratch is None

        def allocate() -> None:
            binding.outputs.write_allocations(code, self.sized)
            if needs_scratch:
                # Held until the launch is queued; the library then reuses it only in stream order.
                size = self.sized.of((self._workspace.size,))
                code.add(f"scratch = {library.allocation(code, size, '(1,)', u8, binding.device)}")

        if binding.outputs.fresh or needs_scratch:
            with code.block(f"if stream is None and {library.names_device}"):
                allocate()
            allocating = (
                f"with {code.name(library.allocating, 'allocating')}({binding.device}, stream)"
            )
            with code.block("else"), code.block(allocating):
                allocate()
            code.add("addresses = object()")
        if self._workspace.offsets:
            start = (
                f"n{binding.scratch.slot}"
                if binding.scratch
                else f"scratch.{library.address_attribute}"
            )
            code.add(f"start = {start} + {ALIGNMENT - 1} & {-ALIGNMENT}")
        for slot, offset in self._workspace.offsets.items():
            code.add(f"n{slot} = start + {self.sized.of(offset)}")

    def _interpret(self) -> None:
        slots = range(self._binding.free_slot)
        numbers, leaves = (tuple_of([f"{letter}{slot}" for slot in slots]) for letter in "nv")
        run = partial(_interpret, self._binding.variant, self._bindings)
        self._code.add(f"{self._code.name(run, 'interpret')}(sized[0], {numbers}, {leaves})")

    def _regions(self) -> str:
        """The first byte of each array, the one past its last, and whether it may be written."""
        inputs = {one.name for one in self._binding.variant.signature.arrays if one.role == "input"}
        return tuple_of(
            [
                tuple_of(
                    [
                        *(f"n{one.slot} + {self.sized.of(end)}" for end in one.view.extent),
                        str(name not in inputs),
                    ]
                )
                for name, one in self._bindings.placements.items()
                if one.view
            ]
        )

    def _launch_on_gpu(self, device: Gpu) -> None:
        code = self._code
        borrowed = [one for one in self._operands if one.library and one.library.borrows]
        if borrowed and (lender := borrowed[0].library):
            # The owner of a DLPack array readied it for CuPy's stream, and knows of no launch.
            own = f"{code.name(lender.current_stream)}({self._binding.device})"
            code.add(f"{code.name(device.order, 'order')}({own}, handle)")
        self._launch()
        if borrowed:
            arrays = tuple_of([f"v{one.slot}" for one in borrowed])
            code.add(f"{code.name(device.hold, 'hold')}({arrays}, handle)")

    def _launch(self) -> None:
        code, device = self._code, self._device
        # The argument buffers are shared, and the driver releases the GIL while it reads them.
        lock = code.name(threading.Lock(), "lock")
        code.add("pushed = False", f"{lock}.acquire()")
        with code.block("try"):
            with code.block(f"if not {code.name(device.context_test(), 'is_current')}()"):
                code.add(f"{code.name(device.push_context)}()", "pushed = True")
            with code.block("if written is not addresses"):
                self._write_parameters()
            for step in self._steps:
                self._enqueue(step)
            for target, source in self._bindings.copies:
                copy = partial(_copy_scale if source.view else _fill_scale, device)
                count = self.sized.of(target.array.size)
                code.add(f"{code.name(copy)}(n{target.slot}, n{source.slot}, {count}, handle)")
        with code.block("finally"):
            code.add(f"{lock}.release()")
            code.add_if(["pushed"], f"{code.name(device.pop_context)}()")

    def _write_parameters(self) -> None:
        code = self._code
        launches = [step.launch for step in self._steps if step.launch]
        stores = [store for launch in launches for store in launch.stores]
        code.add("written = None")
        with code.block("if resized is not sized"):
            code.add("resized = None")
            for target, place, value in stores:
                if not isinstance(value, Slot):
                    code.add(f"{code.name(target, 'buffer')}[{place}] = {self.sized.of(value)}")
            code.add("resized = sized")
        for write, slot, geometry in (one for launch in launches for one in launch.parameters.maps):
            code.add(f"{code.name(write, 'write_map')}(n{slot}, {self.sized.of(geometry)})")
        for target, place, value in stores:
            if isinstance(value, Slot) and target.format == "Q":
                code.add(f"{code.name(target, 'buffer')}[{place}] = n{value.number}")
        code.add("written = addresses")

    def _enqueue(self, step: Step) -> None:
        code = self._code
        for slot, size in step.clears:
            code.add(
                f"{code.name(self._device.clear, 'clear')}(n{slot}, {self.sized.of(size)}, handle)"
            )
        if step.launch is None:
            return
        # Numbers are written every time, since equal ones may differ: 0.0 and -0.0.
        for target, place, value in step.launch.stores:
            if isinstance(value, Slot) and target.format != "Q":
                code.add(f"{code.name(target, 'buffer')}[{place}] = n{value.number}")
        # The launch knows the parameters only by their address.
        code.name(step.launch.parameters)
        code.add(f"{code.name(step.launch.run, 'launch')}(handle)")


def _refuse_stream() -> None:
    raise MirgenError("stream is for arrays on a GPU, but these are on the CPU")


def _interpret(
    variant: Runnable, bindings: Bindings, values: Sequence[int], numbers: Any, leaves: Any
) -> None:
    variant.interpret(plain(bindings, values), numbers, leaves)


def _copy_scale(device: Device, target: int, source: int, count: int, stream: Any) -> None:
    if target != source:
        device.copy(target, source, 4 * count, stream)


def _fill_scale(device: Device, target: int, number: float, count: int, stream: Any) -> None:
    (word,) = struct.unpack("I", struct.pack("f", number))
    device.fill(target, word, count, stream)
