"""Joins the matrices that take the same x, so that one launch serves them all."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from mirgen.errors import MirgenError
from mirgen.ir.formats import FORMATS, Format
from mirgen.ir.layouts import COLUMN, LINEAR
from mirgen.ir.types import f32, type_named
from mirgen.layers.checks import Facts, check_bias, check_fit, check_weight
from mirgen.layers.packing import wait_for
from mirgen.runtime.arrays import Library, adopt, library_of
from mirgen.runtime.quantized import QuantizedTensor


@attrs.frozen
class Stack:
    weight: Any
    bias: Any
    # For each of the weight's rows, the global scale of the matrix that it came from.
    scales: Any


def stack(weights: Sequence[Any], bias: Any) -> Stack:
    """`bias` is None, the whole stack's, or a list with each matrix's or None."""
    if not weights:
        raise MirgenError("the list of weights is empty")
    facts = [check_weight(f"weight[{place}]", one, ("N", "K")) for place, one in enumerate(weights)]
    for own, weight in zip(facts, weights, strict=True):
        check_fit(own, (own.shape[0], facts[0].shape[1]), facts[0])
        if not _are_alike(weight, weights[0]) and own.type != facts[0].type:
            raise MirgenError(f"{own.name} is {own.type}, but weight[0] is {facts[0].type}")
    rows = [one.shape[0] for one in facts]
    if isinstance(bias, list | tuple):
        bias = _joined_bias(bias, facts)
    if not isinstance(weights[0], QuantizedTensor):
        return Stack(_joined(weights, rows), bias, None)
    for own, weight in zip(facts, weights, strict=True):
        if weight._layout not in (LINEAR, COLUMN) or not _are_alike(weight, weights[0]):
            raise MirgenError(f"{own.name} is {own.type}, but must be linear {weights[0].format}")
    return Stack(_joined_quantized(weights, rows), bias, _global_scales(weights, rows))


def _are_alike(weight: Any, other: Any) -> bool:
    are_quantized = isinstance(weight, QuantizedTensor) and isinstance(other, QuantizedTensor)
    return are_quantized and bool(weight.format._is_like(other.format))


def _joined_bias(biases: Sequence[Any], weights: Sequence[Facts]) -> Any:
    if len(biases) != len(weights):
        raise MirgenError(f"there are {len(weights)} weights, but {len(biases)} biases")
    for place, (bias, weight) in enumerate(zip(biases, weights, strict=True)):
        check_bias(f"bias[{place}]", bias, weight.shape[:1], weight)
    types = {_library(one).view(adopt(one)).dtype for one in biases if one is not None}
    if len(types) > 1:
        raise MirgenError(f"the biases must have one type, not {' and '.join(sorted(types))}")
    return _joined(biases, [one.shape[0] for one in weights]) if types else None


def _joined_quantized(weights: Sequence[Any], rows: Sequence[int]) -> QuantizedTensor[Any]:
    format = stacked_format(weights[0].format, rows)
    shared = weights[0].format.block_rows
    blocks = [-(-count // shared) for count in rows]
    parts = [[getattr(one, name) for one in weights] for name in ("scales", "zeros")]
    if format.block_rows != shared:
        picks = [(np.arange(count) // shared).tolist() for count in rows]
        parts = [
            [None if one is None else one[own] for one, own in zip(part, picks, strict=True)]
            for part in parts
        ]
        blocks = [*rows]
    scales, zeros = (None if part[0] is None else _joined(part, blocks) for part in parts)
    return QuantizedTensor(
        format, _joined([one.data for one in weights], rows), scales, zeros=zeros
    )


def stacked_format(format: Format, rows: Sequence[int]) -> Format:
    """Where a block would span two matrices, each row gets its own copy of its scales."""
    if not any(count % format.block_rows for count in rows[:-1]):
        return format
    block = format.block_columns and (1, format.block_columns)
    own = attrs.evolve(format, name=f"{format}_by_row", block=block)
    return next((one for one in FORMATS if one._is_like(own)), own)


def _global_scales(weights: Sequence[Any], rows: Sequence[int]) -> Any:
    given = [one.global_scale for one in weights]
    if all(one is None for one in given):
        return None
    numbers = [1 if one is None else one if isinstance(one, float) else one.item() for one in given]
    library = _library(weights[0].data)
    device = library.view(weights[0].data).device
    with library.allocating(device, None):
        scales = library.empty((sum(rows),), f32, device)
        library.fill(scales, np.repeat(np.array(numbers, np.float32), rows))
    wait_for(weights[0].data)
    return scales


def _joined(arrays: Sequence[Any], rows: Sequence[int]) -> Any:
    """One after another. None stands for zeros."""
    arrays = [None if one is None else adopt(one) for one in arrays]
    first = next(one for one in arrays if one is not None)
    library = _library(first)
    view = library.view(first)
    if any(one is not None and _library(one) is not library for one in arrays):
        raise MirgenError("stacked matrices must be arrays of one library")
    with library.allocating(view.device, None):
        whole = library.empty((sum(rows), *view.shape[1:]), type_named(view.dtype), view.device)
        for one, stop, count in zip(arrays, np.cumsum(rows).tolist(), rows, strict=True):
            if one is None:
                library.as_bytes(whole[stop - count : stop])[...] = 0
            else:
                whole[stop - count : stop] = one
    wait_for(whole)
    return whole


def _library(array: Any) -> Library:
    library = library_of(type(adopt(array)))
    assert library is not None
    return library
