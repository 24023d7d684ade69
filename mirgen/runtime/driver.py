"""The CUDA driver: devices, modules and launches."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from mirgen.errors import MirgenError
from mirgen.runtime.cache import fetch_cubin
from mirgen.runtime.targets import target_of
from mirgen.runtime.tensor_maps import Matrices, encode_for_gpu

_DEFAULT_SHARED_LIMIT = 48 * 1024


@cache
def _api(pid: int) -> ModuleType:
    """Keyed by process, since a child of a fork must find out for itself."""
    try:
        from cuda.bindings import driver

        status = driver.cuInit(0)[0]
    except (ImportError, OSError, RuntimeError):
        raise MirgenError(
            "no CUDA driver was found (libcuda.so.1); install one, or use NumPy arrays"
        ) from None
    if status:
        raise MirgenError(
            f"the CUDA driver found no usable GPU ({status.name}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and do not fork after CUDA has started"
        )
    return driver  # type: ignore[no-any-return]


def api() -> Any:
    return _api(os.getpid())


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which comes after its status."""
    if result[0]:
        raise MirgenError(f"the CUDA driver reported {result[0].name}")
    return result[1] if len(result) > 1 else None


def gpu_count() -> int:
    try:
        return int(checked(api().cuDeviceGetCount()))
    except MirgenError:
        return 0


def driver_version() -> tuple[int, int]:
    version = checked(api().cuDriverGetVersion())
    return version // 1000, version % 1000 // 10


class Gpu:
    """A device, used through its primary context as CuPy and PyTorch use it."""

    # Tests set this to build other variants of the device code.
    options: tuple[str, ...] = ()
    # Programmatic dependent launch: every generated kernel calls wait_for_earlier_kernel.
    overlaps_launches = True

    def __init__(self, ordinal: int) -> None:
        self._api = cuda = api()
        self._device = checked(cuda.cuDeviceGet(ordinal))
        self.name: str = checked(cuda.cuDeviceGetName(256, self._device)).split(b"\0")[0].decode()
        self.target = target_of(
            *(self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        )
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        # Retained on first use: a context takes memory, and asking for the target needs none.
        self._context = -1
        self._modules: dict[tuple[str, tuple[str, ...]], Any] = {}
        self._lock = threading.Lock()
        # Before CUDA 12.3, a graph cannot capture such a launch.
        self._can_overlap = self.target.capability >= 90 and driver_version() >= (12, 3)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self._api.cuDeviceGetAttribute(attribute, self._device)))

    def is_current(self) -> bool:
        return int(self._api.cuCtxGetCurrent()[1]) == self._context

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._context < 0:
            self._context = int(checked(self._api.cuDevicePrimaryCtxRetain(self._device)))
        checked(self._api.cuCtxPushCurrent(self._api.CUcontext(self._context)))
        try:
            yield
        finally:
            self._api.cuCtxPopCurrent()

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Loading a module cannot harm a graph capture, but the strict modes forbid it."""
        exchange = self._api.cuThreadExchangeStreamCaptureMode
        mode = checked(exchange(self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            yield
        finally:
            exchange(mode)

    def function(self, source: str, entry: str, shared_bytes: int, label: str) -> Any:
        cuda, key = self._api, (source, self.options)
        with self._lock, self.current(), self._outside_capture():
            if key not in self._modules:
                cubin = fetch_cubin(
                    source,
                    self.target,
                    label=label,
                    options=self.options,
                    driver_version=driver_version(),
                )
                self._modules[key] = checked(cuda.cuModuleLoadData(cubin.image))
            function = checked(cuda.cuModuleGetFunction(self._modules[key], entry.encode()))
            if shared_bytes:
                self._allow_shared(function, shared_bytes)
        return function

    def _allow_shared(self, function: Any, shared_bytes: int) -> None:
        cuda, names = self._api, self._api.CUfunction_attribute
        fixed = checked(
            cuda.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        )
        most = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - fixed
        if shared_bytes > most:
            raise MirgenError(
                f"needs {shared_bytes} bytes of shared memory; {self.name} has {most}"
            )
        if fixed + shared_bytes > _DEFAULT_SHARED_LIMIT:
            limit = names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cuda.cuFuncSetAttribute(function, limit, most))

    def launcher(
        self, function: Any, grid: int, block: tuple[int, int], shared_bytes: int, parameters: int
    ) -> Callable[[Any], None]:
        cuda = self._api
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = *block, 1
        config.sharedMemBytes = shared_bytes
        if self.overlaps_launches and self._can_overlap:
            early = cuda.CUlaunchAttribute()
            early.id = (
                cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        launch, last_stream = cuda.cuLaunchKernelEx, 0

        def run(stream: Any) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.hStream = last_stream = stream
            result = launch(config, function, parameters, 0)
            if result[0]:
                checked(result)

        return run

    def tensor_map(self, address: int, matrices: Matrices, box: tuple[int, int]) -> bytes:
        encoded: bytes = checked(encode_for_gpu(self._api, address, matrices, box))
        return encoded

    def fill(self, address: int, word: int, count: int, stream: int) -> None:
        checked(self._api.cuMemsetD32Async(address, word, count, stream))

    def clear(self, address: int, size: int, stream: int) -> None:
        checked(self._api.cuMemsetD8Async(address, 0, size, stream))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        checked(self._api.cuMemcpyDtoDAsync(target, source, size, stream))


@cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)
