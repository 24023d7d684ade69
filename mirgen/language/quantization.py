"""Quantized values."""

from __future__ import annotations

import math
import operator
from functools import cached_property, reduce
from typing import Any

import attrs

from mirgen.ir.dims import Extent, Shape, ShownShape, show_shape
from mirgen.ir.elements import Table
from mirgen.ir.formats import Format
from mirgen.ir.graph import Node
from mirgen.ir.layouts import GROUPED, layout_named
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_number
from mirgen.ir.types import f32, u8
from mirgen.language import builder, elementwise
from mirgen.language import functions as fn
from mirgen.language.blocks import against, per_row
from mirgen.language.groups import Groups
from mirgen.language.recipes import Parts, decode, encode
from mirgen.language.values import Operand, Value, floating, node_of, write


class Quantized(Value):
    """Reads as its decoded values."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts

    @cached_property
    def _decodings(self) -> dict[tuple[Node, ...], Node]:
        return {}

    @property
    def _node(self) -> Node:
        key = tuple(array._node for array in self._readable.arrays.values())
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
    def zeros(self) -> Value:
        if not self._parts.format.zero:
            raise mistake(f"{self.dtype} has no zeros")
        return self._readable.arrays["zeros"]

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
        several = isinstance(key, tuple) and sum(bool(getattr(one, "shape", 0)) for one in key) > 1
        keys = key if several else (key,)
        if not all(isinstance(one, Value) for one in keys) or len(self.shape) <= len(keys):
            return super().__getitem__(key)
        # Gathering the parts leaves the rest of the table undecoded.
        parts = self._readable.rows(*keys)
        picked = decode(parts)
        shares_factor = parts.factor is not None and parts.factor is self._parts.factor
        if shares_factor or isinstance(parts.format.element, Table):
            # A bad id reads as +0, whatever the global scale or the code 0 stands for.
            tests = ((ids >= 0) & (ids < size) for ids, size in zip(keys, self.shape, strict=False))
            picked = fn.where(against(reduce(operator.and_, tests), picked.shape), picked, 0)
        return PickedRows(picked._node, parts)

    def store(self, value: Operand, at: Value | None = None, *, unique: bool = False) -> Value:
        data, format = self.data._node, self._parts.format
        if data.op is not Op.LOAD or data.buffer.role != "mutable":
            raise mistake("only a whole tensor declared with mutable=True has .store")
        if isinstance(value, Quantized):
            raise mistake("store the values themselves: the tensor quantizes them to its format")
        if format.block_rows > 1:
            raise mistake(f"rows of {format} share their scales, so return it instead of storing")
        shape = self.shape if at is None else (*node_of(at).shape, *self.shape[1:])
        factor = self._parts.factor
        if factor is not None and factor.shape and at is not None:
            factor = factor[at]
        parts = encode(Value(builder.broadcast(floating(value), shape)), format, factor)
        if factor is not None and self._parts.factor is not None:
            _mark_global_scale(self._parts.factor)
        buffers = {name: array._node.buffer for name, array in self._parts.arrays.items()}
        stored = [(buffers[name], one._node) for name, one in parts.arrays.items()]
        write(stored, at, unique, parts.blocks)
        return decode(parts)


class PickedRows(Value):
    """The decoded rows `q[ids]`. A product reads their parts instead."""

    def __init__(self, node: Node, parts: Parts) -> None:
        super().__init__(node)
        self._parts = parts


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
    parts = encode(x, recipe, factor)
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
    parts = encode(x, recipe, factors[groups.index] if per_matrix else None)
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
    zeros: Value | None = None,
) -> Value:
    """A quantized value from undecoded parts, such as another tensor's `.data` and `.scales`."""
    given = {"data": data, "scales": scales, "zeros": zeros}
    arrays = {name: Value(node_of(one)) for name, one in given.items() if one is not None}
    if not isinstance(format, Format) or node_of(data).dtype is not u8 or not data.shape:
        raise mistake("assemble takes a format, then its data as rows of u8")
    if (zeros is None) != (format.zero is None):
        raise mistake(f"{format} {'needs' if format.zero else 'takes no'} zeros")
    shape = Parts(format, arrays, None).shape
    check_format(format, shape)
    factor = _checked_factor(format, global_scale, shape, layout, bank)
    for name, own in [*format.part_shapes((*shape[:-1], int(shape[-1]))).items()][1:]:
        array, dtype = arrays.get(name), format.parts[name].storage
        expected = own
        if format.block_rows > 1:
            blocks = (own[-2] + (format.block_rows - 1)) // format.block_rows
            expected = builder.replace_axis(own, -2, 1 if format.block == "matrix" else blocks)
        if array is None or array.shape != expected or array.dtype is not dtype:
            shown = "None" if array is None else f"{array.dtype} {show_shape(array.shape)}"
            raise mistake(f"the {name} must be {dtype} {show_shape(expected)}, not {shown}")
        arrays[name] = array if format.block_rows == 1 else per_row(array, format, own[-2])
    return Quantized(Parts(format, arrays, factor, layout_named(layout), bank))


def check_format(format: object, shape: Shape) -> None:
    if not isinstance(format, Format) or format._arrangement:
        raise mistake(f"expected a format such as mg.nvfp4, not {format!r}")
    if not shape or isinstance(shape[-1], Extent):
        raise mistake(f"{format} needs a static last axis, but the shape is {show_shape(shape)}")
    if not format.fits(shape[-1]):
        raise mistake(
            f"{format} needs rows of a multiple of {format.row_multiple}, "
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
    if format.block_rows > 1 and len(shape) != 2 + bank:
        raise mistake(
            f"rows of {format} share their scales, so it takes rows and columns, or with "
            f"bank=True matrices of them, not {show_shape(shape)}"
        )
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
