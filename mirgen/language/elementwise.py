"""The typing rules of elementwise operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirgen.ir.dims import Extent, refuse_spans, resolve, term_of
from mirgen.ir.graph import Node, Truth
from mirgen.ir.locations import mistake
from mirgen.ir.ops import BITWISE, COMPARISONS, ON_ANY_NUMBER, ON_INTEGERS, Op
from mirgen.ir.parameters import is_int, is_number
from mirgen.ir.types import TENSOR_TYPES, DType, boolean, comparison, f32, i64
from mirgen.language import builder

# Their low 64 bits are the same whether an operand is signed or not.
_WRAPPING = frozenset({Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.AND, Op.OR, Op.XOR})


def constant(value: Any) -> Node:
    if isinstance(value, Extent):
        value = resolve(value)
        refuse_spans(value)
    if isinstance(value, Extent):
        return builder.add(Op.SIZE, (), (), i64, term_of(value))
    if isinstance(value, bool | np.bool_):
        return builder.add(Op.CONSTANT, (), (), comparison, bool(value))
    if is_int(value):
        if not -(2**63) <= value < 2**63:
            raise mistake(
                f"{value} does not fit in i64; up to 2^64, only + - * & | ^ and floats take it"
            )
        return builder.add(Op.CONSTANT, (), (), i64, int(value))
    if is_number(value):
        with np.errstate(over="ignore"):
            return builder.add(Op.CONSTANT, (), (), f32, float(np.float32(value)))
    if builder.active.get() is None:
        raise mistake("this function is for the body of an operator; mirgen.ops takes arrays")
    advice = "; pass it as an mg.Tensor" if isinstance(value, np.ndarray | list) else ""
    raise mistake(f"expected a value or a number, not {type(value).__name__}{advice}")


def unsigned_operand(op: Op, number: int, other: Node) -> Node:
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
    if node.dtype is dtype and node.op is Op.LOAD:
        return builder.add(Op.LOAD, (), node.shape, dtype, node.buffer, truth)
    if node.op is Op.CONSTANT and _holds(dtype, node.value):
        value = float(node.value) if dtype.kind == "float" else int(node.value)
        return builder.add(Op.CONSTANT, (), node.shape, dtype, value, truth)
    return builder.add(Op.CAST, [node], node.shape, dtype, None, truth)


def bitcast(node: Node, dtype: Any) -> Node:
    if dtype not in TENSOR_TYPES:
        raise mistake(f".view reads the bits as a type such as mg.i32, not {dtype!r}; see .reshape")
    if "bool" in (dtype.kind, node.dtype.kind):
        raise mistake("truth values have no bits to view; convert with .to")
    if dtype.bits != node.dtype.bits:
        raise mistake(f"cannot view {node.dtype} as {dtype}, which has another width")
    if dtype is node.dtype:
        return cast(node, dtype)
    return builder.add(Op.BITCAST, [node], node.shape, dtype)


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
    own = {node.dtype for node in nodes if node.op is not Op.CONSTANT} or {
        node.dtype for node in nodes
    }
    dtype = own.pop() if len(own) == 1 else wide
    if dtype.kind != wide.kind or not all(
        _holds(dtype, node.value) for node in nodes if node.op is Op.CONSTANT
    ):
        dtype = wide
    return [widen(node, wide) for node in nodes], dtype


def combine(op: Op, nodes: Sequence[Node], dtype: DType, detail: Any = None) -> Node:
    """An elementwise node over inputs that already have the right kinds."""
    verb = "compare" if op in COMPARISONS else op.replace("_", " ")
    if op in BITWISE | {Op.WHERE, Op.MINIMUM, Op.MAXIMUM, Op.REMAINDER}:
        verb = "combine"
    shape = builder.common_shape([node.shape for node in nodes], verb)
    return builder.add(op, [builder.broadcast(node, shape) for node in nodes], shape, dtype, detail)


def apply(op: Op, *nodes: Node) -> Node:
    kinds = {node.dtype.kind for node in nodes}
    if op in BITWISE | ON_INTEGERS and "float" in kinds:
        raise mistake("//, %, shifts and bitwise operators take integers; convert with .to(mg.i64)")
    if op in BITWISE and kinds == {"bool"}:
        return keep_bool(combine(op, nodes, comparison), nodes)
    if op is Op.INVERT and nodes[0].truth == "count":
        raise mistake(
            "+ counts truth values, so ~ of their sum is ambiguous; "
            "join them with |, or convert the sum with .to(mg.i64)"
        )
    if op is Op.INVERT and nodes[0].truth:
        return apply(Op.XOR, nodes[0], constant(True))
    exact = "float" not in kinds and op in COMPARISONS | BITWISE | ON_INTEGERS | ON_ANY_NUMBER
    wide = i64 if exact else f32
    dtype = comparison if op in COMPARISONS else wide
    return keep_bool(combine(op, [widen(node, wide) for node in nodes], dtype), nodes)


def where(condition: Node, yes: Node, no: Node) -> Node:
    if condition.dtype.kind != "bool":
        condition = apply(Op.NOT_EQUAL, condition, constant(0))
    branches, dtype = unify([yes, no])
    return keep_bool(combine(Op.WHERE, [condition, *branches], dtype), [yes, no])
