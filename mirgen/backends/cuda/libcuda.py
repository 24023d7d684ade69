"""The CUDA driver's C interface, with the structures and constants of cuda.h that mirgen uses.

It goes through ctypes, since importing cuda-bindings' driver module takes longer than all the rest
of a first call. A plain int is passed as a C int, so addresses and sizes must be wrapped.
"""

import os
from ctypes import CDLL, POINTER, Structure, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from mirgen.errors import MirgenError

LIBRARY = "libcuda.so.1"


class Constant(IntEnum):
    """Named as in cuda.h, less the `CU_`."""

    DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE = 36
    DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH = 37
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    EVENT_DISABLE_TIMING = 2
    FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
    FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
    STREAM_CAPTURE_MODE_RELAXED = 2
    STREAM_NON_BLOCKING = 1
    TENSOR_MAP_DATA_TYPE_UINT8 = 0
    TENSOR_MAP_INTERLEAVE_NONE = 0
    TENSOR_MAP_SWIZZLE_32B = 1
    TENSOR_MAP_SWIZZLE_64B = 2
    TENSOR_MAP_SWIZZLE_128B = 3
    TENSOR_MAP_L2_PROMOTION_L2_128B = 2
    TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0


class LaunchAttribute(Structure):
    """The value is a union of 64 bytes."""

    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


@cache
def _api(pid: int) -> CDLL:
    """Keyed by process, since a child of a fork must find out for itself."""
    try:
        library = CDLL(LIBRARY)
    except OSError:
        raise MirgenError(
            f"no CUDA driver was found ({LIBRARY}); install one, or use NumPy arrays"
        ) from None
    if status := library.cuInit(0):
        raise MirgenError(
            f"the CUDA driver found no usable GPU ({_name_of(status, library)}); check nvidia-smi "
            "and CUDA_VISIBLE_DEVICES, and do not fork after CUDA has started"
        )
    return library


def api() -> CDLL:
    """The driver's library, initialized."""
    return _api(os.getpid())


def check(status: int) -> None:
    if status:
        raise MirgenError(f"the CUDA driver reported {_name_of(status, api())}")


def fetch(kind: Any, function: Any, *arguments: Any) -> Any:
    """The value of the ctypes `kind` that `function` gives through its first parameter."""
    result = kind()
    check(function(byref(result), *arguments))
    return result.value


def _name_of(status: int, library: CDLL) -> str:
    name = c_char_p()
    library.cuGetErrorName(status, byref(name))
    return name.value.decode() if name.value else f"error {status}"
