"""Results whose rows go where ids say."""

from __future__ import annotations

from typing import Any

from mirgen.ir.dims import Extent, Size, resolve
from mirgen.ir.graph import Node
from mirgen.ir.locations import mistake
from mirgen.ir.parameters import is_int
from mirgen.language import builder, indexing
from mirgen.language.values import Value, node_of


class Scattered(Value):
    """It exists only in memory, so a body can return it and do nothing else with it."""

    def __init__(self, rows: Node, ids: Node, leading: tuple[Size, ...]) -> None:
        self._rows, self._ids, self._leading = rows, ids, leading

    @property
    def _node(self) -> Node:
        raise mistake("the result of mg.scatter can only be returned; go on in an @mg.pipeline")

    @property
    def shape(self) -> tuple[Any, ...]:
        return (*self._leading, *self._rows.shape[len(self._ids.shape) :])

    @property
    def dtype(self) -> Any:
        return self._rows.dtype


def scatter(value: Value, at: Value, shape: Size | tuple[Size, ...]) -> Value:
    """A result with the leading axes `shape`, whose entry `at[i]`, counted flat, is `value[i]`.

    Other entries keep what `out=` held, and are zero in memory that mirgen allocates.
    """
    ids, rows = node_of(at), node_of(value)
    indexing.check_ids(ids)
    leading = tuple(map(resolve, shape if isinstance(shape, tuple) else (shape,)))
    if not leading or not all(
        isinstance(size, Extent) or (is_int(size) and size > 0) for size in leading
    ):
        raise mistake(f"shape must be dims or positive ints, not {shape!r}")
    return Scattered(
        builder.broadcast(rows, (*ids.shape, *rows.shape[len(ids.shape) :])), ids, leading
    )
