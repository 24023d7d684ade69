"""Turns plausible arguments into awkward ones."""

from __future__ import annotations

from typing import Any

import numpy as np

from mirgen.api.variant import Variant
from mirgen.check.groups import extent_parameters
from mirgen.check.roles import lookups, products, row_launches, weight_parameter
from mirgen.ir.graph import reachable
from mirgen.ir.layouts import LINEAR, layout_named
from mirgen.ir.ops import Op
from mirgen.ir.types import TENSOR_TYPES, DType, e8m0, f16
from mirgen.reference.numerics import convert
from mirgen.runtime.quantized import QuantizedTensor

_FLOAT_TYPES = {dtype.numpy: dtype for dtype in TENSOR_TYPES if dtype.kind == "float"}
# Above it a decoded weight may overflow, or not: kernels differ in when they apply the scale.
_LARGEST_SAFE_E8M0 = 246


def id_tensors(variant: Variant) -> set[str]:
    tensors = variant.declaration.tensors
    names = {name for lookup in lookups(variant.program) for name in lookup.parameters}
    names |= extent_parameters(variant.program)
    return {name for name, tensor in tensors.items() if name in names or tensor.holds_ids}


def with_bad_ids(
    variant: Variant, arguments: dict[str, Any], turn: int, rng: np.random.Generator
) -> dict[str, Any]:
    """Each `turn` gives the ids another of their types. About a third go out of range."""
    changed = dict(arguments)
    for name in sorted(id_tensors(variant)):
        tensor, ids = variant.declaration.tensors[name], arguments[name]
        if not isinstance(ids, np.ndarray):
            continue
        types: Any = tensor.types.values
        ids = ids.astype(types[turn % len(types)].numpy if tensor.holds_ids else ids.dtype)
        changed[name] = ids
        if name in extent_parameters(variant.program):
            continue
        limits = np.iinfo(ids.dtype)
        # The first size past the end of any axis, and ids that would be in range if cut to 32 bits.
        sizes = {size for one in arguments.values() for size in getattr(one, "shape", ())}
        wanted = (-1, limits.min, limits.max, 2**31, 2**32, 1 - 2**32, *sorted(sizes))
        largest = ids.max(initial=0)
        bad = [id for id in wanted if limits.min <= id <= limits.max and not 0 <= id <= largest]
        # No id is used twice, since one of these may be in range after all.
        places = np.flatnonzero(rng.random(ids.size) < 0.4)[: len(set(bad))]
        ids.flat[places] = rng.permutation(sorted(set(bad)))[: places.size]
    return changed


def with_extreme_values(
    variant: Variant, arguments: dict[str, Any], rng: np.random.Generator
) -> dict[str, Any]:
    # Only generated kernels promise to take any integer; a template may rely on its caller.
    roots = [root for launch in row_launches(variant.program) for root in launch.roots]
    loaded = {node.buffer.name for node in reachable(roots) if node.op is Op.LOAD}
    numbers = loaded - id_tensors(variant)
    weights = set(map(weight_parameter, products(variant.program)))
    changed = dict(arguments)
    for name, value in arguments.items():
        if _is_linear(value):
            changed[name] = _extreme_quantized(value, name in weights, rng)
        elif not isinstance(value, np.ndarray) or not value.size:
            continue
        elif value.dtype in _FLOAT_TYPES and value.ndim > 1:
            changed[name] = _extreme_floats(value, _FLOAT_TYPES[value.dtype], rng)
        elif value.dtype.kind in "iu" and name in numbers:
            limits = np.iinfo(value.dtype)
            anything = rng.integers(limits.min, limits.max, value.shape, value.dtype, endpoint=True)
            options = np.array([limits.min, limits.max, 0], value.dtype)
            changed[name] = _mix(_mix(value, anything, rng), rng.choice(options, value.shape), rng)
    return changed


def _is_linear(value: Any) -> bool:
    return isinstance(value, QuantizedTensor) and value._layout is LINEAR


def _mix(usual: np.ndarray, rare: Any, rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random(usual.shape) < 0.25, rare, usual)


def _extreme_floats(value: np.ndarray, dtype: DType, rng: np.random.Generator) -> np.ndarray:
    """One hardship for each row, since a single NaN would hide all others from a reduction."""
    rows = value.astype(np.float64).reshape(len(value), -1)
    for row, kind in zip(rows, rng.permutation(len(rows)) % 12, strict=True):
        match kind:
            case 0:
                row[...] *= 0
            case 1:
                row[...] *= 1 / dtype.largest
            case 2:
                row[...] *= dtype.largest / 8
            case 3:
                row[...] *= np.exp2(rng.uniform(-20, 12, row.size))
            case 4:
                row[...] = np.round(row * 4) / 4  # Ties, for narrower types.
            case 5 | 6 | 7 | 8:
                row[rng.integers(row.size)] = (np.nan, np.inf, -np.inf, dtype.largest)[kind - 5]
    with np.errstate(over="ignore"):
        return convert(rows.reshape(value.shape).astype(np.float32), dtype)


def _extreme_quantized(
    value: QuantizedTensor[np.ndarray], is_weight: bool, rng: np.random.Generator
) -> QuantizedTensor[np.ndarray]:
    scales = value.scales.copy()
    rows = rng.random(scales.shape[:-1]) < 0.5
    if (dtype := value.format.scale).bits > 8:
        low, high = (-140, 120) if dtype is not f16 else (-20, 10)
        with np.errstate(over="ignore"):
            scales[rows] = scales[rows] * np.exp2(rng.uniform(low, high, scales[rows].shape))
    else:
        scales[rows] = rng.integers(256, size=scales[rows].shape)
    if is_weight and value.format.scale is e8m0:
        scales[(scales > _LARGEST_SAFE_E8M0) & (scales < 255)] = _LARGEST_SAFE_E8M0
    return value._with_arrays(value.data, scales, *value._parts[2:])


def with_other_layouts(arguments: dict[str, Any]) -> dict[str, Any]:
    """Each linear quantized tensor in its format's tiled or column layout."""
    return {
        name: _other_layout(value) if _is_linear(value) and value.format.layouts[1:] else value
        for name, value in arguments.items()
    }


def _other_layout(value: QuantizedTensor[np.ndarray]) -> QuantizedTensor[np.ndarray]:
    layout, linear, bank = value.format.layouts[1], value.scales, value.scales.ndim > 2
    scales = layout_named(layout).arrange(linear, bank)
    return QuantizedTensor(value.format, value.data, scales, value.global_scale, layout)
