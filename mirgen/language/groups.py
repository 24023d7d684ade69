"""Runs of rows that each use their own matrix of a bank. Their sizes stay on the device."""

from __future__ import annotations

from functools import cached_property

import attrs

from mirgen.ir.dims import UNLIMITED, Extent, Size, resolve, show_shape, term_of
from mirgen.ir.graph import GivenGroups, Grouping
from mirgen.ir.layouts import TILED
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_int
from mirgen.ir.types import i64
from mirgen.language import builder
from mirgen.language import functions as fn
from mirgen.language.values import Value, named, node_of


class Groups:
    """Group j is `rows[j]` rows from `offsets[j]` on, and uses matrix `indices[j]`, or else j.

    Groups may be empty or out of order, but not overlap. One with a bad index or a negative offset
    is skipped, and rows past `max_rows` or past the last row are cut. Rows in no group are not
    stored. In memory that mirgen allocates they are zero, or with `zero_rest=False` anything.
    `max_rows` or `scale_offsets` also places each group's scales in the grouped layout.
    """

    def __init__(
        self,
        rows: Value,
        offsets: Value,
        indices: Value | None = None,
        *,
        max_rows: Size | None = None,
        scale_offsets: Value | None = None,
        zero_rest: bool = True,
    ) -> None:
        vectors = {
            "rows": rows,
            "offsets": offsets,
            "indices": indices,
            "scale_offsets": scale_offsets,
        }
        for name, vector in vectors.items():
            if vector is None and name in ("indices", "scale_offsets"):
                continue
            node = node_of(vector)
            if (
                node.dtype.kind != "int"
                or len(node.shape) != 1
                or node.shape != node_of(rows).shape
            ):
                raise mistake(
                    f"{name} must hold an integer for each group, "
                    f"not {node.dtype} {show_shape(node.shape)}"
                )
        if not (isinstance(max_rows, Extent | None) or (is_int(max_rows) and max_rows >= 0)):
            raise mistake(f"max_rows must be a dim or a count, not {max_rows!r}")
        self._rows, self._offsets, self._indices = rows, offsets, indices
        self._max_rows = UNLIMITED if max_rows is None else resolve(max_rows)
        self._scale_offsets = scale_offsets
        self._zero_rest = zero_rest
        self._grouping: Grouping | None = None
        state = builder.current()
        self._number = state.groups_made
        state.groups_made += 1

    @property
    def index(self) -> Value:
        """Each row's matrix, or -1 for a row in no group. `bank[groups.index]` is its own entry."""
        state = builder.current()
        if self._grouping is not None:
            return Value(self._grouping.matrix)
        if self._number in state.group_sizes:
            return Value(self._bind(*state.group_sizes[self._number]).matrix)
        # How many rows there are shows only at a product further on; the tracer then starts over.
        state.unsized_groups[self._number] = mistake(
            "these groups are never given to mg.matmul or mg.quantize, so their rows are unknown"
        )
        return fn.arange(1)

    def _bind(self, capacity: Size, matrices: Size | None) -> Grouping:
        """Ties the groups to so many rows, and to a bank of so many matrices if there is one."""
        state = builder.current()
        rows, known = state.group_sizes.setdefault(
            self._number, (capacity, UNLIMITED if matrices is None else matrices)
        )
        if rows != capacity or matrices not in (None, known):
            raise mistake(
                f"these groups are over {rows} rows and {known} matrices, "
                f"not {capacity} and {matrices}"
            )
        if self._grouping is None:
            count = self._rows.shape[0]
            state.require(UNLIMITED - count, f"there must be at most {UNLIMITED} groups")
            indices = fn.arange(count) if self._indices is None else self._indices
            offsets = self._offsets.to(i64)
            usable = (indices >= 0) & (indices < known) & (offsets >= 0)
            cut = fn.minimum(self._rows, self._max_rows)
            live = fn.where(usable, fn.maximum(fn.minimum(cut, capacity - offsets), 0), 0)
            inputs = [named(live, "rows")._node, offsets._node]
            group = named(Value(builder.add(Op.FIND_GROUP, inputs, (capacity,), i64)), "group")
            member = group >= 0
            matrix = fn.where(member, indices[group], -1)
            starts = None if self._scale_offsets is None else self._scale_offsets._node
            self._grouping = Grouping(
                live._node,
                offsets._node,
                indices._node,
                group._node,
                member._node,
                matrix._node,
                self._zero_rest,
                GivenGroups(self._rows._node, starts, term_of(self._max_rows), term_of(known)),
            )
            state.groupings[group._node] = self._grouping
        return self._grouping

    @cached_property
    def _scale_places(self) -> ScalePlaces:
        """The grouped layout is one tiled matrix, in which each group starts a new row of tiles."""
        grouping = self._grouping
        assert grouping is not None
        count, capacity = self._rows.shape[0], grouping.group.shape[0]
        if self._scale_offsets is not None:
            starts = self._scale_offsets.to(i64)
            size = (capacity + (TILED.ROWS - 1) * count) // TILED.ROWS * TILED.ROWS
        else:
            builder.current().require(
                UNLIMITED - 1 - self._max_rows, "the grouped layout needs max_rows or scale_offsets"
            )
            pitch = (self._max_rows + (TILED.ROWS - 1)) // TILED.ROWS * TILED.ROWS
            starts, size = fn.arange(count) * pitch, count * pitch
        group, live = Value(grouping.group), Value(grouping.rows)[:, None]
        within = fn.arange(capacity) - Value(grouping.offsets)[group]
        rows = fn.where(Value(grouping.member), starts[group] + within, -1)
        spare = live + fn.arange(TILED.ROWS)
        is_padding = spare < (live + (TILED.ROWS - 1)) // TILED.ROWS * TILED.ROWS
        padding = fn.where(is_padding, starts[:, None] + spare, -1)
        return ScalePlaces(size, named(rows, "scale_row"), padding)


@attrs.frozen(eq=False)
class ScalePlaces:
    size: Size
    # For each row, and for the rows that fill each group's last tile: the row of scales, or -1.
    rows: Value
    padding: Value
