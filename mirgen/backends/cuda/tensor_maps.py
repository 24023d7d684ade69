"""The descriptors through which Hopper's TMA reads a bank of matrices."""

from __future__ import annotations

import ctypes
import struct
from ctypes import c_uint32, c_uint64, c_void_p

import attrs

from mirgen.backends.cuda.libcuda import Constant, check

MAP_BYTES = 128


@attrs.frozen
class Matrices:
    """An array as matrices of rows of bytes. A stride is 0 along an axis that has one entry."""

    count: int
    rows: int
    row_bytes: int
    matrix_stride: int
    row_stride: int

    @property
    def is_mappable(self) -> bool:
        return (self.rows <= 1 or self.row_stride > 0) and (
            self.count <= 1 or self.matrix_stride > 0
        )

    @property
    def map_strides(self) -> tuple[int, int]:
        row = self.row_stride or -(-self.row_bytes // 16) * 16
        return row, self.matrix_stride or row * self.rows


def encode_for_gpu(
    cuda: ctypes.CDLL, address: int, matrices: Matrices, box: tuple[int, int]
) -> bytes:
    """Boxes are swizzled over the width of their rows."""
    rows, row_bytes = box
    # The driver wants a map to start on a multiple of its size.
    room = ctypes.create_string_buffer(2 * MAP_BYTES)
    start = -ctypes.addressof(room) % MAP_BYTES
    status = cuda.cuTensorMapEncodeTiled(
        ctypes.byref(room, start),
        Constant.TENSOR_MAP_DATA_TYPE_UINT8,
        3,
        c_void_p(address),
        (c_uint64 * 3)(matrices.row_bytes, matrices.rows, matrices.count),
        (c_uint64 * 2)(*matrices.map_strides),
        (c_uint32 * 3)(row_bytes, rows, 1),
        (c_uint32 * 3)(1, 1, 1),
        Constant.TENSOR_MAP_INTERLEAVE_NONE,
        Constant[f"TENSOR_MAP_SWIZZLE_{row_bytes}B"],
        Constant.TENSOR_MAP_L2_PROMOTION_L2_128B,
        Constant.TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    check(status)
    return room.raw[start : start + MAP_BYTES]


def encode_for_emulator(address: int, matrices: Matrices, box: tuple[int, int]) -> bytes:
    sizes = (matrices.row_bytes, matrices.rows, matrices.count)
    return struct.pack("8Q", address, *sizes, *matrices.map_strides, *reversed(box))
