"""The values that a body computes with."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from mirgen.ir.dims import Extent, ShownShape, show_shape, spans_in
from mirgen.ir.formats import Format
from mirgen.ir.graph import Buffer, Node, Store
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_int
from mirgen.ir.types import DType, boolean, f32, i64
from mirgen.language import builder, elementwise, indexing

Operand: TypeAlias = "Value | float | Extent"

# What to write in place of the methods that NumPy and PyTorch have taught people.
_ADVICE = {
    name: advice
    for names, advice in {
        "astype float half bfloat16 type_as": ".to(type)",
        "flatten unflatten squeeze": ".reshape",
        "unsqueeze": "None, as in x[:, None]",
        "size ndim dim": ".shape",
        "chunk split": "slices, as in x[..., :n]",
        "T t permute swapaxes": ".transpose(*axes), or mg.matmul(x, w), which is x @ w.T",
    }.items()
    for name in names.split()
}


def node_of(operand: object) -> Node:
    return operand._node if isinstance(operand, Value) else elementwise.constant(operand)


def apply(op: Op, *operands: Operand) -> Value:
    def node(place: int, operand: Any) -> Node:
        if len(operands) == 2 and is_int(operand) and 2**63 <= operand < 2**64:
            other = operands[1 - place]
            return elementwise.unsigned_operand(
                op, int(operand), node_of(0 if is_int(other) else other)
            )
        return node_of(operand)

    return Value(elementwise.apply(op, *map(node, (0, 1), operands)))


def _binary(op: Op, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return apply(op, other, self) if swapped else apply(op, self, other)

    return method


class Value:
    """A tensor inside a spec. Floats are f32 until `.to` rounds them, and integers are i64."""

    # NumPy's scalars then leave arithmetic to us, and its functions reach `__array__`.
    __array_priority__ = 1000

    def __init__(self, node: Node) -> None:
        self._own_node = node

    @property
    def _node(self) -> Node:
        node = self._own_node
        # In a pipeline, a tensor that an earlier step changed reads as changed.
        if node.op is Op.LOAD and not builder.current().is_current(node):
            node = self._own_node = builder.load(node.buffer)
        return node

    @property
    def shape(self) -> tuple[Any, ...]:
        """An int for each static axis, and a symbol for each run-time one."""
        return ShownShape(self._own_node.shape)

    @property
    def dtype(self) -> Any:
        """The type that it would be stored in; a quantized tensor's format."""
        dtype = self._own_node.dtype
        return boolean if dtype.kind == "bool" else dtype

    @property
    def data(self) -> Value:
        """A quantized tensor's codes, as bytes."""
        raise self._not_quantized("data")

    @property
    def scales(self) -> Value:
        """A quantized tensor's scales as stored, with a row for each of its rows in any layout."""
        raise self._not_quantized("scales")

    @property
    def zeros(self) -> Value:
        """A quantized tensor's zero points or offsets, in the shape of its scales."""
        raise self._not_quantized("zeros")

    @property
    def global_scale(self) -> Value:
        """A quantized tensor's global scale: one for each matrix of a bank."""
        raise self._not_quantized("global_scale")

    def _not_quantized(self, part: str) -> Exception:
        return mistake(f"only a quantized tensor has .{part}; this is {self.dtype}")

    def to(self, dtype: DType) -> Value:
        """Rounds to `dtype`, ties to even. FP8 saturates; bf16 and f16 overflow to infinity."""
        return Value(elementwise.cast(self._node, dtype))

    def reshape(self, *shape: Any) -> Value:
        """Regroups the static axes. One size may be -1."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        return Value(indexing.regroup(self._node, tuple(sizes)))

    def transpose(self, *axes: Any) -> Value:
        """With its axes in this order, or else in reverse."""
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple | list) else axes
        return Value(indexing.transpose(self._node, tuple(order)))

    def view(self, dtype: DType, *more: Any) -> Value:
        """The same bits, read as another type of the same width."""
        return Value(elementwise.bitcast(self._node, (dtype, *more) if more else dtype))

    def store(self, value: Operand, at: Value | None = None, *, unique: bool = False) -> Value:
        """Writes to a mutable tensor, whole or at the ids `at`, and returns the rounded value.

        `unique` promises distinct ids, so that an entry can be updated in place.
        """
        node = self._node
        if node.op is not Op.LOAD or node.buffer.role != "mutable":
            raise mistake("only a whole tensor declared with mutable=True has .store")
        rounded = elementwise.cast(node_of(value), node.dtype)
        write([(node.buffer, rounded)], at, unique)
        return Value(rounded)

    def __getitem__(self, key: Any) -> Value:
        keys = key if isinstance(key, tuple) else (key,)
        nodes = tuple(one._node if isinstance(one, Value) else one for one in keys)
        return Value(indexing.subscript(self._node, nodes))

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, swapped=True)
    __sub__, __rsub__ = _binary(Op.SUBTRACT), _binary(Op.SUBTRACT, swapped=True)
    __mul__, __rmul__ = _binary(Op.MULTIPLY), _binary(Op.MULTIPLY, swapped=True)
    __truediv__, __rtruediv__ = _binary(Op.DIVIDE), _binary(Op.DIVIDE, swapped=True)
    __floordiv__, __rfloordiv__ = _binary(Op.FLOOR_DIVIDE), _binary(Op.FLOOR_DIVIDE, swapped=True)
    __mod__, __rmod__ = _binary(Op.REMAINDER), _binary(Op.REMAINDER, swapped=True)
    __and__, __rand__ = _binary(Op.AND), _binary(Op.AND, swapped=True)
    __or__, __ror__ = _binary(Op.OR), _binary(Op.OR, swapped=True)
    __xor__, __rxor__ = _binary(Op.XOR), _binary(Op.XOR, swapped=True)
    __lshift__, __rlshift__ = _binary(Op.SHIFT_LEFT), _binary(Op.SHIFT_LEFT, swapped=True)
    __rshift__, __rrshift__ = _binary(Op.SHIFT_RIGHT), _binary(Op.SHIFT_RIGHT, swapped=True)
    __lt__, __gt__ = _binary(Op.LESS), _binary(Op.LESS, swapped=True)
    __le__, __ge__ = _binary(Op.LESS_EQUAL), _binary(Op.LESS_EQUAL, swapped=True)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply(Op.EQUAL, self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return apply(Op.NOT_EQUAL, self, other)

    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return apply(Op.NEGATE, self)

    def __pos__(self) -> Value:
        return Value(self._node)

    def __abs__(self) -> Value:
        return apply(Op.ABS, self)

    def __invert__(self) -> Value:
        return apply(Op.INVERT, self)

    def __pow__(self, power: int) -> Value:
        if not is_int(power) or not 1 <= power <= 16:
            raise mistake("** takes a whole power from 1 to 16; see mg.sqrt, mg.rsqrt and mg.exp")
        base = self.to(i64) if power > 1 and self._node.truth else self
        return +self if power == 1 else base ** (power - 1) * base

    def __bool__(self) -> NoReturn:
        raise mistake(
            "a value is not known until the kernel runs, so Python cannot branch on it; "
            "use mg.where, & and |, or an mg.Choice"
        )

    def __index__(self) -> NoReturn:
        raise mistake("a value is not known until the kernel runs, so it is no Python number")

    def __iter__(self) -> NoReturn:
        raise mistake("cannot loop over a value; use a reduction such as mg.sum, or index it")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise mistake("NumPy cannot compute with a value; use mirgen's functions")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise mistake("values do not change; use mg.where or mg.concat, or .store on a tensor")

    def __matmul__(self, other: Any) -> NoReturn:
        raise mistake("values have no @; mg.matmul(x, w) is x @ w.T")

    # Hidden from type checkers, which would otherwise accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            advice = _ADVICE.get(name, "operators and functions, as in mg.sum(x)")
            raise AttributeError(f"a value has no .{name}; use {advice}")

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {show_shape(self.shape)})"


def floating(operand: Operand) -> Node:
    node = node_of(operand)
    return node if node.dtype.kind == "float" else elementwise.cast(node, f32)


def named(value: Value, name: str) -> Value:
    """Gives a value the name that generated code will use, unless the spec names it."""
    builder.current().names.setdefault(value._node, name)
    return value


def write(
    parts: list[tuple[Buffer, Node]],
    at: Value | None,
    unique: bool,
    quantized: tuple[Format, int] | None = None,
) -> None:
    """Stores to the caller's arrays."""
    trace = builder.current()
    ids = None if at is None else node_of(at)
    if type(unique) is not bool:
        raise mistake(f"unique must be True or False, not {unique!r}")
    if unique and ids is None:
        raise mistake("unique=True is a promise about ids, so it needs at=")
    for buffer, node in parts:
        if spans_in((*node.shape, *(ids.shape if ids else ()))):
            raise mistake("cannot store along a span, whose length differs by row; reduce it first")
        shape = buffer.shape
        if ids is not None:
            indexing.check_ids(ids)
            if not shape:
                raise mistake(f"{buffer.name} has no axis for ids to index")
            shape = (*ids.shape, *shape[1:])
        if any(one.buffer is buffer and None in (one.at, ids) for one in trace.stores):
            raise mistake(f"{buffer.name} is stored twice; only stores with at= can be repeated")
        whole = builder.broadcast(node, shape)
        trace.stores.append(Store(buffer, whole, ids, quantized, unique=unique))
    if not trace.fusing:
        trace.flush(trace.callers[-1])
