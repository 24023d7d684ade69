"""Everything about a call that its shapes, strides and types decide, worked out once."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mirgen.errors import MirgenError
from mirgen.language.declaration import Declaration, Settings
from mirgen.language.dims import evaluate
from mirgen.language.graph import Program, RowLaunch, reachable
from mirgen.language.parameters import Scalar
from mirgen.language.types import TENSOR_TYPES, u8
from mirgen.runtime.arrays import NUMPY, Library, device_name, stream_device, stream_handle
from mirgen.runtime.binding import number_ranges, place_inputs, read_inputs
from mirgen.runtime.cpu import run_reference
from mirgen.runtime.driver import gpu
from mirgen.runtime.execution import Emulator, KernelRunner
from mirgen.runtime.operands import Operand, QuantizedOperand, describe
from mirgen.runtime.outputs import Outputs, fresh_view, layout_of
from mirgen.runtime.overlap import OverlapGuard
from mirgen.runtime.placement import Placement
from mirgen.runtime.variant import Variant
from mirgen.runtime.views import CPU

_WORKSPACE_ALIGNMENT = 256
_TYPES = {dtype.name: dtype for dtype in TENSOR_TYPES}


def cpu_backend() -> str:
    backend = os.environ.get("MIRGEN_BACKEND") or "reference"
    if backend not in ("reference", "emulator"):
        raise MirgenError(f"MIRGEN_BACKEND must be reference or emulator, not {backend!r}")
    return backend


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
        self._sizes = inputs.sizing.sizes
        outs = self._describe_outs(out, slots)
        scratch = None if workspace is None else describe("workspace", workspace, slots)
        operands = [
            leaf for one in (*inputs.operands.values(), *outs, scratch) for leaf in _leaves(one)
        ]
        self._library, self._device = _home(operands)
        self._itemsizes = [
            (one.slot, one.view.itemsize - 1, one.name)
            for one in operands
            if one.view and one.library is NUMPY
        ]
        self._scalars = {
            name: operand.slot
            for name, operand in inputs.operands.items()
            if isinstance(declaration.parameters[name], Scalar) and isinstance(operand, Operand)
        }

        self._placements = place_inputs(program, inputs)
        self._check_sole_scales(program)
        self._ranges = number_ranges(program, inputs, self._placements, given)
        self._outputs = Outputs(inputs.sizing, self._library, self._device, slots, self._placements)
        self._outputs.plan(program, outs)
        self._scratch = self._check_workspace(scratch)
        self._guard = self._guard_overlaps(program, len(operands))

        self._first_free_slot = next(slots)
        self._offsets: list[int] = []
        self._workspace_bytes: int | None = None
        self._runners: dict[str, KernelRunner] = {}

    def _describe_outs(
        self, out: Any, slots: Iterator[int]
    ) -> list[Operand | QuantizedOperand | None]:
        if out is None:
            return [None] * len(self.keys)
        if not self.keys:
            raise MirgenError("returns nothing, so it takes no out")
        if self.keys == ("",) and not isinstance(out, tuple):
            out = (out,)
        elif self.keys == ("",):
            raise MirgenError("out must be an array or an mg.QuantizedTensor, not a tuple")
        elif not isinstance(out, tuple) or len(out) != len(self.keys):
            raise MirgenError(f"out must be a tuple of ({', '.join(self.keys)})")
        described = [
            describe(f"out.{key}".rstrip("."), one, slots)
            for key, one in zip(self.keys, out, strict=True)
        ]
        return [
            None if one is None else operand for one, operand in zip(out, described, strict=True)
        ]

    def _check_sole_scales(self, program: Program) -> None:
        several = {
            name: placement.name
            for name, placement in self._placements.items()
            if name.endswith("global_scale")
            and not placement.shape
            and placement.view
            and placement.view.size != 1
        }
        launches = [
            launch for launch in program.launches if isinstance(launch, RowLaunch) and several
        ]
        for node in reachable(root for launch in launches for root in launch.roots):
            if node.op == "load" and node.detail.name in several:
                raise MirgenError(f"{several[node.detail.name]} must have one element here")

    def _check_workspace(self, scratch: Operand | QuantizedOperand | None) -> Placement | None:
        if scratch is None:
            return None
        view = scratch.view if isinstance(scratch, Operand) else None
        if view is None or not view.is_contiguous or not view.writable:
            raise MirgenError("workspace must be a contiguous, writable array")
        assert isinstance(scratch, Operand)
        return Placement("workspace", scratch.slot, view, view.shape)

    def _guard_overlaps(self, program: Program, given_slots: int) -> OverlapGuard:
        names = {id(placement): name for name, placement in self._placements.items()}
        roles = {buffer.name: buffer.role for buffer in program.buffers}
        given = {name: one for name, one in self._placements.items() if one.slot < given_slots}
        written = [one for name, one in given.items() if roles[name] != "input"]
        written += [target for target, _ in self._outputs.copies]
        written += [self._scratch] if self._scratch else []
        copies, variant = self._outputs.copies, self.variant

        def may_coincide(output: Placement, source: Placement) -> bool:
            pair = (names.get(id(output)), names.get(id(source)))
            return (output, source) in copies or pair in variant.plan.in_place

        for target, source in copies:
            if not target.array.is_contiguous or (source.view and not source.view.is_contiguous):
                raise MirgenError(f"{target.name} and {source.name} must be contiguous")
        read = [one for name, one in given.items() if roles[name] == "input"]
        return OverlapGuard(written, read, may_coincide)

    @property
    def workspace_bytes(self) -> int:
        if self._workspace_bytes is None:
            self._workspace_bytes = self._lay_out_temporaries()
        return self._workspace_bytes

    def _lay_out_temporaries(self) -> int:
        plan = self.variant.plan
        offsets, end = [], 0
        for slot, one in enumerate(plan.temporaries, self._first_free_slot):
            shape = tuple(evaluate(term, self._sizes) for term in one.shape)
            view, size = fresh_view(
                shape, _TYPES[one.dtype], one.addressing, one.bank, self._device
            )
            self._placements[one.name] = Placement(
                one.name, slot, view, shape, layout_of(one.addressing), one.bank
            )
            offsets.append(end)
            end += -(-size * view.itemsize // _WORKSPACE_ALIGNMENT) * _WORKSPACE_ALIGNMENT
        self._offsets = offsets
        for name in (name for kernel in plan.kernels for name in kernel.contiguous):
            if not self._placements[name].array.is_contiguous:
                raise MirgenError(f"{self._placements[name].name} must be contiguous")
        # With room to align a workspace that starts anywhere.
        needed = end + _WORKSPACE_ALIGNMENT if end else 0
        if self._scratch and self._scratch.array.extent[1] < needed:
            raise MirgenError(
                f"workspace has {self._scratch.array.extent[1]} bytes, but needs {needed}"
            )
        return needed

    def run(self, numbers: list[Any], leaves: list[Any], stream: Any) -> None:
        """Checks what may change between calls, allocates into `leaves`, and launches."""
        for limits in self._ranges:
            if not limits.low <= numbers[limits.slot] <= limits.high:
                raise limits.error(numbers[limits.slot])
        self._guard.check(numbers)
        if self._device == CPU:
            return self._run_on_cpu(numbers, leaves, stream)
        runner = self._runners.get("gpu") or self._runner("gpu")
        if stream is None:
            handle = self._library.current_stream(self._device)
        else:
            handle = stream_handle(stream)
            if stream_device(stream) not in (None, self._device):
                raise MirgenError(
                    f"stream is on GPU {stream_device(stream)}, but the arrays are on GPU {self._device}"
                )
        # Held until the launch is queued; the library then reuses it only in stream order.
        scratch = (
            self._allocate(numbers, leaves, stream)
            if self._outputs.allocators or self._offsets
            else None
        )
        runner.run(numbers, handle)
        del scratch
        return None

    def _runner(self, backend: str) -> KernelRunner:
        _ = self.workspace_bytes
        device = gpu(self._device) if backend == "gpu" else Emulator()
        first_free = self._first_free_slot + len(self._offsets)
        runner = KernelRunner(
            device,
            self.variant,
            self._placements,
            self._scalars,
            self._sizes,
            self._outputs.copies,
            first_free,
        )
        return self._runners.setdefault(backend, runner)

    def _allocate(self, numbers: list[Any], leaves: list[Any], stream: Any) -> Any:
        library, scratch = self._library, None
        with library.allocating(self._device, stream):
            for allocate in self._outputs.allocators:
                leaves.append(allocate())
                numbers.append(library.address(leaves[-1]))
            if self._offsets and self._scratch is None:
                scratch = library.allocator((self.workspace_bytes,), u8, self._device)()
        if self._offsets:
            start = (
                library.address(scratch) if self._scratch is None else numbers[self._scratch.slot]
            )
            start += -start % _WORKSPACE_ALIGNMENT
            numbers += [start + offset for offset in self._offsets]
        return scratch

    def _run_on_cpu(self, numbers: list[Any], leaves: list[Any], stream: Any) -> None:
        if stream is not None:
            raise MirgenError("stream is for arrays on a GPU, but these are on the CPU")
        for slot, mask, name in self._itemsizes:
            if numbers[slot] & mask:
                raise MirgenError(f"{name} does not start on a multiple of its element size")
        backend = cpu_backend()
        if self._scratch is not None:
            _ = self.workspace_bytes
        runner = (
            self._runners.get(backend) or self._runner(backend) if backend == "emulator" else None
        )
        scratch = self._allocate(numbers, leaves, None)
        if runner is None:
            scalars = {name: numbers[slot] for name, slot in self._scalars.items()}
            run_reference(
                self.variant.program,
                self._placements,
                scalars,
                self._sizes,
                self._outputs.copies,
                leaves,
            )
        else:
            inputs = {
                buffer.name for buffer in self.variant.program.buffers if buffer.role == "input"
            }
            arrays = [
                (
                    numbers[one.slot] + one.view.extent[0],
                    numbers[one.slot] + one.view.extent[1],
                    name not in inputs,
                )
                for name, one in self._placements.items()
                if one.view
            ]
            runner.run(numbers, arrays)
        del scratch

    def results(self, leaves: Sequence[Any], out: Any) -> list[Any]:
        outs = out if isinstance(out, tuple) else itertools.repeat(out)
        return [
            assemble(leaves, one)
            for assemble, one in zip(self._outputs.assemblers, outs, strict=False)
        ]


def _leaves(operand: Operand | QuantizedOperand | None) -> list[Operand]:
    if isinstance(operand, QuantizedOperand):
        return [operand.data, operand.scales, operand.global_scale]
    return [operand] if operand else []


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
