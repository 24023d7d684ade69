"""The descriptors through which Hopper's TMA reads a bank of matrices."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import addressof, c_void_p, create_string_buffer

from mirgen.backends.cuda.libcuda import Constant, check
from mirgen.plan.abi import MAP_BYTES

# The sizes, the strides, the box, and the steps between a box's elements.
_ARRAYS = struct.Struct("3Q2Q3I3I")
_OFFSETS = (0, 24, 40, 52)


def map_encoder(cuda: ctypes.CDLL, box_bytes: int) -> Callable[[int, Sequence[int]], bytes]:
    """It takes an address and a MapGeometry, from one thread at a time and under a context."""
    # The driver wants a map to start on a multiple of its size.
    room, arrays = create_string_buffer(2 * MAP_BYTES), create_string_buffer(_ARRAYS.size)
    start, data = -addressof(room) % MAP_BYTES, c_void_p()
    encoded = memoryview(room)[start : start + MAP_BYTES]
    # Converted once, since a new token count encodes a map again.
    arguments = (
        c_void_p.from_param(addressof(room) + start),
        int(Constant.TENSOR_MAP_DATA_TYPE_UINT8),
        3,
        data,
        *(c_void_p.from_param(addressof(arrays) + offset) for offset in _OFFSETS),
        int(Constant.TENSOR_MAP_INTERLEAVE_NONE),
        int(Constant[f"TENSOR_MAP_SWIZZLE_{box_bytes}B"]),
        int(Constant.TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(Constant.TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    function = cuda.cuTensorMapEncodeTiled

    def encode(address: int, geometry: Sequence[int]) -> bytes:
        data.value = address
        _ARRAYS.pack_into(arrays, 0, *geometry, 1, 1, 1, 1)
        if status := function(*arguments):
            check(status)
        return encoded.tobytes()

    return encode
