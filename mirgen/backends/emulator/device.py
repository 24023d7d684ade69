"""The emulator as a Device, on host memory."""

import ctypes
import os
import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from mirgen.backends.device import GRID, SHARED_BYTES, Geometry
from mirgen.errors import MirgenError
from mirgen.plan.abi import LOCKER_BYTES, MAP_BYTES
from mirgen.plan.kernels import Card
from mirgen.plan.targets import Target


def cpu_backend() -> str:
    backend = os.environ.get("MIRGEN_BACKEND") or "reference"
    if backend not in ("reference", "emulator"):
        raise MirgenError(f"MIRGEN_BACKEND must be reference or emulator, not {backend!r}")
    return backend


class Emulator:
    # `mirgen check` and tests set this, to run the kernels and conversions of later targets.
    arch = 800
    # Few, so that a block that takes many tiles does so in a small product too.
    card = Card(multiprocessors=3, bandwidth=4800)

    @property
    def target(self) -> Target:
        return Target(self.arch // 10)

    @property
    def options(self) -> tuple[str, int]:
        return cpu_backend(), self.arch

    def context_test(self) -> Callable[[], bool]:
        return lambda: True

    def push_context(self) -> None:
        """It has none."""

    def pop_context(self) -> None:
        """It has none."""

    def function(self, source: str, entry: str, shared_bytes: int, label: str) -> Any:
        return _emulated(source, entry, self.arch)

    def launcher(
        self, function: Any, block: tuple[int, int], parameters: int
    ) -> tuple[Callable[[Any], None], Geometry]:
        geometry = [1, 1, 1, *block, 1, 0]

        def run(arrays: Any) -> None:
            grid, lockers = (geometry[GRID], 1, 1), self.lockers()
            arrays = [*arrays, (lockers, lockers + len(_lockers(self.card.multiprocessors)), True)]
            function.launch(grid, (*block, 1), geometry[SHARED_BYTES], parameters, arrays)

        return run, geometry

    def map_encoder(self, box_bytes: int) -> Callable[[int, Sequence[int]], bytes]:
        return lambda address, geometry: struct.pack("8Q", address, *geometry).ljust(
            MAP_BYTES, b"\0"
        )

    def lockers(self) -> int:
        return ctypes.addressof(_lockers(self.card.multiprocessors))

    def fill(self, address: int, word: int, count: int, stream: Any) -> None:
        ctypes.memmove(address, struct.pack("I", word) * count, 4 * count)

    def clear(self, address: int, size: int, stream: Any) -> None:
        ctypes.memset(address, 0, size)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        ctypes.memmove(target, source, size)


@cache
def _lockers(multiprocessors: int) -> Any:
    return ctypes.create_string_buffer(2 * multiprocessors * LOCKER_BYTES)


@cache
def _emulated(source: str, entry: str, arch: int) -> Any:
    from mirgen.backends.emulator.kernel import EmulatedKernel  # It imports Jinja.

    return EmulatedKernel(source, entry, arch)
