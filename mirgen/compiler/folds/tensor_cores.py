"""The layout of a fold whose einsums run on tensor cores.

As in attention, a small operand has a row for each head, and a large one for each entry of the
axis. Neighbouring heads that meet the same large rows form a group, and read them once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import attrs

from mirgen.compiler.callbacks import Callback, Callbacks, UnfitError
from mirgen.compiler.cuda.text import stored_type
from mirgen.compiler.folds.grouping import Fold
from mirgen.compiler.folds.layout import THREADS, Layout
from mirgen.compiler.folds.terms import Terms
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.positions import Coordinate, Position
from mirgen.compiler.rows.schedule import power_of_two_in
from mirgen.ir.dims import static_size
from mirgen.ir.graph import Node, reachable
from mirgen.ir.ops import LOOKUPS, MOVES, Op
from mirgen.ir.requests import WARP
from mirgen.ir.types import DType, bf16, e4m3, f16, f32, i8, u8

# Of one instruction: the heads on its narrow side, and the entries that it sums.
_HEADS, _ENTRIES = 8, 16
# The sums that the lanes of a warp hold for each of 8 heads.
_MOST_COLUMNS = 256
# The registers that a thread needs besides its operands and sums.
_OTHER_WORDS = 40
_MOST_REGISTERS = 255
# By that count, the registers up to which so many blocks fit in a multiprocessor.
_ROOM_FOR_BLOCKS = {4: 136, 3: 168}
# bf16 holds a third of an f32's digits.
_PARTS_OF_F32 = 3
_SHORTEST_PIECE = 256


@attrs.frozen
class _Product:
    """An einsum, with `run` values of a large row's last axis in each load."""

    node: Node
    small: int
    length: int
    group: int
    run: int
    type: DType
    parts: int

    def operand(self, place: int) -> Node:
        return _narrowest(self.node.operands[place])

    @property
    def large(self) -> Node:
        return self.operand(1 - self.small)

    def words(self, values: int) -> int:
        """For a thread's share of so many values in each of 16 rows."""
        return _ENTRIES * values * self.large.dtype.bits // (32 * WARP)


def einsums_of(fold: Fold) -> list[Node]:
    """Those that make a value for each entry, and those that sum over the entries."""
    inner = [one for one in fold.nodes() if one.op is Op.EINSUM and fold.axis in one.shape]
    outermost = [one for one in fold.nodes(inner) if one in inner]
    return [*outermost, *(one for one in fold.members if one.op is Op.EINSUM)]


def tensor_core_layout(kernel: Callbacks, fold: Fold) -> Layout:
    keyed = [_of_keys(one, fold) for one in einsums_of(fold) if one not in fold.members]
    summed = [_of_values(one, fold) for one in einsums_of(fold) if one in fold.members]
    width = summed[0].length if summed else 1
    heads = fold.size // width
    plain = [one for one in fold.members if one.op is not Op.EINSUM]
    narrow = [*plain, *(one.node for one in keyed), *filter(None, [fold.scores])]
    if (
        len(summed) > 1
        or heads % fold.spans
        or any(static_size(one.shape) != heads for one in narrow)
    ):
        raise UnfitError("its sums and products do not have the same heads")
    group = math.gcd(heads // fold.spans, *(one.group for one in (*keyed, *summed)))
    columns = next(
        one
        for one in range(min(width, _MOST_COLUMNS), 0, -1)
        if not width % one and (not one % _ENTRIES or one == 1)
    )
    summed = [attrs.evolve(one, run=min(one.run, power_of_two_in(columns // 8))) for one in summed]
    held = columns // 4 + sum(one.length // 8 * one.parts for one in keyed)
    halves = 2 if group > _HEADS and held <= 64 else 1
    loaded = sum(one.words(one.length) for one in keyed) + sum(one.words(columns) for one in summed)
    # Rows that have to be converted keep a warp busy enough, and more warps serve them better.
    is_plain = all(one.large.dtype.bits == 16 for one in (*keyed, *summed))
    needed = {
        steps: halves * (held + 16 * steps) + steps * loaded + _OTHER_WORDS for steps in (1, 2)
    }
    steps = 2 if is_plain and needed[2] <= _MOST_REGISTERS else 1
    registers = needed[steps]

    terms = Terms(kernel, fold, [one.node for one in keyed])

    def at_head(node: Node, is_member: bool) -> list[str]:
        callback, j = terms.callback()
        head = Index.of(callback.parameter("head", size=heads))
        if is_member:
            return terms.of_member(callback, node, j, head, 1)
        return terms.at_head(callback, node, j, head)

    def facts(product: _Product, width: int) -> dict[str, Any]:
        own = {name: getattr(product, name) for name in ("length", "run", "type", "parts")}
        lines, in_memory = _large_operand(terms, product, heads, width)
        if product in keyed:
            callback, position = _place(terms, product, product.small, heads, width)
            query = terms.copy_of(product.operand(product.small))
            small = callback.returning(query, position, product.run, f32)
        else:
            small = at_head(product.node.operands[product.small], False)
        stored = stored_type(product.large.dtype)
        return own | {"small": small, "large": lines, "in_memory": in_memory, "stored": stored}

    context = {
        "group": group,
        "halves": halves,
        "columns": columns,
        "steps": steps,
        "loads_early": registers <= _MOST_REGISTERS,
        "bounds": terms.bounds(),
        "keyed": [facts(one, 1) for one in keyed],
        "summed": facts(summed[0], width) if summed else None,
    }
    return Layout(
        "fold/tensor_cores.cu.j2",
        tiles=heads
        // fold.spans
        // group
        * math.ceil(group / (_HEADS * halves))
        * (width // columns),
        heads=heads,
        turn=THREADS // WARP * _ENTRIES * steps,
        shortest_piece=_SHORTEST_PIECE,
        enough_blocks=256,
        blocks_per_sm=next((one for one in (4, 3) if registers <= _ROOM_FOR_BLOCKS[one]), 2),
        reason=f"tensor cores take {min(group, _HEADS * halves)} heads at a time",
        score=at_head(fold.scores, False) if fold.scores else None,
        terms={one: at_head(one, True) for one in plain},
        context=context,
    )


def _large_operand(
    terms: Terms, product: _Product, heads: int, width: int
) -> tuple[list[str], bool]:
    """Returns a run of a large row; or its address, and then true, if it lies whole in memory."""
    callback, position = _place(terms, product, 1 - product.small, heads, width)
    operand = terms.copy_of(product.large)
    run = callback.lowered(operand, position, product.run, operand.dtype)
    load = callback.locals.original(run)
    if access := callback.lowering.loads.get(load):
        *outer, last = access.position.coordinates(access.buffer.shape)
        number = callback.parameters["run"]
        assert isinstance(last, Index)
        if str(number) not in "".join(map(str, [*outer, last + Index.of(number) * -product.run])):
            found = f"or_zeros<{product.length}>({load.guard or 'true'}, {load.address})"
            return callback.lines(f"return {found};"), True
    return callback.lines(f"return {run};"), False


def _place(
    terms: Terms, product: _Product, place: int, heads: int, width: int
) -> tuple[Callback, Position]:
    """Of a run of an operand's last axis, for one head and entry."""
    callback, j = terms.callback()
    node, contraction = product.node, product.node.contraction
    head = Index.of(callback.parameter("head", size=heads))
    column = Index.of(callback.parameter("run", size=product.length // product.run)) * product.run
    summed: Coordinate
    if isinstance(node.reduced_size, int):
        result, summed = terms.position(callback, node, j, head), column
    else:
        result, summed = Position(callback.rows, head * width + column), j
    places = dict(zip(contraction.result, result.coordinates(node.shape), strict=True))
    coordinates = [places.get(letter, summed) for letter in contraction.operands[place]]
    return callback, Position.of(coordinates, node.operands[place].shape)


def _of_keys(node: Node, fold: Fold) -> _Product:
    varies = [fold.axis in one.shape for one in node.operands]
    if all(varies) or not isinstance(length := node.reduced_size, int) or length % 8:
        raise UnfitError("it must sum a multiple of 8 values, of which one operand has no span")
    small, summed = varies.index(False), node.contraction.summed
    if any(_static_letters(node, place)[-1] != summed for place in (0, 1)):
        raise UnfitError("the axis that it sums is not the last of both operands")
    return _typed(node, small, length, _group(node, _static_letters(node), small), lanes=4)


def _of_values(node: Node, fold: Fold) -> _Product:
    weights = {one.weights for one in fold.weightings.values()}
    weighted = [not weights.isdisjoint(reachable([one])) for one in node.operands]
    result = _static_letters(node)
    ends_alone = [bool(result) and result[-1] not in one for one in node.contraction.operands]
    small = (weighted if any(weighted) else [*ends_alone, True]).index(True) % 2
    own, large = _static_letters(node, small), _static_letters(node, 1 - small)
    columns = result.removeprefix(own)
    length = static_size(node.shape) // static_size(node.operands[small].shape)
    if not result.startswith(own) or not large.endswith(columns) or length % _ENTRIES:
        raise UnfitError("its result must end in a multiple of 16 values from one operand alone")
    return _typed(node, small, length, _group(node, own, small), lanes=8)


def _static_letters(node: Node, place: int | None = None) -> str:
    """Of an operand or of the result, without axes of size 1."""
    letters = node.contraction.result if place is None else node.contraction.operands[place]
    sizes = (node if place is None else node.operands[place]).shape
    return "".join(
        one for one, n in zip(letters, sizes, strict=True) if isinstance(n, int) and n > 1
    )


def _group(node: Node, letters: Sequence[str], small: int) -> int:
    """The size of the last of `letters` that the large operand lacks."""
    sizes, size = dict(zip(node.contraction.result, node.shape, strict=True)), 1
    for letter in reversed(letters):
        if letter in node.contraction.operands[1 - small]:
            break
        size *= int(sizes[letter])
    return size


def _typed(node: Node, small: int, length: int, group: int, lanes: int) -> _Product:
    own, large = (_narrowest(node.operands[place]) for place in (small, 1 - small))
    type = f16 if large.dtype is f16 or (own.dtype is f16 and large.dtype.bits == 8) else bf16
    is_exact = own.dtype is type or own.dtype.bits == 8
    if large.dtype.bits > 16 or not (is_exact or type is bf16):
        wanted = "f16 on both sides" if type is f16 else "16 bits or fewer along the span"
        raise UnfitError(f"it has {own.dtype} and {large.dtype}, and they need {wanted}")
    source = large
    while source.op in MOVES | LOOKUPS:
        source = source.inputs[0]
    widest = 8 if source.op is Op.LOAD and source.dtype.bits == 16 else 16
    run = min(widest, power_of_two_in(length // lanes))
    return _Product(node, small, length, group, run, type, 1 if is_exact else _PARTS_OF_F32)


def _narrowest(node: Node) -> Node:
    """Before any conversion that changes no value."""
    while (
        node.op is Op.CAST
        and (
            node.inputs[0].dtype in (e4m3, i8, u8)
            or (node.dtype is f32 and node.inputs[0].dtype.bits == 16)
        )
        and node.dtype in (bf16, f16, f32)
    ):
        node = node.inputs[0]
    return node
