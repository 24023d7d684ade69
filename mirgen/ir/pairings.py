"""How the formats of a product's two operands meet on the tensor cores."""

import math

import numpy as np

from mirgen.ir.elements import levels
from mirgen.ir.formats import Format
from mirgen.ir.types import DType, e2m1, e4m3, e8m0, f16, f32, i8

# The 8-bit tensor cores sum so many columns, before scales apply and f32 takes over.
PROMOTED_COLUMNS = 128
# A scale that is folded into its codes is at least this much of the largest among those columns.
LEAST_FOLDED_SCALE = 2.0**-26
# Beyond it, a 4-bit code less its zero point is no E4M3 value.
MAX_E4M3_ZERO = 16


def byte_obstacle(x: Format, weight: Format | None, is_packed: bool = False) -> str | None:
    """Why the codes of x cannot go to the 8-bit tensor cores as they are."""
    if x.element not in (e4m3, i8) or x.zero:
        return "x's codes are not plain E4M3 or INT8"
    if not _spans_sums(x) or (x.block_columns and x.scale is not f32):
        return f"x's scales are neither by row, nor f32 for multiples of {PROMOTED_COLUMNS} columns"
    if weight is None:
        return "the weights have 16 bits"
    if not _converts(weight, x.element):
        return f"the weights' codes are not exact in {x.element}"
    if not _spans_sums(weight) and not folds_scales(weight):
        return f"the weights' scales change within {PROMOTED_COLUMNS} columns"
    return "the weights were packed without input_format" if is_packed else None


def folds_scales(weight: Format) -> bool:
    """Whether each code takes on its scale as it becomes E5M2, which powers of two allow."""
    is_power = weight.element is e2m1 and weight.scale is e8m0
    return is_power and not _spans_sums(weight) and (weight.block_columns or 0) % 32 == 0


def _spans_sums(format: Format) -> bool:
    return (format.block_columns or 0) % PROMOTED_COLUMNS == 0


def _converts(weight: Format, element: object) -> bool:
    if weight.element.bits == 8:
        return weight.element is element and not weight.zero
    values = levels(weight.element)
    is_exact = np.array_equal(values.astype(e4m3.numpy).astype(np.float32), values)
    return element is e4m3 and is_exact and weight.zero != "offset"


def scales_after(weight: Format) -> bool:
    """Whether a 16-bit product leaves its scales to the epilogue, where they apply in f32."""
    return weight.block_columns is None and weight.zero != "offset"


def headroom(weight: Format, activation: DType) -> int:
    """What decoded weights are divided by, so that no e4m3 scale takes them past f16's range."""
    is_scaled = not weight.has_staged_scales and not scales_after(weight)
    if activation is not f16 or weight.scale is not e4m3 or not is_scaled:
        return 1
    reach = 256 if weight.zero else weight.element.largest + 1
    return 1 << max(math.ceil(math.log2(reach * e4m3.largest / f16.largest)), 0)
