"""The code that finds an element of a buffer."""

from __future__ import annotations

from collections.abc import Sequence

from mirgen.compiler.cuda.fields import Fields, pointer_type, strided_axes
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import Local, Locals, merge
from mirgen.compiler.lowering.positions import Coordinate, Position
from mirgen.ir.dims import Extent, Shape, bounded, ceil_divide, join, product, spans_in, term_of
from mirgen.ir.graph import Buffer
from mirgen.ir.layouts import FACTOR, LINEAR, TILED

_WIDEST_ACCESS = 16


def factor(coordinate: Coordinate) -> str:
    """A coordinate's code, bracketed if a multiplication needs that."""
    text = str(coordinate)
    return f"({text})" if " " in text else text


def contiguous_run(buffer: Buffer) -> int:
    """How many elements are sure to lie side by side."""
    last = buffer.shape[-1] if buffer.shape else 1
    return last if buffer.layout is LINEAR and isinstance(last, int) else 1


class Addresses:
    def __init__(self, locals: Locals, fields: Fields, written: frozenset[Buffer]) -> None:
        self._locals = locals
        self._fields = fields
        self._written = written
        # The bytes to which the fast entry takes each buffer's address and strides to be aligned.
        self.alignments: dict[str, int] = {}

    def base(self, buffer: Buffer) -> str:
        return self._fields.address(buffer, buffer in self._written)

    def pointer(self, buffer: Buffer, position: Position, width: int) -> str:
        """Of `width` neighbouring elements of a buffer that is not ids or a factor."""
        coordinates = position.coordinates(buffer.shape)
        if buffer.layout.is_described:
            row = self._flat_row(coordinates[:-1], buffer.shape[:-1])
            layout, place = self._fields.layout(buffer), f"{row}, {coordinates[-1]}"
            offset = f"{layout}.offset({place})"
            if (rows := buffer.layout.shared_rows) > 1:
                offset = f"blocked_offset<{rows}>({layout}, {place})"
            return f"{self.base(buffer)} + {offset}"
        if buffer.layout.is_tiled:
            matrix, row = self.tiles(buffer, coordinates)
            tiles = ceil_divide(term_of(buffer.shape[-1]), TILED.COLUMNS)
            return f"{matrix} + tiled_offset({row}, {coordinates[-1]}, {tiles})"
        self.align(buffer, width * buffer.dtype.bits // 8)
        across, along = self._offsets(buffer, coordinates)
        start = self.base(buffer)
        if across:
            type = pointer_type(buffer, buffer in self._written)
            spread = merge(row.spread for row in position.rows)
            code = " + ".join([start, *across])
            start = str(self._locals.scalar(f"{buffer.name}_row", type, code, spread))
        return " + ".join([start, *along])

    def align(self, buffer: Buffer, access_bytes: int) -> None:
        known = self.alignments.get(buffer.name, 1)
        self.alignments[buffer.name] = max(known, min(_WIDEST_ACCESS, access_bytes))

    def element(self, buffer: Buffer, position: Position) -> str:
        """The value of one id or factor."""
        coordinates = position.coordinates(buffer.shape)
        if buffer.layout is FACTOR:
            return f"{self.base(buffer)}[{coordinates[0] if coordinates else 0}]"
        self.align(buffer, 1)
        across, along = self._offsets(buffer, coordinates)
        return f"{self.base(buffer)}[{' + '.join([*across, *along]) or 0}]"

    def _offsets(
        self, buffer: Buffer, coordinates: Sequence[Coordinate]
    ) -> tuple[list[str], list[str]]:
        """The terms of an element's offset: those of run-time axes, and those of static ones."""
        across: list[str] = []
        along: list[str] = []
        strided = strided_axes(buffer)
        for axis, coordinate in enumerate(coordinates):
            if coordinate == Index():
                continue
            if axis not in strided:
                is_sum = " - " in str(coordinate) or " + " in str(coordinate)
                term = factor(coordinate) if is_sum else str(coordinate)
            elif spans_in(buffer.shape):
                # Only the pieces of a fold have a span in memory, and they lie densely.
                stride = product(map(Extent, bounded(buffer.shape[axis + 1 :])))
                term = f"i64({coordinate}) * {self._fields.size(stride, enclosed=True)}"
            elif self._fields.spans(buffer, axis):
                term = f"{self._fields.stride(buffer, axis)}.offset<ALIGNED>({coordinate})"
            else:
                term = f"{factor(coordinate)} * {self._fields.stride(buffer, axis)}"
            (across if isinstance(coordinate, Local) else along).append(term)
        return across, along

    def tiles(self, buffer: Buffer, coordinates: Sequence[Coordinate]) -> tuple[str, str]:
        """The start of a tiled matrix, and the row within it."""
        first = int(buffer.bank)
        row = self._flat_row(coordinates[first:-1], buffer.shape[first:-1])
        if not buffer.bank:
            return self.base(buffer), row
        row_tiles = ceil_divide(product(buffer.shape[1:-1]), TILED.ROWS)
        size = join(
            "*",
            row_tiles,
            join(
                "*",
                ceil_divide(term_of(buffer.shape[-1]), TILED.COLUMNS),
                TILED.ROWS * TILED.COLUMNS,
            ),
        )
        matrix = f"i64({coordinates[0]}) * {self._fields.size(size, enclosed=True)}"
        return f"{self.base(buffer)} + {matrix}", row

    def _flat_row(self, coordinates: Sequence[Coordinate], shape: Shape) -> str:
        terms = [
            f"{factor(coordinate)} * {self._fields.size(stride, enclosed=True)}"
            if (stride := product(shape[axis + 1 :])) != 1
            else str(coordinate)
            for axis, coordinate in enumerate(coordinates)
            if coordinate != Index()
        ]
        return " + ".join(terms) or "0"


def guards(position: Position) -> list[str]:
    """The conditions under which every id behind a position is in range."""
    return [f"{row} >= 0" for row in position.rows if row.checked]
