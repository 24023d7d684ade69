"""The shapes of a variant's results, from arguments whose sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from mirgen.ir.shapes import Sizing, settle
from mirgen.plan.signature import Array, Signature
from mirgen.runtime.outputs import output_shape


def symbolic_sizing(signature: Signature, given: Mapping[str, Any]) -> Sizing:
    """Comparing makes a guard, so that another static size compiles another graph."""
    rules = signature.shapes
    shapes = {
        name: tuple(given[name].shape)
        for name, axes in rules.axes.items()
        if axes and hasattr(given[name], "shape")
    }
    named = {name: given[name] for name in rules.dims if given.get(name) is not None}
    for name, size in signature.static_sizes.items():
        torch._check(named.get(name, size) == size)
    # The launcher checks the limits, for which a graph would need guards.
    return settle(rules, shapes, {**named, **signature.static_sizes}, checks_limits=False)


def empty_result(array: Array, sizing: Sizing, device: Any) -> Any:
    """A tensor with the geometry of the one that the launcher allocates."""
    shape, layout = output_shape(array, sizing), array.layout
    geometry = layout.stored_shape(shape, array.bank), layout.strides(shape, array.bank)
    return torch.empty_strided(
        *geometry, dtype=getattr(torch, array.dtype.numpy.name), device=device
    )
