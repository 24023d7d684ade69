"""Where a check runs an operator."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from mirgen.backends.cuda.driver import gpu
from mirgen.backends.emulator.device import Emulator
from mirgen.errors import CUPY_ADVICE, MirgenError
from mirgen.ir.types import e4m3
from mirgen.plan.kernels import Card

ALIGNMENT = 256


@contextlib.contextmanager
def with_variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


class Device(Protocol):
    name: str
    card: Card

    @property
    def capability(self) -> int: ...

    def upload(self, memory: np.ndarray) -> Any:
        """A copy of these bytes that starts on a multiple of ALIGNMENT."""

    def download(self, memory: Any) -> np.ndarray: ...

    def view(self, memory: Any, offset: int, like: np.ndarray) -> Any:
        """An array within `memory`, with the shape, strides and type of `like`."""

    def selected(self) -> contextlib.AbstractContextManager[None]: ...


class Host:
    def __init__(self, backend: str, capability: int | None = None) -> None:
        self._backend, self._capability = backend, capability
        self.name, self.card = f"the {backend}", Emulator.card

    @property
    def capability(self) -> int:
        return self._capability or Emulator().target.capability

    def upload(self, memory: np.ndarray) -> np.ndarray:
        room = np.empty(memory.size + ALIGNMENT, np.uint8)
        copy = room[-room.ctypes.data % ALIGNMENT :][: memory.size]
        copy[...] = memory
        return copy

    def download(self, memory: np.ndarray) -> np.ndarray:
        return memory

    def view(self, memory: np.ndarray, offset: int, like: np.ndarray) -> np.ndarray:
        return np.ndarray(like.shape, like.dtype, memory, offset, like.strides)

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        before, Emulator.arch = Emulator.arch, 10 * self.capability
        try:
            with with_variable("MIRGEN_BACKEND", self._backend):
                yield
        finally:
            Emulator.arch = before


REFERENCE = Host("reference")
EMULATOR = Host("emulator")


class Gpu:
    def __init__(self) -> None:
        try:
            import cupy

            properties = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())
        except ImportError as error:
            raise MirgenError(
                f"CuPy cannot be imported: {error}. For CuPy, {CUPY_ADVICE}"
            ) from None
        except RuntimeError as error:
            raise MirgenError(f"CuPy finds no GPU: {error}") from None
        self._cupy = cupy
        self.name = f"the GPU ({properties['name'].decode()})"
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.card = gpu(cupy.cuda.runtime.getDevice()).card

    def upload(self, memory: np.ndarray) -> Any:
        return self._cupy.asarray(memory)

    def download(self, memory: Any) -> np.ndarray:
        try:
            return np.asarray(memory.get())
        except RuntimeError as error:
            raise MirgenError(f"the kernel failed: {error}") from None

    def view(self, memory: Any, offset: int, like: np.ndarray) -> Any:
        # CuPy has no FP8 type.
        dtype = np.uint8 if like.dtype == e4m3.numpy else like.dtype
        return self._cupy.ndarray(like.shape, dtype, memory.data + offset, like.strides)

    def selected(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def best_device() -> Device:
    """The GPU if there is one, unless MIRGEN_BACKEND asks for the emulator."""
    if os.environ.get("MIRGEN_BACKEND") != "emulator":
        with contextlib.suppress(MirgenError):
            return Gpu()
    return EMULATOR
