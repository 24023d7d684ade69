"""Matrix products."""

from __future__ import annotations

import attrs

from mirgen.errors import either
from mirgen.ir.dims import UNLIMITED, show_shape
from mirgen.ir.formats import WEIGHT_FORMATS, Format
from mirgen.ir.graph import Node, Product
from mirgen.ir.layouts import GROUPED, PACKED
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.types import bf16, f16, f32
from mirgen.language import builder, storage
from mirgen.language.groups import Groups
from mirgen.language.quantization import Parts, Quantized, decode
from mirgen.language.values import Value, node_of


def matmul(x: Value, weight: Value, groups: Groups | None = None) -> Value:
    """`x @ weight.T`, summed in f32. With `groups`, `weight` is a bank and each row takes its own.

    `weight` is a parameter, in x's type or in nvfp4, mxfp4 or mxfp8. x is bf16, f16 or quantized.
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
    for size in shape:
        builder.current().require(UNLIMITED - size, f"{size} must be at most {UNLIMITED}")
    grouping = None if groups is None else groups._bind(shape[0], weight.shape[0])
    rows, row_factor = _rows(x, groups)
    stored, format, factor = _weights(weight, rows)
    inputs = [rows, *stored, *([grouping.matrix] if grouping else [])]
    product = Value(builder.add(Op.PRODUCT, inputs, shape, f32, Product(format, grouping)))
    if factor is not None and factor.shape:
        # A dense weight whose rows may span several axes has a factor for each row.
        factor = factor if groups is None else factor[groups.index][:, None]
    if row_factor is not None:
        factor = row_factor if factor is None else row_factor * factor
    return product if factor is None else product * factor


def _rows(x: Value, groups: Groups | None) -> tuple[Node, Value | None]:
    """x as rows in memory, perhaps picked by ids, and the global scale that they still lack."""
    factor = None
    if isinstance(x, Quantized):
        parts = _with_row_scales(x._parts, groups)
        factor = (
            parts.factor[:, None]
            if parts.factor is not None and parts.factor.shape
            else parts.factor
        )
        # An FP4 or FP8 code times a byte-sized scale is exact in bf16.
        x = decode(attrs.evolve(parts, factor=None)).to(bf16)
    node = node_of(x)
    if node.dtype not in (bf16, f16):
        raise mistake(f"x is {node.dtype}, but matmul takes bf16 or f16; round it with .to")
    gathers = node.op is Op.GATHER and node.axis == 0 and len(node.inputs[1].shape) == 1
    if (node.inputs[0] if gathers else node).op is Op.LOAD:
        return node, factor
    return storage.keep_early(node, "rows"), factor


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
    return attrs.evolve(parts, scales=scales, arrangement=None)


def _weights(weight: Value, rows: Node) -> tuple[list[Node], Format | None, Value | None]:
    """The arrays that hold the weights, their format, and their global scale."""
    format, factor = None, None
    if isinstance(weight, Quantized):
        parts = weight._parts
        format, factor = parts.format, parts.factor
        if not format.is_for_weights or parts.arrangement is GROUPED:
            shown = f"grouped {format}" if parts.arrangement else format
            known = either([*map(repr, WEIGHT_FORMATS)])
            raise mistake(f"weights may be {known}, but not {shown}")
        stored = [parts.data._node, parts.scales._node]
    else:
        stored = [node_of(weight)]
        if stored[0].dtype is not rows.dtype:
            name = stored[0].buffer.name if stored[0].op is Op.LOAD else "the weight"
            raise mistake(
                f"{name} is {stored[0].dtype}, but must be quantized or {rows.dtype}, as x is"
            )
    if any(node.op is not Op.LOAD for node in stored):
        raise mistake("the weight of a product must be a whole parameter; slice it in the call")
    return stored, format, factor
