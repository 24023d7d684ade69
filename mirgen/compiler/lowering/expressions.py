"""The C++ of each elementwise operation."""

import numpy as np

from mirgen.compiler.cuda.text import element_type, literal, stored_type
from mirgen.compiler.lowering.locals import Formula
from mirgen.ir.elements import Table
from mirgen.ir.graph import Node
from mirgen.ir.ops import Op
from mirgen.ir.types import f32, i8, i64

_INFIX = {
    Op.ADD: "{} + {}",
    Op.SUBTRACT: "{} - {}",
    Op.MULTIPLY: "{} * {}",
    Op.DIVIDE: "{} / {}",
    Op.NEGATE: "-{}",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.XOR: "{} ^ {}",
    Op.INVERT: "~{}",
    Op.LESS: "{} < {}",
    Op.LESS_EQUAL: "{} <= {}",
    Op.EQUAL: "{} == {}",
    Op.NOT_EQUAL: "{} != {}",
    Op.WHERE: "{} ? {} : {}",
}
_CALLS = {
    Op.ABS: "fabsf({})",
    Op.MINIMUM: "min_nan({}, {})",
    Op.MAXIMUM: "max_nan({}, {})",
    Op.EXP: "exp_approx({})",
    Op.EXP2: "exp2_approx({})",
    Op.LOG: "logf({})",
    Op.LOG1P: "log1pf({})",
    Op.SIN: "sinf({})",
    Op.COS: "cosf({})",
    Op.ROUND: "rintf({})",
    Op.FLOOR: "floorf({})",
    Op.CEIL: "ceilf({})",
    Op.SQRT: "sqrtf({})",
    Op.RSQRT: "rsqrt_approx({})",
    Op.TANH: "tanh_approx({})",
    Op.SIGMOID: "sigmoid({})",
    Op.SILU: "silu({})",
    Op.GELU_ERF: "gelu_erf({})",
    Op.GELU_TANH: "gelu_tanh({})",
    Op.E4M3_CODE: "i64(e4m3::code({}))",
    Op.E4M3_VALUE: "e4m3::unpack({}, 0)",
    Op.E8M0_VALUE: "e8m0_value({})",
}
# Whether each rounds up.
_E8M0_RULES = {Op.E8M0_RCEIL: "true", Op.E8M0_FLOOR: "false"}
# Unsigned arithmetic wraps as NumPy's does, where signed overflow would be undefined.
_INTEGER_CALLS = {
    Op.ADD: "i64(u64({}) + {})",
    Op.SUBTRACT: "i64(u64({}) - {})",
    Op.MULTIPLY: "i64(u64({}) * {})",
    Op.NEGATE: "i64(-u64({}))",
    Op.ABS: "max({0}, i64(-u64({0})))",
    Op.MINIMUM: "min({}, {})",
    Op.MAXIMUM: "max({}, {})",
    Op.FLOOR_DIVIDE: "floor_divide({}, {})",
    Op.REMAINDER: "floor_remainder({}, {})",
    Op.SHIFT_LEFT: "shift_left({}, {})",
    Op.SHIFT_RIGHT: "shift_right({}, {})",
}


def elementwise(node: Node, operands: list[str]) -> Formula:
    if node.op is Op.CAST:
        return Formula(_cast(node).format(*operands))
    if node.dtype.kind == "int" and node.op in _INTEGER_CALLS:
        return Formula(_INTEGER_CALLS[node.op].format(*operands))
    if node.dtype.kind == "bool" and node.op is Op.INVERT:
        return Formula(f"!{operands[0]}", simple=False)
    if node.op in _INFIX:
        return Formula(_INFIX[node.op].format(*operands), simple=False)
    if node.op in _E8M0_RULES:
        name = "e8m0_table_scale" if isinstance(node.element, Table) else "e8m0_scale"
        options = f"{element_type(node.element)}, {_E8M0_RULES[node.op]}"
        return Formula(f"i64({name}<{options}>({operands[0]}))")
    return Formula(_CALLS[node.op].format(*operands))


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
    if target is i8:
        return "i64(static_cast<signed char>({}))"
    return "i64({})" if target is i64 else f"i64({stored_type(target)}({{}}))"
