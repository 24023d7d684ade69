"""The bytes that the host passes for each kind of Field, as templates/device/layouts.cuh has them.

Packages keep their kernels, so none of this may change.
"""

from typing import NamedTuple

import attrs

MAP_BYTES = 128
# The `struct` codes of a field's members: by kind, or for a number by its type.
STRUCT_CODES = {
    "pointer": "Q",
    "ids": "Qq",
    "factor": "Qqqf",
    "stride": "q",
    "rows": "qqq",
    "layout": "qqqqq",
    "matrices": "Qqq",
    "lockers": "Qq",
}
# Of each locker in templates/device/lockers.cuh. A multiprocessor has two.
LOCKER_ROOM = 144 * 1024
LOCKER_BYTES = 128 + LOCKER_ROOM
NUMBER_CODES = {"f32": "f", "i32": "i", "u32": "I", "i64": "q"}
ID_TYPES = {"i32": 0, "u32": 1, "i64": 2}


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

    def map_geometry(self, box_rows: int, box_bytes: int) -> "MapGeometry":
        row = self.row_stride or -(-self.row_bytes // 16) * 16
        matrix = self.matrix_stride or row * self.rows
        return MapGeometry(self.row_bytes, self.rows, self.count, row, matrix, box_bytes, box_rows)


class MapGeometry(NamedTuple):
    """All of a tensor map but its address. Boxes are swizzled over the width of their rows."""

    row_bytes: int
    rows: int
    matrices: int
    row_stride: int
    matrix_stride: int
    box_bytes: int
    box_rows: int
