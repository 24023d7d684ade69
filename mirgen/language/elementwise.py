"""The typing rules of elementwise operations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mirgen.language import builder
from mirgen.language.dims import Extent, resolve, term_of
from mirgen.language.graph import Node
from mirgen.language.locations import mistake
from mirgen.language.parameters import is_int, is_number
from mirgen.language.types import TENSOR_TYPES, DType, boolean, f32, i64

_COMPARISONS = frozenset({"less", "less_equal", "equal", "not_equal"})
_BITWISE = frozenset({"and", "or", "xor", "invert"})
_INTEGER = frozenset({"floor_divide", "remainder", "shift_left", "shift_right"})
_EITHER = frozenset({"add", "subtract", "multiply", "negate", "abs", "minimum", "maximum"})


def constant(value: Any) -> Node:
    if isinstance(value, Extent):
        value = resolve(value)
    if isinstance(value, Extent):
        return builder.add("size", (), (), i64, term_of(value))
    if isinstance(value, bool | np.bool_):
        return builder.add("constant", (), (), boolean, bool(value))
    if is_int(value):
        if not -(2**63) <= value < 2**63:
            raise mistake(f"{value} does not fit in 64 bits")
        return builder.add("constant", (), (), i64, int(value))
    if is_number(value):
        with np.errstate(over="ignore"):
            return builder.add("constant", (), (), f32, float(np.float32(value)))
    if builder.active.get() is None:
        raise mistake("this function is for the body of an operator; mirgen.ops takes arrays")
    advice = "; pass it as an mg.Tensor" if isinstance(value, np.ndarray | list) else ""
    raise mistake(f"expected a value or a number, not {type(value).__name__}{advice}")


def cast(node: Node, dtype: Any) -> Node:
    if dtype not in TENSOR_TYPES:
        raise mistake(
            f"cannot convert to {dtype!r}: .to takes a type such as mg.bf16; "
            "for a format, use mg.quantize"
        )
    if node.dtype is dtype:
        return node
    if node.op == "constant" and _holds(dtype, node.detail):
        value = float(node.detail) if dtype.kind == "float" else int(node.detail)
        return builder.add("constant", (), node.shape, dtype, value)
    return builder.add("cast", [node], node.shape, dtype)


def _holds(dtype: DType, number: float) -> bool:
    with np.errstate(all="ignore"):
        return bool(np.array(number).astype(dtype.numpy).item() == number)


def _widen(node: Node, dtype: DType) -> Node:
    return node if node.dtype.kind == dtype.kind else cast(node, dtype)


def unify(nodes: Sequence[Node]) -> tuple[list[Node], DType]:
    """The nodes as one kind of number, and the narrowest type known to hold them all."""
    kinds = {node.dtype.kind for node in nodes}
    wide = f32 if "float" in kinds else i64 if "int" in kinds else boolean
    own = {node.dtype for node in nodes if node.op != "constant"} or {node.dtype for node in nodes}
    dtype = own.pop() if len(own) == 1 else wide
    if dtype.kind != wide.kind or not all(
        _holds(dtype, node.detail) for node in nodes if node.op == "constant"
    ):
        dtype = wide
    return [_widen(node, wide) for node in nodes], dtype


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
        return combine(op, nodes, boolean)
    exact = "float" not in kinds and op in _COMPARISONS | _BITWISE | _INTEGER | _EITHER
    wide = i64 if exact else f32
    return combine(
        op, [_widen(node, wide) for node in nodes], boolean if op in _COMPARISONS else wide
    )


def where(condition: Node, yes: Node, no: Node) -> Node:
    if condition.dtype is not boolean:
        condition = apply("not_equal", condition, constant(0))
    branches, dtype = unify([yes, no])
    return combine("where", [condition, *branches], dtype)
