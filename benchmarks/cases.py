"""What a suite declares: tables of cases, each with its contenders and targets."""

from collections.abc import Callable, Mapping, Sequence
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
class Target:
    """`column` has at least `ratio` times the speed of `rival`: a column, FLOOR or microseconds."""

    rival: str | float
    ratio: float = 1.0
    column: str = "mirgen"

    def achieved(self, times: Mapping[str, float]) -> float | None:
        rival = times.get(self.rival) if isinstance(self.rival, str) else self.rival
        return rival / times[self.column] if rival and self.column in times else None


@attrs.frozen
class Mean:
    """In geometric mean over some cases, mirgen has at least `ratio` times the speed of a level."""

    ratio: float
    # By case, the level's speed as a multiple of that of the table's rival.
    levels: Mapping[str, float]
    # For the report: words that follow the number of cases, and the level if it is not the rival.
    scope: str = ""
    against: str = ""


@attrs.frozen
class Case:
    name: str
    # Takes the number of turns.
    make_operands: Callable[[int], Any]
    contenders: Sequence[Contender]
    # The bytes that one call cannot avoid moving.
    traffic: int
    flops: int = 0
    targets: Sequence[Target] = ()


def mean_over(cases: Sequence[Case], ratio: float, scope: str = "") -> Mean:
    """Against the table's rival itself."""
    return Mean(ratio, {case.name: 1 for case in cases}, scope)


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
