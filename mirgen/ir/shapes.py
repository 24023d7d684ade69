"""Settles an operator's dims from the shapes of its arguments."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Settings, check_size
from mirgen.ir.dims import (
    UNLIMITED,
    Dim,
    Extent,
    Shape,
    Size,
    dims_of,
    evaluate,
    show_shape,
    term_of,
)


@attrs.frozen
class Sizing:
    sizes: dict[str, Any]
    # The leading axes that each spanning dim stands for.
    spans: dict[str, tuple[int, ...]]


@attrs.frozen
class _Axis:
    declared: Size
    actual: Any
    tensor: str
    position: str


def settle(
    declaration: Declaration,
    settings: Settings,
    shapes: Mapping[str, Shape],
    given: Mapping[str, Any],
    *,
    spanning: bool = True,
) -> Sizing:
    """Solves for every dim and checks each axis. `given` holds dims passed by name."""
    sizes = dict(given)
    for name, dim in declaration.dims.items():
        if name in declaration.parameters and name not in given:
            if declaration.signature.parameters[name].default is not None:
                raise MirgenError(f"{dim} must be an int, not None")
            sizes[name] = UNLIMITED
    origins = dict.fromkeys(sizes, "")
    for name, size in given.items():
        if not isinstance(size, Extent):
            check_size(declaration.dims[name], size)
            sizes[name] = int(size)
    axes, spans = _match_axes(declaration, settings, shapes, spanning)

    def shown(axis: _Axis) -> str:
        return f"{axis.tensor} has shape {_show(shapes[axis.tensor])}"

    for _ in declaration.dims:
        for axis in axes:
            unknown = {dim.name for dim in dims_of([axis.declared])} - set(sizes)
            if len(unknown) == 1 and "//" not in repr(axis.declared):
                name = unknown.pop()
                sizes[name] = _solve(axis, name, sizes)
                origins[name] = f" (from {axis.tensor}, {axis.position})"
                if sizes[name] is None:
                    raise MirgenError(f"{shown(axis)}, and {axis.actual} is no {axis.declared}")
    for name in declaration.keyword_dims:
        if name not in sizes:
            options = " or ".join(f"{one}=" for one in declaration.keyword_dims if one not in sizes)
            raise MirgenError(f"the shapes do not settle {name}; pass {options}")
    for name, size in sizes.items():
        dim = declaration.dims[name]
        if not isinstance(size, Extent):
            check_size(dim, size, origins[name])
        elif dim.static:
            raise MirgenError(f"{name} is static, but gets the run-time size {size}{origins[name]}")
    for axis in axes:
        names = [dim.name for dim in dims_of([axis.declared])]
        if not all(name in sizes for name in names):
            raise MirgenError(f"{shown(axis)}, which does not settle {axis.declared}")
        expected = evaluate(term_of(axis.declared), sizes)
        if term_of(expected) != term_of(axis.actual):
            subject = axis.declared if names else axis.position
            verb = "is" if names else "must be"
            origin = origins[names[0]] if names else ""
            raise MirgenError(f"{shown(axis)}, but {subject} {verb} {expected}{origin}")
    return Sizing(sizes, spans)


def _match_axes(
    declaration: Declaration, settings: Settings, shapes: Mapping[str, Shape], may_span: bool
) -> tuple[list[_Axis], dict[str, tuple[int, ...]]]:
    spanning = declaration.spanning_dims(settings) if may_span else frozenset()
    axes: list[_Axis] = []
    spans: dict[str, tuple[int, ...]] = {}
    for tensor, shape in shapes.items():
        declared = declaration.tensors[tensor].axes(settings)
        first = declared[0] if declared else None
        extra = len(shape) - len(declared)
        if isinstance(first, Dim) and first.name in spanning and extra >= -1:
            leading = tuple(map(int, shape[: extra + 1]))
            known = spans.setdefault(first.name, leading)
            if min(len(known), len(leading)) > 1 and known != leading:
                raise MirgenError(f"{tensor} has shape {shape}, but {first} spans {known}")
            spans[first.name] = max(known, leading, key=len)
            position = "axis 0" if extra == 0 else "leading axes"
            axes.append(_Axis(first, math.prod(leading), tensor, position))
            declared = declared[1:]
        elif extra:
            raise MirgenError(
                f"{tensor} has shape {_show(shape)}, but must be {show_shape(declared)}"
            )
        for axis, size in enumerate(declared, len(shape) - len(declared)):
            axes.append(_Axis(size, shape[axis], tensor, f"axis {axis}"))
    return axes, spans


def _solve(axis: _Axis, name: str, sizes: Mapping[str, Any]) -> Any:
    term = term_of(axis.declared)
    if term == name:
        return axis.actual
    offset = evaluate(term, {**sizes, name: 0})
    slope = evaluate(term, {**sizes, name: 1}) - offset
    if (offset, slope) == (0, 1):
        return axis.actual
    actual = term_of(axis.actual)
    if term_of(offset) == 0 and isinstance(actual, tuple) and actual[:2] == ("*", term_of(slope)):
        return Extent(actual[2])
    if not all(isinstance(one, int) for one in (axis.actual, offset, slope)) or slope == 0:
        return None
    size, remainder = divmod(axis.actual - offset, slope)
    return None if remainder or size < 0 else size


def _show(shape: Shape) -> str:
    return str(tuple(int(size) if isinstance(size, int) else size for size in shape))
