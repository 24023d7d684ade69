"""A CUDA kernel that runs on host memory."""

import ctypes
import math
import threading
from collections.abc import Sequence

from mirgen.backends.emulator.build import load_kernels, load_runtime
from mirgen.errors import MirgenError

# A launch that every GPU would refuse is refused here too.
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
MAX_SHARED_BYTES = 227 * 1024

# A process has one runtime, which holds one block's threads.
_runtime_lock = threading.Lock()


class _Region(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_size_t), ("end", ctypes.c_size_t), ("writable", ctypes.c_bool))


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("parameters", ctypes.c_void_p),
        ("arrays", ctypes.POINTER(_Region)),
        ("array_count", ctypes.c_size_t),
        ("touched_early", ctypes.POINTER(ctypes.c_bool)),
    )


class EmulatedKernel:
    """The `extern "C"` kernel `entry` of `source`, built with `__CUDA_ARCH__` set to `arch`."""

    def __init__(self, source: str, entry: str, arch: int = 800) -> None:
        self.entry = entry
        try:
            with _runtime_lock:
                self._run = load_runtime()["mirgen_launch"]
            library = load_kernels(source, arch)
        except MirgenError as error:
            raise MirgenError(f"{entry}: {error}") from None
        if not hasattr(library, f"mirgen_entry_{entry}"):
            raise MirgenError(f'{entry}: the source has no `extern "C" __global__` of that name')
        self._run.restype = ctypes.c_char_p
        self._function = ctypes.cast(library[f"mirgen_entry_{entry}"], ctypes.c_void_p)

    def launch(
        self,
        grid: tuple[int, int, int],
        block: tuple[int, int, int],
        shared_bytes: int,
        parameters: int,
        arrays: Sequence[tuple[int, int, bool]],
    ) -> list[int]:
        """Run the whole grid, or raise for the first thread that goes wrong.

        `parameters` is the address of a `void*[]`, as `cuLaunchKernel` takes it. `arrays` holds
        (first byte, one past the last byte, writable) for all that the kernel may touch; an error
        names an array by its place there. It returns the places of those that a thread touched
        before its `wait_for_earlier_kernel`, which on a GPU the kernel before may still be using.
        """
        self._check_geometry(grid, block, shared_bytes)
        regions = (_Region * len(arrays))(*(_Region(*array) for array in arrays))
        touched_early = (ctypes.c_bool * len(arrays))()
        request = _Launch(
            entry=self._function,
            grid=grid,
            block=block,
            shared_bytes=shared_bytes,
            parameters=parameters,
            arrays=regions,
            array_count=len(regions),
            touched_early=touched_early,
        )
        with _runtime_lock:
            error = self._run(ctypes.byref(request))
        if error:
            raise MirgenError(f"{self.entry}: {error.decode(errors='replace')}")
        return [place for place, is_early in enumerate(touched_early) if is_early]

    def _check_geometry(self, grid: Sequence[int], block: Sequence[int], shared_bytes: int) -> None:
        for name, sizes, limits in (("grid", grid, MAX_GRID), ("block", block, MAX_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                raise MirgenError(f"{self.entry}: {name} {sizes} must be from 1 to {limits}")
        if math.prod(block) > MAX_THREADS:
            raise MirgenError(f"{self.entry}: block {block} has over {MAX_THREADS} threads")
        if not 0 <= shared_bytes <= MAX_SHARED_BYTES:
            raise MirgenError(
                f"{self.entry}: {shared_bytes} bytes of dynamic shared memory "
                f"must be from 0 to {MAX_SHARED_BYTES}"
            )
