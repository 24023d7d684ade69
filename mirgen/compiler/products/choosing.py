"""Chooses the few tilings of a matrix product, and the row counts and GPUs that each serves."""

from __future__ import annotations

import attrs

from mirgen.compiler.products.family import Family, Rule
from mirgen.compiler.products.hopper import HOPPER
from mirgen.compiler.products.portable import PORTABLE, unaligned_rule
from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import MAX_STAGES, Shape
from mirgen.ir.graph import RowLaunch
from mirgen.ir.packing import PANEL

# A GPU gets the first that serves it.
FAMILIES = (HOPPER, PORTABLE)


def family_for(problem: Problem, capability: int) -> Family:
    return next(one for one in FAMILIES if one.serves(problem, capability))


def choose_products(problem: Problem, launch: RowLaunch) -> list[Rule]:
    is_pinned = launch.schedule.tile or launch.schedule.stages
    rules: list[Rule] = []
    served: tuple[int, ...] = ()
    for family in FAMILIES:
        if problem.is_whole_pieces and family.takes(problem):
            own = [_requested(family, problem, launch)] if is_pinned else family.rules(problem)
            rules += (attrs.evolve(rule, replaced_on=served) for rule in own)
            if capability := family.tiling.capability:
                served += (capability,)
    # Shapes that were widened for an epilogue may have come to differ too little for their names.
    by_name = {rule.tiling.name: rule.tiling for rule in reversed(rules)}
    rules = [attrs.evolve(rule, tiling=by_name[rule.tiling.name]) for rule in rules]
    return [*rules, unaligned_rule(problem)]


def _requested(family: Family, problem: Problem, launch: RowLaunch) -> Rule:
    asked, refuse = launch.schedule, launch.declaration.location.error
    tokens, columns = asked.tile or (64, 2 * PANEL)
    teams = min(2, columns // PANEL)
    slots = columns // PANEL // teams * problem.products
    if slots > 2:
        raise refuse(f"impossible schedule: two products of {columns} columns do not fit")
    tiling = family.tiling.fit(problem, Shape(tokens, teams=teams, slots=slots))
    # A request need not count scales as stored, which may take the room of its last stage.
    spare = any(one.has_stored_scales for one in problem.passes)
    if (asked.stages or 2) > tiling.stages + spare or tiling.stages < 2:
        raise refuse(f"impossible schedule: on some GPUs only {tiling.stages} stages fit")
    stages = min(asked.stages or MAX_STAGES, tiling.stages)
    return Rule(attrs.evolve(tiling, stages=stages), 0, "as the spec asks")
