"""Reductions, einsums and scans. Floats add in f64."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mirgen.ir.graph import Node
from mirgen.ir.ops import Op
from mirgen.reference.numerics import Array

# An einsum widens about this many elements at a time.
_WIDENED = 2**23


def lengths(node: Node, inputs: list[Array]) -> Any:
    """How many terms each element of a reduction has."""
    if node.bounds:
        return inputs[-1].astype(np.int64) - inputs[-2]
    return inputs[0].shape[node.reduced_axes[0]]


def terms(node: Node, inputs: list[Array]) -> Array:
    """Those of a sum or a maximum, where entries outside a span change nothing."""
    array, axis = inputs[0], node.axis
    if not node.bounds:
        return array
    places = np.arange(array.shape[axis]).reshape(-1, *[1] * (array.ndim - axis - 1))
    neutral = array.dtype.type(0) if node.op is Op.SUM else _lowest(array)
    return np.where((places >= inputs[1]) & (places < inputs[2]), array, neutral)


def _lowest(array: Array) -> Any:
    return array.dtype.type(-np.inf if array.dtype == np.float32 else np.iinfo(np.int64).min)


def reduce(node: Node, inputs: list[Array]) -> Array:
    array, axis = terms(node, inputs), node.axis
    if node.op is Op.SUM:
        wide = np.float64 if array.dtype == np.float32 else None
        return np.asarray(array.sum(axis, wide, keepdims=True, initial=0)).astype(array.dtype)
    top = array.max(axis, keepdims=True, initial=_lowest(array))
    has_plus_zero = ((array == 0) & ~np.signbit(array)).any(axis, keepdims=True)
    return np.asarray(np.where((top == 0) & has_plus_zero, abs(top), top))


def contract(node: Node, inputs: list[Array], change: Callable[[Array], Any] = np.asarray) -> Array:
    """An einsum in f64, of its operands after `change`."""
    (first, second), result = node.contraction.operands, node.contraction.result
    summed = node.contraction.summed
    sizes = dict(zip(first + second, inputs[0].shape + inputs[1].shape, strict=True))
    # Within one matrix product, all sums have the same bounds.
    varying = {
        one for bound in inputs[2:] for one, n in zip(result, bound.shape, strict=True) if n != 1
    }
    batch = [one for one in result if (one in first and one in second) or one in varying]
    own = [
        [one for one in result if one in letters and one not in batch]
        for letters in (first, second)
    ]
    leading = [sizes[one] for one in batch]

    def arranged(array: Array, letters: str, rest: list[str]) -> Array:
        order = [one for one in (*batch, *rest) if one in letters]
        moved = array.transpose([letters.index(one) for one in order])
        padded = np.expand_dims(moved, [at for at, one in enumerate(batch) if one not in letters])
        return np.broadcast_to(padded, [*leading, *padded.shape[len(batch) :]])

    a, b = (arranged(inputs[n], (first, second)[n], [*own[n], summed]) for n in (0, 1))
    bounds = [arranged(one, result, [*own[0], *own[1]]).reshape(leading) for one in inputs[2:]]
    widths = [math.prod(sizes[one] for one in letters) for letters in own]
    out = np.zeros([*leading, *widths])
    one_by_one = bounds or a.size + b.size > _WIDENED
    for at in np.ndindex(*leading) if one_by_one else [()]:
        within = slice(*(int(one[at]) for one in bounds)) if bounds else slice(None)
        x, y = (change(one[at][..., within].astype(np.float64)) for one in (a, b))
        x, y = (
            one.reshape(*out[at].shape[:-2], width, one.shape[-1])
            for one, width in zip((x, y), widths, strict=True)
        )
        out[at] = x @ y.swapaxes(-1, -2)
    order = [*batch, *own[0], *own[1]]
    return out.reshape([sizes[one] for one in order]).transpose([*map(order.index, result)])


def running_sums(array: Array) -> Array:
    wide = np.float64 if array.dtype == np.float32 else None
    return np.asarray(0 + array.cumsum(-1, wide)).astype(array.dtype)


def best_places(array: Array, count: int) -> Array:
    """The lower index wins a tie, and NaN comes last."""
    reverse = -array if array.dtype == np.float32 else ~array
    return np.argsort(reverse, axis=-1, kind="stable")[..., :count]
