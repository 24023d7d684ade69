"""The shapes of a variant's results, from arguments whose sizes may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from mirgen.api.variant import Variant
from mirgen.errors import MirgenError
from mirgen.ir.dims import Term, dims_in, evaluate, term_of
from mirgen.ir.graph import Buffer
from mirgen.ir.shapes import Sizing
from mirgen.runtime import scale_layouts
from mirgen.runtime.outputs import output_shape


def symbolic_sizing(variant: Variant, sample: Sizing, given: Mapping[str, Any]) -> Sizing:
    """As `settle` gave `sample` for the first call, which has passed all its checks."""
    declaration = variant.declaration
    axes, spans = _axes(variant, sample, given)
    static = {name: size for name, size in sample.sizes.items() if declaration.dims[name].static}
    sizes: dict[str, Any] = dict(static)
    for _ in declaration.dims:
        for term, actual in axes:
            unknown = set(dims_in(term)) - set(sizes)
            if len(unknown) == 1 and "//" not in repr(term):
                name = unknown.pop()
                offset, at_one = (evaluate(term, {**sizes, name: size}) for size in (0, 1))
                sizes[name] = actual if term == name else (actual - offset) // (at_one - offset)
    for term, actual in axes:
        # Comparing makes a guard, so that another static size compiles another graph.
        if evaluate(term, sizes) != actual:
            raise MirgenError(f"{variant.label}: these shapes are those of another variant")
    return Sizing(sample.sizes | sizes, spans)


def _axes(
    variant: Variant, sample: Sizing, given: Mapping[str, Any]
) -> tuple[list[tuple[Term, Any]], dict[str, tuple[int, ...]]]:
    """Each declared size with the actual one, and the leading axes of each spanning dim."""
    declaration = variant.declaration
    axes: list[tuple[Term, Any]] = [
        (name, given[name]) for name in declaration.dims if given.get(name) is not None
    ]
    spans: dict[str, tuple[int, ...]] = {}
    for name, tensor in declaration.tensors.items():
        terms = [term_of(axis) for axis in tensor.axes(variant.settings)]
        if not terms or not hasattr(given[name], "shape"):
            continue
        shape, first = tuple(given[name].shape), terms[0]
        if isinstance(first, str) and first in sample.spans:
            count = len(shape) - len(terms) + 1
            spans[first] = max(spans.get(first, ()), shape[:count], key=len)
            shape = (math.prod(shape[:count]), *shape[count:])
        axes += zip(terms, shape, strict=True)
    return axes, spans


def empty_result(buffer: Buffer, sizing: Sizing, device: Any) -> Any:
    """A tensor with the geometry of the one that the launcher allocates."""
    shape = output_shape(buffer, sizing)
    options = {"dtype": getattr(torch, buffer.dtype.numpy.name), "device": device}
    if buffer.addressing == "scales":
        strides = scale_layouts.column_strides(shape, buffer.bank)[0]
        return torch.empty_strided(shape, strides, **options)
    if buffer.addressing == "tiled":
        shape = scale_layouts.tiled_shape(shape, buffer.bank)
    return torch.empty(shape, **options)
