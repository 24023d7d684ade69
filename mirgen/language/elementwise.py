"""The typing rules of elementwise operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirgen.ir.dims import Extent, resolve, term_of
from mirgen.ir.graph import Node, Truth
from mirgen.ir.locations import mistake
from mirgen.ir.parameters import is_int, is_number
from mirgen.ir.types import TENSOR_TYPES, DType, boolean, comparison, f32, i64
from mirgen.language import builder

_COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
_BITWISE = frozenset({"and", "or", "xor", "invert"})
_INTEGER = frozenset({"floor_divide", "remainder", "shift_left", "shift_right"})
_EITHER = frozenset({"add", "subtract", "multiply", "negate", "abs", "minimum", "maximum"})
# Their low 64 bits are the same whether an operand is signed or not.
_WRAPPING = frozenset({"add", "subtract", "multiply", "and", "or", "xor"})


def constant(value: Any) -> Node:
    if isinstance(value, Extent):
        value = resolve(value)
    if isinstance(value, Extent):
        return builder.add("size", (), (), i64, term_of(value))
    if isinstance(value, bool | np.bool_):
        return builder.add("constant", (), (), comparison, bool(value))
    if is_int(value):
        if not -(2**63) <= value < 2**63:
            raise mistake(
                f"{value} does not fit in i64; up to 2^64, only + - * & | ^ and floats take it"
            )
        return builder.add("constant", (), (), i64, int(value))
    if is_number(value):
        with np.errstate(over="ignore"):
            return builder.add("constant", (), (), f32, float(np.float32(value)))
    if builder.active.get() is None:
        raise mistake("this function is for the body of an operator; mirgen.ops takes arrays")
    advice = "; pass it as an mg.Tensor" if isinstance(value, np.ndarray | list) else ""
    raise mistake(f"expected a value or a number, not {type(value).__name__}{advice}")


def unsigned_operand(op: str, number: int, other: Node) -> Node:
    """An int from 2^63 to 2^64, such as a hash's multiplier, where its sign cannot matter."""
    if other.dtype.kind == "float":
        return constant(float(number))
    return constant(number - 2**64 if op in _WRAPPING else number)


def cast(node: Node, dtype: Any, truth: Truth = None) -> Node:
    """Truth values become plain numbers, unless `truth` carries them over."""
    if dtype not in TENSOR_TYPES:
        raise mistake(
            f"cannot convert to {dtype!r}: .to takes a type such as mg.bf16; "
            "for a format, use mg.quantize"
        )
    if node.dtype is dtype and (node.truth == truth or dtype is boolean):
        return node
    if node.dtype is dtype and node.op == "load":
        return builder.add("load", (), node.shape, dtype, node.detail, truth)
    if node.op == "constant" and _holds(dtype, node.detail):
        value = float(node.detail) if dtype.kind == "float" else int(node.detail)
        return builder.add("constant", (), node.shape, dtype, value, truth)
    return builder.add("cast", [node], node.shape, dtype, None, truth)


def _holds(dtype: DType, number: float) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.array(number).astype(dtype.numpy).item() == number)


def widen(node: Node, dtype: DType) -> Node:
    if node.dtype.kind == dtype.kind:
        return node
    return cast(node, dtype, node.truth if dtype.kind == "int" else None)


def keep_bool(result: Node, operands: Sequence[Node]) -> Node:
    """A truth value that an `mg.bool` went into is one too."""
    is_bool = result.truth == "truth" and any(node.dtype is boolean for node in operands)
    return cast(result, boolean) if is_bool else result


def unify(nodes: Sequence[Node]) -> tuple[list[Node], DType]:
    """The nodes as one kind of number, and the narrowest type known to hold them all."""
    kinds = {node.dtype.kind for node in nodes}
    wide = f32 if "float" in kinds else i64 if "int" in kinds else comparison
    own = {node.dtype for node in nodes if node.op != "constant"} or {node.dtype for node in nodes}
    dtype = own.pop() if len(own) == 1 else wide
    if dtype.kind != wide.kind or not all(
        _holds(dtype, node.detail) for node in nodes if node.op == "constant"
    ):
        dtype = wide
    return [widen(node, wide) for node in nodes], dtype


def combine(op: str, nodes: Sequence[Node], dtype: DType, detail: Any = None) -> Node:
    """An elementwise node over inputs that already have the right kinds."""
    verb = "compare" if op in _COMPARISONS else op.replace("_", " ")
    if op in _BITWISE | {"where", "minimum", "maximum", "remainder"}:
        verb = "combine"
    shape = builder.common_shape([node.shape for node in nodes], verb)
    return builder.add(op, [builder.broadcast(node, shape) for node in nodes], shape, dtype, detail)


def apply(op: str, *nodes: Node) -> Node:
    kinds = {node.dtype.kind for node in nodes}
    if op in _BITWISE | _INTEGER and "float" in kinds:
        raise mistake("//, %, shifts and bitwise operators take integers; convert with .to(mg.i64)")
    if op in _BITWISE and kinds == {"bool"}:
        return keep_bool(combine(op, nodes, comparison), nodes)
    if op == "invert" and nodes[0].truth == "count":
        raise mistake(
            "+ counts truth values, so ~ of their sum is ambiguous; "
            "join them with |, or convert the sum with .to(mg.i64)"
        )
    if op == "invert" and nodes[0].truth:
        return apply("xor", nodes[0], constant(True))
    exact = "float" not in kinds and op in _COMPARISONS | _BITWISE | _INTEGER | _EITHER
    wide = i64 if exact else f32
    dtype = comparison if op in _COMPARISONS else wide
    return keep_bool(combine(op, [widen(node, wide) for node in nodes], dtype), nodes)


def where(condition: Node, yes: Node, no: Node) -> Node:
    if condition.dtype.kind != "bool":
        condition = apply("not_equal", condition, constant(0))
    branches, dtype = unify([yes, no])
    return keep_bool(combine("where", [condition, *branches], dtype), [yes, no])
