"""Spans, and the functions that reduce or scan an axis."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import attrs

from mirgen.ir.dims import UNLIMITED, Extent, Shape, Size, SpanAxis, refuse_spans, resolve, term_of
from mirgen.ir.graph import Node
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_int
from mirgen.ir.types import DType, f32, i32, i64
from mirgen.language import builder, elementwise
from mirgen.language import functions as fn
from mirgen.language.values import Operand, Value, apply, floating, named, node_of

MAX_TOP_K = 256
# Up to these sizes a scan is written out in the graph, and so needs no launch of its own.
_CHAINED_MAXIMA, _CHAINED_LENGTH, _MASKED_SUMS = 16, 1024, 32
_LOWEST = -(2**63)
_PLACES = 2**32 - 1


def span(
    stop: Operand, *, start: Operand = 0, at_most: Size, batch_invariant: bool = True
) -> Value:
    """The integers from `start` up to `stop`, along a new last axis whose length differs by row.

    Both are clipped to `0..at_most`. The axis must be reduced away. Without `batch_invariant`, the
    order of a row's sums may depend on the number of rows, which is faster.
    """
    most = resolve(at_most)
    refuse_spans(most)
    if not isinstance(most, Extent) and not (is_int(most) and most >= 0):
        raise mistake(f"at_most must be a dim or an int that is not negative, not {at_most!r}")
    if any(node_of(bound).dtype.kind == "float" for bound in (start, stop)):
        raise mistake("the bounds of a span are integers; convert with .to(mg.i64)")
    state = builder.current()
    most = most if isinstance(most, Extent) else int(most)
    state.require(UNLIMITED - most, f"at_most must be at most {UNLIMITED}")
    first = Value(node_of(start)).to(i64)
    if not (is_int(start) and start == 0):
        first = named(fn.clip(first, 0, most), "start")
    end = named(fn.maximum(fn.minimum(Value(node_of(stop)).to(i64), most), first), "stop")._node
    if type(batch_invariant) is not bool:
        raise mistake(f"batch_invariant must be True or False, not {batch_invariant!r}")
    axis = SpanAxis(f"span#{len(state.spans.origins) + 1}", term_of(most), batch_invariant)
    bounds = [builder.broadcast(first._node, end.shape), end]
    return Value(builder.add(Op.SPAN, bounds, (*end.shape, axis), i64, batch_invariant))


def reduction(op: Op, operands: Sequence[Node], shape: Shape, dtype: DType, detail: Any) -> Node:
    """The node, with the bounds of the span that it reduces."""
    state = builder.current()
    bare = builder.add(op, operands, shape, dtype, detail)
    size = bare.reduced_size
    if not isinstance(size, SpanAxis):
        if isinstance(size, Extent):
            state.require(UNLIMITED - size, f"{size} must be at most {UNLIMITED}")
        return bare
    known = [place for place, one in enumerate(operands) if state.spans.knows(size, one)]
    places = {state.spans.places(size, bare, place) for place in known}
    if len(places) != 1:
        raise state.spans.error(bare, size, "pairs the entries of different rows of")
    own = places.pop()
    bounds = [builder.lined_up(one, own, len(shape)) for one in state.spans.origins[size].inputs]
    return builder.add(op, [*operands, *bounds], shape, dtype, detail)


def _reduce(op: Op, x: Operand, axis: int) -> Value:
    given = node_of(x)
    dtype = f32 if given.dtype.kind == "float" else i64
    node = elementwise.widen(given, dtype)
    axis = builder.any_axis(node.shape, axis, "reduce")
    result = reduction(op, [node], builder.replace_axis(node.shape, axis, 1), dtype, axis)
    if result.truth and isinstance(node.shape[axis], Extent):
        # None of no truth values is true.
        result = elementwise.apply(Op.MAXIMUM, result, elementwise.constant(False))
    return Value(elementwise.keep_bool(result, [given]))


def sum(x: Value, axis: int = -1) -> Value:
    """The sum over an axis, which is kept with size 1."""
    return _reduce(Op.SUM, x, axis)


def max(x: Value, axis: int = -1) -> Value:
    """The maximum over an axis, which is kept with size 1. It passes NaN on."""
    if isinstance(axis, Value | float):
        raise mistake("mg.max reduces an axis; the larger of two values is mg.maximum")
    return _reduce(Op.MAX, x, axis)


def min(x: Value, axis: int = -1) -> Value:
    """The minimum over an axis, which is kept with size 1. It passes NaN on."""
    if isinstance(axis, Value | float):
        raise mistake("mg.min reduces an axis; the smaller of two values is mg.minimum")
    node = node_of(x)
    if node.dtype.kind == "float":
        return -max(-Value(node), axis)
    return ~max(~(Value(node) if node.truth == "truth" else Value(node).to(i64)), axis)


def mean(x: Value, axis: int = -1) -> Value:
    """The mean over an axis, which is kept with size 1."""
    total = sum(Value(floating(x)), axis)
    if bounds := total._node.bounds:
        return total / (Value(bounds[1]) - Value(bounds[0]))
    return apply(Op.DIVIDE, total, total._node.reduced_size)


def argmax(x: Value, axis: int = -1) -> Value:
    """The index of the largest, or -1 over nothing. The lowest wins a tie, and NaN ranks last."""
    x = Value(node_of(x))
    axis = builder.any_axis(x.shape, axis, "reduce")
    places = _places(x._node, axis)
    if x._node.dtype is i64:
        first = min(fn.where(x == max(x, axis), places, _PLACES), axis)
        return fn.where(first < _PLACES, first, -1)
    best = max(_ranked(x, places), axis)
    return fn.where(best == _LOWEST, -1, ~best & _PLACES)


def _places(node: Node, axis: int) -> Value:
    """The index along one axis of `node`, which for a span is its own value."""
    size, rank, spans = node.shape[axis], len(node.shape), builder.current().spans
    if not isinstance(size, SpanAxis):
        return Value(builder.lined_up(fn.arange(size)._node, [axis], rank))
    same = attrs.evolve(node, op=Op.CAST, inputs=(node,))
    return Value(builder.lined_up(spans.origins[size], [*spans.places(size, same, 0), axis], rank))


def _ranked(x: Value, places: Value) -> Value:
    """Distinct integers in the order of x, with the complement of each place as their low half."""
    if x._node.dtype.kind == "float":
        # Adding 0 makes -0 equal to +0.
        bits = (x + 0.0).view(i32)
        order = fn.where(x == x, bits ^ ((bits >> 31) & (2**31 - 1)), -(2**31))
    else:
        is_unsigned = x._node.dtype.kind == "int" and x._node.dtype.lowest == 0
        order = x.to(i64) - 2**31 if is_unsigned else x.to(i64)
    return named((order << 32) | (_PLACES - places), "rank")


def top_k(x: Value, k: int) -> tuple[Value, Value]:
    """The `k` largest along a static last axis and their indices, best first, as `argmax` ranks."""
    x = Value(node_of(x))
    length = int(x.shape[builder.static_axis(x.shape, -1, "take the top k")])
    count = resolve(k)
    if not is_int(count) or not 1 <= count <= builtins.min(length, MAX_TOP_K):
        raise mistake(
            f"k must be an int from 1 to {builtins.min(length, MAX_TOP_K)}, known at compile "
            f"time, not {k!r}"
        )
    if count <= _CHAINED_MAXIMA and length <= _CHAINED_LENGTH and x._node.dtype is not i64:
        ranks = _ranked(x, fn.arange(length))
        best = [max(ranks)]
        while len(best) < count:
            best.append(max(fn.where(ranks < best[-1], ranks, _LOWEST)))
        ids = ~fn.concat(best) & _PLACES
    else:
        numbers = x._node if x._node.dtype.kind == "float" else elementwise.widen(x._node, i64)
        ids = _scan(Op.TOP_K, numbers, int(count), i64)
    return fn.take_along(x, ids), ids


def cumsum(x: Value) -> Value:
    """The running sums along a static last axis."""
    node = node_of(x)
    length = int(node.shape[builder.static_axis(node.shape, -1, "take running sums")])
    if length <= _MASKED_SUMS:
        places = fn.arange(length)
        return sum(fn.where(places <= places[:, None], Value(node)[..., None, :], 0))[..., 0]
    dtype = f32 if node.dtype.kind == "float" else i64
    return _scan(Op.CUMSUM, elementwise.widen(node, dtype), length, dtype)


def _scan(op: Op, node: Node, length: int, dtype: DType) -> Value:
    builder.current().spans.refuse_in(node, f"too long for mg.{op} to take in registers")
    return Value(builder.add(op, [node], builder.replace_axis(node.shape, -1, length), dtype))
