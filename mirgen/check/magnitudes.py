"""Integers of every size, so that lengths and positions cross pages and tiles."""

from __future__ import annotations

from typing import Any

import numpy as np

from mirgen.api.variant import Variant
from mirgen.check.groups import extent_parameters
from mirgen.check.roles import integer_parameters, lookups
from mirgen.compiler.template_kernel import is_stock
from mirgen.ir.declaration import is_present
from mirgen.ir.dims import Extent, evaluate
from mirgen.ir.graph import TemplateLaunch
from mirgen.ir.parameters import Scalar
from mirgen.ir.types import DType

# An author's reference may refuse large numbers, or loop over them, so it meets them gradually.
_GRADUAL = (*(2**bits for bits in (4, 5, 7, 9, 11, 13, 17, 21, 25, 29, 31)), 2**63)
_AT_ONCE = (2**10, 2**63)


def of_every_magnitude(
    shape: tuple[int, ...], low: int, high: int, rng: np.random.Generator
) -> np.ndarray:
    """Both ends, some spread evenly between them, and some evenly over their bit lengths."""
    even = rng.integers(low, high, shape, endpoint=True)
    bits = max(abs(low), abs(high)).bit_length()
    # Shifting brings a number toward 0 or -1.
    smaller = np.clip(even >> rng.integers(max(bits, 1), size=shape), low, high)
    kinds = rng.integers(16, size=shape)
    return np.select([kinds == 0, kinds == 1, kinds < 9], [low, high, even], smaller)


def free_integers(variant: Variant) -> list[str]:
    """The integer parameters that need be neither distinct nor in order."""
    program, declaration = variant.program, variant.declaration
    bound = extent_parameters(program)
    bound |= {name for one in lookups(program) if one.scatters for name in one.parameters}
    return [
        name
        for name in declaration.parameters
        if name not in bound and (dtype := _type(variant, name)) and dtype.kind == "int"
    ]


def _type(variant: Variant, name: str) -> DType | None:
    parameter = variant.declaration.parameters[name]
    if isinstance(parameter, Scalar):
        return parameter.type
    setting = variant.settings[name] if name in variant.declaration.tensors else None
    return setting if is_present(setting) and isinstance(setting, DType) else None


def _is_authors(variant: Variant, name: str) -> bool:
    """Whether the author's own kernel gets it, or anything that a step before may make of it."""
    own = [
        one
        for one in variant.program.launches
        if isinstance(one, TemplateLaunch) and not is_stock(one)
    ]
    read = {
        one for launch in own for node in launch.values.values() for one in integer_parameters(node)
    }
    return name in read or bool(read - set(variant.declaration.parameters))


def ceilings(variant: Variant, name: str) -> list[int]:
    """The bounds under which a parameter is drawn, each for a call of its own."""
    tensor = variant.declaration.tensors.get(name)
    if tensor is not None and tensor.check_range:
        return [2**63]
    dtype = _type(variant, name)
    assert dtype is not None
    end = np.iinfo(dtype.numpy).max + 1
    return sorted({min(one, end) for one in (_GRADUAL if _is_authors(variant, name) else _AT_ONCE)})


def with_integers_below(
    variant: Variant,
    arguments: dict[str, Any],
    sizes: dict[str, int],
    name: str,
    ceiling: int,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Only mirgen's own kernels promise to take negative ones; a template may trust its caller."""
    dtype, parameter = _type(variant, name), variant.declaration.parameters[name]
    assert dtype is not None
    limits = np.iinfo(dtype.numpy)
    low = 0 if _is_authors(variant, name) else max(-ceiling // 4, limits.min)
    high = min(ceiling - 1, limits.max)
    if not isinstance(parameter, Scalar):
        like = arguments[name]
        return arguments | {name: of_every_magnitude(like.shape, low, high, rng).astype(like.dtype)}
    value = int(rng.integers(high // 2, high, endpoint=True))
    for bound, keep_within in ((parameter.max, min), (parameter.min, max)):
        if bound is not None:
            edge = evaluate(bound.term, sizes) if isinstance(bound, Extent) else bound
            value = int(keep_within(value, edge))
    return arguments | {name: value}
