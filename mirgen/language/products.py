"""Matrix products."""

from __future__ import annotations

import attrs

from mirgen.ir.dims import UNLIMITED, show_shape, spans_in
from mirgen.ir.formats import Format
from mirgen.ir.graph import Node, Product
from mirgen.ir.layouts import GROUPED, PACKED
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.pairings import byte_obstacle, scales_after
from mirgen.ir.types import bf16, f16, f32
from mirgen.language import builder, indexing
from mirgen.language.groups import Groups
from mirgen.language.quantization import PickedRows, Quantized
from mirgen.language.recipes import Parts, decode, stored_value
from mirgen.language.values import Value, node_of


def matmul(x: Value, weight: Value, groups: Groups | None = None) -> Value:
    """`x @ weight.T`, summed in f32. With `groups`, `weight` is a bank and each row takes its own.

    `weight` is a parameter, in x's type or in any format. x is bf16, f16 or quantized. Two
    quantized operands meet on the 8-bit tensor cores where their formats allow it.
    """
    if not isinstance(x, Value) or not isinstance(weight, Value):
        raise mistake("matmul takes two values, in an operator's body; ops.linear takes arrays")
    if not isinstance(groups, Groups | None):
        raise mistake(f"groups must be an mg.Groups, not {type(groups).__name__}")
    if (
        len(x.shape) != 2
        or len(weight.shape) != (2 if groups is None else 3)
        or x.shape[1] != weight.shape[-1]
    ):
        wanted = "[N, K]" if groups is None else "[matrices, N, K]"
        raise mistake(
            f"cannot multiply shapes {show_shape(x.shape)} and {show_shape(weight.shape)}; "
            f"they must be [rows, K] and {wanted}"
        )
    if not isinstance(x.shape[1], int):
        raise mistake(f"cannot sum over {x.shape[1]}, which is not static")
    shape = (x.shape[0], weight.shape[-2])
    if spans_in(shape):
        raise mistake("matmul takes no span; use mg.einsum")
    for size in shape:
        builder.current().require(UNLIMITED - size, f"{size} must be at most {UNLIMITED}")
    grouping = None if groups is None else groups._bind(shape[0], weight.shape[0])
    parts = weight._parts if isinstance(weight, Quantized) else None
    format = parts.format if parts else None
    if parts and parts.arrangement is GROUPED:
        raise mistake(f"only x can have the grouped layout, but the weights are grouped {format}")
    x_parts = _with_row_scales(x._parts, groups) if isinstance(x, Quantized | PickedRows) else None
    x_format, is_packed = x_parts.format if x_parts else None, bool(parts and parts.arrangement)
    takes_codes = x_format is not None and not byte_obstacle(x_format, format, is_packed)
    takes_codes &= not builder.current().decodes_rows
    rows, row_factor = _rows(x, x_parts, takes_codes)
    stored, column_factor = _weights(weight, rows["x"], groups, takes_codes)
    operands = {"x": rows["x"], **stored, **rows}
    detail = Product(format, grouping, tuple(operands), x_format, takes_codes)
    inputs = [*operands.values(), *([grouping.matrix] if grouping else [])]
    product = Value(builder.add(Op.PRODUCT, inputs, shape, f32, detail))
    if column_factor is not None:
        product = product * column_factor
    factor = parts.factor if parts else None
    if factor is not None and factor.shape:
        # A dense weight whose rows may span several axes has a factor for each row.
        factor = factor if groups is None else factor[groups.index][:, None]
    if row_factor is not None:
        factor = row_factor if factor is None else row_factor * factor
    return product if factor is None else product * factor


def _rows(x: Value, parts: Parts | None, takes_codes: bool) -> tuple[dict[str, Node], Value | None]:
    """x's arrays as rows in memory, perhaps picked by ids, and the factor that they still lack."""
    if parts is None:
        node = node_of(x)
        if node.dtype not in (bf16, f16):
            raise mistake(f"x is {node.dtype}, but matmul takes bf16 or f16; round it with .to")
        return {"x": node if _table_of(node).op is Op.LOAD else _kept(node, "rows")}, None
    factor = parts.factor
    if factor is not None and factor.shape:
        factor = factor[:, None]
    if not takes_codes:
        return {"x": _decoded(parts)}, factor
    data, scales = (_in_memory(parts, name) for name in ("data", "scales"))
    if parts.format.block_columns:
        return {"x": data, "x_scales": scales}, factor
    scale = stored_value(Value(scales), parts.format.scale)
    return {"x": data}, scale if factor is None else scale * factor


def _table_of(node: Node) -> Node:
    """What these rows are picked from by ids, or else the rows themselves."""
    gathers = node.op is Op.GATHER and node.axis == 0 and len(node.inputs[1].shape) == 1
    return node.inputs[0] if gathers else node


def _kept(node: Node, name: str, quantized: tuple[Format, int] | None = None) -> Node:
    kept: dict[object, Node] = builder.current().kept_rows
    if node not in kept:
        kept[node] = builder.keep_early(node, name, quantized=quantized)
    return kept[node]


def _decoded(parts: Parts) -> Node:
    kept, key = builder.current().kept_rows, tuple(one._node for one in parts.arrays.values())
    if key not in kept:
        # An FP4 or FP8 code times a byte-sized scale is exact in bf16.
        kept[key] = decode(attrs.evolve(parts, factor=None)).to(bf16)._node
    return _kept(kept[key], "rows")


def _in_memory(parts: Parts, name: str) -> Node:
    node = parts.arrays[name]._node
    table = _table_of(node)
    # Scales in the grouped layout are gathered by ids of their own.
    if table.op is Op.LOAD and not table.buffer.layout.is_tiled:
        return node
    if table is node or table.op is Op.LOAD:
        return _kept(node, f"rows.{name}", parts.blocks)
    return indexing.gather(_kept(table, f"rows.{name}", parts.blocks), node.inputs[1])


def _with_row_scales(parts: Parts, groups: Groups | None) -> Parts:
    if parts.arrangement is PACKED:
        raise mistake("only weights can be packed, not x")
    if parts.arrangement is None:
        return parts
    if groups is None:
        raise mistake("x has the grouped layout, which only a grouped product can read")
    places = groups._scale_places
    buffer = parts.scales._node.buffer
    if buffer.role == "input":
        buffer.shape = (places.size, buffer.shape[-1])
    scales = Value(builder.load(buffer))[places.rows][
        :, : parts.format.scale_columns(int(parts.shape[-1]))
    ]
    return attrs.evolve(parts, arrays={**parts.arrays, "scales": scales}, arrangement=None)


def _weights(
    weight: Value, rows: Node, groups: Groups | None, takes_codes: bool
) -> tuple[dict[str, Node], Value | None]:
    """The arrays that the product reads, and the scale of each column if it leaves that out."""
    is_quantized = isinstance(weight, Quantized)
    arrays = dict(weight._parts.arrays) if isinstance(weight, Quantized) else {"data": weight}
    stored = {name: node_of(array) for name, array in arrays.items()}
    data = stored["data"]
    if not is_quantized and data.dtype is not rows.dtype:
        name = data.buffer.name if data.op is Op.LOAD else "the weight"
        raise mistake(f"{name} is {data.dtype}, but must be quantized or {rows.dtype}, as x is")
    if any(node.op is not Op.LOAD for node in stored.values()):
        raise mistake("the weight of a product must be a whole parameter; slice it in the call")
    format = weight.dtype
    if not is_quantized or takes_codes or not scales_after(format):
        return stored, None
    scales = Value(stored.pop("scales"))
    if groups is not None:
        scales = scales[groups.index]
    if format.block == "matrix" and isinstance(weight.shape[-2], int):
        scales = scales[..., :1, :]
    return stored, stored_value(scales[..., 0], format.scale)
