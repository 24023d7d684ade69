"""Finds the sums that can share one pass with a maximum over the same run-time axis.

Where each term is `f * exp(s - c)`, and only `c` depends on the maximum of `s`, any part of the
axis can be summed against its own largest `s`. The parts are brought to `c` when they are added.
"""

from __future__ import annotations

import attrs
import numpy as np

from mirgen.ir.dims import Extent, Shape, run_time_axes, static_size
from mirgen.ir.graph import Node, reachable
from mirgen.ir.ops import MOVES, REDUCING, Op
from mirgen.ir.types import DType, bf16, f16, f32

# Each is linear in those of its inputs. A select is not, since it may drop a NaN.
_LINEAR = {Op.MULTIPLY: (0, 1), Op.DIVIDE: (0,), Op.NEGATE: (0,), Op.CAST: (0,)}
_REMEDY = "; mask and scale s before its maximum"


@attrs.frozen
class Weighting:
    # `exp(s - c)`, or the same with `exp2`.
    weights: Node
    # The types that a term is rounded to on its way, which a part does at its own scale.
    roundings: tuple[DType, ...]

    @property
    def scores(self) -> Node:
        return self.weights.inputs[0].inputs[0]

    @property
    def offset(self) -> Node:
        """`c`, before it is broadcast along the axis."""
        return self.weights.inputs[0].inputs[1].inputs[0]


def weighting_of(node: Node) -> Weighting | str | None:
    """None if the terms need no other reduction of their axis, and text if they must wait."""
    axis = node.reduced_size
    earlier, waiting = [], set()
    for one in reachable(node.operands) if isinstance(axis, Extent) else ():
        if one.op in REDUCING and one.reduced_size == axis:
            earlier.append(one)
            waiting.add(one)
        elif not waiting.isdisjoint(one.inputs):
            waiting.add(one)
    if not earlier:
        return None
    needed = next((one for one in earlier if one.op is not Op.MAX), earlier[0])
    cause = f"needs the {needed.op} at {needed.location}"
    if node.op is Op.MAX or needed.op is not Op.MAX:
        return f"{cause}; where that only scales its terms, scale its result instead"
    path = [node]
    while path[-1].op not in (Op.EXP, Op.EXP2):
        if (source := _linear_source(path[-1], waiting, is_first=len(path) == 1)) is None:
            return f"{cause}, and not only through a factor exp(s - max){_REMEDY}"
        path.append(source)
    difference = path[-1].inputs[0]
    # Against another maximum, the terms that count could all underflow.
    is_own = all(one.inputs[0] is difference.inputs[0] for one in earlier if difference.inputs)
    if not (is_own and _is_shifted(difference, axis, waiting)):
        return f"{cause}, and the exponent is not just s - max(s){_REMEDY}"
    if not _keeps_rows_in_order(path):
        return f"{cause}; give its result the axes of that maximum first, and in their order"
    roundings = tuple(one.dtype for one in path if one.op is Op.CAST and one.dtype is not f32)
    return Weighting(path[-1], roundings)


def _linear_source(node: Node, waiting: set[Node], is_first: bool) -> Node | None:
    """The one input that waits for the maximum, if `node` is that input times something."""
    inputs = node.operands if is_first else node.inputs
    places = [place for place, one in enumerate(inputs) if one in waiting]
    allowed = (0, 1) if is_first or node.op in MOVES else _LINEAR.get(node.op, ())
    if len(places) != 1 or places[0] not in allowed or node.dtype not in (f32, bf16, f16):
        return None
    return inputs[places[0]]


def _is_shifted(difference: Node, axis: object, waiting: set[Node]) -> bool:
    if difference.op is not Op.SUBTRACT or difference.inputs[0] in waiting:
        return False
    offset = difference.inputs[1]
    if offset.op is not Op.VIEW or axis not in offset.shape or axis in offset.inputs[0].shape:
        return False
    return all(walk in ((0, 0), (0, 1)) for walk in offset.walks)


def _keeps_rows_in_order(path: list[Node]) -> bool:
    """Whether the sum has a run of neighbouring elements for each weight, in the weights' order."""
    node, *steps, weights = path
    rows = run_time_axes(weights.shape)
    others = tuple(one for one in rows if one != node.reduced_size)
    if len(set(rows)) < len(rows) or run_time_axes(node.shape) != others:
        return False
    heads = static_size(weights.shape)
    owners = np.arange(heads).reshape(_one_row(weights.shape))
    for step in reversed(steps):
        if set(run_time_axes(step.shape)) != set(rows):
            return False
        if step.op is Op.TRANSPOSE:
            owners = owners.transpose(step.order)
        elif step.op is Op.VIEW:
            window = tuple(slice(start, None, stride or None) for start, stride in step.walks)
            shape = _one_row(step.shape)
            owners = np.broadcast_to(owners[window][tuple(map(slice, shape))], shape)
        else:
            owners = owners.reshape(_one_row(step.shape))
    if node.op is Op.EINSUM:
        letters, result = (
            node.contraction.operands[node.inputs.index(path[1])],
            node.contraction.result,
        )
        sizes = dict(zip(letters, owners.shape, strict=True))
        order = sorted(range(len(letters)), key=lambda place: result.find(letters[place]))
        owners = owners.transpose(order).reshape([sizes.get(letter, 1) for letter in result])
    owners = np.broadcast_to(owners, _one_row(node.shape))
    return not owners.size % heads and bool((np.arange(heads) == owners.reshape(heads, -1).T).all())


def _one_row(shape: Shape) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in shape]
