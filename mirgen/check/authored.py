"""The ranges and inputs that a spec's author gives for made-up calls."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mirgen.api.variant import Variant
from mirgen.check.magnitudes import of_every_magnitude
from mirgen.errors import MirgenError
from mirgen.ir.dims import Extent, evaluate
from mirgen.ir.locations import Location, blame


def with_authors_inputs(
    variant: Variant,
    arguments: Mapping[str, Any],
    sizes: Mapping[str, int],
    rng: np.random.Generator,
) -> dict[str, Any]:
    changed = dict(arguments)
    for name, tensor in variant.declaration.tensors.items():
        if tensor.check_range and isinstance(like := arguments[name], np.ndarray):
            low, high = (
                evaluate(one.term, sizes) if isinstance(one, Extent) else one
                for one in tensor.check_range
            )
            changed[name] = _within(name, like, low, high, rng) if like.size else like
    for maker in variant.declaration.input_makers:
        code = getattr(maker, "__code__", variant.declaration.function.__code__)
        try:
            changed |= _checked(maker(dict(changed), rng), changed)
        except Exception as error:  # noqa: BLE001 (it may raise anything)
            raise blame(error, Location(code.co_filename, code.co_firstlineno)) from None
    return changed


def _within(
    name: str, like: np.ndarray, low: float, high: float, rng: np.random.Generator
) -> np.ndarray:
    if like.dtype.kind in "iub":
        limits = np.iinfo(np.uint8 if like.dtype.kind == "b" else like.dtype)
        low, high = max(math.ceil(low), limits.min), min(math.floor(high), limits.max)
    if low > high:
        raise MirgenError(f"the check_range of {name} is empty here: from {low} to {high}")
    if isinstance(low, int) and isinstance(high, int) and like.dtype.kind in "iub":
        return of_every_magnitude(like.shape, low, high, rng).astype(like.dtype)
    return np.asarray(rng.uniform(low, high, like.shape), np.float32).astype(like.dtype)


def _checked(own: Any, made: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(own, Mapping):
        raise MirgenError(f"check_inputs must return a dict of arguments, not {type(own).__name__}")
    for name, value in own.items():
        if name not in made:
            raise MirgenError(f"check_inputs returns {name!r}, which is none of {', '.join(made)}")
        if isinstance(like := made[name], np.ndarray) and (
            not isinstance(value, np.ndarray) or value.dtype != like.dtype
        ):
            found = getattr(value, "dtype", type(value).__name__)
            raise MirgenError(f"check_inputs gives {name} as {found}, not an array of {like.dtype}")
    return dict(own)
