"""The descriptors through which Hopper's TMA reads a bank of matrices."""

from __future__ import annotations

import ctypes
import struct
from typing import Any

import attrs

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
    cuda: Any, address: int, matrices: Matrices, box: tuple[int, int]
) -> tuple[Any, bytes]:
    """The driver's status and the map. Boxes are swizzled over the width of their rows."""
    rows, row_bytes = box
    status, encoded = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        3,
        address,
        [*map(cuda.cuuint64_t, (matrices.row_bytes, matrices.rows, matrices.count))],
        [*map(cuda.cuuint64_t, matrices.map_strides)],
        [*map(cuda.cuuint32_t, (row_bytes, rows, 1))],
        [*map(cuda.cuuint32_t, (1, 1, 1))],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{row_bytes}B"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return status, b"" if status else ctypes.string_at(encoded.getPtr(), MAP_BYTES)


def encode_for_emulator(address: int, matrices: Matrices, box: tuple[int, int]) -> bytes:
    sizes = (matrices.row_bytes, matrices.rows, matrices.count)
    return struct.pack("8Q", address, *sizes, *matrices.map_strides, *reversed(box))
