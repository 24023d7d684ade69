"""The small functions, written from the graph, that a matrix-product template calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import attrs

from mirgen.codegen.addressing import Addresses
from mirgen.codegen.cooperation import guarded
from mirgen.codegen.emit import Emitter
from mirgen.codegen.fields import Fields
from mirgen.codegen.index import Index
from mirgen.codegen.library import helper_names
from mirgen.codegen.locals import ELEMENT_NUMBER, Formula, Local, Locals, Routine
from mirgen.codegen.lowering import Lowering
from mirgen.codegen.positions import Coordinate, Position
from mirgen.codegen.row_kernel import RESERVED
from mirgen.codegen.stores import store_statement
from mirgen.codegen.text import Namer
from mirgen.language.dims import Size
from mirgen.language.graph import Buffer, Grouping, Node, Store, reachable

_PARAMETERS = frozenset({"tile", "row", "chunk", "group", "products"})


class Callbacks:
    """Each method gives the statements of one function, which one thread runs on its own."""

    def __init__(
        self, fields: Fields, written: frozenset[Buffer], names: Mapping[Node, str]
    ) -> None:
        self._fields = fields
        self._written = written
        self._names = names
        self.alignments: dict[str, int] = {}

    def group_at(self, grouping: Grouping) -> list[str]:
        lowering = self._start()
        nodes = [grouping.offsets, grouping.rows, grouping.indices]
        position = Position.of([_parameter(lowering, "group", nodes[0].shape[0])], nodes[0].shape)
        members = ", ".join(f"int({lowering.fragment(node, position, 1)})" for node in nodes)
        return self._finish(lowering, nodes, [f"return {{{members}}};"])

    def x_row(self, x: Node) -> list[str]:
        """The address of a row, or null for a bad id."""
        lowering = self._start()
        row = _parameter(lowering, "row", x.shape[0])
        table, roots, condition = x, [], ""
        if x.op == "gather":
            table, ids = x.inputs
            id = lowering.checked_id(ids, Position.of([row], ids.shape), table.shape[0])
            row, roots, condition = (
                lowering.entry(id, table.shape[0]),
                [ids],
                f"{id} < 0 ? nullptr : ",
            )
        pointer = lowering.addresses.pointer(
            table.detail, Position.of([row, Index()], table.shape), 8
        )
        return self._finish(lowering, roots, [f"return {condition}{pointer};"])

    def epilogue(self, stores: Sequence[Store], gains: Mapping[Node, int], width: int) -> list[str]:
        """`gains` has the products in order, each with the factor that its sums still lack."""
        lowering = self._start()
        first = next(iter(gains))
        column = _parameter(lowering, "chunk", first.shape[1], width)
        position = Position.of([_parameter(lowering, "row", first.shape[0]), column], first.shape)
        element = ELEMENT_NUMBER if width > 1 else 0
        known = {
            node: Formula(
                f"products[{number}][{element}]" + f" * {gain}.0f" * (gain > 1), gain == 1
            )
            for number, (node, gain) in enumerate(gains.items())
        }
        if (grouping := first.detail.grouping) is not None:
            known[grouping.group] = Formula("i64(tile.group)")
            known[grouping.matrix] = Formula("i64(tile.matrix)")
            known[grouping.member] = Formula("true")
        # A tile holds only rows that are in its group.
        stores = [attrs.evolve(store, mask=None) for store in stores]
        statements = [store_statement(lowering, store, position, width) for store in stores]
        roots = [node for store in stores for node in store.roots]
        return self._finish(
            lowering, roots, [guarded(one.conditions, one.code) for one in statements], known
        )

    def _start(self) -> Lowering:
        locals = Locals()
        addresses = Addresses(locals, self._fields, self._written)
        addresses.alignments = self.alignments
        return Lowering(locals, self._fields, addresses, self._names)

    def _finish(
        self,
        lowering: Lowering,
        roots: Sequence[Node],
        statements: Sequence[str],
        known: Mapping[Node, Formula] | None = None,
    ) -> list[str]:
        known = known or {}
        for node in reversed(reachable(roots, known)):
            fragments = lowering.take(node)
            if node not in known:
                lowering.define(node, fragments)
            for local in fragments.values() if node in known else ():
                local.definition = known[node]
        lowering.finish()
        result = lowering.locals.new("", "")
        result.definition = Routine(body=tuple(statements))
        namer = Namer(RESERVED | _PARAMETERS | helper_names())
        return Emitter(lowering.locals, [result], namer).lines([result])


def _parameter(lowering: Lowering, name: str, size: Size, width: int = 1) -> Coordinate:
    """The function's own parameter, which counts runs of `width` along an axis of this size."""
    local: Local = lowering.locals.new(name, "i64")
    if not isinstance(size, int):
        return local
    local.size = size // width
    return Index.of(local) * width
