"""Gives a trace's arguments, intermediates and results their buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from mirgen.ir.declaration import Settings
from mirgen.ir.dims import Shape, resolve, show_shape, static_size, term_of
from mirgen.ir.formats import Format
from mirgen.ir.graph import Buffer, Node, QuantizedBuffers, Result, Role, Store
from mirgen.ir.layouts import ANY_SCALES, FACTOR, GROUPED, IDS, LINEAR, TILED, Layout
from mirgen.ir.locations import mistake
from mirgen.ir.names import check_name
from mirgen.ir.ops import Op
from mirgen.ir.parameters import Tensor
from mirgen.ir.types import DType, comparison, f32, u8
from mirgen.language import builder, elementwise
from mirgen.language.builder import new_buffer
from mirgen.language.functions import concat
from mirgen.language.quantization import Quantized, check_format
from mirgen.language.recipes import Parts
from mirgen.language.scattering import Scattered
from mirgen.language.values import Value, node_of

# A named tuple has these already.
_TUPLE_METHODS = frozenset({"count", "index"})


def resolve_shape(name: str, axes: Shape) -> Shape:
    shape = tuple(map(resolve, axes))
    if any(isinstance(size, int) and size < 1 for size in shape):
        raise mistake(f"{name} would have an empty static axis: {show_shape(shape)}")
    return shape


def argument(name: str, tensor: Tensor, settings: Settings, spanning: frozenset[str]) -> Value:
    """The value of a tensor parameter."""
    type: DType | Format = settings[name]
    shape = resolve_shape(name, tensor.axes(settings))
    spans = bool(shape) and term_of(shape[0]) in spanning
    role: Role = "mutable" if tensor.mutable else "input"

    def part(suffix: str, *details: Any) -> Value:
        return Value(builder.load(new_buffer(name + suffix, *details)))

    if isinstance(type, DType):
        is_factor = tensor.is_factor(settings, type)
        return part(
            "", type, shape, role, IDS if tensor.holds_ids else FACTOR if is_factor else LINEAR
        )
    type, arrangement = type._plain, type._arrangement
    check_format(type, shape)
    shapes = type.part_shapes((*shape[:-1], int(shape[-1])))
    arrays = {
        key: part(f".{key}", type.parts[key].storage, own, role, _as_read(type, key, arrangement))
        for key, own in shapes.items()
    }
    factor = sole = None
    if type.global_scale:
        several = spans or len(shape) > 2
        factor = part(".global_scale", f32, shape[:1] if several else (), "input", FACTOR)
        if spans and len(shape) == 2:
            sole = part(".sole_global_scale", f32, (), "input", FACTOR)
    return Quantized(Parts(type, arrays, factor, sole_factor=sole, arrangement=arrangement))


def _as_read(format: Format, part: str, arrangement: Layout | None) -> Layout:
    """Scales and zeros may come with any strides."""
    layout = format.part_layout(part, arrangement or LINEAR)
    return ANY_SCALES if layout is LINEAR and part != "data" else layout


def keyed(returned: Any) -> dict[str, Any]:
    """What a body returned, by key. A lone value has the key ""."""
    if returned is None:
        return {}
    if isinstance(returned, Value):
        return {"": returned}
    if not isinstance(returned, Mapping):
        raise mistake(f"return a value, a dict of values or nothing, not {type(returned).__name__}")
    for key, value in returned.items():
        check_name(key, "result", _TUPLE_METHODS)
        if not isinstance(value, Value):
            raise mistake(f"the result {key} must be a value, not {type(value).__name__}")
    return dict(returned)


def keep(value: Value, name: str, role: Role) -> Result:
    """Has `value` stored in buffers of its own."""
    if isinstance(value, Scattered):
        return _keep_scattered(value, name, role)
    if not isinstance(value, Quantized) or value._parts.layout is None:
        return _keep_node(node_of(value), name, role)
    parts = value._parts
    layout, quantized = value._parts.layout, parts.blocks
    kept = {}
    for part, array in parts.arrays.items():
        own = parts.format.part_layout(part, layout)
        if own is GROUPED:
            kept[part] = _keep_grouped_scales(parts, f"{name}.{part}", role, quantized)
        else:
            kept[part] = _keep_node(array._node, f"{name}.{part}", role, own, quantized)
            kept[part].bank = parts.bank and part != "data"
    if parts.factor is not None:
        node = parts.factor._node
        # The caller's own global scale is passed on, with no copy.
        passes = node.op is Op.LOAD and node.buffer.role == "input" and "." not in node.buffer.name
        kept["global_scale"] = (
            node.buffer if passes else _keep_node(node, f"{name}.global_scale", role)
        )
    return QuantizedBuffers(parts.format, layout, parts.bank, kept)


def _keep_scattered(value: Scattered, name: str, role: Role) -> Buffer:
    rows = _storable(value._rows)
    buffer = new_buffer(name, rows.dtype, value.shape, role)
    buffer.truth = rows.truth
    buffer.partial = buffer.zeroed = True
    builder.current().stores.append(Store(buffer, rows, value._ids, at_axes=len(value._leading)))
    return buffer


def _keep_grouped_scales(
    parts: Parts, name: str, role: Role, quantized: tuple[Format, int] | None
) -> Buffer:
    """The buffer has whole tiles of columns, so that the stores write all of their padding."""
    places, scales = parts.places, parts.scales._node
    if places is None:
        return _keep_node(scales, name, role, GROUPED)
    spare = -int(scales.shape[-1]) % TILED.COLUMNS
    zero = elementwise.cast(elementwise.constant(0), u8)
    if spare:
        scales = concat(
            [parts.scales, Value(builder.broadcast(zero, (scales.shape[0], spare)))]
        )._node
    buffer = new_buffer(name, u8, (places.size, scales.shape[-1]), role, GROUPED)
    buffer.partial = buffer.zeroed = True
    zeros = builder.broadcast(zero, (*places.padding.shape, scales.shape[-1]))
    builder.current().stores += [
        Store(buffer, scales, places.rows._node, None if spare else quantized),
        Store(buffer, zeros, places.padding._node),
    ]
    return buffer


def _keep_node(
    node: Node,
    name: str,
    role: Role,
    layout: Layout = LINEAR,
    quantized: tuple[Format, int] | None = None,
) -> Buffer:
    held = node.buffer if node.op is Op.LOAD else None
    if held is not None and held.role == "temporary" and held.layout is layout:
        if role == "output":
            # The step that made it writes the output itself.
            held.name, held.role = name, role
        return held
    node = _storable(node)
    buffer = new_buffer(name, node.dtype, node.shape, role, layout)
    buffer.truth = node.truth
    builder.current().stores.append(Store(buffer, node, quantized=quantized))
    return buffer


def _storable(node: Node) -> Node:
    return elementwise.widen(node, u8) if node.dtype is comparison else node


def read(result: Result) -> Value:
    """The value that `keep` stored, for a later launch."""
    if isinstance(result, Buffer):
        return Value(builder.load(result))
    own = {name: read(buffer) for name, buffer in result.parts.items()}
    factor = own.pop("global_scale", None)
    parts = Parts(result.format, own, factor)
    arrangement = result.layout if result.layout.is_for_products else None
    return Quantized(
        attrs.evolve(parts, layout=result.layout, bank=result.bank, arrangement=arrangement)
    )


def buffers_behind(value: Value) -> dict[str, Buffer] | None:
    """The buffers that hold exactly `value`, by suffix, or None if it is computed."""
    nodes = {}
    if isinstance(value, Quantized):
        parts = value._readable
        nodes = {f".{name}": array._node for name, array in parts.arrays.items()}
        if parts.factor is not None:
            nodes[".global_scale"] = parts.factor._node
    elif value._node.op is not Op.LOAD or not _is_rearranged(value._node.buffer.layout):
        nodes = {"": value._node}
    if not nodes or any(node.op is not Op.LOAD for node in nodes.values()):
        return None
    return {suffix: node.buffer for suffix, node in nodes.items()}


def _is_rearranged(layout: Layout) -> bool:
    return layout.is_described or layout.is_tiled


def holds_one_element(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape) and static_size(shape) == 1
