"""Chooses the few tilings of a matrix product, and the row counts that each serves."""

from __future__ import annotations

import attrs

from mirgen.language.dims import Term, join
from mirgen.language.graph import RowLaunch
from mirgen.schedule.tiling import Problem, Tiling

_HOPPER_SHARED = 226 * 1024
# What every target gives a block.
_PORTABLE_SHARED = 99 * 1024


@attrs.frozen
class Rule:
    """The first rule for a GPU whose `limit` is not negative applies."""

    tiling: Tiling
    limit: Term
    # True or False for a rule that is only for Hopper, or only for the others.
    hopper: bool | None
    reason: str


def fit(
    problem,
    wgmma,
    tokens,
    teams,
    slots,
    split,
    units,
    blocks,
    mode=0,
    narrow=0,
    most=8,
    aligned=True,
):
    budget = (
        (228 * 1024 // blocks - 2048)
        if wgmma
        else min(_PORTABLE_SHARED, _HOPPER_SHARED // blocks - 1024)
    )
    while True:
        for stages in range(most, 1, -1):
            tiling = Tiling(
                wgmma,
                tokens,
                teams,
                max(1, slots // problem.products),
                split,
                units,
                stages,
                blocks,
                aligned,
                mode,
                narrow,
            )
            if tiling.shared_bytes(problem) <= budget and (stages >= 3 or units * split == 1):
                return tiling
        if units > 1:
            units //= 2
        elif split > 1:
            split //= 2
        else:
            return None


def choose_products(problem: Problem, launch: RowLaunch) -> list[Rule]:
    fallback = Rule(fit(problem, False, 32, 1, 1, 1, 1, 1, 0, 0, 2, False), 0, None, "unaligned")
    if not all(one.is_whole_pieces for one in problem.passes):
        return [fallback]

    def upto(rows):
        return join("-", join("*", problem.groups or 1, rows), problem.rows)

    late = any(one.scales_sums for one in problem.passes)
    rules = [Rule(fit(problem, False, 8, 1, 1, 2, 2, 2), upto(8), None, "few rows")]
    if not late:
        rules += [
            Rule(fit(problem, True, 32, 1, 1, 2, 2, 1), upto(32), True, "some rows"),
            Rule(fit(problem, True, 128, 2, 2, 1, 1, 1), 0, True, "many rows"),
        ]
    rules += [Rule(fit(problem, False, 64, 2, 2, 1, 1, 1), 0, None if late else False, "many rows")]
    return [*rules, fallback]
