"""What a tiling depends on, of a launch with matrix products."""

from __future__ import annotations

import math

import attrs

from mirgen.compiler.fusion import EPILOGUE_WIDTH, Axis
from mirgen.ir.dims import Term
from mirgen.ir.packing import PANEL


@attrs.frozen
class Pass:
    """One walk along K, of one x against one or two weights."""

    length: int
    products: int
    bits: int
    # The columns of a scale, if the weights' scales pass through shared memory.
    block: int | None
    packed: bool
    gathers: bool
    scales_sums: bool
    x_bits: int = 16
    has_x_scales: bool = False
    # Aligned runs of so many rows of weights are known to have the same scales.
    rows_per_scale: int = 1
    # Whether scales change within 16 columns, so that each pair of weights reads its own.
    has_tiny_blocks: bool = False

    @property
    def unit(self) -> int:
        """The columns in 128 bytes of x."""
        return 1024 // self.x_bits

    @property
    def unit_count(self) -> int:
        return math.ceil(self.length / self.unit)

    @property
    def decodes(self) -> bool:
        return self.bits < self.x_bits

    @property
    def row_bytes(self) -> int:
        """Of one row of a unit."""
        return self.unit * self.bits // 8

    @property
    def has_stored_scales(self) -> bool:
        return self.block is not None and not self.packed

    def panel_bytes(self, units: int) -> int:
        """Of so many units in shared memory. Scales as stored are as ScaleCopier leaves them."""
        scales = units * PANEL // self.block if self.block else 0
        if self.block and not self.packed:
            scales = 4 * (math.ceil(scales / 4) + (self.length // self.block % 4 > 0))
        return PANEL * (units * self.row_bytes + scales)

    @property
    def is_whole_pieces(self) -> bool:
        """Whether its rows end on 16 bytes, as asynchronous copies need."""
        return self.length * (self.x_bits if self.packed else self.bits) % 128 == 0


@attrs.frozen
class Problem:
    rows: Term
    columns: Term
    groups: Term | None
    jobs: int
    # In each job.
    products: int
    passes: tuple[Pass, ...]
    # The runs of neighbouring columns that the epilogue reduces to one value.
    spans: frozenset[int] = frozenset()
    # Where each job's epilogue is a short formula for one 16-bit result: the axes along which it
    # loads nothing.
    light_axes: frozenset[Axis] = frozenset()

    @property
    def span(self) -> int:
        return max(self.spans, default=1)

    @property
    def promotes(self) -> bool:
        """Whether each unit is summed apart on the 8-bit tensor cores, and then added in f32."""
        return self.passes[0].x_bits == 8

    @property
    def width(self) -> int:
        """The neighbouring columns that the epilogue takes at once."""
        return math.gcd(self.columns, EPILOGUE_WIDTH) if isinstance(self.columns, int) else 1

    @property
    def is_whole_pieces(self) -> bool:
        return all(one.is_whole_pieces for one in self.passes)
