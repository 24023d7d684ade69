"""How an axis is cut into pieces, and the graph that adds the pieces up again."""

from __future__ import annotations

import math

import attrs

from mirgen.compiler.folds.grouping import Fold, PiecesAxis
from mirgen.compiler.rewriting import Rewriter, Scratch
from mirgen.compiler.rows.schedule import CLUSTER_VALUES, power_of_two_in
from mirgen.ir.dims import Shape, SpanAxis, bounded, product, spans_in, static_size, term_of
from mirgen.ir.graph import Buffer, Node, RowLaunch, reachable
from mirgen.ir.ops import REDUCTIONS, Op
from mirgen.ir.types import f32, i64

_FEWEST_PIECES = 4
# The shares of the blocks that the rows fill, with one piece each, where pieces get longer.
_DOUBLING_SHARES = (1 / 16, 1, 2)
# A static axis is cut too from this length on, unless its terms are neighbours in memory.
_LONG_COLUMN = 4096
_RUN = 8


@attrs.frozen
class Cut:
    """A row's pieces follow from its own length, so that its bits do not depend on the batch."""

    # A power of two.
    shortest: int
    most: int
    # Only where a span allows it: the row counts from each of which pieces are twice as long.
    doublings: tuple[int, ...] = ()

    @classmethod
    def of(cls, fold: Fold, shortest: int, blocks: int, tiles: int) -> Cut:
        """One long row of `tiles` tiles fills about so many `blocks`."""
        [length], most = bounded((fold.axis,)), max(_FEWEST_PIECES, blocks // tiles)
        doublings: tuple[int, ...] = ()
        if isinstance(fold.axis, SpanAxis) and not fold.axis.batch_invariant:
            shortest //= 2
            doublings = tuple(math.ceil(blocks * share / tiles) for share in _DOUBLING_SHARES)
        if isinstance(length, int):
            most = min(most, math.ceil(length / shortest))
        return cls(shortest, most, doublings)


class Partials:
    """The workspace that holds each piece's results."""

    def __init__(self, fold: Fold, cut: Cut, scratch: Scratch) -> None:
        self._fold, self._cut = fold, cut
        self._axis = PiecesAxis(f"pieces#{len(scratch.buffers)}", cut.most)

        def buffer(node: Node, name: str, size: int) -> Buffer:
            return scratch.buffer(name, node.dtype if node.dtype is i64 else f32, self._shape(size))

        self.members = {
            one: buffer(one, f"{scratch.names.get(one, one.op)}.parts", static_size(one.shape))
            for one in fold.members
        }
        self.peaks = buffer(fold.scores, "peak.parts", fold.heads) if fold.scores else None

    def _shape(self, size: int, pieces: bool = True) -> Shape:
        fold = self._fold
        own = (
            fold.spans,
            self._axis if pieces else 1,
            fold.heads // fold.spans,
            size // fold.heads,
        )
        return (*fold.rows, *own)

    def merged(self, launch: RowLaunch, names: dict[Node, str]) -> RowLaunch:
        """`launch` with the fold's reductions taken over the pieces instead."""
        fold, graph, bounds = self._fold, Rewriter(names), list[Node]()

        def over_pieces(op: Op, terms: Node, node: Node) -> Node:
            if not bounds:
                count = graph.name(self._count(graph, node), "pieces")
                bounds.extend([graph.integer(0, count.shape), count])
            shape = self._shape(static_size(node.shape), pieces=False)
            total = graph.add(op, [terms, *bounds], shape, terms.dtype, len(fold.rows) + 1)
            return graph.reshape(total, node.shape)

        def rule(node: Node) -> Node | None:
            if self.peaks and node in fold.peaks:
                return over_pieces(Op.MAX, graph.load(self.peaks), node)
            if node not in self.members:
                return None
            terms = graph.load(self.members[node])
            if self.peaks and (weighting := fold.weightings.get(node)):
                heads = tuple(1 if size == fold.axis else size for size in weighting.scores.shape)
                offset = graph.broadcast(graph.copies[weighting.offset], heads)
                offset = graph.reshape(offset, self._shape(fold.heads, pieces=False))
                distance = graph.apply(Op.SUBTRACT, graph.load(self.peaks), offset)
                factor = graph.name(graph.apply(weighting.weights.op, distance), "rescale")
                terms = graph.apply(Op.MULTIPLY, terms, factor)
            return over_pieces(Op.MAX if node.op is Op.MAX else Op.SUM, terms, node)

        return graph.launch(launch, rule)

    def _count(self, graph: Rewriter, node: Node) -> Node:
        """As `pieces_of` in templates/fold/base.cu.j2 has it."""
        fold, cut = self._fold, self._cut
        shape: Shape = (*fold.rows, fold.spans, 1, 1, 1)
        if node.bounds:
            start, stop = (graph.copies[one] for one in node.bounds)
            whole = graph.broadcast(graph.apply(Op.SUBTRACT, stop, start), node.shape)
            whole = graph.reshape(whole, (*shape[:-1], static_size(node.shape) // fold.spans))
            length = graph.add(Op.VIEW, [whole], shape, i64, ((0, 1),) * len(shape))
        else:
            length = graph.add(Op.SIZE, (), shape, i64, term_of(fold.axis))
        shift = graph.integer(cut.shortest.bit_length() - 1, shape)
        rows = graph.add(Op.SIZE, (), shape, i64, product(fold.rows))
        for count in cut.doublings:
            beyond = graph.apply(Op.MAXIMUM, graph.apply(Op.SUBTRACT, rows, count - 1), 0)
            shift = graph.apply(Op.ADD, shift, graph.apply(Op.MINIMUM, beyond, 1))
        # A shift rounds down, so the negated length rounds up.
        down = graph.apply(Op.SHIFT_RIGHT, graph.apply(Op.NEGATE, length), shift)
        return graph.apply(Op.MINIMUM, graph.apply(Op.NEGATE, down), cut.most)


def with_long_axes_as_spans(launch: RowLaunch, names: dict[Node, str]) -> RowLaunch | None:
    """Static axes that no block, tile or cluster serves well are read through a span."""
    if launch.schedule.threads_per_row or not any(map(_is_too_long, reachable(launch.roots))):
        return None
    graph = Rewriter(names)

    def rule(node: Node) -> Node | None:
        if not _is_too_long(node):
            return None
        source, axis, length = graph.copies[node.inputs[0]], node.axis, int(node.reduced_size)
        is_row = static_size(node.shape[axis + 1 :]) == 1
        run = min(_RUN, power_of_two_in(length)) if is_row else 1
        before, after = node.shape[:axis], (run, *node.shape[axis + 1 :])
        span = SpanAxis(f"steps#{node.number}", length // run)
        ends = [graph.integer(one, ()) for one in (0, length // run)]
        bounds = [graph.reshape(one, (1,) * (len(node.shape) + 1)) for one in ends]
        places = graph.add(Op.SPAN, ends, (span,), i64)
        places = graph.reshape(places, (*(1,) * axis, span, *(1,) * len(after)))
        table = graph.reshape(source, (*before, length // run, *after))
        terms = graph.add(Op.TAKE, [table, places], (*before, span, *after), source.dtype, axis)
        runs = graph.add(node.op, [terms, *bounds], (*before, 1, *after), node.dtype, axis)
        total = graph.add(node.op, [runs], (*before, 1, 1, *after[1:]), node.dtype, axis + 1)
        return graph.reshape(total, node.shape)

    return graph.launch(launch, rule)


def _is_too_long(node: Node) -> bool:
    if node.op not in REDUCTIONS or not isinstance(node.reduced_size, int) or spans_in(node.shape):
        return False
    is_row = static_size(node.shape[node.axis + 1 :]) == 1
    return node.reduced_size > (CLUSTER_VALUES if is_row else _LONG_COLUMN - 1)
