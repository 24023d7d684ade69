"""Turns graph nodes into locals.

A fragment is a few neighbouring elements of a node, held by one thread: an aligned run whose
width is a power of two. Whoever needs one asks for it and gets a local at once. Nodes are then
visited from last to first, so each knows all its fragments by the time that it defines them, by
asking for fragments of its own inputs. Slices, broadcasts and gathers only change positions.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs

from mirgen.compiler.cuda.fields import Fields
from mirgen.compiler.cuda.text import comment, element_type, literal, stored_type, wide_type
from mirgen.compiler.lowering import expressions
from mirgen.compiler.lowering.addressing import Addresses, contiguous_run, guards
from mirgen.compiler.lowering.emit import TooMuchCodeError
from mirgen.compiler.lowering.hints import Hints
from mirgen.compiler.lowering.index import Index, abbreviate
from mirgen.compiler.lowering.locals import (
    ELEMENT_NUMBER,
    Formula,
    Listed,
    Local,
    Locals,
    affine,
    merge,
)
from mirgen.compiler.lowering.positions import Coordinate, Position, even_run, windows
from mirgen.ir.dims import Size, static_size, term_of
from mirgen.ir.graph import Buffer, Node
from mirgen.ir.layouts import FACTOR, IDS
from mirgen.ir.ops import ELEMENTWISE, UNIFORM, Op
from mirgen.ir.types import DType, u8

# A graph that needs more than this computes its values over and over, so it is refused early.
_LOCALS_PER_NODE, _SPARE_LOCALS = 8, 15_000
# Each rearrangement may double an index's code, unless a variable takes its place.
_LONGEST_INDEX = 16

Element: TypeAlias = tuple[Local, int]
Fragments: TypeAlias = dict[tuple[Position, int], Local]
Rule: TypeAlias = Callable[[Node, Position, Local], None]


@attrs.frozen
class Access:
    buffer: Buffer
    position: Position
    width: int


class Lowering:
    def __init__(
        self, locals: Locals, fields: Fields, addresses: Addresses, names: Mapping[Node, str]
    ) -> None:
        self.locals = locals
        self.fields = fields
        self.addresses = addresses
        self.loads: dict[Local, Access] = {}
        self.rules: dict[Op, Rule] = {
            Op.LOAD: self._load,
            Op.CONSTANT: self._constant,
            Op.SCALAR: self._scalar,
            Op.SIZE: self._size,
            Op.IOTA: self._iota,
            Op.SPAN: self._span,
            Op.RESHAPE: self._reshape,
            Op.VIEW: self._view,
            Op.TRANSPOSE: self._view,
            Op.BITCAST: self._bitcast,
            Op.TAKE: self._take,
            Op.CONCAT: self._concat,
            Op.GATHER: self._gather,
            Op.DECODE: self._decode,
            Op.ENCODE: self._encode,
            Op.PACK: self._pack,
        }
        # Whether the code runs in a hot loop, where a branch around a load would cost too much.
        self.is_in_loop = False
        self.hints = Hints(names)
        self._nodes = 0
        self._fragments: dict[Node, Fragments] = {}
        self._packings: dict[tuple[Local, DType], Local] = {}

    def fragment(self, node: Node, position: Position, width: int) -> Local:
        if node.op in UNIFORM:
            position = Position((), Index())
        elif position.index.length > _LONGEST_INDEX:
            position = Position(position.rows, abbreviate(position.index, self.locals))
        fragments = self._fragments.setdefault(node, {})
        if (position, width) not in fragments:
            self._nodes = max(self._nodes, node.number)
            if len(self.locals.all) > _SPARE_LOCALS + _LOCALS_PER_NODE * self._nodes:
                raise TooMuchCodeError
            hint = self.hints.of(node)
            local = self.locals.new(hint, wide_type(node.dtype), width, position.spread)
            local.named = node in self.hints.names
            if node.inputs and not node.location.text.startswith(("@", "def ")):
                local.comment = comment(node.location.text)
            fragments[position, width] = local
        return fragments[position, width]

    def elements(self, node: Node, positions: Sequence[Position]) -> list[Element]:
        runs = windows(positions, static_size(node.shape))
        return [(self.fragment(node, start, width), place) for start, width, place in runs]

    def packed(self, local: Local, dtype: DType) -> Local:
        """The elements of `local` as a Vector. `finish` finds the cheapest way to it."""
        if (local, dtype) not in self._packings:
            self._packings[local, dtype] = self._vector(f"{local.hint}_bits", dtype, local)
        return self._packings[local, dtype]

    def _vector(self, hint: str, dtype: DType, like: Local) -> Local:
        return self.locals.new(hint, f"Vector<{stored_type(dtype)}, {like.width}>", 1, like.spread)

    def take(self, node: Node) -> Fragments:
        """The fragments asked for so far, less those that are part of a wider one."""
        asked = self._fragments.pop(node, {})
        widest = max((width for _, width in asked), default=0)
        whole: Fragments = {}
        for (position, width), local in asked.items():
            for wider in (widest >> shift for shift in range(widest.bit_length())):
                place = position.index.offset % wider
                if wider > width and (position + -place, wider) in asked:
                    local.definition = Formula(
                        asked[position + -place, wider].at(place, int(width > 1))
                    )
                    local.named = False
                    break
            else:
                whole[position, width] = local
        return whole

    def define(self, node: Node, fragments: Fragments) -> None:
        """Defines these fragments, and any narrower ones that they fall into."""
        fragments = self._fragments[node] = fragments | self._fragments.get(node, {})
        rule = self._elementwise if node.op in ELEMENTWISE else self.rules[node.op]
        while pending := [item for item in fragments.items() if item[1].definition is None]:
            for (position, _), local in pending:
                rule(node, position, local)

    def finish(self) -> None:
        for (local, dtype), vector in self._packings.items():
            source = self.locals.original(local)
            if source.packed is not None and source.packed.type == vector.type:
                vector.definition = Formula(str(source.packed))
                continue
            if source.unrounded is not None and source.unrounded[1] is dtype:
                source = source.unrounded[0]
            vector.definition = Formula(f"pack<{stored_type(dtype)}>({source.array})")

    def narrows(self, node: Node, position: Position, local: Local, run: int) -> bool:
        """Defines `local` from narrower fragments, if it does not fit within runs of `run`."""
        width = math.gcd(local.width, run)
        if width < local.width:
            parts = [
                self.fragment(node, position + first, width)
                for first in range(0, local.width, width)
            ]
            local.definition = _gathered([(part, i) for part in parts for i in range(width)])
        return width < local.width

    def _unpacks(self, local: Local, dtype: DType, code: str, simple: bool = True) -> Local:
        vector = local.packed = self._vector(local.hint, dtype, local)
        vector.definition, vector.named, vector.comment = Formula(code, simple), True, local.comment
        self.index_vector(local, vector)
        return vector

    def index_vector(self, local: Local, vector: Local) -> None:
        element = f"{vector}[{ELEMENT_NUMBER if local.width > 1 else 0}]"
        # Any byte but 0 is true.
        local.definition = Formula(f"bool({element})" if local.type == "bool" else element)
        local.named, local.hint, local.is_alias = False, f"{local.hint}_values", True

    def _load(self, node: Node, position: Position, local: Local) -> None:
        buffer = node.buffer
        if self.narrows(node, position, local, contiguous_run(buffer)):
            return
        guard = " && ".join(guards(position))
        if buffer.layout in (IDS, FACTOR):
            code = self.addresses.element(buffer, position)
            local.definition = Formula(f"{guard} ? {code} : 0" if guard else code, not guard)
            loaded = local
        else:
            pointer = self.addresses.pointer(buffer, position, local.width)
            code = f"load<{local.width}, ALIGNED>({pointer})"
            if guard and self.is_in_loop:
                code = f"load<{local.width}, ALIGNED>(or_zeros<{local.width}>({guard}, {pointer}))"
            elif guard:
                code = f"{guard} ? {code} : Vector<{stored_type(node.dtype)}, {local.width}>{{}}"
            loaded = self._unpacks(local, node.dtype, code)
            loaded.address, loaded.guard = pointer, guard
        loaded.words = math.ceil(local.width * node.dtype.bits / 32)
        self.loads[loaded] = Access(buffer, position, local.width)

    def _constant(self, node: Node, _: Position, local: Local) -> None:
        code = literal(node.value, node.dtype)
        local.definition = Formula(f"({code})" if code.startswith("-") else code)

    def _scalar(self, node: Node, _: Position, local: Local) -> None:
        code = self.fields.scalar(node.parameter, node.dtype)
        local.definition = Formula(code if node.dtype.kind == "float" else f"i64({code})")

    def _size(self, node: Node, _: Position, local: Local) -> None:
        local.definition = Formula(self.fields.size(node.term, enclosed=True))

    def _iota(self, _: Node, position: Position, local: Local) -> None:
        first = position.rows[0] if position.rows else position.index
        local.definition = Formula(
            f"i64({first} + {ELEMENT_NUMBER})" if local.width > 1 else f"i64({first})"
        )

    def _span(self, _: Node, position: Position, local: Local) -> None:
        local.definition = Formula(f"i64({position.rows[-1]})")

    def _bitcast(self, node: Node, position: Position, local: Local) -> None:
        source = node.inputs[0]
        bits = self.packed(self.fragment(source, position, local.width), source.dtype)
        self._unpacks(local, node.dtype, f"view_as<{stored_type(node.dtype)}>({bits})")

    def _elementwise(self, node: Node, position: Position, local: Local) -> None:
        operands = [
            self.fragment(source, position, 1 if source.op in UNIFORM else local.width)
            for source in node.inputs
        ]
        local.definition = expressions.elementwise(node, [operand.each for operand in operands])
        first = operands[0]
        if (
            node.op is Op.CAST
            and first.type == local.type == "float"
            and first.width == local.width
        ):
            local.unrounded = (first, node.dtype)

    def _reshape(self, node: Node, position: Position, local: Local) -> None:
        local.definition = Formula(self.fragment(node.inputs[0], position, local.width).each)

    def _view(self, node: Node, position: Position, local: Local) -> None:
        source = node.inputs[0]

        def follow(position: Position) -> Position:
            own = position.coordinates(node.shape)
            if node.op is Op.TRANSPOSE:
                moved = [own[node.order.index(axis)] for axis in range(len(own))]
            else:
                moved = [_walk(one, *walk) for one, walk in zip(own, node.walks, strict=True)]
            return Position.of(moved, source.shape)

        first = follow(position)
        inner = next(
            (size for size in reversed(node.shape) if isinstance(size, int) and size > 1), 1
        )
        if local.width > 1 and inner % local.width == 0:
            # Within the innermost axis, elements are evenly spaced.
            stride = follow(position + 1).index.offset - first.index.offset
            positions = [first + stride * i for i in range(local.width)]
        else:
            positions = [first, *(follow(position + i) for i in range(1, local.width))]
        local.definition = _gathered(self.elements(source, positions))

    def _concat(self, node: Node, position: Position, local: Local) -> None:
        axis = node.axis
        sizes = [int(piece.shape[axis]) for piece in node.inputs]
        unit = math.gcd(*sizes)
        places = [(position + i).coordinates(node.shape) for i in range(local.width)]
        # For each element, the pieces that it may come from, each with the test for it.
        options: list[list[tuple[str, Element]]] = [[] for _ in places]
        start = 0
        for piece, size in zip(node.inputs, sizes, strict=True):
            wanted = {}
            for i, coordinates in enumerate(places):
                along = coordinates[axis]
                assert isinstance(along, Index)
                if along.high >= start and along.low < start + size:
                    # Threads that take another piece still read a valid place in this one.
                    moved = [
                        *coordinates[:axis],
                        (along + -start % size) % size,
                        *coordinates[axis + 1 :],
                    ]
                    test = f"{along // unit} < {(start + size) // unit}"
                    wanted[i] = (test, Position.of(moved, piece.shape))
            found = self.elements(piece, [place for _, place in wanted.values()])
            for (i, (test, _)), element in zip(wanted.items(), found, strict=True):
                options[i].append((test, element))
            start += size
        local.definition = _selected(options)

    def _gather(self, node: Node, position: Position, local: Local) -> None:
        (table, ids), axis = node.inputs, node.axis
        if self.narrows(node, position, local, static_size(table.shape[axis + 1 :])):
            return
        coordinates = position.coordinates(node.shape)
        place = Position.of(coordinates[axis : axis + len(ids.shape)], ids.shape)
        self._pick(node, coordinates, [self.checked_id(ids, place, table.shape[axis])], local)

    def _take(self, node: Node, position: Position, local: Local) -> None:
        table, *ids = node.inputs
        kept = static_size(table.shape[node.axis + len(ids) :])
        if self.narrows(
            node, position, local, math.gcd(kept, *(even_run(one, node) for one in ids))
        ):
            return
        rows = [
            self.checked_id(one, position.within(node.shape, one.shape), size)
            for one, size in zip(ids, table.shape[node.axis :], strict=False)
        ]
        self._pick(node, position.coordinates(node.shape), rows, local)

    def _pick(
        self, node: Node, coordinates: Sequence[Coordinate], rows: Sequence[Local], local: Local
    ) -> None:
        """`rows` are the checked ids of the table's axes from the node's own on."""
        table, first = node.inputs[0], node.axis
        picked = [
            self.entry(row, size) for row, size in zip(rows, table.shape[first:], strict=False)
        ]
        test = " && ".join(f"{row} >= 0" for row in rows)
        # A load along a run-time axis is guarded, and gives zero itself.
        guarded = next((at for at, row in enumerate(rows) if picked[at] is row), None)
        is_guarded = guarded is not None and _is_in_memory(table)
        if guarded is not None and is_guarded and len(rows) > 1:
            row, spread = rows[guarded], merge(one.spread for one in rows)
            picked[guarded] = row = self.locals.scalar(
                "found", "i64", f"{test} ? {row} : -1", spread
            )
            row.checked = True
        after = coordinates[len(coordinates) - len(table.shape[first + len(rows) :]) :]
        moved = Position.of([*coordinates[:first], *picked, *after], table.shape)
        found = self.fragment(table, moved, local.width).each
        local.definition = Formula(found if is_guarded else f"{test} ? {found} : 0", is_guarded)

    def checked_id(self, ids: Node, position: Position, size: Size) -> Local:
        id = self.fragment(ids, position, 1)
        code = f"checked_id({id}, {self.fields.size(term_of(size))})"
        row = self.locals.scalar(f"checked_{id.hint}", "i64", code, id.spread)
        row.checked = True
        return row

    def entry(self, row: Local, size: Size) -> Coordinate:
        """A checked id as a coordinate. Along a static axis, a bad one becomes 0."""
        if not isinstance(size, int):
            return row
        clamped = self.locals.scalar("entry", "int", f"max({row}, 0LL)", row.spread)
        clamped.size = size
        return Index.of(clamped)

    def _decode(self, node: Node, position: Position, local: Local) -> None:
        per_byte = 8 // node.element.bits
        start = Position(position.rows, position.index // per_byte)
        data = self.fragment(node.inputs[0], start, max(1, local.width // per_byte))
        slot = ELEMENT_NUMBER if local.width > 1 else position.index % per_byte
        element = element_type(node.element)
        local.definition = Formula(f"decode<{element}>({self.packed(data, u8)}, {slot})")

    def _pack(self, node: Node, position: Position, local: Local) -> None:
        per_byte = 8 // node.element.bits
        start = Position(position.rows, position.index * per_byte)
        codes = self.fragment(node.inputs[0], start, local.width * per_byte).array
        self._unpacks(local, u8, f"pack_codes<{node.element.bits}>({codes})")

    def _encode(self, node: Node, position: Position, local: Local) -> None:
        format = node.format
        length = int(node.inputs[0].shape[-1])
        block = math.gcd(format.block_columns or length, length)
        if self.narrows(node, position, local, block // format.per_byte):
            return
        start = Position(position.rows, position.index * format.per_byte)
        values = self.fragment(node.inputs[0], start, local.width * format.per_byte).array
        divisor = self.fragment(node.inputs[1], start, 1)
        if format.divides_exactly:
            code = f"quantize_by_e8m0<{format.element}>({values}, {divisor})"
        else:
            amax = self.fragment(node.inputs[2], start, 1)
            code = f"quantize_by<{format.element}>({values}, {divisor}, {amax})"
        self._unpacks(local, u8, code)


def _is_in_memory(node: Node) -> bool:
    return (node.inputs[0] if node.op is Op.RESHAPE else node).op is Op.LOAD


def _walk(coordinate: Coordinate, start: int, step: int) -> Coordinate:
    if isinstance(coordinate, Local):
        return coordinate if step else Index()
    return coordinate * step + start


def _gathered(elements: Sequence[Element]) -> Formula | Listed:
    code = affine(elements)
    return Formula(code) if code else Listed(tuple(source.at(place) for source, place in elements))


def _selected(options: list[list[tuple[str, Element]]]) -> Formula | Listed:
    """Each element is its first option whose test holds, or else its last."""

    def choose(tests: list[str], codes: Sequence[str | None]) -> str:
        return "".join(
            f"{test} ? {code} : " for test, code in zip(tests, codes, strict=False)
        ) + str(codes[-1])

    tests = [[test for test, _ in own[:-1]] for own in options]
    if all(own == tests[0] for own in tests):
        codes = [affine([own[k][1] for own in options]) for k in range(len(options[0]))]
        if all(codes):
            return Formula(choose(tests[0], codes), simple=len(codes) == 1)
    return Listed(
        tuple(
            choose(own_tests, [source.at(place) for _, (source, place) in own])
            for own_tests, own in zip(tests, options, strict=True)
        )
    )
