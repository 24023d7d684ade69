"""The C++ of each elementwise operation."""

import numpy as np

from mirgen.compiler.cuda.text import literal, stored_type
from mirgen.compiler.lowering.locals import Formula
from mirgen.ir.graph import Node
from mirgen.ir.types import f32, i64

_INFIX = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negate": "-{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "invert": "~{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "where": "{} ? {} : {}",
}
_CALLS = {
    "abs": "fabsf({})",
    "minimum": "min_nan({}, {})",
    "maximum": "max_nan({}, {})",
    "exp": "exp_approx({})",
    "log": "logf({})",
    "sqrt": "sqrtf({})",
    "rsqrt": "rsqrt_approx({})",
    "tanh": "tanh_approx({})",
    "sigmoid": "sigmoid({})",
    "silu": "silu({})",
    "gelu_erf": "gelu_erf({})",
    "gelu_tanh": "gelu_tanh({})",
    "e4m3_code": "i64(e4m3::code({}))",
    "e4m3_value": "e4m3::unpack({}, 0)",
    "e8m0_value": "e8m0_value({})",
    "e8m0_rceil": "i64(e8m0_scale<{detail}, true>({}))",
    "e8m0_floor": "i64(e8m0_scale<{detail}, false>({}))",
}
# Unsigned arithmetic wraps as NumPy's does, where signed overflow would be undefined.
_INTEGER_CALLS = {
    "add": "i64(u64({}) + {})",
    "subtract": "i64(u64({}) - {})",
    "multiply": "i64(u64({}) * {})",
    "negate": "i64(-u64({}))",
    "abs": "max({0}, i64(-u64({0})))",
    "minimum": "min({}, {})",
    "maximum": "max({}, {})",
    "floor_divide": "floor_divide({}, {})",
    "remainder": "floor_remainder({}, {})",
    "shift_left": "shift_left({}, {})",
    "shift_right": "shift_right({}, {})",
}


def elementwise(node: Node, operands: list[str]) -> Formula:
    if node.op == "cast":
        return Formula(_cast(node).format(*operands))
    if node.dtype.kind == "int" and node.op in _INTEGER_CALLS:
        return Formula(_INTEGER_CALLS[node.op].format(*operands))
    if node.dtype.kind == "bool" and node.op == "invert":
        return Formula(f"!{operands[0]}", simple=False)
    if node.op in _INFIX:
        return Formula(_INFIX[node.op].format(*operands), simple=False)
    return Formula(_CALLS[node.op].format(*operands, detail=node.detail))


def _cast(node: Node) -> str:
    source, target = node.inputs[0].dtype, node.dtype
    if target.kind == "bool":
        return "{}" if source.kind == "bool" else "bool({})"
    if target.kind == "float":
        value = "{}" if source.kind == "float" else "float({})"
        return value if target is f32 else f"{target}::round({value})"
    if source.kind == "float":
        limits = np.iinfo(target.numpy)
        return f"to_integer({{}}, {literal(limits.min, i64)}, {literal(limits.max, i64)})"
    return "i64({})" if target is i64 else f"i64({stored_type(target)}({{}}))"
