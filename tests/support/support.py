"""Moves test data to a back end and back, and compares results."""

import ctypes
import os

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

import mirgen as mg

bf16, f16, f32 = ml_dtypes.bfloat16, np.float16, np.float32
e4m3 = ml_dtypes.float8_e4m3fn

_ALIGNMENT = 256


def _map(function, value):
    """Applies `function` to each part of a result or an argument."""
    if isinstance(value, mg.QuantizedTensor):
        return value._with_arrays(*(_map(function, part) for part in value._parts))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_map(function, one) for one in value)
    return function(value) if hasattr(value, "shape") and not np.isscalar(value) else value


def _bytes_behind(array):
    """All the memory of the array that `array` is a view of, and where `array` starts in it."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    low, high = byte_bounds(root)
    return np.frombuffer(ctypes.string_at(low, high - low), np.uint8), array.ctypes.data - low


class Backend:
    """NumPy arrays. The subclasses copy raw bytes, so that their library compiles nothing."""

    def __init__(self, name):
        self.name = name

    def put(self, value):
        """A copy on the back end. A view keeps its strides, its offset and its neighbours."""
        return _map(lambda array: self._upload(array, *_bytes_behind(array)), value)

    def get(self, value):
        """A result as NumPy arrays, with the same strides."""
        return _map(self._download, value)

    def run(self, operator, *args, **kwargs):
        """Calls `operator` on copies of NumPy arguments, and fetches the result."""
        return self.get(operator(*self.put(args), **{k: self.put(v) for k, v in kwargs.items()}))

    def _upload(self, array, memory, offset):
        room = np.empty(memory.size + _ALIGNMENT, np.uint8)
        start = -room.ctypes.data % _ALIGNMENT
        room[start : start + memory.size] = memory
        return np.ndarray(array.shape, array.dtype, room, start + offset, array.strides)

    def _download(self, array):
        return array


class CuPyBackend(Backend):
    def __init__(self, name):
        super().__init__(name)
        self.cupy = pytest.importorskip("cupy")
        # Without the pool, compute-sanitizer knows where each array ends.
        if os.environ.get("MIRGEN_TEST_NO_POOL"):
            self.cupy.cuda.set_allocator(None)

    def _upload(self, array, memory, offset):
        dtype = np.uint8 if array.dtype == e4m3 else array.dtype
        if not array.size:
            return self.cupy.empty(array.shape, dtype)
        copy = self.cupy.asarray(memory)
        self.cupy.cuda.runtime.deviceSynchronize()
        return self.cupy.ndarray(array.shape, dtype, copy.data + offset, array.strides)

    def _download(self, array):
        self.cupy.cuda.runtime.deviceSynchronize()
        if not array.size:
            return np.empty(array.shape, array.dtype)
        reach = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
        before = -sum(min(0, one) for one in reach)
        size = sum(map(abs, reach)) + array.itemsize
        memory = self.cupy.ndarray((size,), np.uint8, array.data - before).get()
        return np.ndarray(array.shape, array.dtype, memory, before, array.strides)

    def overwrite(self, target, values):
        target.view(np.uint8).set(values.view(np.uint8))
        self.cupy.cuda.runtime.deviceSynchronize()

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def on_stream(self, stream):
        return stream


class TorchBackend(Backend):
    def __init__(self, name):
        super().__init__(name)
        self.torch = pytest.importorskip("torch")
        self.device = "cuda" if name == "torch" else "cpu"
        if self.device == "cuda" and not self.torch.cuda.is_available():
            pytest.skip("this build of PyTorch has no CUDA")

    def _upload(self, array, memory, offset):
        dtype = getattr(self.torch, array.dtype.name)
        if not array.size:
            return self.torch.empty(array.shape, dtype=dtype, device=self.device)
        copy = self.torch.from_numpy(memory.copy()).to(self.device).view(dtype)
        if copy.is_cuda:
            self.torch.cuda.synchronize()
        strides = [stride // array.itemsize for stride in array.strides]
        return copy.as_strided(array.shape, strides, offset // array.itemsize)

    def _download(self, array):
        if array.is_cuda:
            self.torch.cuda.synchronize()
        name, size = str(array.dtype).removeprefix("torch."), array.element_size()
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        if not array.numel():
            return np.empty(array.shape, dtype)
        memory = self.torch.empty(0, dtype=self.torch.uint8).set_(array.untyped_storage().cpu())
        strides = [stride * size for stride in array.stride()]
        offset = array.storage_offset() * size
        return np.ndarray(array.shape, dtype, memory.numpy().copy(), offset, strides)

    def overwrite(self, target, values):
        target.copy_(self.put(values))
        self.torch.cuda.synchronize()

    def new_stream(self):
        return self.torch.cuda.Stream()

    def on_stream(self, stream):
        return self.torch.cuda.stream(stream)


def normal(*shape, dtype=bf16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, f32).astype(dtype)


def shifted(array):
    """An equal array that starts one element into its buffer."""
    view = np.zeros(array.size + 1, array.dtype)[1:].reshape(array.shape)
    view[...] = array
    return view


def spaced(array, gap=16):
    """An equal array with `gap` elements of all ones between its rows."""
    wide = np.empty((*array.shape[:-1], array.shape[-1] + gap), array.dtype)
    wide.view(np.uint8)[...] = 0xFF
    wide[..., :-gap] = array
    return wide[..., :-gap]


def bits(array):
    return np.asarray(array).view(f"u{array.dtype.itemsize}")


def assert_same(actual, expected):
    """Bit for bit, except that any NaN equals any other."""
    if isinstance(expected, mg.QuantizedTensor):
        assert (actual.format, actual.layout) == (expected.format, expected.layout)
        actual, expected = (actual.data, actual.scales), (expected.data, expected.scales)
    if isinstance(expected, tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    with np.errstate(invalid="ignore"):
        wrong = (bits(actual) != bits(expected)) & ~(np.isnan(actual) & np.isnan(expected))
    first = tuple(np.argwhere(wrong)[0].tolist()) if wrong.any() else None
    assert first is None, f"{wrong.sum()} differ; {actual[first]} for {expected[first]} at {first}"
