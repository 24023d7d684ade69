"""Between values and the parts of a quantized tensor, written in the language itself."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping

import attrs

from mirgen.ir.dims import Shape
from mirgen.ir.elements import Table
from mirgen.ir.formats import Format
from mirgen.ir.layouts import Layout
from mirgen.ir.ops import Op
from mirgen.ir.types import DType, bf16, e2m1, e4m3, e8m0, f32, u8
from mirgen.language import builder, elementwise
from mirgen.language import functions as fn
from mirgen.language.blocks import against, block_maxima, per_element
from mirgen.language.groups import ScalePlaces
from mirgen.language.values import Value, named

# Adding it to an f32 of under 2^22 rounds that to a whole number, ties to even.
_ROUNDER = 1.5 * 2**23


@attrs.frozen(eq=False)
class Parts:
    format: Format
    # Those of the format's `part_shapes`.
    arrays: Mapping[str, Value]
    # A scalar, or one factor for each entry of the first axis.
    factor: Value | None
    # None for an argument, which may come in any layout and reads as plain values when returned.
    layout: Layout | None = None
    bank: bool = False
    # What `.global_scale` gives where rows may belong to several matrices.
    sole_factor: Value | None = None
    # The layout of an argument that only a product can read.
    arrangement: Layout | None = None
    # Where the scales of a result in the grouped layout go.
    places: ScalePlaces | None = None

    @property
    def data(self) -> Value:
        return self.arrays["data"]

    @property
    def scales(self) -> Value:
        return self.arrays["scales"]

    @property
    def shape(self) -> Shape:
        return builder.replace_axis(self.data.shape, -1, self.data.shape[-1] * self.format.per_byte)

    @property
    def blocks(self) -> tuple[Format, int] | None:
        """For a Store, if the rows are whole blocks."""
        length = int(self.shape[-1])
        return None if length % (self.format.block_columns or 1) else (self.format, length)

    def rows(self, *ids: Value) -> Parts:
        """The entries `ids` of the first axes, still undecoded."""
        factor, rank = self.factor, max(len(one.shape) for one in ids)
        if factor is not None and factor.shape:
            factor = factor[ids[0]][(None,) * (rank - len(ids[0].shape))]
        return Parts(self.format, {name: one[ids] for name, one in self.arrays.items()}, factor)


def stored_value(stored: Value, dtype: DType) -> Value:
    """The numbers that scales or offsets of this type stand for."""
    if dtype.bits > 8:
        return stored
    node, op = stored._node, Op.E4M3_VALUE if dtype is e4m3 else Op.E8M0_VALUE
    return Value(builder.add(op, [node], node.shape, f32))


def decode(parts: Parts) -> Value:
    format, shape = parts.format, parts.shape
    values = Value(builder.add(Op.DECODE, [parts.data._node], shape, f32, format.element))
    if format.zero == "integer":
        values = values - per_element(named(parts.arrays["zeros"].to(f32), "zero"), format, shape)
    scale = named(stored_value(parts.scales, format.scale), "scale")
    values = values * per_element(scale, format, shape)
    if format.zero == "offset":
        offset = named(stored_value(parts.arrays["zeros"], format.scale), "offset")
        values = values + per_element(offset, format, shape)
    return values if parts.factor is None else values * against(parts.factor, shape)


def exact_and_factor(parts: Parts) -> tuple[Value, Value | None] | None:
    """Values that bf16 holds exactly and a factor, with the rank of the values, that they lack."""
    format, shape = parts.format, parts.shape
    by_row = format.block_columns is None
    if isinstance(format.element, Table) or format.zero:
        return None
    # A product of two floats of up to four significant bits fits, and so do whole bytes.
    has_few_bits = format.element.bits < 8 or format.element is e4m3 or format.scale is e8m0
    if not by_row and not (format.scale.bits == 8 and has_few_bits):
        return None
    factor = None if parts.factor is None else against(parts.factor, shape)
    if not by_row:
        return decode(attrs.evolve(parts, factor=None)).to(bf16), factor
    codes = Value(builder.add(Op.DECODE, [parts.data._node], shape, f32, format.element))
    scale = stored_value(parts.scales, format.scale)
    return codes.to(bf16), scale if factor is None else scale * factor


def encode(x: Value, format: Format, factor: Value | None) -> Parts:
    element = format.element
    if format.zero:
        assert isinstance(element, DType)
        high, minus_low = block_maxima([x, -x], format)
        if format.zero == "integer":
            # Zero must be among the values.
            high, minus_low = fn.maximum(high, 0), fn.maximum(minus_low, 0)
        amax, top = named(high + minus_low, "spread"), element.largest - element.lowest
    else:
        [amax], top = block_maxima([fn.abs(x)], format, "amax"), element.largest
    g = None
    if factor is not None:
        g = against(fn.where((factor > 0) & (factor < math.inf), factor, math.nan), amax.shape)
        named(g, "checked_global_scale")
    scales = named(_scales(amax, top, format, g), "scale")
    is_float = element in (e2m1, e4m3)
    divisor = scales
    if not (format.divides_exactly and is_float):
        divisor = stored_value(scales, format.scale)
        divisor = named(divisor if g is None else divisor * g, "divisor")
    shape = (*x.shape[:-1], int(x.shape[-1]) // format.per_byte)
    arrays = {"scales": scales}
    if is_float:
        inputs = [x, *(per_element(one, format, x.shape) for one in (divisor, amax))]
        data = builder.add(Op.ENCODE, [one._node for one in inputs], shape, u8, format)
    else:
        if format.zero:
            arrays["zeros"] = named(_zeros(minus_low, divisor, format, g), "zero")
        codes = _codes(x, divisor, arrays.get("zeros"), format, g)
        data = builder.add(Op.PACK, [codes._node], shape, u8, element)
    return Parts(format, {"data": named(Value(data), "codes"), **arrays}, factor)


def _scales(amax: Value, largest: float, format: Format, g: Value | None) -> Value:
    """Each block's scale as it is stored."""
    dtype = format.scale
    if dtype is e8m0:
        ratio = amax if g is None else amax / g
        op = Op.E8M0_RCEIL if format.rule == "rceil" else Op.E8M0_FLOOR
        return Value(elementwise.combine(op, [ratio._node], u8, format.element))
    top = largest if g is None else largest * g
    if dtype is e4m3:
        # A zero block gets 1, unless the global scale is NaN.
        ratio = named(amax / top, "ratio")
        least = named(fn.where(amax == 0, 1.0, e4m3.smallest), "least_scale")
        return _rounded(fn.maximum(ratio, least), e4m3)
    ratio = fn.where(amax < math.inf, fn.maximum(amax, format.min_amax), math.nan) / top
    return ratio if dtype is f32 else _rounded(fn.maximum(ratio, dtype.smallest), dtype)


def _rounded(value: Value, dtype: DType) -> Value:
    """As it is stored. It saturates."""
    if dtype is e4m3:
        return Value(elementwise.combine(Op.E4M3_CODE, [value._node], u8))
    return fn.clip(value, dtype.lowest, dtype.largest).to(dtype)


def _zeros(minus_low: Value, divisor: Value, format: Format, g: Value | None) -> Value:
    """Those that give a block's least value the lowest code."""
    assert isinstance(format.element, DType)
    if format.zero == "integer":
        return _whole(_quotient(minus_low, divisor), 0, format.element.largest).to(u8)
    offset = -minus_low - format.element.lowest * divisor
    return _rounded(offset if g is None else offset / g, format.scale)


def _codes(x: Value, divisor: Value, zeros: Value | None, format: Format, g: Value | None) -> Value:
    """Those of an integer or table element, as floats."""
    element, shape = format.element, x.shape
    if zeros is not None and format.zero == "offset":
        offset = stored_value(zeros, format.scale)
        x = x - per_element(offset if g is None else offset * g, format, shape)
    quotient = named(_quotient(x, per_element(divisor, format, shape)), "quotient")
    if isinstance(element, Table):
        codes = _nearest(quotient, element)
    elif zeros is not None and format.zero == "integer":
        steps = _whole(quotient, -element.largest, element.largest)
        codes = fn.clip(steps + per_element(zeros.to(f32), format, shape), 0, element.largest)
    else:
        codes = _whole(quotient, element.lowest, element.largest)
    # A block whose scale is NaN gets codes of zero.
    return fn.where(fn.abs(quotient) <= math.inf, codes, 0.0)


def _quotient(x: Value, divisor: Value) -> Value:
    """Zero stays zero, even over a divisor of zero."""
    return x / fn.where((x == 0) & (divisor == 0), 1.0, divisor)


def _whole(value: Value, low: float, high: float) -> Value:
    return fn.clip(value, low, high) + _ROUNDER - _ROUNDER


def _nearest(value: Value, table: Table) -> Value:
    """The code of the nearest entry. A tie goes to the lower value, and then to the lower code."""
    entries = sorted({entry: code for code, entry in [*enumerate(table.values)][::-1]}.items())
    codes = fn.where(value > math.inf, 0.0, float(entries[0][1]))
    for (below, _), (above, code) in itertools.pairwise(entries):
        codes = fn.where(value > (below + above) / 2, float(code), codes)
    return codes
