"""The small functions, written from the graph, that a matrix-product template calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import attrs

from mirgen.compiler.cuda.fields import Fields
from mirgen.compiler.cuda.library import helper_names
from mirgen.compiler.cuda.text import Namer, stored_type
from mirgen.compiler.fusion import EPILOGUE_WIDTH
from mirgen.compiler.lowering.addressing import Addresses
from mirgen.compiler.lowering.emit import Emitter
from mirgen.compiler.lowering.fragments import Lowering
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import ELEMENT_NUMBER, UNIFORM, Formula, Local, Locals, Routine
from mirgen.compiler.lowering.positions import Coordinate, Position
from mirgen.compiler.lowering.stores import destination, store_statement
from mirgen.compiler.rows.exchanges import guarded
from mirgen.compiler.rows.kernel import RESERVED
from mirgen.ir.dims import Size
from mirgen.ir.graph import Buffer, Grouping, Node, Store, reachable
from mirgen.ir.ops import REDUCTIONS, Op
from mirgen.ir.types import f32

# The names that the templates give these functions.
_GIVEN_NAMES = """
    tile row column group batch products tokens first_row chunks first_chunk sums held result place
    columns Result
"""
_GIVEN = frozenset(_GIVEN_NAMES.split())


@attrs.frozen
class Epilogue:
    # The loads that are the same all over a tile.
    for_tile: list[str]
    for_batch: list[str]


@attrs.frozen
class HeldEpilogue:
    type: str
    for_tile: list[str]
    # The bodies of the functions that give one result, and the address of a row of them.
    for_value: list[str]
    place: list[str]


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
        position = Position.of(
            [_coordinate(lowering.locals.new("group", "int"), nodes[0].shape[0])], nodes[0].shape
        )
        members = ", ".join(f"int({lowering.fragment(node, position, 1)})" for node in nodes)
        return _returning(lowering, nodes, f"{{{members}}}")

    def x_row(self, x: Node) -> list[str]:
        """The address of a row, or null for a bad id."""
        lowering = self._start()
        row = _coordinate(lowering.locals.new("row", "i64"), x.shape[0])
        table, roots, condition = x, [], ""
        if x.op is Op.GATHER:
            table, ids = x.inputs
            id = lowering.checked_id(ids, Position.of([row], ids.shape), table.shape[0])
            row, roots, condition = (
                lowering.entry(id, table.shape[0]),
                [ids],
                f"{id} < 0 ? nullptr : ",
            )
        # Rows are copied 16 bytes at a time, and their f32 scales one by one.
        width = 1 if table.dtype is f32 else 128 // table.dtype.bits
        start = Position.of([row, Index()], table.shape)
        pointer = lowering.addresses.pointer(table.buffer, start, width)
        return _returning(lowering, roots, condition + pointer)

    def epilogue(
        self, stores: Sequence[Store], gains: Mapping[Node, int], width: int, items: int
    ) -> Epilogue:
        """`gains` has the products in order, each with the factor that its sums still lack."""
        lowering = self._start()
        locals, first = lowering.locals, next(iter(gains))
        loop = locals.loop("item", items, unrolled=True) if items > 1 else None
        item, spread = loop or 0, loop.spread if loop else UNIFORM
        own_row = locals.scalar("own_row", "i64", "first_row + min(batch.token(), tokens - 1)")
        own_chunk = locals.scalar("own_chunk", "int", f"first_chunk + batch.chunk({item})", spread)
        chunk = locals.scalar("chunk", "int", f"min({own_chunk}, chunks - 1)", spread)
        row = _coordinate(own_row, first.shape[0])
        column = _coordinate(chunk, first.shape[1], width)
        element = ELEMENT_NUMBER if width > 1 else 0
        known = _known(gains, f"products[{item}][{{}}][{element}]")
        # A tile holds only rows that are in its group.
        stores = [attrs.evolve(store, mask=None) for store in stores]
        own_position = Position.of([row, column], first.shape)
        lowering.rules |= dict.fromkeys(REDUCTIONS, partial(_reduce, lowering, own_position, width))
        statements = []
        for store in stores:
            shape = store.value.shape
            run = 1 if shape == first.shape else int(first.shape[1]) // int(shape[1])
            position = Position.of(
                [row, column // run if isinstance(column, Index) else column], shape
            )
            statement = store_statement(lowering, store, position, max(1, width // run))
            if run > width:
                statement.conditions.append(f"{chunk} % {run // width} == 0")
            statements.append(statement)
        _lower(lowering, [node for store in stores for node in store.roots], known)
        products = _holders(locals, [known[node] for node in gains])
        live = locals.scalar(
            "live", "bool", f"{own_chunk} < chunks && batch.token() < tokens", spread
        )
        body = tuple(guarded([live, *one.conditions], one.code) for one in statements)
        fetch = locals.routine(Routine(head=("batch.fetch(products);",)))
        result = locals.routine(Routine(variable=loop, body=body))
        emitter = _emitter(locals, [fetch, result])
        for_tile, varying = _split_loads(emitter, [own_row, own_chunk, *products])
        comment = "Loads go first, and land while the sums change hands."
        early = emitter.ahead(varying, comment)
        return Epilogue(for_tile, emitter.lines([*early, fetch, result]))

    def held_epilogue(self, store: Store, gains: Mapping[Node, int]) -> HeldEpilogue:
        lowering, value = self._start(), store.value
        locals, known = lowering.locals, _known(gains, "products[{}]")
        given = locals.new("row", "i64"), locals.new("column", "int")
        position = Position.of([*map(_coordinate, given, value.shape)], value.shape)
        # Packing two results rounds them.
        is_rounded = value.op is Op.CAST and value.inputs[0].dtype.kind == "float"
        root = value.inputs[0] if is_rounded else value
        result = locals.routine(Routine(body=(f"return {lowering.fragment(root, position, 1)};",)))
        _lower(lowering, [root], known)
        emitter, products = _emitter(locals, [result]), _holders(locals, [known[n] for n in gains])
        for_tile, _ = _split_loads(emitter, [*given, *products])
        type = stored_type(store.buffer.dtype)
        return HeldEpilogue(type, for_tile, emitter.lines([result]), self._place(store, gains))

    def _place(self, store: Store, gains: Mapping[Node, int]) -> list[str]:
        lowering, shape = self._start(), store.value.shape
        start = Position.of(
            [_coordinate(lowering.locals.new("row", "i64"), shape[0]), Index()], shape
        )
        coordinates, conditions, _ = destination(lowering, attrs.evolve(store, mask=None), start)
        target = Position.of(coordinates, store.buffer.shape)
        code = lowering.addresses.pointer(store.buffer, target, EPILOGUE_WIDTH)
        code = f"{conditions[0]} ? {code} : nullptr" if conditions else code
        return _returning(lowering, [store.at] if store.at else [], code, _known(gains, ""))

    def _start(self) -> Lowering:
        locals = Locals()
        addresses = Addresses(locals, self._fields, self._written)
        addresses.alignments = self.alignments
        return Lowering(locals, self._fields, addresses, self._names)


def _reduce(
    lowering: Lowering, own: Position, width: int, node: Node, _: Position, local: Local
) -> None:
    """Over the run of columns that holds this thread's. Neighbouring lanes have the others."""
    terms = lowering.fragment(node.inputs[0], own, width)
    lanes = int(node.inputs[0].shape[-1]) // width
    code = f"reduce_run<{node.op.title()}, {lanes}>({terms.array})"
    # As a variable, it is found by every lane, and not under the test of a store.
    local.definition, local.named = Formula(code), True


def _known(gains: Mapping[Node, int], sums: str) -> dict[Node, Formula]:
    """What a tile has at hand. `sums` is the code of a product, with a gap for its number."""
    known = {
        node: Formula(sums.format(number) + f" * {gain}.0f" * (gain > 1), gain == 1)
        for number, (node, gain) in enumerate(gains.items())
    }
    if (grouping := next(iter(gains)).product.grouping) is not None:
        known[grouping.group] = Formula("i64(tile.group)")
        known[grouping.matrix] = Formula("i64(tile.matrix)")
        known[grouping.member] = Formula("true")
    return known


def _holders(locals: Locals, formulas: Sequence[Formula]) -> list[Local]:
    return [one for one in locals.all if one.definition in formulas]


def _split_loads(emitter: Emitter, changing: Sequence[Local]) -> tuple[list[str], list[Local]]:
    """The statements of the loads that hold for a whole tile, and the other loads."""
    loads, varying = [one for one in emitter.order if one.words], emitter.dependents(changing)
    for_tile = emitter.lines(emitter.ahead((one for one in loads if one not in varying), ""))
    return for_tile, [one for one in loads if one in varying]


def _returning(
    lowering: Lowering,
    roots: Sequence[Node],
    code: str,
    known: Mapping[Node, Formula] | None = None,
) -> list[str]:
    _lower(lowering, roots, known or {})
    result = lowering.locals.routine(Routine(body=(f"return {code};",)))
    return _emitter(lowering.locals, [result]).lines([result])


def _lower(lowering: Lowering, roots: Sequence[Node], known: Mapping[Node, Formula]) -> None:
    for node in reversed(reachable(roots, known)):
        fragments = lowering.take(node)
        if node in known:
            for local in fragments.values():
                local.definition = known[node]
        else:
            lowering.define(node, fragments)
    lowering.finish()


def _emitter(locals: Locals, results: Sequence[Local]) -> Emitter:
    return Emitter(locals, results, Namer(RESERVED | _GIVEN | helper_names()))


def _coordinate(local: Local, size: Size, width: int = 1) -> Coordinate:
    """A variable that counts runs of `width` along an axis of this size."""
    if not isinstance(size, int):
        return local
    local.size = size // width
    return Index.of(local) * width
