"""Finds the reductions that one pass over their axis can make together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from mirgen.compiler.lowering.positions import even_run
from mirgen.ir.dims import Extent, Size, SpanAxis, bounded, run_time_axes, spans_in, static_size
from mirgen.ir.graph import Node, RowLaunch, reachable
from mirgen.ir.ops import REDUCING, Op
from mirgen.ir.weighting import Weighting, weighting_of

# A row's own threads loop over a span this short.
_SHORT_SPAN = 64


class PiecesAxis(SpanAxis):
    """The span over a fold's pieces, which is never split again."""


@attrs.frozen(eq=False)
class Fold:
    """Its `members` each have an element for every head, or a run of `width` for each."""

    members: tuple[Node, ...]
    weightings: dict[Node, Weighting]
    # The user's own maxima of the scores, which the fold finds anyway.
    peaks: tuple[Node, ...] = ()

    @property
    def axis(self) -> Size:
        return self.members[0].reduced_size

    @property
    def rows(self) -> tuple[Extent, ...]:
        return run_time_axes(self.members[0].shape)

    @property
    def size(self) -> int:
        return max(static_size(one.shape) for one in self.members)

    @property
    def spans(self) -> int:
        """The equal parts of a row's elements that each have bounds of their own."""
        return _spans_of(self.members[0])

    @property
    def weights(self) -> Node | None:
        return next((one.weights for one in self.weightings.values()), None)

    @property
    def scores(self) -> Node | None:
        return next((one.scores for one in self.weightings.values()), None)

    @property
    def heads(self) -> int:
        """The elements of a row that have a maximum of their own."""
        return static_size(self.scores.shape) if self.scores else self.spans

    def nodes(self, known: Sequence[Node] = ()) -> list[Node]:
        """What its kernel computes, up to the `known` ones."""
        roots = [one for member in self.members for one in member.inputs]
        cut = {one.weights for one in self.weightings.values()}
        return reachable([*roots, *filter(None, [self.scores])], {*cut, *known})


def is_long(node: Node) -> bool:
    """Whether a reduction's axis is dealt out to blocks. One within another span cannot be."""
    if node.op not in REDUCING or spans_in(node.shape):
        return False
    size = node.reduced_size
    if not isinstance(size, Extent) or isinstance(size, PiecesAxis):
        return False
    [most] = bounded((size,))
    return not isinstance(most, int) or most > _SHORT_SPAN


def first_fold(launch: RowLaunch) -> Fold | None:
    pending = [node for node in reachable(launch.roots) if is_long(node)]
    if not pending:
        return None
    siblings = [one for one in pending if _walk(one) == _walk(pending[0])]
    found = {one: own for one in siblings if isinstance(own := weighting_of(one), Weighting)}

    def is_ready(node: Node) -> bool:
        alone = Fold((node,), {node: found[node]} if node in found else {})
        return not any(one in pending for one in alone.nodes())

    ready = [*filter(is_ready, siblings)]
    weighted = [one for one in ready if one in found]
    if not weighted:
        size = static_size(ready[0].shape)
        return Fold(_compatible([one for one in ready if static_size(one.shape) == size], 0), {})
    first = found[weighted[0]]
    heads = static_size(first.scores.shape)
    weighted = [
        one
        for one in weighted
        if found[one].scores is first.scores and found[one].weights.op is first.weights.op
    ]
    peaks = [one for one in ready if one.op is Op.MAX and one.inputs[0] is first.scores]
    others = [
        one
        for one in ready
        if one not in found and one not in peaks and static_size(one.shape) == heads
    ]
    members = _compatible([*weighted, *others], heads)
    return Fold(members, {one: found[one] for one in members if one in found}, tuple(peaks))


def _compatible(nodes: Sequence[Node], heads: int) -> tuple[Node, ...]:
    """All that have an element for each head, and wider ones of one size. An einsum goes alone."""
    narrow = [one for one in nodes if static_size(one.shape) == heads]
    wide = [one for one in nodes if one not in narrow]
    if wide and wide[0].op is not Op.EINSUM:
        size = static_size(wide[0].shape)
        return (
            *narrow,
            *(one for one in wide if static_size(one.shape) == size and one.op is not Op.EINSUM),
        )
    return (*narrow, *wide[:1])


def second_passes(launch: RowLaunch, fold: Fold) -> Iterator[str]:
    """A note for each reduction that has to wait for this fold, and then read its axis again."""
    for node in reachable(launch.roots):
        if (
            is_long(node)
            and node.reduced_size == fold.axis
            and node not in fold.members + fold.peaks
        ):
            why = weighting_of(node)
            why = (
                why
                if isinstance(why, str)
                else "has another shape than the sums of the pass before"
            )
            yield f"the {node.op} at {node.location} takes another pass over its axis: it {why}"


def _spans_of(node: Node) -> int:
    return static_size(node.shape) // even_run(node.bounds[1], node) if node.bounds else 1


def _walk(node: Node) -> tuple[object, ...]:
    """Equal for reductions whose rows go through the same entries."""
    walk: tuple[object, ...] = (node.reduced_size, run_time_axes(node.shape))
    for bound in node.bounds[1:]:
        before = [node.shape[:axis] for axis, size in enumerate(bound.shape) if size != 1]
        places = tuple((len(run_time_axes(one)), static_size(one)) for one in before)
        walk += (_unshaped(bound), places)
    return walk


def _unshaped(node: Node) -> Node:
    return _unshaped(node.inputs[0]) if node.op is Op.RESHAPE else node
