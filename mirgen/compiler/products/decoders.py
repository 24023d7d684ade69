"""Composes the C++ type that decodes a product's weights, from the fields of their format."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mirgen.compiler.cuda.text import element_type
from mirgen.compiler.products.problem import Pass
from mirgen.ir.elements import levels
from mirgen.ir.formats import Format
from mirgen.ir.graph import Node
from mirgen.ir.layouts import PACKED
from mirgen.ir.ops import Op
from mirgen.ir.pairings import byte_obstacle, folds_scales, headroom
from mirgen.ir.types import DType, bf16, e4m3, e8m0, f16, f32

# In templates/device/scales.cuh, where the name is not that of the type.
_SCALE_TYPES = {e8m0: "E8m0Scale", f32: "F32Scale"}


def stages_scales(product: Node) -> bool:
    format = product.product.format
    return format is not None and format.has_staged_scales and not product.product.takes_codes


def describe(products: Sequence[Node]) -> Pass:
    first = products[0]
    x, data = first.inputs[:2]
    format, staged = first.product.format, stages_scales(first)
    return Pass(
        length=int(x.shape[1]),
        products=len(products),
        bits=format.element.bits if format else 16,
        block=format.block_columns if format and staged else None,
        packed=data.buffer.layout is PACKED,
        gathers=x.op is Op.GATHER,
        # An e8m0 scale may not fit in f16.
        scales_sums=bool(format and staged and format.scale is e8m0 and x.dtype is f16),
        x_bits=first.activation.bits,
        has_x_scales="x_scales" in first.product.operands,
        rows_per_scale=_rows_per_scale(first),
        has_tiny_blocks=bool(format and (format.block_columns or 0) % 16),
    )


def _rows_per_scale(product: Node) -> int:
    """A bank's blocks may run on from one matrix into the next, and so may a run-time N's."""
    format, columns = product.product.format, product.shape[1]
    if format is None or not isinstance(columns, int):
        return 1
    return math.gcd(format.block_rows, columns if product.product.grouping else 0)


def byte_type(product: Node) -> str:
    """What the 8-bit tensor cores take the weights as."""
    format = product.product.format
    return "e5m2" if format and folds_scales(format) else product.activation.name


def gain(product: Node) -> int:
    """What the decoding leaves out of the sums."""
    own, format = describe([product]), product.product.format
    if format is None:
        return 1
    if not stages_scales(product):
        return headroom(format, product.activation)
    if own.bits != 4 or own.scales_sums:
        return 1
    if own.packed:
        return 2**7 if format.scale is e4m3 else 2**16
    return 2**7 if product.activation is f16 else 2**5


def unit_type(product: Node, pitch: int, uses_wgmma: bool) -> str:
    """That of a thread's share of a unit. `pitch` is the length of its rows in shared memory."""
    own, format = describe([product]), product.product.format
    if format is None:
        return f"Weights<Activation, PlainCodes<{pitch}>, NoScales, false>"
    if stages_scales(product):
        return _with_staged_scales(format, own, pitch, uses_wgmma)
    element = element_type(format.element)
    scale = _SCALE_TYPES.get(format.scale, format.scale.name)
    zero = {None: "Absent", "integer": "ZeroPoint", "offset": scale}[format.zero]
    if "scales" not in product.product.operands:
        scale = "Absent"
    if product.product.takes_codes:
        if not own.decodes:
            return f"ByteWeights<{scale}>"
        if folds_scales(format):
            return f"FoldedWeights<{pitch}>"
        if format.zero:
            return f"ZeroPointWeights<{pitch}, {scale}>"
        words = levels(format.element).astype(e4m3.numpy).view("<u4").tolist()
        return f"TableWeights<{pitch}, {scale}, {', '.join(f'0x{one:08X}' for one in words)}>"
    codes = "PackedCodes" if own.packed else f"StoredCodes<{own.bits}, {pitch}>"
    parts = f"Activation, {element}, {scale}, {zero}"
    if _fits_pairs(format, product.activation, scale != "Absent"):
        scaling = f"PairScaling<{parts}>"
    else:
        scaling = f"FloatScaling<{parts}, {gain(product)}>"
    return f"ComposedWeights<{codes}, {scaling}, {math.gcd(format.block_columns or 0, own.unit)}>"


def _with_staged_scales(format: Format, own: Pass, pitch: int, uses_wgmma: bool) -> str:
    any_order = str(not uses_wgmma and not own.scales_sums).lower()
    codes = f"Fp8Codes<{pitch}>" if own.bits == 8 else f"StoredFp4Codes<{pitch}, {any_order}>"
    scales = f"{format.scale.name.capitalize()}Scales"
    if own.packed:
        return f"Weights<Activation, PackedFp4Codes, {scales}, true>"
    return f"Weights<Activation, {codes}, {scales}, false>"


def _fits_pairs(format: Format, activation: DType, is_scaled: bool) -> bool:
    """Whether 16-bit arithmetic decodes it with a single rounding, two weights at a time."""
    if format.element.kind != "int" or format.element.bits > 4 or headroom(format, activation) > 1:
        return False
    exact = (activation, e4m3, e8m0) if activation is bf16 else (activation, e4m3)
    # An f16 scale is the sum of two bf16 values.
    return (
        not is_scaled or format.scale in exact or (format.scale is f16 and format.zero != "offset")
    )


def block_sizes(product: Node) -> tuple[int, int, int]:
    """The rows and columns of a block of weights, and the columns of one of x."""
    format, x_format = product.product.format, product.product.x_format
    length = int(product.inputs[0].shape[1])
    own, of_x = (one.block_columns if one else None for one in (format, x_format))
    return format.block_rows if format else 1, own or length, of_x or length


def cores_note(product: Node) -> str:
    """For `mirgen show`: where a quantized x is multiplied, and why."""
    own = product.product
    if own.x_format is None:
        return ""
    if why := byte_obstacle(own.x_format, own.format, describe([product]).packed):
        return f"; x is decoded to bf16 first, since {why}"
    return f"; on the {product.activation} tensor cores" + (
        ", which sm_80 lacks, so there it widens the codes to f16" * (product.activation is e4m3)
    )
