"""What a suite declares: tables of cases, each with its contenders."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

# The key of a case's time at the card's limits, beside those of its columns.
FLOOR = "floor"
_OR = " or "


@attrs.frozen
class Trial:
    """`call` runs one turn, and `check` raises unless it is given the last turn's right result."""

    call: Callable[[int], Any]
    check: Callable[[Any], None]


@attrs.frozen
class Contender:
    """One way to do a case's work. A column shows the fastest of its contenders."""

    column: str
    # Takes what the case's `make_operands` returns.
    prepare: Callable[[Any], Trial]
    formulation: str = ""
    is_peer: bool = True


@attrs.frozen
class Mean:
    """Cases over which the report gives the geometric mean of mirgen's speed against the rival."""

    cases: list[str]
    # Words that follow the number of cases.
    scope: str = ""


@attrs.frozen
class Case:
    name: str
    # Takes the number of turns.
    make_operands: Callable[[int], Any]
    contenders: Sequence[Contender]
    # The bytes that one call cannot avoid moving.
    traffic: int
    # As so many in bf16.
    flops: int = 0


def mean_over(cases: Sequence[Case], scope: str = "") -> Mean:
    return Mean([case.name for case in cases], scope)


def better_of(*columns: str) -> str:
    """A rival that is, in each case, the fastest of these columns."""
    return _OR.join(columns)


def columns_of(rival: str) -> list[str]:
    return rival.split(_OR)


@attrs.frozen
class Table:
    title: str
    cases: Sequence[Case]
    # The column that mirgen's speed is given against, or the `better_of` several.
    rival: str
    means: Sequence[Mean] = ()
    suite: str = ""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(one.column for case in self.cases for one in case.contenders))
