"""What the chooser and the tuner ask of a family of kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import attrs

from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import Shape, Tiling
from mirgen.ir.dims import Term, join
from mirgen.plan.kernels import Card


@attrs.frozen
class Rule:
    """The first rule for a GPU whose `limit` is not negative applies."""

    tiling: Tiling
    limit: Term
    reason: str
    # The compute capabilities for which another family has rules.
    replaced_on: tuple[int, ...] = ()
    # If any, those for which it is meant.
    cards: tuple[Card, ...] = ()


@attrs.frozen(kw_only=True)
class Family:
    """Kernels that share a template."""

    # It opens the name of a tuned schedule.
    name: str
    tiling: type[Tiling]
    # Its default rules, of which the last takes any number of rows.
    rules: Callable[[Problem], Iterable[Rule]]
    # The shapes that `mirgen tune` may try at so many rows.
    trials: Callable[[Problem, int], Iterable[Shape]]
    takes: Callable[[Problem], bool] = lambda problem: True
    # What `takes` and its GPU rule out, for one who asks for it all the same.
    limits: str = ""

    def serves(self, problem: Problem, capability: int) -> bool:
        return self.tiling.capability in (None, capability) and self.takes(problem)


def up_to(problem: Problem, rows: int, tiling: Tiling) -> Rule:
    limit = join("-", join("*", problem.groups or 1, rows), problem.rows)
    average = "" if problem.groups is None else " a group, on average"
    return Rule(tiling, limit, f"up to {rows} rows{average}")
