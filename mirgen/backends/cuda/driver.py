"""The CUDA driver: devices, modules and launches."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import (
    byref,
    c_int,
    c_size_t,
    c_uint,
    c_void_p,
    create_string_buffer,
    pointer,
)
from functools import cache
from typing import TYPE_CHECKING, Any

from mirgen.backends.cache.cubins import fetch_cubin
from mirgen.backends.cuda.libcuda import Constant, LaunchAttribute, LaunchConfig, check, fetch
from mirgen.backends.cuda.libcuda import api as api
from mirgen.backends.cuda.tensor_maps import map_encoder
from mirgen.backends.device import Geometry
from mirgen.errors import MirgenError
from mirgen.plan.abi import LOCKER_BYTES
from mirgen.plan.kernels import Card
from mirgen.plan.targets import target_of

if TYPE_CHECKING:
    from concurrent.futures import Executor

_DEFAULT_SHARED_LIMIT = 48 * 1024


def gpu_count() -> int:
    try:
        return int(fetch(c_int, api().cuDeviceGetCount))
    except MirgenError:
        return 0


def driver_version() -> tuple[int, int]:
    version = fetch(c_int, api().cuDriverGetVersion)
    return version // 1000, version % 1000 // 10


class Gpu:
    """A device, used through its primary context as CuPy and PyTorch use it."""

    # Tests set this to build other variants of the device code.
    options: tuple[str, ...] = ()
    # Programmatic dependent launch: every generated kernel calls wait_for_earlier_kernel.
    overlaps_launches = True

    def __init__(self, ordinal: int) -> None:
        self._api = cuda = api()
        self._device = fetch(c_int, cuda.cuDeviceGet, ordinal)
        name = create_string_buffer(256)
        check(cuda.cuDeviceGetName(name, len(name), self._device))
        self.name = name.value.decode()
        self.target = target_of(
            *(self._attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        )
        # In GB/s, from kHz and bits. Each cycle has two transfers.
        clock, width = map(self._attribute, ("MEMORY_CLOCK_RATE", "GLOBAL_MEMORY_BUS_WIDTH"))
        self.card = Card(self._attribute("MULTIPROCESSOR_COUNT"), 2 * clock * width // 8_000_000)
        # Retained on first use: a context takes memory, and asking for the target needs none.
        self._context = -1
        self._lockers = 0
        self._modules: dict[tuple[str, tuple[str, ...]], c_void_p] = {}
        self._lock = threading.Lock()
        # Before CUDA 12.3, a graph cannot capture such a launch.
        self._can_overlap = self.target.capability >= 90 and driver_version() >= (12, 3)

    def _attribute(self, name: str) -> int:
        attribute = Constant[f"DEVICE_ATTRIBUTE_{name}"]
        return int(fetch(c_int, self._api.cuDeviceGetAttribute, attribute, self._device))

    def context_test(self) -> Callable[[], bool]:
        get_current, context = self._api.cuCtxGetCurrent, c_void_p()
        reference = byref(context)
        return lambda: not get_current(reference) and context.value == self._context

    def push_context(self) -> None:
        if self._context < 0:
            self._context = fetch(c_void_p, self._api.cuDevicePrimaryCtxRetain, self._device)
        check(self._api.cuCtxPushCurrent_v2(c_void_p(self._context)))

    def pop_context(self) -> None:
        self._api.cuCtxPopCurrent_v2(byref(c_void_p()))

    @contextmanager
    def current(self) -> Iterator[None]:
        self.push_context()
        try:
            yield
        finally:
            self.pop_context()

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Loading a module cannot harm a graph capture, but the strict modes forbid it."""
        mode = c_int(Constant.STREAM_CAPTURE_MODE_RELAXED)
        check(self._api.cuThreadExchangeStreamCaptureMode(byref(mode)))
        try:
            yield
        finally:
            self._api.cuThreadExchangeStreamCaptureMode(byref(mode))

    def function(self, source: str, entry: str, shared_bytes: int, label: str) -> c_void_p:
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
                self._modules[key] = c_void_p(fetch(c_void_p, cuda.cuModuleLoadData, cubin.image))
            module = self._modules[key]
            function = c_void_p(fetch(c_void_p, cuda.cuModuleGetFunction, module, entry.encode()))
            if shared_bytes:
                self._allow_shared(function, shared_bytes)
        return function

    def _allow_shared(self, function: c_void_p, shared_bytes: int) -> None:
        cuda, static = self._api, Constant.FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        fixed = fetch(c_int, cuda.cuFuncGetAttribute, static, function)
        most = self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN") - fixed
        if shared_bytes > most:
            raise MirgenError(
                f"needs {shared_bytes} bytes of shared memory; {self.name} has {most}"
            )
        if fixed + shared_bytes > _DEFAULT_SHARED_LIMIT:
            limit = Constant.FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cuda.cuFuncSetAttribute(function, limit, most))

    def launcher(
        self, function: Any, block: tuple[int, int], parameters: int
    ) -> tuple[Callable[[Any], None], Geometry]:
        config = LaunchConfig((1, 1, 1), (*block, 1))
        if self.overlaps_launches and self._can_overlap:
            early = Constant.LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            config.attributes, config.attribute_count = pointer(LaunchAttribute(early, (1,))), 1
        # Converted once, so that a launch costs ctypes as little as it can.
        reference = byref(config)
        kernel, arguments = c_void_p.from_param(function.value), c_void_p.from_param(parameters)
        launch, last_stream = self._api.cuLaunchKernelEx, 0

        def run(stream: Any) -> None:
            nonlocal last_stream
            if stream != last_stream:
                config.stream = last_stream = stream
            if status := launch(reference, kernel, arguments, None):
                check(status)

        return run, memoryview(config).cast("B").cast("I")

    def map_encoder(self, box_bytes: int) -> Callable[[int, Sequence[int]], bytes]:
        return map_encoder(self._api, box_bytes)

    def lockers(self) -> int:
        with self._lock, self.current(), self._outside_capture():
            if not self._lockers:
                cuda, size = self._api, 2 * self.card.multiprocessors * LOCKER_BYTES
                address = fetch(c_void_p, cuda.cuMemAlloc_v2, c_size_t(size))
                # The default stream would wait for one that is being captured.
                stream = c_void_p(
                    fetch(c_void_p, cuda.cuStreamCreate, Constant.STREAM_NON_BLOCKING)
                )
                check(cuda.cuMemsetD8Async(c_void_p(address), 0, c_size_t(size), stream))
                check(cuda.cuStreamSynchronize(stream))
                check(cuda.cuStreamDestroy_v2(stream))
                self._lockers = address
        return self._lockers

    def _is_capturing(self, stream: int) -> bool:
        status = c_int()
        check(self._api.cuStreamIsCapturing(c_void_p(stream), byref(status)))
        return status.value != 0

    def _event_after(self, stream: int) -> c_void_p:
        event = c_void_p(fetch(c_void_p, self._api.cuEventCreate, Constant.EVENT_DISABLE_TIMING))
        check(self._api.cuEventRecord(event, c_void_p(stream)))
        return event

    def _wait_for(self, event: c_void_p, *held: object) -> None:
        """On the host. Whatever is `held` lives until then."""
        with self.current(), self._outside_capture():
            check(self._api.cuEventSynchronize(event))
            check(self._api.cuEventDestroy_v2(event))

    def finish(self, stream: int) -> None:
        """Waits for what is queued on the stream, unless it is only being captured."""
        with self.current():
            if not self._is_capturing(stream):
                self._wait_for(self._event_after(stream))

    def order(self, earlier: int, later: int) -> None:
        """Has one stream wait for what is queued on another."""
        with self.current():
            if earlier != later and not (self._is_capturing(later) or self._is_capturing(earlier)):
                event = self._event_after(earlier)
                check(self._api.cuStreamWaitEvent(c_void_p(later), event, 0))
                check(self._api.cuEventDestroy_v2(event))

    def hold(self, arrays: object, stream: int) -> None:
        """Keeps arrays alive until what is queued on the stream has run, and returns at once."""
        with self.current():
            if not self._is_capturing(stream):
                _keeper().submit(self._wait_for, self._event_after(stream), arrays)

    def fill(self, address: int, word: int, count: int, stream: int) -> None:
        memset = self._api.cuMemsetD32Async
        check(memset(c_void_p(address), c_uint(word), c_size_t(count), c_void_p(stream)))

    def clear(self, address: int, size: int, stream: int) -> None:
        check(self._api.cuMemsetD8Async(c_void_p(address), 0, c_size_t(size), c_void_p(stream)))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        memcpy = self._api.cuMemcpyDtoDAsync_v2
        check(memcpy(c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream)))


@cache
def _keeper() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # Few processes need it.

    return ThreadPoolExecutor(1, "mirgen-keeper")


@cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)
