"""The GPU path against a driver with two GPUs that only takes notes, so that it runs anywhere."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cuda
from support import bf16

import mirgen as mg
from mirgen.runtime import arrays, driver

SUCCESS = cuda.CUresult.CUDA_SUCCESS
RELAXED = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
GLOBAL = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


class FakeDriver:
    """The context of GPU n is 100 + n."""

    def __init__(self):
        self.contexts, self.mode, self.launch_status = [100], GLOBAL, SUCCESS
        self.loads, self.launches = [], []
        self._calls = {
            "cuDeviceGet": lambda ordinal: ordinal,
            "cuDeviceGetName": lambda size, device: b"Fake\0",
            "cuDeviceGetAttribute": lambda which, device: 0 if "MINOR" in which.name else 9,
            "cuDriverGetVersion": lambda: 99_000,
            "cuDevicePrimaryCtxRetain": lambda device: cuda.CUcontext(100 + device),
            "cuCtxGetCurrent": lambda: cuda.CUcontext(self.contexts[-1]),
            "cuCtxPushCurrent": lambda context: self.contexts.append(int(context)),
            "cuCtxPopCurrent": self.contexts.pop,
            "cuThreadExchangeStreamCaptureMode": self._exchange,
            "cuModuleLoadData": lambda image: self.loads.append((self.contexts[-1], self.mode)),
            "cuModuleGetFunction": lambda module, name: name.decode(),
        }

    def _exchange(self, mode):
        previous, self.mode = self.mode, mode
        return previous

    def _launch(self, config, function, parameters, extra):
        self.launches.append((self.contexts[-1], int(config.hStream), function))
        return (self.launch_status,)

    def __getattr__(self, name):
        if name == "cuLaunchKernelEx":
            return self._launch
        if name.startswith("CU"):
            return getattr(cuda, name)
        return lambda *arguments: (SUCCESS, self._calls[name](*arguments))


class FakeArray:
    """As much of a CuPy array as a launcher reads."""

    def __init__(self, rows, device, address):
        self.shape, self.strides, self.dtype = (rows, 160), (320, 2), np.dtype(bf16)
        self.data = SimpleNamespace(device_id=device, ptr=address)


@contextlib.contextmanager
def forgetting(*caches):
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def fake_cupy(monkeypatch):
    streams = SimpleNamespace(get_current_stream=lambda device: SimpleNamespace(ptr=7 + device))
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=FakeArray, cuda=streams))
    with forgetting(driver.gpu, driver._api, arrays._adapter, arrays.library_of):
        yield


@pytest.fixture
def fake(fake_cupy, monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(driver, "api", lambda: fake)
    return fake


@pytest.fixture
def launch():
    @mg.operator(x=mg.Tensor(mg.bf16, mg.Dim("rows"), 160))
    def twice(x):
        return (x + x).to(mg.bf16)

    def launch(device=0, out_device=None, rows=4, address=0x1000, stream=None):
        out = FakeArray(rows, device if out_device is None else out_device, 1 << 40)
        twice(FakeArray(rows, device, address), out=out, stream=stream)

    return launch


def test_it_runs_on_the_arrays_gpu_and_restores_the_current_one(fake, launch):
    for device in (1, 0, 1):
        launch(device)
    assert [one[:2] for one in fake.launches] == [(101, 8), (100, 7), (101, 8)]
    assert fake.contexts == [100]


def test_arrays_or_a_stream_on_another_gpu(fake, launch):
    with pytest.raises(mg.MirgenError, match="twice: out is on GPU 0, but x is on GPU 1"):
        launch(1, out_device=0)
    with pytest.raises(mg.MirgenError, match="stream is on GPU 0, but the arrays are on GPU 1"):
        launch(1, stream=SimpleNamespace(ptr=5, device_id=0))
    assert not fake.launches


def test_every_kind_of_stream(fake, launch):
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, 3))
    for stream in (0, SimpleNamespace(cuda_stream=1), SimpleNamespace(ptr=2), protocol):
        launch(stream=stream)
    for stream in (-1, 2**64, True, "default"):
        with pytest.raises(mg.MirgenError, match="stream must be"):
            launch(stream=stream)
    assert [stream for _, stream, _ in fake.launches] == [0, 1, 2, 3]


def test_one_module_serves_all_rows_and_loads_outside_any_capture(fake, launch):
    for rows in (1, 2, 129, 4097):
        launch(rows=rows)
    assert (fake.loads, fake.mode) == ([(100, RELAXED)], GLOBAL)


def test_the_address_chooses_the_entry_on_every_call(fake, launch):
    for address in (0x1000, 0x1002, 0x1010):
        launch(address=address)
    aligned, general, again = (entry for _, _, entry in fake.launches)
    assert aligned == again != general


def test_no_rows_launch_nothing(fake, launch):
    launch(rows=0)
    assert not fake.launches


def test_an_address_within_an_element_never_reaches_the_gpu(fake, launch):
    with pytest.raises(mg.MirgenError, match="x does not start on a multiple"):
        launch(address=0x1001)
    assert not fake.launches


def test_a_failed_launch_is_reported_and_restores_the_context(fake, launch):
    fake.launch_status = cuda.CUresult.CUDA_ERROR_INVALID_HANDLE
    with pytest.raises(mg.MirgenError, match=r"twice: .* CUDA_ERROR_INVALID_HANDLE"):
        launch(1)
    assert fake.contexts == [100]


def test_a_missing_driver(fake_cupy, launch, monkeypatch):
    def init(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(cuda, "cuInit", init)
    with pytest.raises(mg.MirgenError, match="twice: no CUDA driver was found"):
        launch()
    monkeypatch.setattr(cuda, "cuInit", lambda flags: (cuda.CUresult.CUDA_ERROR_NO_DEVICE,))
    with pytest.raises(mg.MirgenError, match=r"no usable GPU \(CUDA_ERROR_NO_DEVICE\)"):
        launch()
    assert driver.gpu_count() == 0


def test_repeated_calls_follow_the_context_the_stream_and_the_address(fake, launch):
    for _ in range(3):
        launch(1)
    launch(1, stream=5)
    fake.contexts[0] = 101
    launch(1)
    launch(1, address=0x1002)
    with pytest.raises(mg.MirgenError, match="x does not start on a multiple"):
        launch(1, address=0x1001)
    assert [one[:2] for one in fake.launches] == [(101, stream) for stream in (8, 8, 8, 5, 8, 8)]
    assert fake.launches[-1][2] != fake.launches[-2][2]
