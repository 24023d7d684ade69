"""Sizes that vary between calls, on which planning can run as if they were ints.

Arithmetic builds a formula. A comparison gives the answer for the call at hand and notes what that
assumed, so the result of planning serves every call that meets the same assumptions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias

import attrs

from mirgen.ir.dims import Term, evaluate, join

# How a term compares with 0.
Relation: TypeAlias = Literal[">=", "==", "!="]
Interval: TypeAlias = tuple[float, float]

_current: ContextVar[Assumptions] = ContextVar("assumptions")


class Assumptions:
    """What has been taken for granted of the variables, which are named `s0`, `s1` and so on."""

    def __init__(self, values: Sequence[int], earlier: Assumptions | None = None) -> None:
        self.values = {f"s{number}": value for number, value in enumerate(values)}
        unbounded = dict.fromkeys(self.values, (-math.inf, math.inf))
        self.intervals: dict[str, Interval] = dict(earlier.intervals) if earlier else unbounded
        self.conditions: dict[tuple[Term, Relation], None] = (
            {**earlier.conditions} if earlier else {}
        )

    @contextmanager
    def noting(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def hold_for(self, values: Sequence[int]) -> bool:
        named = dict(zip(self.values, values, strict=True))
        return all(
            low <= named[name] <= high for name, (low, high) in self.intervals.items()
        ) and all(_RELATIONS[relation](evaluate(term, named)) for term, relation in self.conditions)

    def open_conditions(self) -> list[tuple[Term, Relation]]:
        """In order, without those that the intervals imply."""
        return [one for one in self.conditions if not self._is_implied(*one)]

    def _is_implied(self, term: Term, relation: Relation) -> bool:
        low, high = _bounds(term, self.intervals)
        return {">=": low >= 0, "==": low == high == 0, "!=": low > 0 or high < 0}[relation]

    def is_not_negative(self, formula: Formula) -> bool:
        holds = bool(evaluate(formula.term, self.values) >= 0)
        self._note(formula if holds else -1 - formula, ">=")
        return holds

    def is_zero(self, formula: Formula) -> bool:
        value = evaluate(formula.term, self.values)
        if formula.variable is None:
            self._note(formula, "!=" if value else "==")
        else:
            # Staying on one side of 0 assumes more than is needed, but makes an interval.
            for side in (
                [formula - 1] if value > 0 else [-1 - formula] if value else [formula, -formula]
            ):
                self._note(side, ">=")
        return not value

    def _note(self, formula: Formula, relation: Relation) -> None:
        if (name := formula.variable) is None:
            self.conditions[formula.term, relation] = None
            return
        (low, high), factor = self.intervals[name], formula.factors[name]
        if factor > 0:
            self.intervals[name] = max(low, -(formula.offset // factor)), high
        else:
            self.intervals[name] = low, min(high, formula.offset // -factor)


_RELATIONS = {">=": (0).__le__, "==": (0).__eq__, "!=": (0).__ne__}


def _bounds(term: Term, intervals: Mapping[str, Interval]) -> Interval:
    if not isinstance(term, tuple):
        return intervals[term] if isinstance(term, str) else (term, term)
    symbol, (a, b), (c, d) = term[0], _bounds(term[1], intervals), _bounds(term[2], intervals)
    if symbol in ("+", "-", "min"):
        return {"+": (a + c, b + d), "-": (a - d, b - c), "min": (min(a, c), min(b, d))}[symbol]
    if not math.isfinite(a + b + c + d) or (symbol == "//" and c <= 0):
        return -math.inf, math.inf
    corners = [x * y if symbol == "*" else x // y for x in (a, b) for y in (c, d)]
    return min(corners), max(corners)


class Formula:
    """`offset` plus each term times its factor. It is no index and has no hash, by intent."""

    __slots__ = ("factors", "offset")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, factors: Mapping[Term, int], offset: int = 0) -> None:
        self.factors, self.offset = factors, offset

    @property
    def term(self) -> Term:
        total: Term = self.offset
        for term, factor in self.factors.items():
            total = join("+", total, join("*", factor, term))
        return total

    @property
    def variable(self) -> str | None:
        """If that is its only term."""
        [first, *rest] = self.factors
        return first if isinstance(first, str) and not rest else None

    def __repr__(self) -> str:
        return str(plain(self))

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Formula):
            return Formula(self.factors, self.offset + other)
        factors = {**self.factors}
        for term, factor in other.factors.items():
            factors[term] = factors.get(term, 0) + factor
        factors = {term: factor for term, factor in factors.items() if factor}
        offset = self.offset + other.offset
        return Formula(factors, offset) if factors else offset

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, Formula):
            return _opaque("*", *sorted((self.term, other.term), key=repr))
        factors = {term: factor * other for term, factor in self.factors.items()}
        return Formula(factors, self.offset * other) if other else 0

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, Formula) or any(factor % other for factor in self.factors.values()):
            return _divided(self, other)
        factors = {term: factor // other for term, factor in self.factors.items()}
        return Formula(factors, self.offset // other)

    def __rfloordiv__(self, other: int) -> Any:
        return _divided(other, self)

    def least(self, left: Any, right: Any) -> Any:
        return _opaque("min", term_of(left), term_of(right))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: int) -> Any:
        return other - other // self * self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not _current.get().is_zero(self)

    def __eq__(self, other: object) -> bool:
        return not self - other if isinstance(other, int | Formula) else NotImplemented

    def __ge__(self, other: Any) -> bool:
        margin = self - other
        return margin >= 0 if isinstance(margin, int) else _current.get().is_not_negative(margin)

    def __gt__(self, other: Any) -> bool:
        return bool(self >= other + 1)

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __le__(self, other: Any) -> bool:
        return not self > other


def variable(number: int) -> Formula:
    return Formula({f"s{number}": 1})


def term_of(size: Any) -> Term:
    return size.term if isinstance(size, Formula) else int(size)


def _opaque(symbol: str, left: Term, right: Term) -> Formula:
    return Formula({(symbol, left, right): 1})


def _divided(dividend: Any, divisor: Any) -> Formula:
    if not divisor:
        raise ZeroDivisionError
    return _opaque("//", term_of(dividend), term_of(divisor))


def plain(value: Any, values: Sequence[int] | None = None) -> Any:
    """`value` with an int for each formula in it, for these values or else the call at hand."""
    named = _current.get().values if values is None else Assumptions(values).values

    def replaced(one: Any) -> Any:
        if isinstance(one, Formula):
            return evaluate(one.term, named)
        if type(one) in (tuple, list):
            return type(one)(map(replaced, one))
        if type(one) is dict:
            return {key: replaced(entry) for key, entry in one.items()}
        if isinstance(one, HasFormulas):
            return type(one)(*map(replaced, attrs.astuple(one, recurse=False)))  # type: ignore[arg-type]
        return one

    return replaced(value) if named else value


class HasFormulas:
    """An attrs class that `plain` looks into."""

    __slots__ = ()
