"""Conversions and elementwise functions with the GPU's exact semantics."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mirgen.ir.elements import Element, levels
from mirgen.ir.formats import Format
from mirgen.ir.ops import Op
from mirgen.ir.types import DType, bf16, e4m3, e8m0, f16, f32

Array: TypeAlias = np.ndarray[Any, Any]

# The one NaN that the GPU's arithmetic and conversions make.
_NAN_BITS = {f32: 0x7FFFFFFF, bf16: 0x7FFF, f16: 0x7FFF, e4m3: 0x7F}


def widen(array: Array, dtype: DType) -> Array:
    wide = {"float": np.float32, "int": np.int64, "bool": np.bool_}[dtype.kind]
    return array.astype(wide, copy=False)


def convert(array: Array, dtype: DType) -> Array:
    """Rounds an f32, i64 or bool array to `dtype`."""
    if dtype.kind == "bool":
        return np.asarray(array != 0)
    if dtype.kind == "int":
        return _truncate(array, dtype) if array.dtype == np.float32 else array.astype(dtype.numpy)
    values = array.astype(np.float32, copy=False)
    if dtype.bits <= 8:
        values = np.clip(values, -dtype.largest, dtype.largest)
    result = np.array(values, dtype.numpy)
    if dtype in _NAN_BITS:
        result.view(f"u{result.itemsize}")[np.isnan(values)] = _NAN_BITS[dtype]
    return result


def _truncate(values: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype.numpy)
    wide = np.nan_to_num(values.astype(np.float64))
    inside = np.clip(wide, limits.min, np.nextafter(limits.max + 1.0, 0)).astype(dtype.numpy)
    return np.where(wide >= limits.max, dtype.numpy.type(limits.max), inside)


def unpack(data: Array, bits: int) -> Array:
    """A byte for each code."""
    if bits == 8:
        return data
    return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])


def pack(codes: Array, bits: int) -> Array:
    own = codes.astype(np.int64).astype(np.uint8)
    return own if bits == 8 else own[..., 0::2] & 15 | own[..., 1::2] << 4


def decode(data: Array, element: Element) -> Array:
    return np.asarray(levels(element)[unpack(data.astype(np.uint8, copy=False), element.bits)])


def encode(values: Array, divisor: Array, format: Format) -> Array:
    if format.divides_exactly:
        divisor = decode(divisor, e8m0)
    # Zeros and infinities stay what they are even where the divisor is one of them.
    quotient = np.where((values == 0) | np.isinf(values), values, values / divisor)
    element = format.parts["data"].dtype
    codes = convert(np.where(np.isnan(divisor), np.float32(0), quotient), element)
    return pack(codes.view(np.uint8), element.bits)


def e8m0_scale(amax: Array, element: Element, round_up: bool) -> Array:
    fraction, exponent = np.frexp(amax)
    top_fraction, top_exponent = math.frexp(element.largest)
    biased = exponent - top_exponent + (round_up & (fraction > top_fraction)) + 127
    return np.where(np.isfinite(amax), np.where(amax == 0, 0, np.clip(biased, 0, 254)), 255)


def maximum(a: Array, b: Array) -> Array:
    # NumPy leaves the sign of a zero open here; the GPU ranks +0 above -0.
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


def minimum(a: Array, b: Array) -> Array:
    return np.where((a == 0) & (b == 0), -(-a - b), np.minimum(a, b))


def _in_float64(function: Callable[[Array], Any]) -> Callable[[Array], Array]:
    return lambda x: np.asarray(function(x.astype(np.float64))).astype(np.float32)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_erfc = np.vectorize(math.erfc, otypes=[np.float64])

ELEMENTWISE: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUBTRACT: np.subtract,
    Op.MULTIPLY: np.multiply,
    Op.DIVIDE: np.divide,
    Op.FLOOR_DIVIDE: np.floor_divide,
    Op.REMAINDER: np.remainder,
    Op.SHIFT_LEFT: np.left_shift,
    Op.SHIFT_RIGHT: np.right_shift,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.INVERT: np.invert,
    Op.NEGATE: np.negative,
    Op.ABS: np.abs,
    Op.MINIMUM: minimum,
    Op.MAXIMUM: maximum,
    Op.LESS: np.less,
    Op.LESS_EQUAL: np.less_equal,
    Op.EQUAL: np.equal,
    Op.NOT_EQUAL: np.not_equal,
    Op.WHERE: np.where,
    Op.SQRT: np.sqrt,
    Op.EXP: _in_float64(np.exp),
    Op.EXP2: _in_float64(np.exp2),
    Op.LOG: _in_float64(np.log),
    Op.LOG1P: _in_float64(np.log1p),
    Op.SIN: _in_float64(np.sin),
    Op.COS: _in_float64(np.cos),
    Op.ROUND: np.rint,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TANH: _in_float64(np.tanh),
    Op.RSQRT: _in_float64(lambda x: 1 / np.sqrt(x)),
    Op.SIGMOID: _in_float64(_sigmoid),
    Op.SILU: _in_float64(lambda x: x * _sigmoid(x)),
    Op.GELU_ERF: _in_float64(lambda x: 0.5 * x * _erfc(-x / math.sqrt(2))),
    Op.GELU_TANH: _in_float64(lambda x: x * _sigmoid(2 * 0.7978845608 * (x + 0.044715 * x**3))),
    Op.E4M3_CODE: lambda x: convert(x, e4m3).view(np.uint8),
    Op.E4M3_VALUE: lambda codes: decode(codes, e4m3),
    Op.E8M0_VALUE: lambda codes: decode(codes, e8m0),
}
