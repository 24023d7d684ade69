"""Integer index expressions, simplified so that equal positions compare equal."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property

import attrs

from mirgen.compiler.lowering.locals import UNIFORM, Local, Locals, Spread, merge


@attrs.frozen(slots=False, cache_hash=True)
class Digits:
    """`base // divisor % modulus`, of a base that is never negative."""

    base: Index
    divisor: int
    modulus: int | None

    @property
    def size(self) -> int:
        return self.modulus or self.base.high // self.divisor + 1

    @cached_property
    def order(self) -> tuple[int, ...]:
        inner = [part for atom, factor in self.base.terms for part in (*atom.order, factor)]
        return (*inner, self.base.offset, -self.divisor, self.modulus or 0)

    @cached_property
    def spread(self) -> Spread:
        spread = self.base.spread
        if (spread.lane, 1) not in self.base.terms:
            return spread
        # Neighbouring threads agree until they cross a multiple of the divisor.
        others = [term for term in self.base.terms if term[0] is not spread.lane]
        assert spread.lane is not None
        agree = math.gcd(
            self.divisor,
            self.base.offset,
            spread.lane.team,
            *(math.gcd(factor, atom.spread.lanes) for atom, factor in others),
        )
        return attrs.evolve(spread, lanes=agree)

    def __str__(self) -> str:
        plain = len(self.base.terms) == 1 and self.base.terms[0][1] == 1 and not self.base.offset
        text = str(self.base) if plain else f"({self.base})"
        text += f" / {self.divisor}" if self.divisor > 1 else ""
        return text + (f" % {self.modulus}" if self.modulus else "")


# A Local here is a variable that runs from 0 to its size.
Atom = Local | Digits


@attrs.frozen(slots=False, cache_hash=True)
class Index:
    """`offset + sum(atom * factor)`."""

    terms: tuple[tuple[Atom, int], ...] = ()
    offset: int = 0

    @classmethod
    def of(cls, atom: Atom) -> Index:
        return cls(((atom, 1),)) if atom.size > 1 else cls()

    @cached_property
    def low(self) -> int:
        return self.offset + sum(min(0, factor) * (atom.size - 1) for atom, factor in self.terms)

    @cached_property
    def high(self) -> int:
        return self.offset + sum(max(0, factor) * (atom.size - 1) for atom, factor in self.terms)

    @cached_property
    def length(self) -> int:
        """How many variables and divisions its code has."""
        return sum(
            1 + atom.base.length if isinstance(atom, Digits) else 1 for atom, _ in self.terms
        )

    @cached_property
    def spread(self) -> Spread:
        return merge(atom.spread for atom, _ in self.terms) if self.terms else UNIFORM

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        if not self.terms or not other.terms:
            return Index(self.terms or other.terms, self.offset + other.offset)
        return _normalize([*self.terms, *other.terms], self.offset + other.offset)

    def __mul__(self, factor: int) -> Index:
        terms = tuple((atom, own * factor) for atom, own in self.terms) if factor else ()
        return Index(terms, self.offset * factor)

    def __floordiv__(self, divisor: int) -> Index:
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if parts := rest._factor(divisor):
            common, upper, _ = parts
            return whole + upper // (divisor // common)
        digits = rest._digits()
        if digits and (digits.modulus or divisor) % divisor == 0:
            modulus = digits.modulus and digits.modulus // divisor
            return whole + Index.of(Digits(digits.base, digits.divisor * divisor, modulus))
        return whole + Index.of(Digits(rest, divisor, None))

    def __mod__(self, modulus: int) -> Index:
        _, rest = self._split(modulus)
        if rest.high < modulus:
            return rest
        if parts := rest._factor(modulus):
            common, upper, lower = parts
            return upper % (modulus // common) * common + lower
        digits = rest._digits()
        if digits and (digits.modulus or modulus) % modulus == 0:
            return Index.of(Digits(digits.base, digits.divisor, modulus))
        return Index.of(Digits(rest, 1, modulus))

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole, rest` with `self == whole * divisor + rest` and `0 <= rest.low < divisor`."""
        whole = tuple((atom, f // divisor) for atom, f in self.terms if f % divisor == 0)
        rest = Index(tuple(term for term in self.terms if term[1] % divisor), self.offset)
        carried = rest.low // divisor
        return Index(whole, carried), rest + -carried * divisor

    def _factor(self, divisor: int) -> tuple[int, Index, Index] | None:
        """`common, upper, lower` with `self == upper * common + lower` and `lower < common`."""
        for common in sorted({math.gcd(f, divisor) for _, f in self.terms} - {1}, reverse=True):
            upper, lower = self._split(common)
            if lower.high < common:
                return common, upper, lower
        return None

    def _digits(self) -> Digits | None:
        if len(self.terms) == 1 and not self.offset and self.terms[0][1] == 1:
            atom = self.terms[0][0]
            return atom if isinstance(atom, Digits) else None
        return None

    def __str__(self) -> str:
        parts = [
            str(atom) if factor == 1 else f"{atom} * {factor}"
            for atom, factor in sorted(self.terms, key=lambda term: -abs(term[1]))
        ]
        if self.offset or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts).replace("+ -", "- ")


def abbreviate(index: Index, locals: Locals) -> Index:
    """An equal index over one new variable, whose range and alignment are still known."""
    varying = Index(index.terms)
    unit = math.gcd(*(factor for _, factor in index.terms))
    steps = (varying + -varying.low) // unit
    variable = locals.scalar("place", "int", str(steps), steps.spread)
    variable.size = steps.high + 1
    return Index.of(variable) * unit + index.low


def _normalize(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    factors: dict[Atom, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    for lower, factor in factors.items():
        if not isinstance(lower, Digits) or lower.modulus is None or not factor:
            continue
        for upper, upper_factor in factors.items():
            # Adjacent digits of one base join into one.
            if (
                isinstance(upper, Digits)
                and (upper.base, upper.divisor) == (lower.base, lower.divisor * lower.modulus)
                and upper_factor == factor * lower.modulus
            ):
                joined = lower.base // lower.divisor
                if upper.modulus:
                    joined %= lower.modulus * upper.modulus
                joined *= factor
                rest = [term for term in factors.items() if term[0] not in (lower, upper)]
                return _normalize([*rest, *joined.terms], offset + joined.offset)
    kept = sorted((term for term in factors.items() if term[1]), key=lambda term: term[0].order)
    return Index(tuple(kept), offset)
