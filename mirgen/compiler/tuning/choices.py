"""What a tuning file says of one launch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TypeAlias

import attrs

from mirgen.compiler.products.problem import Problem
from mirgen.compiler.tuning.search import Request
from mirgen.ir.dims import Term, join
from mirgen.ir.requests import Schedule

# A winner serves sizes up to this factor from the one that it was timed at.
_REACH = 2
# The average share of a tile at which the fuller groups start to spill into a second.
_GROUP_FILL = 0.7


@attrs.frozen
class Span:
    """A product's tiling, and the row counts that it serves, both ends included."""

    first: int
    last: int
    # What those rows are spread over. Other counts of groups go by the same rows a group.
    groups: int | None
    request: Request

    def limit(self, problem: Problem) -> Term:
        """Not negative for the calls that it serves."""
        rows, groups = join("*", problem.rows, self.groups or 1), problem.groups or 1
        above = join("-", rows, join("+", join("*", groups, self.first - 1), 1))
        return join("min", above, join("-", join("*", groups, self.last), rows))

    def __str__(self) -> str:
        spread = f" for every {self.groups} groups" if self.groups else ""
        return f"{self.first} to {self.last} rows{spread}"


# A row kernel has one schedule, and a product one for each span.
Choice: TypeAlias = Schedule | tuple[Span, ...]


def spans_of(winners: Mapping[int, Request | None], groups: int | None) -> tuple[Span, ...]:
    """From the winner at each timed row count, where None is the default schedule."""
    sizes = sorted(winners)
    spans: list[Span] = []
    for before, size, after in zip([0, *sizes], sizes, [*sizes[1:], None], strict=False):
        if (request := winners[size]) is None:
            continue
        first = max(size // _REACH, math.isqrt(before * size)) + 1
        last = min(size * _REACH, math.isqrt(size * after) if after else size * _REACH)
        # The time of a single tile says nothing of two.
        tile = request.shape.tokens * (groups or 1)
        if size <= tile:
            last = min(last, max(size, int(tile * _GROUP_FILL) if groups else tile))
        if spans and (spans[-1].request, spans[-1].last) == (request, first - 1):
            first = spans.pop().first
        spans.append(Span(first, last, groups, request))
    return tuple(spans)
