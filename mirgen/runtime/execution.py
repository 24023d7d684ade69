"""Runs a Plan's kernels, on a GPU or in the emulator."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import attrs

from mirgen.api.reference import cpu_backend
from mirgen.api.variant import Variant
from mirgen.backends.cuda.driver import Gpu
from mirgen.backends.cuda.tensor_maps import encode_for_emulator
from mirgen.errors import MirgenError
from mirgen.ir.dims import evaluate
from mirgen.plan.kernels import Kernel
from mirgen.plan.targets import Target
from mirgen.runtime.parameters import Parameters
from mirgen.runtime.placement import Bindings, Placement

_MAX_GRID = 2**31 - 1


class Emulator:
    """Stands in for a Gpu, on host memory."""

    # Tests set this to run the hardware conversions of later targets.
    arch = 800
    # Few, so that a block that takes many tiles does so in a small product too.
    multiprocessors = 3
    tensor_map = staticmethod(encode_for_emulator)

    @property
    def target(self) -> Target:
        return Target(self.arch // 10)

    @property
    def options(self) -> tuple[str, int]:
        """As on a Gpu, prepared launches serve for as long as this stays the same."""
        return cpu_backend(), self.arch

    def context_test(self) -> Callable[[], bool]:
        return lambda: True

    def function(self, source: str, entry: str, shared_bytes: int, label: str) -> Any:
        return _emulated(source, entry, self.arch)

    def launcher(
        self, function: Any, grid: int, block: tuple[int, int], shared_bytes: int, parameters: int
    ) -> Callable[[Any], None]:
        # In place of a stream, it gets the arrays that the kernel may touch.
        return lambda arrays: function.launch(
            (grid, 1, 1), (*block, 1), shared_bytes, parameters, arrays
        )

    def fill(self, address: int, word: int, count: int, stream: Any) -> None:
        ctypes.memmove(address, struct.pack("I", word) * count, 4 * count)

    def clear(self, address: int, size: int, stream: Any) -> None:
        ctypes.memset(address, 0, size)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        ctypes.memmove(target, source, size)


@cache
def _emulated(source: str, entry: str, arch: int) -> Any:
    from mirgen.backends.emulator import EmulatedKernel

    return EmulatedKernel(source, entry, arch)


@attrs.frozen
class Launch:
    parameters: Parameters
    run: Callable[[Any], None]


@attrs.frozen
class Step:
    launch: Launch | None
    # The slot and bytes of each buffer to zero first.
    clears: tuple[tuple[int, int], ...]
    # Per slot, the address bits that call for the launch that takes any alignment.
    masks: tuple[tuple[int, int], ...] = ()
    general: Callable[[], Launch | None] = lambda: None


class KernelRunner:
    """The launches of one variant, for arguments of one geometry."""

    # Set by `Launcher.forcing`, to run a schedule on sizes, or a GPU, that it is not chosen for.
    forced_schedule: str | None = None

    def __init__(self, device: Gpu | Emulator, variant: Variant, bindings: Bindings) -> None:
        self.device = device
        self._variant = variant
        self._bindings = bindings
        # The argument buffers are shared, and the driver releases the GIL while it reads them.
        self.lock = threading.Lock()
        # Stands for the addresses that a shortcut left in the buffers and need not write again.
        self.addresses: object = None
        usable = [
            one
            for one in variant.plan.kernels
            if one.runs_on(device.target.capability)
            or (one.schedule == self.forced_schedule and not one.hopper)
        ]
        self.steps = [
            self._prepare(list(step)) for _, step in groupby(usable, lambda one: one.step)
        ]

    def _prepare(self, kernels: list[Kernel]) -> Step:
        placements, sizes = self._bindings.placements, self._bindings.sizes
        fallback = kernels[-1]
        for name in fallback.contiguous:
            if not placements[name].array.is_contiguous:
                raise MirgenError(f"{placements[name].name} must be contiguous")
        cleared = [placements[name] for name in fallback.cleared]
        cleared += [placements[name] for name in fallback.partial if not placements[name].is_out]
        clears = tuple((one.slot, one.array.extent[1]) for one in cleared if one.array.size)
        forced = [one for one in kernels if one.schedule == self.forced_schedule]
        kernel = next(iter(forced or (one for one in kernels if evaluate(one.limit, sizes) >= 0)))
        # Rarely needed, so it is compiled only then.
        general = cache(self._loader(fallback, fallback.general_entry or fallback.entry))
        wanted = [(placements[name], size) for name, size in kernel.alignments.items()]
        mapped = [placements[str(field.source)] for field in kernel.fields if field.kind == "map"]
        if not all(one.strides_align(size) for one, size in wanted) or not all(
            one.matrices().is_mappable for one in mapped
        ):
            return Step(general(), clears)
        masks = tuple((one.slot, size - 1) for one, size in wanted if size > one.array.itemsize)
        return Step(self._loader(kernel, kernel.entry)(), clears, masks, general)

    def _loader(self, kernel: Kernel, entry: str) -> Callable[[], Launch | None]:
        # `load` must not hold `self`, or a dropped plan would wait for the cycle collector.
        device, bindings, label = self.device, self._bindings, self._variant.label
        sizes = bindings.sizes
        grid, shared_bytes = evaluate(kernel.grid, sizes), evaluate(kernel.shared_bytes, sizes)

        def load() -> Launch | None:
            if grid > _MAX_GRID:
                raise MirgenError(f"needs {grid} blocks, more than a launch can have")
            if grid <= 0:
                return None
            blocks = min(grid, kernel.blocks_per_sm * device.multiprocessors or grid)
            function = device.function(kernel.source, entry, shared_bytes, label)
            parameters = Parameters(kernel, bindings, device.tensor_map)
            run = device.launcher(function, blocks, kernel.block, shared_bytes, parameters.address)
            return Launch(parameters, run)

        return load

    def regions(self, numbers: Sequence[Any]) -> list[tuple[int, int, bool]]:
        """The first byte of each array, the one past its last, and whether it may be written."""
        inputs = {one.name for one in self._variant.program.buffers if one.role == "input"}
        return [
            (numbers[one.slot] + low, numbers[one.slot] + high, name not in inputs)
            for name, one in self._bindings.placements.items()
            if one.view
            for low, high in [one.view.extent]
        ]

    def run(self, numbers: Sequence[Any], stream: Any) -> None:
        if isinstance(self.device, Gpu) and not self.device.is_current():
            with self.device.current():
                self._enqueue(numbers, stream)
        else:
            self._enqueue(numbers, stream)

    def _enqueue(self, numbers: Sequence[Any], stream: Any) -> None:
        with self.lock:
            self.addresses = None
            for step in self.steps:
                for slot, size in step.clears:
                    self.device.clear(numbers[slot], size, stream)
                launch = step.launch
                for slot, mask in step.masks:
                    if numbers[slot] & mask:
                        launch = step.general()
                if launch is not None:
                    launch.parameters.fill(numbers)
                    launch.run(stream)
        self.copy_scales(numbers, stream)

    def copy_scales(self, numbers: Sequence[Any], stream: Any) -> None:
        for target, source in self._bindings.copies:
            self._copy(target, source, numbers, stream)

    def _copy(
        self, target: Placement, source: Placement, numbers: Sequence[Any], stream: Any
    ) -> None:
        address, count = numbers[target.slot], target.array.size
        if source.view is None:
            (word,) = struct.unpack("I", struct.pack("f", numbers[source.slot]))
            self.device.fill(address, word, count, stream)
        elif address != numbers[source.slot]:
            self.device.copy(address, numbers[source.slot], 4 * count, stream)
