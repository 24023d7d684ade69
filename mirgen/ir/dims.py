"""Named sizes, and the arithmetic that shapes do on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from mirgen.ir.locations import is_called_by_spec, mistake
from mirgen.ir.names import check_name
from mirgen.ir.ops import Op

# A formula over dims as plain data: a number, a dim's name, or (operator, left, right).
Term: TypeAlias = "int | str | tuple[str, Term, Term]"
Size: TypeAlias = "int | Extent"
Shape: TypeAlias = "tuple[Size, ...]"

# What a dim parameter counts as when it is left at None.
UNLIMITED = 2**31 - 1


def least(left: Any, right: Any) -> Any:
    """The smaller of two sizes."""
    for size in (left, right):
        if hasattr(size, "least"):
            return size.least(left, right)
    return min(left, right)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": least,
}

# What each dim stands for in the body that is being traced.
scope: ContextVar[Mapping[str, Size] | None] = ContextVar("scope", default=None)
# While a body is traced: what makes the value of a comparison, from its operation and operands.
comparing: ContextVar[Callable[[Op, Any, Any], Any] | None] = ContextVar("comparing", default=None)


class NamedSize(int):
    """A static size that error messages call by its declared name."""

    label: str

    @classmethod
    def of(cls, value: int, label: str) -> NamedSize:
        size = cls(value)
        size.label = label
        return size


def _on_the_number(operation: Callable[[int, Any], Any]) -> Callable[[Extent, Any], Any]:
    def method(self: Extent, other: Any) -> Any:
        # A value takes a run-time size as it is, in its own reflected method.
        is_plain = isinstance(other, int | float | Extent)
        return operation(int(self), other) if is_plain else NotImplemented

    return method


def _ordering(op: Op, swapped: bool = False) -> Callable[[Extent, Any], Any]:
    def method(self: Extent, other: Any) -> Any:
        if not isinstance(other, _COMPARABLE):
            return NotImplemented
        left, right = map(resolve, (other, self) if swapped else (self, other))
        if (compare := comparing.get()) and any(isinstance(one, Extent) for one in (left, right)):
            return compare(op, left, right)
        left, right = (int(one) if isinstance(one, Extent) else one for one in (left, right))
        return left < right if op is Op.LESS else left <= right

    return method


def _equality(op: Op) -> Callable[[Extent, Any], Any]:
    """The compiler asks whether two sizes are always equal, and a spec whether they are now."""

    def method(self: Extent, other: Any) -> Any:
        if not isinstance(other, _COMPARABLE):
            return NotImplemented
        left, right = resolve(self), resolve(other)
        same = getattr(left, "term", left) == getattr(right, "term", right)
        if same or not (isinstance(left, Extent) or isinstance(right, Extent)):
            return same == (op is Op.EQUAL)
        compare = comparing.get()
        # No dim is negative, so a helper can still test a size for -1.
        is_dim = isinstance(getattr(left, "term", None), str)
        if compare and not (is_dim and getattr(right, "term", right) == -1) and is_called_by_spec():
            return compare(op, left, right)
        return op is not Op.EQUAL

    return method


class Extent:
    """A size that is not a number: a formula over declared `dims`, or a run-time size."""

    def __init__(self, term: Term, dims: tuple[Dim, ...] = ()) -> None:
        self.term = term
        self.dims = dims

    def __repr__(self) -> str:
        return spell(self.term)

    def __hash__(self) -> int:
        return hash(self.term)

    def __index__(self) -> int:
        size = resolve(self)
        if isinstance(size, Extent):
            raise mistake(f"{self} has no fixed value here; this needs a static size")
        return int(size)

    def __bool__(self) -> bool:
        return int(self) != 0

    def _combine(self, symbol: str, left: Any, right: Any) -> Any:
        if isinstance(left, float) or isinstance(right, float):
            return _OPERATORS[symbol](float(left), float(right))
        if not isinstance(left, int | Extent) or not isinstance(right, int | Extent):
            return NotImplemented
        refuse_spans(left, right)
        left, right = resolve(left), resolve(right)
        if symbol == "//" and right == 0:
            raise mistake("a size is divided by zero")
        if isinstance(left, int) and isinstance(right, int):
            return _OPERATORS[symbol](left, right)
        term = join(symbol, term_of(left), term_of(right))
        return term if isinstance(term, int) else Extent(term, dims_of((left, right)))

    def least(self, left: Any, right: Any) -> Any:
        return self._combine("min", left, right)

    def __add__(self, other: Any) -> Any:
        return self._combine("+", self, other)

    def __radd__(self, other: Any) -> Any:
        return self._combine("+", other, self)

    def __sub__(self, other: Any) -> Any:
        return self._combine("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return self._combine("-", other, self)

    def __mul__(self, other: Any) -> Any:
        return self._combine("*", self, other)

    def __rmul__(self, other: Any) -> Any:
        return self._combine("*", other, self)

    def __floordiv__(self, other: Any) -> Any:
        return self._combine("//", self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._combine("//", other, self)

    # The rest need the number itself, which a static dim has inside a body.
    def __neg__(self) -> int:
        return -int(self)

    __mod__ = _on_the_number(operator.mod)
    __rmod__ = _on_the_number(lambda size, other: other % size)
    __truediv__ = _on_the_number(operator.truediv)
    __rtruediv__ = _on_the_number(lambda size, other: other / size)
    __pow__ = _on_the_number(operator.pow)

    # Of a run-time size, these give a value, on which Python cannot branch.
    __eq__, __ne__ = _equality(Op.EQUAL), _equality(Op.NOT_EQUAL)
    __lt__, __gt__ = _ordering(Op.LESS), _ordering(Op.LESS, swapped=True)
    __le__, __ge__ = _ordering(Op.LESS_EQUAL), _ordering(Op.LESS_EQUAL, swapped=True)


_COMPARABLE: Any = (int, Extent, float, np.number)


class ShownShape(tuple[Any, ...]):
    """A shape as a spec sees it. Two of them are equal if they have the same sizes in every call.

    It refuses to say whether a run-time size is a number written out, as in `x.shape == (1, 64)`.
    """

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return ShownShape(part) if isinstance(key, slice) else part

    def __eq__(self, other: object) -> bool:
        return _same_shape(self, other, is_called_by_spec())

    def __ne__(self, other: object) -> bool:
        return not _same_shape(self, other, is_called_by_spec())


def _same_shape(shape: Shape, other: object, must_know: bool) -> bool:
    if not isinstance(other, tuple) or len(shape) != len(other):
        return False
    pairs = zip(shape, map(resolve, other), strict=True)
    unlike = [pair for pair in pairs if pair[0] != pair[1]]
    is_literal = not isinstance(other, ShownShape)
    if (
        must_know
        and is_literal
        and unlike
        and all(len(run_time_axes(pair)) == 1 for pair in unlike)
    ):
        raise mistake(
            "whether {} is {} is not known until the call, so Python cannot branch on it".format(
                *unlike[0]
            )
        )
    return not unlike


class Dim(Extent):
    """A named size. A static one is compiled into the kernel; any other may vary per call.

    With `only_if`, the axis exists only when the choice of that name is true.
    """

    def __init__(
        self,
        name: str,
        *,
        static: bool = False,
        multiple_of: int = 1,
        max: int | None = None,
        only_if: str | None = None,
    ) -> None:
        check_name(name, "dim")
        if type(multiple_of) is not int or multiple_of < 1:
            raise mistake(f"{name}: multiple_of must be a positive int, not {multiple_of!r}")
        if max is not None and type(max) is not int:
            raise mistake(f"{name}: max must be an int, not {max!r}")
        self.max = max
        super().__init__(name, (self,))
        self.name = name
        self.static = static
        self.multiple_of = multiple_of
        self.only_if = only_if


class SpanAxis(Extent):
    """The axis of an `mg.span`, whose length differs by row and is never above `most`."""

    def __init__(self, name: str, most: Term, batch_invariant: bool = True) -> None:
        super().__init__(name)
        self.most, self.batch_invariant = most, batch_invariant


def refuse_spans(*sizes: object) -> None:
    if any(isinstance(size, SpanAxis) for size in sizes):
        raise mistake("a span has no one size, since its length differs by row; use its bounds")


def term_of(size: Size) -> Term:
    return size.term if isinstance(size, Extent) else int(size)


def dims_of(sizes: Iterable[object]) -> tuple[Dim, ...]:
    return tuple(dim for size in sizes if isinstance(size, Extent) for dim in size.dims)


def join(symbol: str, left: Term, right: Term) -> Term:
    """Combines two terms into one normal form, so that equal sizes compare equal."""
    if isinstance(left, int) and isinstance(right, int):
        return int(_OPERATORS[symbol](left, right))
    if (symbol == "*" and isinstance(right, int)) or (symbol == "+" and isinstance(left, int)):
        left, right = right, left
    if symbol == "*" and left in (0, 1):
        return right if left else 0
    if (symbol, right) in (("+", 0), ("-", 0), ("//", 1)):
        return left
    return (symbol, left, right)


def evaluate(term: Term, sizes: Mapping[str, Any]) -> Any:
    """The value of `term`. It is an int if every size that it names is."""
    if isinstance(term, int):
        return term
    if isinstance(term, str):
        return sizes[term]
    return _OPERATORS[term[0]](evaluate(term[1], sizes), evaluate(term[2], sizes))


def spell(term: Term, enclosed: bool = False) -> str:
    if isinstance(term, int | str):
        return str(term)
    symbol, left, right = term
    if symbol == "min":
        return f"min({spell(left)}, {spell(right)})"
    additive = symbol in "+-"
    gap = "" if symbol == "*" else " "
    text = f"{spell(left, not additive)}{gap}{symbol}{gap}{spell(right, symbol != '+')}"
    return f"({text})" if enclosed else text


def resolve(size: Size) -> Size:
    """Inside a body, what a declared size stands for in this variant."""
    sizes = scope.get()
    if sizes is None or not isinstance(size, Extent) or not size.dims:
        return size
    for dim in size.dims:
        if dim.name not in sizes:
            raise mistake(
                f"unknown dim {dim.name}: it is in no shape of this operator. "
                f"To pass it per call, declare a parameter `{dim.name}={dim.name}`"
            )
    value: Size = evaluate(size.term, sizes)
    return NamedSize.of(value, spell(size.term)) if isinstance(value, int) else value


def static_size(shape: Shape) -> int:
    return math.prod(size for size in shape if isinstance(size, int))


def run_time_axes(shape: Shape) -> tuple[Extent, ...]:
    return tuple(size for size in shape if isinstance(size, Extent))


def spans_in(shape: Shape) -> list[SpanAxis]:
    return [size for size in shape if isinstance(size, SpanAxis)]


def bounded(shape: Shape) -> tuple[Term, ...]:
    """With the most that each span can hold."""
    return tuple(size.most if isinstance(size, SpanAxis) else term_of(size) for size in shape)


def concrete(shape: Shape, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(term_of(size), sizes) for size in shape)


def show_shape(shape: Shape) -> str:
    return f"[{', '.join(getattr(size, 'label', None) or str(size) for size in shape)}]"


def dims_in(term: Term) -> list[str]:
    """The names in a term."""
    if isinstance(term, tuple):
        return [*dims_in(term[1]), *dims_in(term[2])]
    return [term] if isinstance(term, str) else []


def product(sizes: Iterable[Size]) -> Term:
    total: Term = 1
    for size in sizes:
        total = join("*", total, term_of(size))
    return total


def ceil_divide(term: Term, divisor: int) -> Term:
    return join("//", join("+", term, divisor - 1), divisor)
