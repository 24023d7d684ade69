"""Quantized values, and the recipes that make them, written in the language itself."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import attrs

from mirgen.ir.dims import Extent, Shape, ShownShape, show_shape
from mirgen.ir.formats import Format
from mirgen.ir.graph import Node
from mirgen.ir.layouts import GROUPED, Layout, layout_named
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_number
from mirgen.ir.types import e4m3, e8m0, f32, u8
from mirgen.language import builder, elementwise, indexing
from mirgen.language import functions as fn
from mirgen.language.groups import Groups, ScalePlaces
from mirgen.language.values import Operand, Value, floating, named, node_of, write

_SMALLEST_E4M3 = 2.0**-9


@attrs.frozen(eq=False)
class Parts:
    format: Format
    data: Value
    scales: Value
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
    def shape(self) -> Shape:
        return builder.replace_axis(self.data.shape, -1, self.data.shape[-1] * self.format.per_byte)


class Quantized(Value):
    """Reads as its decoded values."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @cached_property
    def _decodings(self) -> dict[tuple[Node, Node], Node]:
        return {}

    @property
    def _node(self) -> Node:
        key = (self.data._node, self.scales._node)
        if key not in self._decodings:
            self._decodings[key] = decode(self._parts)._node
        return self._decodings[key]

    @property
    def shape(self) -> tuple[Any, ...]:
        return ShownShape(self._parts.shape)

    @property
    def dtype(self) -> Any:
        return self._parts.format

    @property
    def data(self) -> Value:
        return self._readable.data

    @property
    def scales(self) -> Value:
        return self._readable.scales

    @property
    def _readable(self) -> Parts:
        if arrangement := self._parts.arrangement:
            name = self._parts.data._node.buffer.name.removesuffix(".data")
            raise mistake(f"{name} is {arrangement}, so only a matrix product can read it")
        return self._parts

    @property
    def global_scale(self) -> Value:
        for factor in (self._parts.sole_factor, self._parts.factor):
            if factor is not None:
                return factor
        raise mistake(f"{self.dtype} has no global scale")

    def __getitem__(self, key: Any) -> Value:
        if not isinstance(key, Value) or len(self.shape) < 2:
            return super().__getitem__(key)
        # Gathering the parts leaves the rest of the table undecoded.
        parts = self._readable
        factor = parts.factor
        if factor is not None and factor.shape:
            factor = factor[key]
        picked = decode(Parts(parts.format, parts.data[key], parts.scales[key], factor))
        if factor is None or parts.factor is not factor:
            return picked
        # A bad id reads as +0 whatever the global scale holds.
        live = _against((key >= 0) & (key < self.shape[0]), picked.shape)
        return fn.where(live, picked, 0)

    def store(self, value: Operand, at: Value | None = None) -> Value:
        data, scales = self.data._node, self.scales._node
        if data.op is not Op.LOAD or data.buffer.role != "mutable":
            raise mistake("only a whole tensor declared with mutable=True has .store")
        if isinstance(value, Quantized):
            raise mistake("store the values themselves: the tensor quantizes them to its format")
        shape = self.shape if at is None else (*node_of(at).shape, *self.shape[1:])
        factor = self._parts.factor
        if factor is not None and factor.shape and at is not None:
            factor = factor[at]
        x = Value(builder.broadcast(floating(value), shape))
        parts = _encode(x, self._parts.format, factor)
        if factor is not None and self._parts.factor is not None:
            _mark_global_scale(self._parts.factor)
        stored = [(data.buffer, parts.data._node), (scales.buffer, parts.scales._node)]
        write(stored, at, (parts.format, self.shape[-1]))
        return decode(parts)


def quantize(
    x: Value,
    format: Format,
    global_scale: Operand | None = None,
    *,
    layout: str = "linear",
    rule: str | None = None,
    bank: bool = False,
    groups: Groups | None = None,
) -> Value:
    """Quantizes along the last axis. Returned from an operator, it is a `QuantizedTensor`.

    The leading axes are rows of one matrix. With `bank`, the first counts matrices, each with its
    own tiles and its own entry of `global_scale`. `rule` overrides the format's scale rule.
    The grouped layout takes `groups`, and a `global_scale` for each of their matrices, which the
    result does not carry.
    """
    x = Value(floating(x))
    check_format(format, x.shape)
    recipe = format if rule is None else attrs.evolve(format, rule=rule)
    if groups is not None:
        return _quantize_grouped(x, format, recipe, global_scale, layout, groups)
    factor = _checked_factor(format, global_scale, x.shape, layout, bank)
    if factor is not None:
        _mark_global_scale(factor)
    parts = _encode(x, recipe, factor)
    return Quantized(attrs.evolve(parts, format=format, layout=layout_named(layout), bank=bank))


def _quantize_grouped(
    x: Value, format: Format, recipe: Format, factors: Any, layout: str, groups: Groups
) -> Value:
    if layout != GROUPED.name or layout not in format.layouts or not isinstance(groups, Groups):
        raise mistake(
            'groups is an mg.Groups, and goes with layout="grouped" and byte-sized scales'
        )
    per_matrix = isinstance(factors, Value) and len(factors.shape) == 1
    if len(x.shape) != 2 or (not per_matrix if format.global_scale else factors is not None):
        need = "a global scale for each matrix" if format.global_scale else "no global scale"
        raise mistake(f"grouped {format} takes rows and columns, and {need}")
    groups._bind(x.shape[0], factors.shape[0] if per_matrix else None)
    parts = _encode(x, recipe, factors[groups.index] if per_matrix else None)
    places = groups._scale_places
    return Quantized(attrs.evolve(parts, format=format, factor=None, layout=GROUPED, places=places))


def without_global_scale(x: Value, why: str) -> Value:
    """x, where a call whose x carries a global scale is refused with the reason `why`."""
    if not isinstance(x, Quantized) or x._parts.factor is None:
        return x
    node = x._parts.factor._node
    if node.op is not Op.LOAD or node.buffer.role != "input":
        raise mistake(f"this value carries a global scale, but {why}")
    node.buffer.refusal = str(why)
    return Quantized(attrs.evolve(x._parts, factor=None, sole_factor=None))


def assemble(
    format: Format,
    data: Value,
    scales: Value,
    global_scale: Operand | None = None,
    *,
    layout: str = "linear",
    bank: bool = False,
) -> Value:
    """A quantized value from undecoded parts, such as another tensor's `.data` and `.scales`."""
    data, scales = Value(node_of(data)), Value(node_of(scales))
    if not isinstance(format, Format) or data.dtype is not u8 or not data.shape:
        raise mistake("assemble takes a format, then its data as rows of u8")
    shape = Parts(format, data, scales, None).shape
    check_format(format, shape)
    expected = format.part_shapes((*shape[:-1], int(shape[-1])))["scales"]
    if scales.shape != expected or scales.dtype is not format.scale_storage:
        raise mistake(
            f"the scales must be {format.scale_storage} {show_shape(expected)}, "
            f"not {scales.dtype} {show_shape(scales.shape)}"
        )
    factor = _checked_factor(format, global_scale, shape, layout, bank)
    return Quantized(Parts(format, data, scales, factor, layout_named(layout), bank))


def check_format(format: object, shape: Shape) -> None:
    if not isinstance(format, Format) or format._arrangement:
        raise mistake(f"expected a format such as mg.nvfp4, not {format!r}")
    if not shape or isinstance(shape[-1], Extent):
        raise mistake(f"{format} needs a static last axis, but the shape is {show_shape(shape)}")
    if not format.fits(shape[-1]):
        raise mistake(
            f"{format} needs rows of a multiple of {format.block or format.per_byte}, "
            f"but the last axis of {show_shape(shape)} is {int(shape[-1])}"
        )


def _checked_factor(
    format: Format, global_scale: Operand | None, shape: Shape, layout: str, bank: bool
) -> Value | None:
    if layout == GROUPED.name:
        raise mistake("the grouped layout needs groups=")
    if problem := format.layout_problem(layout):
        raise mistake(problem)
    if bank and len(shape) < 3:
        raise mistake(f"a bank needs matrices, rows and columns, not {show_shape(shape)}")
    if (global_scale is not None) != format.global_scale:
        need = "needs a" if format.global_scale else "takes no"
        raise mistake(f"{format} {need} global_scale")
    if global_scale is None:
        return None
    if is_number(global_scale) and not 0 < node_of(global_scale).value < math.inf:
        raise mistake(f"global_scale must be finite and positive, not {global_scale}")
    node = elementwise.cast(floating(global_scale), f32)
    wanted = shape[:1] if bank else ()
    own = tuple(size for size in node.shape if size != 1)
    if own and own != wanted:
        raise mistake(
            f"global_scale must have shape {show_shape(wanted)}, not {show_shape(node.shape)}"
        )
    return Value(builder.broadcast(builder.reshape(node, own), wanted))


def _mark_global_scale(factor: Value) -> None:
    if factor._node.op is Op.LOAD:
        factor._node.buffer.is_global_scale = True


def _against(leading: Value, shape: Shape) -> Value:
    """Lines a value up with the first axes of `shape`."""
    return leading.reshape(*leading.shape, *[1] * (len(shape) - len(leading.shape)))


def _per_element(per_block: Value, shape: Shape) -> Node:
    """Repeats each block's value over the block."""
    blocks = (*per_block.shape, int(shape[-1]) // per_block.shape[-1])
    return builder.reshape(builder.broadcast(per_block[..., None]._node, blocks), shape)


def _scale_value(scales: Value, format: Format) -> Value:
    if format.scale is f32:
        return scales
    node, op = scales._node, Op.E4M3_VALUE if format.scale is e4m3 else Op.E8M0_VALUE
    return Value(builder.add(op, [node], node.shape, f32))


def decode(parts: Parts) -> Value:
    shape = parts.shape
    codes = Value(builder.add(Op.DECODE, [parts.data._node], shape, f32, parts.format.element))
    scale = named(_scale_value(parts.scales, parts.format), "scale")
    values = codes * Value(_per_element(scale, shape))
    return values if parts.factor is None else values * _against(parts.factor, shape)


def _encode(x: Value, format: Format, factor: Value | None) -> Parts:
    leading, length = x.shape[:-1], int(x.shape[-1])
    blocks = Value(indexing.regroup(x._node, (*leading, format.scale_columns(length), -1)))
    amax = named(fn.max(fn.abs(blocks)), "amax")[..., 0]
    g = None
    if factor is not None:
        g = _against(fn.where((factor > 0) & (factor < math.inf), factor, math.nan), amax.shape)
        named(g, "checked_global_scale")
    scales = named(_scales(amax, format, g), "scale")
    divisor = scales
    if not format.divides_exactly:
        divisor = _scale_value(scales, format)
        divisor = named(divisor if g is None else divisor * g, "divisor")
    inputs = [x._node, _per_element(divisor, x.shape), _per_element(amax, x.shape)]
    data = builder.add(Op.ENCODE, inputs, (*leading, length // format.per_byte), u8, format)
    return Parts(format, named(Value(data), "codes"), scales, factor)


def _scales(amax: Value, format: Format, g: Value | None) -> Value:
    """Each block's scale as it is stored."""
    if format.scale is e8m0:
        ratio = amax if g is None else amax / g
        op = Op.E8M0_RCEIL if format.rule == "rceil" else Op.E8M0_FLOOR
        return Value(elementwise.combine(op, [ratio._node], u8, format.element))
    top = format.element.largest if g is None else format.element.largest * g
    if format.scale is e4m3:
        # A zero block gets 1, unless the global scale is NaN.
        ratio = named(amax / top, "ratio")
        scale = fn.maximum(ratio, named(fn.where(amax == 0, 1.0, _SMALLEST_E4M3), "least_scale"))
        return Value(elementwise.combine(Op.E4M3_CODE, [scale._node], u8))
    return fn.where(amax < math.inf, fn.maximum(amax, format.min_amax), math.nan) / top
