"""Rearranges the codes of stored weights. NumPy arrays and PyTorch tensors serve alike."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import mirgen as mg


def namespace_of(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def contiguous(array: Any) -> Any:
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.contiguous()


def as_bytes(array: Any) -> Any:
    return (
        contiguous(array)
        .reshape(-1)
        .view(namespace_of(array).uint8)
        .reshape(*array.shape[:-1], array.shape[-1] * array.itemsize)
    )


def as_f32(array: Any) -> Any:
    """Bytes are taken as E8M0."""
    library = namespace_of(array)
    if array.dtype == library.uint8:
        array = array.view(mg.e8m0.numpy if library is np else library.float8_e8m0fnu)
    return library.asarray(array, dtype=library.float32)


def rows_in_words(words: Any, places: Sequence[int]) -> Any:
    """A byte for each code, from 32-bit words that hold row i of their few at `places[i]`."""
    library, bits = namespace_of(words), 32 // len(places)
    rows = [
        library.asarray((words >> bits * place) & (2**bits - 1), dtype=library.uint8)
        for place in places
    ]
    return library.stack(rows, -2).reshape(*words.shape[:-2], -1, words.shape[-1])


def in_pairs(codes: Any) -> Any:
    """Two codes of 4 bits in each byte, the first in its low half."""
    return as_bytes(codes[..., 0::2] | codes[..., 1::2] << 4)


def with_groups_together(weight: Any, groups: Any) -> tuple[Any, Any]:
    """The matrix with its columns sorted by `groups`, and their old places, or None if the same."""
    library, length = namespace_of(groups), weight.shape[-1]
    groups, block = groups.reshape(-1), weight.format.block_columns or length
    natural = library.arange(length, device=groups.device) // block
    if len(groups) != length:
        raise mg.MirgenError(f"g_idx has {len(groups)} entries, but there are {length} columns")
    # compressed-tensors fills it with -1 where nothing was reordered.
    if (groups == natural).all() or (groups == -1).all():
        return weight, None
    columns = library.argsort(groups, stable=True)
    if len(weight.shape) != 2 or not (groups[columns] == natural).all():
        raise mg.MirgenError(f"g_idx does not give each group {block} columns of one matrix")
    data = weight.data
    if weight.format.per_byte == 2:
        codes = library.stack([data & 15, data >> 4], -1).reshape(len(data), length)
        data = in_pairs(codes[:, columns])
    else:
        data = as_bytes(data[:, columns])
    return weight._with_arrays(data, *weight._parts[1:]), library.asarray(
        columns, dtype=library.int32
    )


def with_rows(weight: Any, rows: Any) -> Any:
    """`weight[rows]`."""
    if not isinstance(weight, mg.QuantizedTensor):
        return weight[rows]
    if weight.format.block_rows > 1:
        raise mg.MirgenError(f"the rows of {weight} cannot follow a g_idx, as they share scales")
    *arrays, factor = weight._parts
    return weight._with_arrays(*(None if one is None else one[rows] for one in arrays), factor)
