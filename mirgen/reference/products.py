"""Matrix products, in float64."""

from collections.abc import Callable, Sequence

import numpy as np

from mirgen.ir.graph import Product
from mirgen.reference.numerics import Array, decode


def find_groups(rows: Array, offsets: Array, capacity: int) -> Array:
    groups = np.full(capacity, -1)
    for group in np.flatnonzero(rows):
        groups[offsets[group] : offsets[group] + rows[group]] = group
    return groups


def multiply(
    product: Product, inputs: Sequence[Array], each: Callable[[Array], Array] = np.asarray
) -> Array:
    """`inputs` are the node's. `each` is applied to both operands, as np.abs is for a bound."""
    x, *stored = inputs
    x = each(x.astype(np.float64))
    if product.grouping is None:
        return np.asarray(x @ each(_weights(product, stored)).T)
    *stored, matrix_of_row = stored
    result = np.zeros((len(x), stored[0].shape[1]))
    for matrix in np.unique(matrix_of_row[matrix_of_row >= 0]):
        rows = matrix_of_row == matrix
        result[rows] = x[rows] @ each(_weights(product, [part[matrix] for part in stored])).T
    return result


def _weights(product: Product, stored: Sequence[Array]) -> Array:
    format = product.format
    if format is None:
        return stored[0].astype(np.float64)
    scales = np.repeat(decode(stored[1], format.scale), format.block or 1, axis=-1)
    return np.asarray(decode(stored[0], format.element) * scales, np.float64)
