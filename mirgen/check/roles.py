"""Finds what a program's parameters serve as: ids and the axes they index, or weights."""

import math
from collections.abc import Iterator, Mapping

import attrs

from mirgen.compiler.fusion import products_in
from mirgen.ir.dims import Extent, Shape, Size, SpanAxis, Term, concrete, product, spans_in
from mirgen.ir.graph import Node, Program, RowLaunch, reachable
from mirgen.ir.ops import LOOKUPS, REDUCTIONS, Op


@attrs.frozen
class Lookup:
    """A gather or a scattered store."""

    ids: Node
    table: Shape
    axis: int
    scatters: bool

    @property
    def size(self) -> Size:
        return self.table[self.axis]

    @property
    def parameters(self) -> set[str]:
        return integer_parameters(self.ids)


def integer_parameters(root: Node) -> set[str]:
    """The integer tensors and scalars that a value is made from."""
    names = set()
    seen, pending = {root}, [root]
    while pending:
        node = pending.pop()
        if node.op in (Op.LOAD, Op.SCALAR):
            names.add(node.buffer.name if node.op is Op.LOAD else node.parameter)
        sources = _carried(node)
        fresh = [one for one in sources if one.dtype.kind == "int" and one not in seen]
        seen.update(fresh)
        pending += fresh
    return names


def _carried(node: Node) -> tuple[Node, ...]:
    """The ids of an inner gather index another table, and a span's bounds are no ids at all."""
    if node.op is Op.SPAN:
        return ()
    return node.inputs[:1] if node.op in LOOKUPS | REDUCTIONS else node.inputs


def span_lengths(program: Program) -> Iterator[tuple[str, Term]]:
    """Each parameter that a span's bounds are made from, with the most that the span can hold."""
    for node in reachable(root for launch in row_launches(program) for root in launch.roots):
        if node.op is Op.SPAN and isinstance(axis := node.shape[-1], SpanAxis):
            yield from ((name, axis.most) for name in integer_parameters(node.inputs[1]))


def row_launches(program: Program) -> list[RowLaunch]:
    return [launch for launch in program.launches if isinstance(launch, RowLaunch)]


def products(program: Program) -> list[Node]:
    return products_in([root for launch in row_launches(program) for root in launch.roots])


def weight_parameter(node: Node) -> str:
    return str(node.inputs[1].buffer.name).partition(".")[0]


def _flat(shape: Shape) -> Size:
    term = product(shape)
    return term if isinstance(term, int) else Extent(term)


def lookups(program: Program) -> Iterator[Lookup]:
    for launch in row_launches(program):
        for store in launch.stores:
            if store.at is not None:
                shape, axes = store.buffer.shape, store.at_axes
                yield Lookup(store.at, (_flat(shape[:axes]), *shape[axes:]), 0, scatters=True)
        for node in reachable(launch.roots):
            for place, ids in enumerate(node.inputs[1:] if node.op in LOOKUPS else ()):
                yield Lookup(ids, node.inputs[0].shape, node.axis + place, scatters=False)


def picked_shares(program: Program, sizes: Mapping[str, int]) -> Iterator[tuple[str, float]]:
    """For each table or bank, the most of it that one call's ids or groups can pick."""
    for launch in row_launches(program):
        picks = [(one.buffer, one.at, one.buffer.shape[0]) for one in launch.stores if one.at]
        picks += [
            (load.buffer, node.inputs[1], node.inputs[0].shape[node.axis])
            for node in reachable(launch.roots)
            if node.op is Op.GATHER and not spans_in(node.shape)
            for load in reachable(node.inputs[:1])
            if load.op is Op.LOAD
        ]
        for table, ids, axis in picks:
            entries, *counts = concrete((axis, *ids.shape), sizes)
            yield table.name.partition(".")[0], min(math.prod(counts) / max(entries, 1), 1)
    for node in products(program):
        if grouping := node.product.grouping:
            shape = (node.shape[0], grouping.rows.shape[0], node.inputs[1].shape[0])
            rows, groups, matrices = concrete(shape, sizes)
            yield weight_parameter(node), min(rows, groups, matrices) / matrices
