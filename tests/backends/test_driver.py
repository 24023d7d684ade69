"""The GPU path against a driver with two GPUs that only takes notes, so that it runs anywhere."""

import contextlib
import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cuda
from support import bf16

import mirgen as mg
from mirgen.backends.cuda import driver, libcuda
from mirgen.backends.device import GRID, SHARED_BYTES
from mirgen.runtime import arrays

SUCCESS = cuda.CUresult.CUDA_SUCCESS
RELAXED = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
GLOBAL = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL


def writing(value_for):
    """A driver function whose result goes through its first parameter."""

    def function(result, *arguments):
        result._obj.value = value_for(*arguments)

    return function


class FakeDriver:
    """The context of GPU n is 100 + n."""

    def __init__(self):
        self.contexts, self.mode = [100], GLOBAL
        self.statuses, self.loads, self.launches, self.entries = {}, [], [], {}
        self.maps = []
        self._calls = {
            "cuInit": lambda flags: None,
            "cuGetErrorName": self._name_error,
            "cuDeviceGet": writing(lambda ordinal: ordinal),
            "cuDeviceGetName": lambda name, size, device: None,
            "cuDeviceGetAttribute": writing(self._attribute),
            "cuDriverGetVersion": writing(lambda: 99_000),
            "cuDevicePrimaryCtxRetain": writing(lambda device: 100 + device),
            "cuCtxGetCurrent": writing(lambda: self.contexts[-1]),
            "cuCtxPushCurrent_v2": lambda context: self.contexts.append(context.value),
            "cuCtxPopCurrent_v2": writing(self.contexts.pop),
            "cuThreadExchangeStreamCaptureMode": self._exchange,
            "cuModuleLoadData": writing(
                lambda _: self.loads.append((self.contexts[-1], self.mode))
            ),
            "cuModuleGetFunction": writing(self._find),
            "cuLaunchKernelEx": self._launch,
            "cuFuncGetAttribute": writing(lambda *_: 0),
            "cuFuncSetAttribute": lambda *_: None,
            "cuTensorMapEncodeTiled": lambda *_: self.maps.append(self.contexts[-1]),
        }

    def _name_error(self, status, name):
        name._obj.value = cuda.CUresult(status).name.encode()

    def _attribute(self, which, device):
        return 0 if "MINOR" in which.name else 2**18 if "SHARED" in which.name else 9

    def _exchange(self, mode):
        mode._obj.value, self.mode = self.mode, mode._obj.value

    def _find(self, module, name):
        return self.entries.setdefault(name, 1 + len(self.entries))

    def _launch(self, config, function, parameters, extra):
        entry = ctypes.cast(function, ctypes.c_void_p).value
        self.launches.append((self.contexts[-1], config._obj.stream or 0, entry))

    def __getattr__(self, name):
        def function(*arguments):
            self._calls[name](*arguments)
            return self.statuses.get(name, SUCCESS)

        return function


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
    with forgetting(driver.gpu, libcuda._api, arrays._adapter, arrays.library_of):
        yield


@pytest.fixture
def fake(fake_cupy, monkeypatch):
    fake = FakeDriver()
    monkeypatch.setattr(libcuda, "CDLL", lambda name: fake)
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
    fake.statuses["cuLaunchKernelEx"] = cuda.CUresult.CUDA_ERROR_INVALID_HANDLE
    with pytest.raises(mg.MirgenError, match=r"twice: .* CUDA_ERROR_INVALID_HANDLE"):
        launch(1)
    assert fake.contexts == [100]


def test_a_missing_driver(fake_cupy, launch, monkeypatch):
    monkeypatch.setattr(libcuda, "LIBRARY", "libmissing.so.1")
    with pytest.raises(mg.MirgenError, match="twice: no CUDA driver was found"):
        launch()


def test_a_driver_with_no_gpu(fake, launch):
    fake.statuses["cuInit"] = cuda.CUresult.CUDA_ERROR_NO_DEVICE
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


def test_a_thread_with_no_context_gets_one_for_each_tensor_map(fake):
    @mg.operator(
        x=mg.Tensor(mg.bf16, mg.Dim("rows"), 160),
        w=mg.Tensor(mg.bf16, 160, 160),
        schedule=mg.Schedule(tile=(8, 64)),
    )
    def project(x, w):
        return mg.matmul(x, w).to(mg.bf16)

    fake.contexts[0] = 0
    for turn in range(1, 5):
        project(
            FakeArray(4, 0, turn << 20), FakeArray(160, 0, 1 << 30), out=FakeArray(4, 0, 1 << 40)
        )
    assert fake.maps == [100] * 5
    assert fake.contexts == [0]


def test_the_constants_are_those_of_cuda_bindings():
    enums = [one for one in vars(cuda).values() if hasattr(one, "__members__")]
    theirs = {name: value for one in enums for name, value in one.__members__.items()}
    for name, value in libcuda.Constant.__members__.items():
        assert theirs[f"CU_{name}"] == value


def test_a_launch_is_laid_out_as_in_cuda_bindings(fake):
    given = []
    fake._calls["cuLaunchKernelEx"] = lambda config, *_: given.append(config._obj)
    run, geometry = driver.gpu(0).launcher(ctypes.c_void_p(1), (32, 4), 0)
    geometry[GRID], geometry[SHARED_BYTES] = 5, 1024
    run(2**40)
    config = cuda.CUlaunchConfig(ctypes.addressof(given[0]))
    sizes = [getattr(config, f"{one}Dim{axis}") for one in ("grid", "block") for axis in "XYZ"]
    assert sizes == [5, 1, 1, 32, 4, 1]
    assert (config.sharedMemBytes, int(config.hStream), config.numAttrs) == (1024, 2**40, 1)
    attribute = cuda.CUlaunchAttribute(ctypes.addressof(given[0].attributes[0]))
    assert attribute.id.name == "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"
    assert attribute.value.programmaticStreamSerializationAllowed == 1
