"""Settles an operator's dims from the shapes of its arguments.

The sizes may be ints, a caller's run-time sizes inside a spec, the runtime's formulas, or PyTorch's
symbolic ints.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.dims import UNLIMITED, Extent, Term, dims_in, evaluate, spell, term_of


@attrs.frozen
class DimRule:
    static: bool = False
    multiple_of: int = 1
    max: int | None = None
    # Whether a call must give it by name, and whether None then stands for no limit.
    is_given: bool = False
    may_be_none: bool = False

    def check(self, name: str, size: Any, origin: str = "") -> None:
        if not self.static <= size < 2**63:
            bound = "below 2^63" if size > 0 else f"at least {int(self.static)}"
            raise MirgenError(f"{name} is {size}{origin}, but must be {bound}")
        if self.max is not None and size > self.max:
            raise MirgenError(f"{name} is {size}{origin}, but must be at most {self.max}")
        if size % self.multiple_of:
            raise MirgenError(
                f"{name} is {size}{origin}, but must be a multiple of {self.multiple_of}"
            )


@attrs.frozen
class ShapeRules:
    dims: Mapping[str, DimRule]
    axes: Mapping[str, tuple[Term, ...]]
    # Run-time dims that may stand for several leading axes.
    spanning: frozenset[str] = frozenset()


@attrs.frozen
class Sizing:
    sizes: dict[str, Any]
    # The leading axes that each spanning dim stands for.
    spans: dict[str, tuple[Any, ...]]


@attrs.frozen
class _Axis:
    declared: Term
    actual: Any
    tensor: str
    position: str


def solving_order(axes: Sequence[Term], known: Collection[str]) -> Iterator[tuple[int, str]]:
    """Which axis settles which dim: one in which that dim alone is open, and nothing is rounded."""
    settled = set(known)
    while True:
        before = len(settled)
        for place, term in enumerate(axes):
            if len(unknown := set(dims_in(term)) - settled) == 1 and not _rounds(term):
                settled |= unknown
                yield place, unknown.pop()
        if len(settled) == before:
            return


def _rounds(term: Term) -> bool:
    return isinstance(term, tuple) and (term[0] == "//" or _rounds(term[1]) or _rounds(term[2]))


def settle(
    rules: ShapeRules,
    shapes: Mapping[str, tuple[Any, ...]],
    given: Mapping[str, Any],
    *,
    checks_limits: bool = True,
) -> Sizing:
    """Solves for every dim and checks each axis. `given` holds the dims that are known already."""
    sizes = {name: UNLIMITED for name, rule in rules.dims.items() if rule.may_be_none} | {**given}
    origins = dict.fromkeys(sizes, "")

    def check_limits(names: Collection[str]) -> None:
        for name in names if checks_limits else ():
            if not isinstance(size := sizes[name], Extent):
                rules.dims[name].check(name, size, origins[name])
            elif rules.dims[name].static:
                raise MirgenError(
                    f"{name} is static, but gets the run-time size {size}{origins[name]}"
                )

    def shown(axis: _Axis) -> str:
        return f"{axis.tensor} has shape {_show(shapes[axis.tensor])}"

    check_limits(given)
    axes, spans = _match_axes(rules, shapes)
    for place, name in solving_order([axis.declared for axis in axes], sizes):
        axis = axes[place]
        sizes[name], origins[name] = (
            _solve(axis, name, sizes),
            f" (from {axis.tensor}, {axis.position})",
        )
        if sizes[name] is None:
            raise MirgenError(f"{shown(axis)}, and {axis.actual} is no {spell(axis.declared)}")
    if missing := [
        name for name, rule in rules.dims.items() if rule.is_given and name not in sizes
    ]:
        options = " or ".join(f"{name}=" for name in missing)
        raise MirgenError(f"the shapes do not settle {missing[0]}; pass {options}")
    check_limits([name for name in sizes if name not in given])
    for axis in axes:
        names = dims_in(axis.declared)
        if not all(name in sizes for name in names):
            raise MirgenError(f"{shown(axis)}, which does not settle {spell(axis.declared)}")
        if (expected := evaluate(axis.declared, sizes)) != axis.actual:
            subject = f"{spell(axis.declared)} is" if names else f"{axis.position} must be"
            origin = origins[names[0]] if names else ""
            raise MirgenError(f"{shown(axis)}, but {subject} {expected}{origin}")
    return Sizing(sizes, spans)


def _match_axes(
    rules: ShapeRules, shapes: Mapping[str, tuple[Any, ...]]
) -> tuple[list[_Axis], dict[str, tuple[Any, ...]]]:
    axes: list[_Axis] = []
    spans: dict[str, tuple[Any, ...]] = {}
    for tensor, shape in shapes.items():
        declared = rules.axes[tensor]
        first = declared[0] if declared else None
        extra = len(shape) - len(declared)
        if isinstance(first, str) and first in rules.spanning and extra >= -1:
            leading = tuple(shape[: extra + 1])
            known = spans.setdefault(first, leading)
            if min(len(known), len(leading)) > 1 and known != leading:
                raise MirgenError(f"{tensor} has shape {shape}, but {first} spans {known}")
            spans[first] = max(known, leading, key=len)
            position = "axis 0" if extra == 0 else "leading axes"
            axes.append(_Axis(first, math.prod(leading), tensor, position))
            declared = declared[1:]
        elif extra:
            wanted = ", ".join(map(spell, declared))
            raise MirgenError(f"{tensor} has shape {_show(shape)}, but must be [{wanted}]")
        for axis, size in enumerate(declared, len(shape) - len(declared)):
            axes.append(_Axis(size, shape[axis], tensor, f"axis {axis}"))
    return axes, spans


def _solve(axis: _Axis, name: str, sizes: Mapping[str, Any]) -> Any:
    if axis.declared == name:
        return axis.actual
    offset = evaluate(axis.declared, {**sizes, name: 0})
    slope = evaluate(axis.declared, {**sizes, name: 1}) - offset
    if (offset, slope) == (0, 1):
        return axis.actual
    if any(isinstance(one, Extent) for one in (axis.actual, offset, slope)):
        actual = term_of(axis.actual)
        is_multiple = isinstance(actual, tuple) and actual[:2] == ("*", term_of(slope))
        return Extent(actual[2]) if is_multiple and offset == 0 else None  # type: ignore[index]
    if slope == 0:
        return None
    size = (axis.actual - offset) // slope
    return None if size * slope + offset != axis.actual or size < 0 else size


def _show(shape: tuple[Any, ...]) -> str:
    return str(tuple(int(size) if isinstance(size, int) else size for size in shape))
