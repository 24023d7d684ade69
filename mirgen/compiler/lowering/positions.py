"""Where in a value a thread is working."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import attrs

from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import Local, Spread, merge
from mirgen.compiler.rows.schedule import power_of_two_in
from mirgen.ir.dims import Shape, static_size
from mirgen.ir.graph import Node

# A Local along a run-time axis, and an Index along a static one.
Coordinate: TypeAlias = Local | Index

_WIDEST_WINDOW = 64
# A window may hold this many elements for each one that is used.
_SPARSEST_WINDOW = 4


@attrs.frozen
class Position:
    """A coordinate for each run-time axis, and one flat index over all the static axes."""

    rows: tuple[Local, ...]
    index: Index

    @classmethod
    def of(cls, coordinates: Sequence[Coordinate], shape: Shape) -> Position:
        rows, index, stride = [], Index(), 1
        for coordinate, size in zip(reversed(coordinates), reversed(shape), strict=True):
            if isinstance(coordinate, Local):
                rows.append(coordinate)
            else:
                index += coordinate * stride
                stride *= int(size)
        return cls(tuple(reversed(rows)), index)

    def coordinates(self, shape: Shape) -> list[Coordinate]:
        coordinates: list[Coordinate] = []
        rows, rest = list(self.rows), self.index
        for size in reversed(shape):
            if isinstance(size, int):
                coordinates.append(rest % size)
                rest //= size
            else:
                coordinates.append(rows.pop())
        return coordinates[::-1]

    def within(self, shape: Shape, smaller: Shape) -> Position:
        """In a value that would broadcast to `shape`."""
        pairs = zip(self.coordinates(shape), smaller, strict=True)
        return Position.of([Index() if size == 1 else one for one, size in pairs], smaller)

    @property
    def spread(self) -> Spread:
        return merge([self.index.spread, *(row.spread for row in self.rows)])

    def __add__(self, offset: Index | int) -> Position:
        return Position(self.rows, self.index + offset)


def even_run(smaller: Node, node: Node) -> int:
    """How many neighbours in `node` meet the same element of a value that broadcasts to it."""
    sizes = enumerate(smaller.shape, 1)
    end = max((axis for axis, size in sizes if isinstance(size, int) and size > 1), default=0)
    return static_size(node.shape[end:])


def windows(positions: Sequence[Position], size: int) -> list[tuple[Position, int, int]]:
    """For each position: the start and width of an aligned run that holds it, and its place there.

    Neighbours share a run, so that they come from one vector load or one array.
    """
    offsets: dict[Position, set[int]] = {}
    bases = [Position(one.rows, Index(one.index.terms)) for one in positions]
    for base, position in zip(bases, positions, strict=True):
        offsets.setdefault(base, set()).add(position.index.offset)
    found = {
        (base, offset): (base + start, width, offset - start)
        for base, wanted in offsets.items()
        for start, width, members in _cover(base.index, sorted(wanted), size)
        for offset in members
    }
    return [found[base, one.index.offset] for base, one in zip(bases, positions, strict=True)]


def _cover(base: Index, offsets: list[int], size: int) -> Iterator[tuple[int, int, list[int]]]:
    aligned = power_of_two_in(math.gcd(_WIDEST_WINDOW, *(factor for _, factor in base.terms)))
    width = 1
    while width <= aligned and offsets[0] // width != offsets[-1] // width:
        width *= 2
    start = offsets[0] // width * width
    inside = base.low + start >= 0 and base.high + start + width <= size
    if width == 1 or (inside and width <= min(aligned, _SPARSEST_WINDOW * len(offsets))):
        yield start, width, offsets
        return
    half = min(width // 2, aligned)
    for part in sorted({offset // half for offset in offsets}):
        yield from _cover(base, [offset for offset in offsets if offset // half == part], size)
