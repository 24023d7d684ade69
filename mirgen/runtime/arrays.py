"""Adapters for NumPy, CuPy and PyTorch. The last two are never imported before the caller has."""

from __future__ import annotations

import contextlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from mirgen.errors import CUPY_ADVICE, MirgenError
from mirgen.ir.layouts import LINEAR
from mirgen.ir.types import TENSOR_TYPES, DType, e4m3, e8m0, u8
from mirgen.runtime.code import Code
from mirgen.runtime.views import CPU, View, plain_strides

_OUR_NAMES = {dtype.numpy.name: dtype.name for dtype in (*TENSOR_TYPES, e8m0)}
NEEDS_GRADIENT = (
    "needs a gradient, but mirgen is for inference; "
    "call it under torch.no_grad(), or pass .detach()"
)

_DLPACK_CPU = 1
_ANYWHERE = contextlib.nullcontext()


class Library(ABC):
    # Whether an array can start in the middle of an element, as a view of bytes may.
    may_misalign = True
    # What follows an array and a dot, in the text of a call, to give its address.
    address_attribute: str
    # The same for its strides.
    strides_attribute = "strides"
    # Whether it can allocate on a device that is not the current one.
    names_device = True
    # Tells the library that mirgen has written these arrays, if it keeps count.
    note_writes: Callable[[Sequence[Any]], None] | None = None
    # Whether its arrays are views of memory that some other library may reuse at any time.
    borrows = False
    # An array that has lost its memory has an address below this, if it can at all.
    suspect_below = 0

    @abstractmethod
    def read(self, array: Any) -> tuple[Any, Sequence[int], Sequence[int]]:
        """Its kind, which is all that a plan depends on but for the next two: shape and strides."""

    @abstractmethod
    def view(self, array: Any, shape: Any = None, strides: Any = None) -> View:
        """`shape` and `strides` stand in for those that `read` gives."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def allocation(self, code: Code, shape: str, strides: str, dtype: DType, device: int) -> str:
        """The expression for a new array, given those for its shape and its dense strides."""

    def empty(self, shape: tuple[int, ...], dtype: DType, device: int) -> Any:
        code, strides = Code("empty", []), LINEAR.strides(shape, False)
        code.add(
            f"return {self.allocation(code, code.name(shape), code.name(strides), dtype, device)}"
        )
        return code.function()()

    def kind_tests(self, code: Code, name: str, array: Any) -> list[str]:
        """Conditions under which the variable `name`, of this array's type, is of another kind."""
        kind = self.read(array)[0]

        def differs(other: Any) -> bool:
            try:
                return bool(self.read(other)[0] != kind)
            except MirgenError:
                return True

        return [f"{code.name(differs, 'differs')}({name})"]

    @abstractmethod
    def restride(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any: ...

    def contiguous_copy(self, array: Any) -> Any:
        return array.copy(order="C")

    def as_bytes(self, array: Any) -> Any:
        return array.view(np.uint8)

    def to_numpy(self, array: Any) -> np.ndarray:
        """A view of an array that is on the CPU."""
        return np.asarray(array)

    def fill(self, array: Any, values: np.ndarray) -> None:
        """Copies NumPy values of the same shape and type into a contiguous array."""
        array[...] = values

    def current_stream(self, device: int) -> int:
        return 0

    def allocating(self, device: int, stream: Any) -> contextlib.AbstractContextManager[Any]:
        """Within it, memory belongs to that device, and to `stream` unless that is None."""
        return _ANYWHERE


def _strided_view(array: Any, shape: Any, strides: Any, device: int, writable: bool) -> View:
    size, shape = array.dtype.itemsize, shape or array.shape
    strides = plain_strides(shape, strides or array.strides)
    name = _OUR_NAMES.get(array.dtype.name, array.dtype.name)
    if not array.dtype.isnative or any(stride % max(size, 1) for stride in strides):
        name = f"{name} that is byte-swapped or unevenly spaced"
    return View(shape, tuple(one // max(size, 1) for one in strides), name, size, device, writable)


class _NumPy(Library):
    address_attribute = "ctypes.data"

    def read(self, array: Any) -> tuple[Any, Sequence[int], Sequence[int]]:
        return (array.dtype, array.flags.writeable), array.shape, array.strides

    def view(self, array: Any, shape: Any = None, strides: Any = None) -> View:
        return _strided_view(array, shape, strides, CPU, array.flags.writeable)

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def allocation(self, code: Code, shape: str, strides: str, dtype: DType, device: int) -> str:
        return f"{code.name(np.empty, 'empty')}({shape}, {code.name(dtype.numpy)})"

    def restride(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        in_bytes = [stride * array.itemsize for stride in strides]
        return np.ndarray(shape, array.dtype, array, 0, in_bytes)


class _CuPy(Library):
    address_attribute = "data.ptr"
    names_device = False

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]
        self._current_stream = self._cupy.cuda.get_current_stream

    def read(self, array: Any) -> tuple[Any, Sequence[int], Sequence[int]]:
        return (array.dtype, array.data.device_id, self), array.shape, array.strides

    def kind_tests(self, code: Code, name: str, array: Any) -> list[str]:
        dtype = code.name(array.dtype)
        return [
            f"{name}.dtype is not {dtype} and {name}.dtype != {dtype}",
            f"{name}.data.device_id != {array.data.device_id}",
        ]

    def view(self, array: Any, shape: Any = None, strides: Any = None) -> View:
        return _strided_view(array, shape, strides, array.data.device_id, True)

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def allocation(self, code: Code, shape: str, strides: str, dtype: DType, device: int) -> str:
        # CuPy has no FP8 type.
        own = code.name((u8 if dtype is e4m3 else dtype).numpy)
        return f"{code.name(self._cupy.ndarray, 'empty')}({shape}, {own})"

    def restride(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        in_bytes = [stride * array.itemsize for stride in strides]
        return self._cupy.ndarray(shape, array.dtype, array.data, in_bytes)

    def fill(self, array: Any, values: np.ndarray) -> None:
        array.set(values)

    def current_stream(self, device: int) -> int:
        return self._current_stream(device).ptr  # type: ignore[no-any-return]

    def allocating(self, device: int, stream: Any) -> contextlib.AbstractContextManager[Any]:
        cuda = self._cupy.cuda
        if stream is None and cuda.runtime.getDevice() == device:
            return _ANYWHERE
        stack = contextlib.ExitStack()
        stack.enter_context(cuda.Device(device))
        if stream is not None:
            own = isinstance(stream, cuda.Stream)
            stack.enter_context(stream if own else cuda.Stream.from_external(_Foreign(stream)))
        return stack


class _Borrowed(_CuPy):
    borrows = True

    def contiguous_copy(self, array: Any) -> Any:
        return super().contiguous_copy(array).view(type=self._cupy.ndarray)


@cache
def _borrowed_type(cupy_type: type) -> type:
    """CuPy's view of a DLPack array. Slices and views of it have this type too."""
    return type("DLPackArray", (cupy_type,), {"_is_borrowed": True})


class _Foreign:
    """Any stream, under the protocol that CuPy takes."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, stream_handle(self._stream)


class _Torch(Library):
    may_misalign = False
    address_attribute, strides_attribute = "data_ptr()", "stride()"
    # Its address is then its offset in the storage that it had.
    suspect_below = 2**37

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._grad_enabled = torch.is_grad_enabled
        self.note_writes = torch._C._increment_version
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):
            # torch.cuda.current_stream() alone costs more than the rest of a launch.
            self.current_stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign]

    def read(self, array: Any) -> tuple[Any, Sequence[int], Sequence[int]]:
        if array.requires_grad and self._grad_enabled():
            raise MirgenError(NEEDS_GRADIENT)
        self.address(array)
        return (array.dtype, array.device), array.shape, array.stride()

    def view(self, array: Any, shape: Any = None, strides: Any = None) -> View:
        if array.device.type not in ("cpu", "cuda"):
            raise MirgenError(f"is on {array.device}, but must be on the CPU or a CUDA device")
        self.address(array)
        name, shape = str(array.dtype).removeprefix("torch."), tuple(shape or array.shape)
        device = array.device.index if array.is_cuda else CPU
        strides = plain_strides(shape, strides or array.stride())
        return View(shape, strides, _OUR_NAMES.get(name, name), array.element_size(), device)

    def allocation(self, code: Code, shape: str, strides: str, dtype: DType, device: int) -> str:
        torch = self._torch
        place = torch.device("cpu") if device == CPU else torch.device("cuda", device)
        options = f"dtype={code.name(getattr(torch, dtype.numpy.name))}, device={code.name(place)}"
        # It takes half the time of torch.empty.
        return f"{code.name(torch.empty_strided, 'empty')}({shape}, {strides}, {options})"

    def restride(self, array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return array.as_strided(shape, strides)

    def address(self, array: Any) -> int:
        """Refuses a tensor whose values are not simply what lies there."""
        try:
            address: int = array.data_ptr()
            array.stride()
        except RuntimeError:
            raise MirgenError(
                f"must be a dense tensor that holds data, not {_kind(array)} like this"
            ) from None
        if array.is_neg():
            raise MirgenError("is a view that negates what it holds; pass .resolve_neg()")
        if address >= self.suspect_below or array.is_meta or not array.numel():
            return address
        if address in (0, array.storage_offset() * array.element_size()):
            raise MirgenError(
                f"is {_kind(array)} with no storage of its own; pass a plain tensor that holds "
                "the values, as .to_local() or .wait() gives"
            )
        return address

    def contiguous_copy(self, array: Any) -> Any:
        return array.detach().clone(memory_format=self._torch.contiguous_format)

    def fill(self, array: Any, values: np.ndarray) -> None:
        array.copy_(self._torch.from_numpy(values))

    def as_bytes(self, array: Any) -> Any:
        return array.view(self._torch.uint8)

    def to_numpy(self, array: Any) -> np.ndarray:
        name = str(array.dtype).removeprefix("torch.")
        bits = array.detach().view(getattr(self._torch, f"int{8 * array.element_size()}"))
        return bits.numpy().view(getattr(ml_dtypes, name, name))  # type: ignore[no-any-return]

    def current_stream(self, device: int) -> int:
        return int(self._torch.cuda.current_stream(device).cuda_stream)

    def allocating(self, device: int, stream: Any) -> contextlib.AbstractContextManager[Any]:
        if stream is None:
            return _ANYWHERE
        cuda = self._torch.cuda
        if not isinstance(stream, cuda.Stream):
            handle = stream_handle(stream)
            stream = cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
        return cuda.stream(stream)  # type: ignore[no-any-return]


def _kind(tensor: Any) -> str:
    name = type(tensor).__name__
    return f"{'an' if name[0] in 'AEIOU' else 'a'} {name}"


NUMPY = _NumPy()


@cache
def _adapter(kind: type[Library]) -> Library:
    return kind()


def _find_library(array_type: type) -> Library | None:
    if issubclass(array_type, np.ndarray):
        return NUMPY
    if hasattr(array_type, "_is_borrowed"):
        return _adapter(_Borrowed)
    for module, name, kind in (("torch", "Tensor", _Torch), ("cupy", "ndarray", _CuPy)):
        if sys.modules.get(module) and issubclass(array_type, getattr(sys.modules[module], name)):
            return _adapter(kind)
    return None


library_of: Callable[[type], Library | None] = cache(_find_library)


def adopt(value: Any) -> Any:
    """Another library's DLPack array as a NumPy or CuPy view. Anything else is left as it is."""
    if library_of(type(value)) is not None or not hasattr(type(value), "__dlpack_device__"):
        return value
    try:
        if value.__dlpack_device__()[0] == _DLPACK_CPU:
            # NumPy's DLPack has no bf16, while its array protocol carries any type.
            return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)
        import cupy

        return cupy.from_dlpack(value).view(type=_borrowed_type(cupy.ndarray))
    except ImportError:
        raise MirgenError(f"is a DLPack array, which needs CuPy: {CUPY_ADVICE}") from None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise MirgenError(f"cannot be read through DLPack: {error}") from None


def stream_handle(stream: Any) -> int:
    if type(stream) is int and 0 <= stream < 2**64:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    names = ("cuda_stream", "native_handle", "ptr")
    handle = next((getattr(stream, name) for name in names if hasattr(stream, name)), stream)
    if type(handle) is not int or not 0 <= handle < 2**64:
        raise MirgenError(
            f"stream must be a CuPy or PyTorch stream, or its handle, not {type(stream).__name__}"
        )
    return handle


def stream_on(device: int, stream: Any) -> int:
    """The handle of a stream, which must not say that it belongs to another device."""
    handle = stream_handle(stream)
    own = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    if isinstance(own, int) and 0 <= own != device:
        raise MirgenError(f"stream is on GPU {own}, but the arrays are on GPU {device}")
    return handle


def device_name(device: int) -> str:
    return "the CPU" if device == CPU else f"GPU {device}"
