"""Matrix products, in float64."""

from collections.abc import Callable, Sequence

import numpy as np

from mirgen.ir.formats import Format
from mirgen.ir.graph import Node
from mirgen.ir.pairings import (
    LEAST_FOLDED_SCALE,
    MAX_E4M3_ZERO,
    PROMOTED_COLUMNS,
    folds_scales,
    headroom,
)
from mirgen.ir.types import DType
from mirgen.reference.numerics import Array, convert, decode


def find_groups(rows: Array, offsets: Array, capacity: int) -> Array:
    groups = np.full(capacity, -1)
    for group in np.flatnonzero(rows):
        groups[offsets[group] : offsets[group] + rows[group]] = group
    return groups


def multiply(
    node: Node, inputs: Sequence[Array], combine: Callable[[Array, Array], Array] | None = None
) -> Array:
    """`combine` takes the place of `x @ weights.T`, to find a bound."""
    product, times = node.product, combine or (lambda x, weights: x @ weights.T)
    x = rows_of(node, inputs)
    arrays = {name: one for name, one in product.named(inputs).items() if not name.startswith("x")}
    if product.grouping is None:
        return np.asarray(times(x, _weights(node, arrays)))
    matrix_of_row = inputs[-1]
    result = np.zeros((len(x), arrays["data"].shape[1]))
    for matrix in np.unique(matrix_of_row[matrix_of_row >= 0]):
        rows = matrix_of_row == matrix
        own = {name: one[matrix] for name, one in arrays.items()}
        result[rows] = times(x[rows], _weights(node, own))
    return result


def rows_of(node: Node, inputs: Sequence[Array]) -> Array:
    format, arrays = node.product.x_format, node.product.named(inputs)
    if format is None or not node.product.takes_codes:
        return arrays["x"].astype(np.float64)
    x = decode(arrays["x"], format.element).astype(np.float64)
    return x * _spread(arrays["x_scales"], format.scale, format, x) if "x_scales" in arrays else x


def _weights(node: Node, arrays: dict[str, Array]) -> Array:
    format = node.product.format
    if format is None:
        return arrays["data"].astype(np.float64)
    values = decode(arrays["data"], format.element)
    if node.product.takes_codes:
        values = values.astype(np.float64)
    if format.zero == "integer":
        zeros = _spread(arrays["zeros"], None, format, values)
        too_large = node.product.takes_codes & (zeros > MAX_E4M3_ZERO)
        values = values - np.where(too_large, np.float32(np.nan), zeros)
    if "scales" in arrays:
        scales = _spread(arrays["scales"], format.scale, format, values)
        is_folded = node.product.takes_codes and folds_scales(format)
        values = values * (_as_folded(scales) if is_folded else scales)
    if format.zero == "offset":
        values = values + _spread(arrays["zeros"], format.scale, format, values)
    if node.product.takes_codes or format.has_staged_scales:
        return values.astype(np.float64)
    room = np.float32(headroom(format, node.activation))
    return convert(values / room, node.activation).astype(np.float64) * room


def _as_folded(scales: Array) -> Array:
    length = scales.shape[-1]
    largest = np.maximum.reduceat(scales, np.arange(0, length, PROMOTED_COLUMNS), axis=-1)
    least = largest[..., np.arange(length) // PROMOTED_COLUMNS] * np.float32(LEAST_FOLDED_SCALE)
    return np.asarray(np.maximum(scales, least))


def _spread(stored: Array, dtype: DType | None, format: Format, like: Array) -> Array:
    """Each block's number, for each of its columns."""
    numbers = decode(stored, dtype) if dtype and dtype.bits == 8 else stored.astype(np.float32)
    length = like.shape[-1]
    return numbers[..., np.arange(length) // (format.block_columns or length)]
