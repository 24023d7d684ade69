"""The functions that a body may call."""

import builtins
from collections.abc import Sequence
from typing import Any, overload

from mirgen.ir.dims import Extent, Size, least, resolve, show_shape
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_int
from mirgen.ir.types import f32, i64
from mirgen.language import builder, elementwise
from mirgen.language.values import Operand, Value, apply, floating, node_of


def _reduce(op: Op, x: Operand, axis: int) -> Value:
    given = node_of(x)
    dtype = f32 if given.dtype.kind == "float" else i64
    node = elementwise.widen(given, dtype)
    axis = builder.static_axis(node.shape, axis, "reduce")
    shape = builder.replace_axis(node.shape, axis, 1)
    return Value(elementwise.keep_bool(builder.add(op, [node], shape, dtype, axis), [given]))


def sum(x: Value, axis: int = -1) -> Value:
    """The sum over a static axis, which is kept with size 1."""
    return _reduce(Op.SUM, x, axis)


def max(x: Value, axis: int = -1) -> Value:
    """The maximum over a static axis, which is kept with size 1. It passes NaN on."""
    if isinstance(axis, Value | float):
        raise mistake("mg.max reduces an axis; the larger of two values is mg.maximum")
    return _reduce(Op.MAX, x, axis)


def mean(x: Value, axis: int = -1) -> Value:
    """The mean over a static axis, which is kept with size 1."""
    x = Value(floating(x))
    return apply(Op.DIVIDE, sum(x, axis), x.shape[axis])


def concat(values: Sequence[Value], axis: int = -1) -> Value:
    """Joins values along a static axis. Their other axes must agree."""
    given = [node_of(value) for value in _listed(values)]
    nodes, dtype = elementwise.unify(given)
    shapes = [node.shape for node in nodes]
    place = builtins.max(builder.static_axis(shape, axis, "concat") for shape in shapes)
    if len({(len(shape), builder.replace_axis(shape, axis, 1)) for shape in shapes}) > 1:
        raise mistake(f"cannot concat shapes {' and '.join(map(show_shape, shapes))}")
    length = builtins.sum(int(shape[place]) for shape in shapes)
    shape = builder.replace_axis(shapes[0], place, length)
    return Value(elementwise.keep_bool(builder.add(Op.CONCAT, nodes, shape, dtype, place), given))


def stack(values: Sequence[Value], axis: int = -1) -> Value:
    """Joins values of one shape along a new axis."""
    nodes = [node_of(value) for value in _listed(values)]
    shape = nodes[0].shape
    if any(node.shape != shape for node in nodes):
        raise mistake(f"cannot stack shapes {' and '.join(show_shape(n.shape) for n in nodes)}")
    place = builder.static_axis((1,) * (len(shape) + 1), axis, "stack")
    grown = (*shape[:place], 1, *shape[place:])
    return concat([Value(builder.reshape(node, grown)) for node in nodes], place)


def _listed(values: Any) -> Sequence[Any]:
    if not isinstance(values, list | tuple) or not values:
        raise mistake("expected a list of values, as in mg.concat([a, b])")
    return values


def arange(size: Size) -> Value:
    """The integers from 0 to `size - 1`. The size may be a run-time dim."""
    size = resolve(size)
    if not isinstance(size, Extent) and not (is_int(size) and size > 0):
        raise mistake(f"arange takes a dim or a positive int, not {size!r}")
    return Value(
        builder.add(Op.IOTA, (), (size if isinstance(size, int | Extent) else int(size),), i64)
    )


def where(condition: Operand, yes: Operand, no: Operand) -> Value:
    """`yes` where `condition` holds, and `no` elsewhere."""
    return Value(elementwise.where(node_of(condition), node_of(yes), node_of(no)))


@overload
def minimum(a: Extent, b: Size) -> Extent: ...  # type: ignore[overload-overlap]
@overload
def minimum(a: Operand, b: Operand) -> Value: ...
def minimum(a: Operand, b: Operand) -> Any:
    """The smaller of two values, or of a dim and a size. It passes NaN on."""
    if isinstance(a, Extent) and isinstance(b, int | Extent):
        return least(a, b)
    return apply(Op.MINIMUM, a, b)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of two values. It passes NaN on."""
    return apply(Op.MAXIMUM, a, b)


def clip(x: Operand, low: "Operand | None", high: "Operand | None") -> Value:
    """`x` held between `low` and `high`, either of which may be None. It passes NaN on."""
    raised = Value(node_of(x)) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def abs(x: Operand) -> Value:
    """The magnitude."""
    return apply(Op.ABS, x)


def exp(x: Operand) -> Value:
    """e to the power x."""
    return apply(Op.EXP, x)


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return apply(Op.LOG, x)


def sqrt(x: Operand) -> Value:
    """The square root, correctly rounded."""
    return apply(Op.SQRT, x)


def rsqrt(x: Operand) -> Value:
    """1 / sqrt(x)."""
    return apply(Op.RSQRT, x)


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent."""
    return apply(Op.TANH, x)


def sigmoid(x: Operand) -> Value:
    """1 / (1 + exp(-x))."""
    return apply(Op.SIGMOID, x)


def silu(x: Operand) -> Value:
    """x * sigmoid(x)."""
    return apply(Op.SILU, x)


def gelu_erf(x: Operand) -> Value:
    """0.5 * x * (1 + erf(x / sqrt(2)))."""
    return apply(Op.GELU_ERF, x)


def gelu_tanh(x: Operand) -> Value:
    """0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * x**3)))."""
    return apply(Op.GELU_TANH, x)


def require_at_most(size: Size, limit: Size, problem: str) -> None:
    """Refuses, with the message `problem`, a call in which one size exceeds another."""
    builder.current().require(resolve(limit) - resolve(size), problem)
