"""The statement that stores one fragment."""

from __future__ import annotations

import attrs

from mirgen.compiler.lowering.fragments import Lowering
from mirgen.compiler.lowering.locals import Local
from mirgen.compiler.lowering.positions import Coordinate, Position
from mirgen.ir.dims import Extent, Shape, product, term_of
from mirgen.ir.graph import Store


@attrs.frozen
class Statement:
    conditions: list[object]
    code: str
    # The locals that it reads.
    held: list[Local]
    # Where it stores in the buffer.
    position: Position


def store_statement(lowering: Lowering, store: Store, position: Position, width: int) -> Statement:
    buffer, addresses = store.buffer, lowering.addresses
    lowering.hints.suggest(store.value, f"{buffer.name}_values")
    value = lowering.fragment(store.value, position, width)
    coordinates, conditions, held = destination(lowering, store, position)
    target = Position.of(coordinates, buffer.shape)
    if buffer.layout.is_tiled:
        matrix, row = addresses.tiles(buffer, coordinates)
        code = f"store_tiled<{int(buffer.shape[-1])}>({matrix}, {row}, {coordinates[-1]}, {value});"
    else:
        value = lowering.packed(value, buffer.dtype)
        pointer = addresses.pointer(buffer, target, width)
        code = f"store<ALIGNED>({pointer}, {value});"
    return Statement(conditions, code, [*held, value], target)


def destination(
    lowering: Lowering, store: Store, position: Position
) -> tuple[list[Coordinate], list[object], list[Local]]:
    """The coordinates in the buffer, the conditions for storing there, and what those read."""
    buffer, coordinates = store.buffer, [*position.coordinates(store.value.shape)]
    conditions: list[object] = []
    held = []
    if store.mask is not None:
        held.append(
            lowering.fragment(store.mask, Position.of(coordinates[:1], store.mask.shape), 1)
        )
        conditions.append(held[-1])
    if store.at is not None:
        rank, leading = len(store.at.shape), buffer.shape[: store.at_axes]
        place = Position.of(coordinates[:rank], store.at.shape)
        held.append(lowering.checked_id(store.at, place, Extent(product(leading))))
        conditions.append(f"{held[-1]} >= 0")
        coordinates = [*_unravel(lowering, held[-1], leading), *coordinates[rank:]]
    return coordinates, conditions, held


def _unravel(lowering: Lowering, flat: Local, shape: Shape) -> list[Coordinate]:
    parts = []
    for size in reversed(shape[1:]):
        code = f"max(i64({lowering.fields.size(term_of(size))}), 1LL)"
        code = code if isinstance(size, Extent) else str(int(size))
        parts.append(lowering.locals.scalar("place", "i64", f"{flat} % {code}", flat.spread))
        flat = lowering.locals.scalar("place", "i64", f"{flat} / {code}", flat.spread)
    return [
        lowering.entry(part, size)
        for part, size in zip([flat, *reversed(parts)], shape, strict=True)
    ]
