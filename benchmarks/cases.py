"""What a suite declares: tables of cases, each with its contenders."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

# The key of a case's time at the card's limits, beside those of its columns.
FLOOR = "floor"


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
    flops: int = 0


def mean_over(cases: Sequence[Case], scope: str = "") -> Mean:
    return Mean([case.name for case in cases], scope)


@attrs.frozen
class Table:
    title: str
    cases: Sequence[Case]
    # The column that mirgen's speed is given against.
    rival: str
    means: Sequence[Mean] = ()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(one.column for case in self.cases for one in case.contenders))
