"""The functions that a body may call."""

from collections.abc import Sequence
from typing import Any, overload

from mirgen.ir.dims import Extent, Size, least, refuse_spans, resolve, show_shape
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_int
from mirgen.ir.types import i64
from mirgen.language import builder, elementwise, indexing
from mirgen.language.values import Operand, Value, apply, node_of

_GOLDEN = 0x9E3779B97F4A7C15


def concat(values: Sequence[Value], axis: int = -1) -> Value:
    """Joins values along a static axis. Their other axes must agree."""
    given = [node_of(value) for value in _listed(values)]
    nodes, dtype = elementwise.unify(given)
    shapes = [node.shape for node in nodes]
    place = max(builder.static_axis(shape, axis, "concat") for shape in shapes)
    if len({(len(shape), builder.replace_axis(shape, axis, 1)) for shape in shapes}) > 1:
        raise mistake(f"cannot concat shapes {' and '.join(map(show_shape, shapes))}")
    length = sum(int(shape[place]) for shape in shapes)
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
    refuse_spans(size)
    if not isinstance(size, Extent) and not (is_int(size) and size > 0):
        raise mistake(f"arange takes a dim or a positive int, not {size!r}")
    return Value(
        builder.add(Op.IOTA, (), (size if isinstance(size, int | Extent) else int(size),), i64)
    )


def take_along(x: Value, ids: Value, axis: int = -1) -> Value:
    """NumPy's `take_along_axis`. An id out of range reads as zero."""
    return Value(indexing.take_along(node_of(x), node_of(ids), axis))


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


def exp2(x: Operand) -> Value:
    """2 to the power x."""
    return apply(Op.EXP2, x)


def log1p(x: Operand) -> Value:
    """log(1 + x), which stays accurate near 0."""
    return apply(Op.LOG1P, x)


def sin(x: Operand) -> Value:
    """The sine of any number of radians."""
    return apply(Op.SIN, x)


def cos(x: Operand) -> Value:
    """The cosine of any number of radians."""
    return apply(Op.COS, x)


def _to_whole(op: Op, x: Operand) -> Value:
    node = node_of(x)
    return apply(op, x) if node.dtype.kind == "float" else Value(node)


def round(x: Operand) -> Value:
    """The nearest whole number, ties to even. A float stays a float."""
    return _to_whole(Op.ROUND, x)


def floor(x: Operand) -> Value:
    """The largest whole number that is not above x. A float stays a float."""
    return _to_whole(Op.FLOOR, x)


def ceil(x: Operand) -> Value:
    """The least whole number that is not below x. A float stays a float."""
    return _to_whole(Op.CEIL, x)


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


def uniform(seed: Operand, counter: Operand) -> Value:
    """A float in (0, 1) that depends only on two integers. Small ones keep their precision."""
    if any(node_of(one).dtype.kind == "float" for one in (seed, counter) if not is_int(one)):
        raise mistake("uniform takes two integers; convert with .to(mg.i64)")
    bits = _mixed(_mixed(apply(Op.ADD, seed, _GOLDEN)) + apply(Op.MULTIPLY, counter, _GOLDEN))
    return apply(Op.MINIMUM, (_shifted(bits, 1) | 1) * 2.0**-63, 1 - 2.0**-24)


def _mixed(bits: Value) -> Value:
    """SplitMix64's finalizer."""
    bits = (bits ^ _shifted(bits, 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ _shifted(bits, 27)) * 0x94D049BB133111EB
    return bits ^ _shifted(bits, 31)


def _shifted(bits: Value, count: int) -> Value:
    return (bits >> count) & ((1 << 64 - count) - 1)


def require_at_most(size: Size, limit: Size, problem: str) -> None:
    """Refuses, with the message `problem`, a call in which one size exceeds another."""
    builder.current().require(resolve(limit) - resolve(size), problem)
