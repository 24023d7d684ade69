"""The order of packed 4-bit weights, which templates/device/weights.cuh reads.

A matrix is padded to panels of 64 rows and units of 64 columns. Each panel is one row of bytes with
its units in turn, and one 16-byte load is a thread's share of a unit.
"""

from typing import Any

import attrs

PANEL = 64


@attrs.frozen
class Packing:
    """Its places may be NumPy arrays or a spec's values, so packing and unpacking share them."""

    # The columns of a block, if the scales are packed too.
    block: int | None

    # A packed e8m0 scale is 2^110 too large.
    E8M0_BIAS = 110

    @property
    def fields(self) -> tuple[tuple[int, int], ...]:
        """For each of the four codes in 16 bits: its top bit, and the lowest of its other three.

        Beside packed scales, FP4 codes lie where shifts turn them into 16-bit floats.
        """
        if self.block:
            return ((15, 6), (9, 0), (13, 3), (14, 10))
        return ((3, 0), (7, 4), (11, 8), (15, 12))

    @property
    def _blocks(self) -> int:
        assert self.block is not None
        return PANEL // self.block

    def panels(self, count: Any) -> Any:
        """For so many rows; and the units for so many columns."""
        return (count + (PANEL - 1)) // PANEL

    def code_bytes(self, columns: Any) -> int:
        """Of a panel."""
        return int(self.panels(columns)) * PANEL * PANEL // 2

    def scale_bytes(self, columns: Any) -> int:
        return int(self.panels(columns)) * PANEL * self._blocks

    def code_places(self, byte: Any) -> list[tuple[Any, Any]]:
        """The row and column of each field, in the 16 bits that hold this byte of a panel."""
        thread = byte // 16 % 128
        row = thread // 32 * 16 + thread // 4 % 8
        column = byte // 2048 * PANEL + byte // 4 % 4 * 16 + thread % 4 * 2 + byte // 2 % 2
        return [(row + field % 2 * 8, column + field // 2 * 8) for field in range(4)]

    def scale_place(self, byte: Any) -> tuple[Any, Any]:
        """The row and block of this byte of a panel's scales."""
        blocks = self._blocks
        quad = byte // (2 * blocks) % 32
        row = quad // 8 * 16 + quad % 8 + byte // 2 % 2 * 8
        return row, byte // (PANEL * blocks) * blocks + byte % (2 * blocks) // 4 * 2 + byte % 2
