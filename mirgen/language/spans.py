"""Follows each span through a trace, so that a reduction knows every row's bounds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import attrs

from mirgen.ir.dims import Extent, Shape, SpanAxis, run_time_axes, spans_in, static_size
from mirgen.ir.graph import Node
from mirgen.ir.ops import REDUCTIONS, Op

# For each axis of a span's bounds, the value's axis that it has become. None for a size of 1.
Places: TypeAlias = tuple[int | None, ...]


@attrs.define
class Spans:
    # The node that made each.
    origins: dict[Extent, Node] = attrs.field(factory=dict)
    _places: dict[Node, dict[Extent, Places]] = attrs.field(factory=dict)

    def follow(self, node: Node) -> None:
        """Refuses a node that parts a span's entries from the rows whose bounds they have."""
        places: dict[Extent, Places] = {}
        if node.op is Op.SPAN and isinstance(axis := node.shape[-1], SpanAxis):
            self.origins[axis] = node
            rows = enumerate(node.shape[:-1])
            places[axis] = tuple(None if size == 1 else place for place, size in rows)
        for number, source in enumerate(node.inputs):
            for span in self._places.get(source, ()):
                if span in node.shape:
                    own = self.places(span, node, number)
                    if places.setdefault(span, own) != own:
                        raise self.error(node, span, "pairs the entries of different rows of")
        if places:
            self._places[node] = places

    def places(self, span: Extent, node: Node, number: int) -> Places:
        """Of the span in one input of `node`, as axes of `node`."""
        moved = _axes_after(node, number)
        before = self._places[node.inputs[number]][span]
        if any(place is not None and place not in moved for place in before):
            raise self.error(node, span, "slices, merges or reduces the rows of")
        return tuple(None if place is None else moved[place] for place in before)

    def knows(self, span: Extent, node: Node) -> bool:
        return span in self._places.get(node, ())

    def error(self, node: Node, span: Extent, problem: str) -> Exception:
        return node.location.error(
            f"this {problem} the span from {self.origins[span].location}, whose length differs by "
            "row; reduce the span first, with mg.sum, mg.max or mg.einsum"
        )

    def refuse_in(self, node: Node, use: str) -> None:
        for span in spans_in(node.shape):
            raise self.error(node, span, f"value is {use}, but still has")


def _axes_after(node: Node, number: int) -> Mapping[int, int]:
    """The axis of `node` for each axis of an input that passes into it whole."""
    shape = node.inputs[number].shape
    axes = range(len(shape))
    if node.op is Op.RESHAPE:
        starts = {_extent(node.shape, axis): axis for axis in range(len(node.shape))}
        return {axis: starts[own] for axis in axes if (own := _extent(shape, axis)) in starts}
    if node.op is Op.VIEW:
        return {a: a for a in axes if node.walks[a] == (0, 1) and node.shape[a] == shape[a]}
    if node.op is Op.TRANSPOSE:
        return {source: axis for axis, source in enumerate(node.order)}
    if node.op is Op.GATHER and number:
        return {axis: node.axis + axis for axis in axes}
    if node.op in (Op.GATHER, Op.TAKE) and not number:
        after, grown = node.axis + len(node.inputs) - 1, len(node.shape) - len(shape)
        return {a: a + grown * (a >= after) for a in axes if not node.axis <= a < after}
    if node.op is Op.EINSUM and number < 2:
        letters, result = node.contraction.operands[number], node.contraction.result
        return {axis: result.index(letters[axis]) for axis in axes if letters[axis] in result}
    changed = node.axis if node.op in REDUCTIONS | {Op.CONCAT} else None
    return {axis: axis for axis in axes if axis != changed}


def _extent(shape: Shape, axis: int) -> tuple[object, ...]:
    """What stays the same of an axis that a reshape leaves whole."""
    return len(run_time_axes(shape[:axis])), static_size(shape[:axis]), shape[axis]
