"""Plausible arguments for any variant."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mirgen.api.variant import Variant
from mirgen.check.authored import with_authors_inputs
from mirgen.check.devices import REFERENCE, Device
from mirgen.check.groups import group_sizes, sample_groups
from mirgen.check.roles import Lookup, lookups, products, row_launches, span_lengths
from mirgen.check.transfers import uploaded
from mirgen.ir.declaration import is_present
from mirgen.ir.dims import (
    Dim,
    Extent,
    SpanAxis,
    concrete,
    dims_in,
    evaluate,
    run_time_axes,
    static_size,
    term_of,
)
from mirgen.ir.formats import Format
from mirgen.ir.layouts import GROUPED, LINEAR, PACKED
from mirgen.ir.parameters import Scalar, Tensor
from mirgen.ir.types import DType, e4m3, f32
from mirgen.runtime.quantized import QuantizedTensor

# The size of a run-time dim that neither counts rows nor has to hold them.
_FEW = 3
# Integers that are not ids stay below this.
_SMALL = 8
# A span may be allowed far more than the arrays that it indexes hold.
_LONGEST_SPAN = 4096
# How far a dim may grow to meet what the body requires of it.
_MAX_GROWTH = 1024
# Larger arrays repeat this many random values. It is prime, so that rows and matrices still differ.
_PERIOD = 2**20 - 3


def sample_arguments(
    variant: Variant,
    rows: int,
    rng: np.random.Generator,
    groups: int = _FEW,
    *,
    given: Mapping[str, Any] | None = None,
    packer: Device = REFERENCE,
) -> dict[str, Any]:
    """NumPy arguments by name, within what the spec's author asks for.

    Those that are `given` stay. `packer` packs weights, which takes the reference a long time.
    """
    sizes = sample_sizes(variant, rows, groups)
    arguments = plausible_arguments(variant, sizes, rng, given=given, packer=packer)
    return with_authors_inputs(variant, arguments, sizes, rng) | dict(given or {})


def plausible_arguments(
    variant: Variant,
    sizes: dict[str, int],
    rng: np.random.Generator,
    *,
    given: Mapping[str, Any] | None = None,
    packer: Device = REFERENCE,
) -> dict[str, Any]:
    """Ids are in range, and distinct where they scatter."""
    declaration, settings = variant.declaration, variant.settings
    metadata = sample_groups(variant.program, sizes, rng)
    uses: dict[str, list[Lookup]] = {}
    for lookup in lookups(variant.program):
        for name in lookup.parameters:
            uses.setdefault(name, []).append(lookup)
    global_scales = {one.name for one in variant.program.buffers if one.is_global_scale}
    lengths = dict(span_lengths(variant.program))

    arguments = {name: sizes[name] for name in declaration.keyword_dims if name in sizes}
    for name, parameter in (declaration.parameters | declaration.scalars(settings)).items():
        own = uses.get(name, [])
        limit = min((evaluate(term_of(one.size), sizes) for one in own), default=_SMALL)
        if name in lengths and not own:
            limit = min(evaluate(lengths[name], sizes) + 1, _LONGEST_SPAN)
        if given and name in given:
            value = given[name]
        elif isinstance(parameter, Dim):
            value = sizes.get(name)
        elif isinstance(parameter, Scalar):
            default = declaration.signature.parameters[name].default
            value = _scalar(parameter, default, limit, sizes, rng)
        elif not isinstance(parameter, Tensor) or not is_present(settings[name]):
            value = settings[name]
        else:
            type, shape = settings[name], concrete(parameter.axes(settings), sizes)
            if isinstance(type, Format):
                value = _as_declared(variant, name, shape, sizes, rng, packer)
            elif name in metadata and metadata[name].shape == shape:
                value = metadata[name].astype(type.numpy)
            elif type.kind == "bool":
                value = rng.random(shape) < 0.5
            elif type.kind == "int":
                value = _integers(type, shape, limit, any(one.scatters for one in own), rng)
            elif name in global_scales:
                value = _factors(shape, rng) / np.float32(256)
            elif parameter.is_factor(settings, type):
                value = _factors(shape, rng)
            else:
                value = _normal(type, shape, rng)
            value = value if isinstance(type, Format) else np.asarray(value)
        arguments[name] = value
    return arguments


def sample_sizes(
    variant: Variant, rows: int, groups: int = _FEW, others: int = _FEW
) -> dict[str, int]:
    """Every dim's size. The one that counts rows gets `rows`, rounded up if it must be."""
    dims, settings = variant.declaration.dims, variant.settings
    sizes = {name: settings[name] for name in dims if dims[name].static and name in settings}
    moving = {
        name: dim
        for name, dim in dims.items()
        if not dim.static and (dim.only_if is None or settings[dim.only_if])
    }

    def assign(name: str, size: int) -> None:
        step, most = moving[name].multiple_of, moving[name].max
        sizes[name] = size + -size % step
        if most is not None:
            sizes[name] = min(sizes[name], most - most % step)

    counter = _row_dim(variant) or next(iter(moving), None)
    settled = group_sizes(variant.program, groups, rows) | ({counter: rows} if counter else {})
    for name in moving:
        assign(name, settled.get(name, others))
    for lookup in lookups(variant.program):
        # A table of rows gets room for every id; a bank of whole matrices would grow too large.
        if lookup.scatters or len(run_time_axes(lookup.table)) == 1:
            for name in set(dims_in(term_of(lookup.size))) - set(settled):
                rows_of_ids = tuple(
                    one for one in lookup.ids.shape if not isinstance(one, SpanAxis)
                )
                assign(name, max(sizes[name], math.prod(concrete(rows_of_ids, sizes)) + _FEW))
    for margin in variant.program.requirements:
        for name in dims_in(margin):
            larger = range(sizes[name], sizes[name] + _MAX_GROWTH, moving[name].multiple_of)
            enough = (size for size in larger if evaluate(margin, sizes | {name: size}) >= 0)
            sizes[name] = next(enough, sizes[name])
    return sizes


def _row_dim(variant: Variant) -> str | None:
    """That of a product or its groups, or the innermost one of the widest thing that is stored."""
    program = variant.program
    for node in (*products(program), *(one.group for one in program.groupings)):
        if names := dims_in(term_of(node.shape[0])):
            return names[0]
    shapes = [store.value.shape for launch in row_launches(program) for store in launch.stores]
    results = [one.shape for one in program.buffers if one.role == "output"]
    shapes = shapes or [*filter(run_time_axes, results)] or [one.shape for one in program.buffers]
    widest = max(filter(run_time_axes, shapes), key=static_size, default=None)
    return None if widest is None else dims_in(run_time_axes(widest)[-1].term)[0]


def _scalar(
    scalar: Scalar, default: Any, limit: int, sizes: dict[str, int], rng: np.random.Generator
) -> Any:
    value = default
    if not isinstance(default, int | float):
        value = rng.uniform(0.5, 1.5) if scalar.type is f32 else int(rng.integers(max(limit, 1)))
    for bound, keep_within in ((scalar.max, min), (scalar.min, max)):
        if bound is not None:
            edge = evaluate(bound.term, sizes) if isinstance(bound, Extent) else bound
            value = keep_within(value, edge)
    return float(value) if scalar.type is f32 else int(value)


def _integers(
    dtype: DType, shape: tuple[int, ...], limit: int, distinct: bool, rng: np.random.Generator
) -> np.ndarray:
    if not distinct:
        return np.asarray(rng.integers(max(limit, 1), size=shape)).astype(dtype.numpy)
    # Where there are more ids than places, the rest are out of range and store nothing.
    count = math.prod(shape)
    return rng.permutation(max(limit, count))[:count].reshape(shape).astype(dtype.numpy)


def _factors(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return np.asarray(rng.uniform(0.5, 1.5, shape), np.float32)


def _normal(dtype: DType, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return _repeated(
        lambda count: rng.standard_normal(count, np.float32).astype(dtype.numpy), shape
    )


def _repeated(draw: Callable[[int], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    return np.resize(draw(min(math.prod(shape), _PERIOD)), shape)


def _as_declared(
    variant: Variant,
    name: str,
    shape: tuple[int, ...],
    sizes: dict[str, int],
    rng: np.random.Generator,
    packer: Device,
) -> QuantizedTensor[np.ndarray]:
    """Packed or grouped if its type says so, and with a global scale unless that is refused."""
    buffers = {one.name: one for one in variant.program.buffers}
    format, arrangement = variant.settings[name]._plain, variant.settings[name]._arrangement
    q = _quantized(format, shape, rng)
    if format.global_scale and buffers[f"{name}.global_scale"].refusal:
        q = q._with_arrays(*q._parts[:-1], None)
    if arrangement is GROUPED:
        scale_rows = concrete(buffers[f"{name}.scales"].shape, sizes)[0]
        tiles = GROUPED.arrange(_quantized(format, (scale_rows, shape[-1]), rng).scales, False)
        return QuantizedTensor(format, q.data, tiles, q.global_scale, GROUPED.name)
    if arrangement is not PACKED:
        return q
    with packer.selected():
        # It loads the stock package, which `generate` must be able to do without.
        from mirgen.layers.packing import pack

        packed = pack(uploaded(q, packer))
    arrays = (None if one is None else packer.download(one) for one in packed._parts[:-1])
    return q._packed(*arrays, q.global_scale)


def _quantized(
    format: Format, shape: tuple[int, ...], rng: np.random.Generator
) -> QuantizedTensor[np.ndarray]:
    """Random codes, with scales that bring the largest near 1."""
    shapes, element = format.part_shapes(shape), format.element
    blocks = format.part_layout("scales", LINEAR).stored_shape(shapes["scales"], len(shape) > 2)

    def codes(count: int) -> np.ndarray:
        data = rng.integers(256, size=count, dtype=np.uint8)
        if element is e4m3:
            data[data & 0x7F == 0x7F] = 0  # NaN
        return data

    def stored(values: np.ndarray) -> np.ndarray:
        return values.astype(np.float32).astype(format.scale.numpy).view(format.scale_storage.numpy)

    def scales(count: int) -> np.ndarray:
        return stored(np.exp2(rng.uniform(-1, 2, count)) / element.largest)

    def zeros(count: int) -> np.ndarray:
        if format.zero == "offset":
            return stored(rng.uniform(-1, 0, count))
        return rng.integers(2**element.bits, size=count, dtype=np.uint8)

    return QuantizedTensor(
        format,
        _repeated(codes, shapes["data"]),
        _repeated(scales, blocks),
        _factors(shape[:1] if len(shape) > 2 else (1,), rng) if format.global_scale else None,
        zeros=_repeated(zeros, blocks) if format.zero else None,
    )
