"""Chooses the few tilings of a matrix product, and the row counts that each serves.

The figures are of an H200. Other GPUs get the portable tilings, which nothing was timed on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import attrs

from mirgen.language.dims import Term, join
from mirgen.language.graph import RowLaunch
from mirgen.schedule.tiling import PANEL, Problem, Tiling

_MULTIPROCESSORS = 132
_HOPPER_SHARED = 228 * 1024
# What every target gives a block.
_PORTABLE_SHARED = 99 * 1024
# The driver's 1 KiB, and the barriers.
_SHARED_OVERHEAD = 2048
_MAX_STAGES = 8

# Cycles to decode 64 x 16 weights, which is the least that multiplying them can take.
_DECODE_CYCLES = 32
_L2_BYTES_PER_CYCLE = 40
# Cycles to start a tile, and to store each 1,024 of its results.
_START_CYCLES = 2000
_STORE_CYCLES = 130
_DENSE_ROWS = (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 16384)


@attrs.frozen
class Rule:
    """The first rule for a GPU whose `limit` is not negative applies."""

    tiling: Tiling
    limit: Term
    # True or False for a rule that is only for Hopper, or only for the others.
    hopper: bool | None
    reason: str


def choose_products(problem: Problem, launch: RowLaunch) -> list[Rule]:
    general = attrs.evolve(fit(problem, False, 32), stages=2, aligned=False)
    fallback = Rule(general, 0, None, "for arrays that are not aligned to 16 bytes")
    if not all(one.is_whole_pieces for one in problem.passes):
        return [fallback]
    # Scaling each block's sum would stall wgmma.
    has_wgmma = not any(one.scales_sums for one in problem.passes)
    if launch.schedule.tile or launch.schedule.stages:
        return [*_requested(problem, launch, has_wgmma), fallback]
    others = False if has_wgmma else None
    portable = [
        _up_to(problem, 12, fit(problem, False, 16, split=2, units=2, blocks=2), others),
        Rule(fit(problem, False, 64, teams=2, slots=2), 0, others, "many rows"),
    ]
    hopper = _dense(problem) if problem.groups is None else _grouped(problem)
    return [*(hopper if has_wgmma else ()), *portable, fallback]


def _up_to(problem: Problem, rows: int, tiling: Tiling, hopper: bool | None = True) -> Rule:
    limit = join("-", join("*", problem.groups or 1, rows), problem.rows)
    average = "" if problem.groups is None else " a group, on average"
    return Rule(tiling, limit, hopper, f"up to {rows} rows{average}")


def _grouped(problem: Problem) -> Iterator[Rule]:
    """A group that spills into a second tile is decoded twice, so tiles leave room to spare."""
    assert problem.groups is not None
    few = join("-", join("//", problem.groups, 4), problem.rows)
    paired = problem.products > 1
    thin = fit(problem, True, 8, split=1 + paired, units=2 if paired else 4, blocks=3 - paired)
    yield Rule(thin, few, True, "few groups have rows, so thin tiles spread them over the GPU")
    if all(one.bits == 16 for one in problem.passes):
        # With nothing to decode, spare tokens cost next to nothing.
        yield _up_to(problem, 4, fit(problem, True, 16, slots=2, blocks=2))
        yield _up_to(problem, 40, fit(problem, True, 64, slots=2, blocks=2))
    else:
        yield _up_to(problem, 3, fit(problem, True, 8, slots=2, units=4, blocks=2))
        yield _up_to(problem, 20, fit(problem, True, 32, slots=2, units=4, blocks=2))
        yield _up_to(problem, 44, fit(problem, True, 64, teams=3, slots=2, units=2))
    yield _up_to(problem, 80, fit(problem, True, 96, teams=2, slots=2, units=2))
    yield Rule(fit(problem, True, 128, teams=2, slots=2, units=2), 0, True, "many rows a group")


def _dense(problem: Problem) -> Iterator[Rule]:
    tilings = [
        fit(problem, True, 16, split=4 // problem.products, units=2),
        fit(problem, True, 64, split=2, units=2),
        fit(problem, True, 128, teams=2, units=2),
    ]
    if problem.products == 1:
        tilings.append(fit(problem, True, 256, teams=2))
    else:
        tilings.append(fit(problem, True, 128, teams=2, slots=2, units=2))
    best = [min(tilings, key=lambda one: _cycles(problem, one, rows)) for rows in _DENSE_ROWS]
    for rows, tiling, following in zip(_DENSE_ROWS, best, best[1:], strict=False):
        if tiling != following:
            yield _up_to(problem, rows, tiling)
    yield Rule(best[-1], 0, True, "many rows")


def _cycles(problem: Problem, tiling: Tiling, rows: int) -> float:
    """Waves of tiles, each bound by decoding, the tensor cores or L2."""
    columns = problem.columns if isinstance(problem.columns, int) else 4096
    panels = tiling.teams * tiling.depth
    tiles = math.ceil(rows / tiling.tokens) * math.ceil(columns / (PANEL * panels)) * problem.jobs
    steps = panels * sum(one.products * one.length / 16 for one in problem.passes) / problem.jobs
    # The tensor cores take half a cycle a token, and hide all but a little of the decoding.
    multiply = max(_DECODE_CYCLES, tiling.tokens / 2 + _DECODE_CYCLES / 4)
    fetched = 32 * tiling.tokens / (panels * problem.products) + problem.passes[0].panel_bytes(4) / 16
    step = max(multiply, fetched / _L2_BYTES_PER_CYCLE)
    store = _STORE_CYCLES * panels * PANEL * min(rows, tiling.tokens) / 1024
    return math.ceil(tiles / _MULTIPROCESSORS) * (steps * step + _START_CYCLES + store)


def _requested(problem: Problem, launch: RowLaunch, has_wgmma: bool) -> Iterator[Rule]:
    asked, refuse = launch.schedule, launch.declaration.location.error
    tokens, columns = asked.tile or (64, 2 * PANEL)
    teams = min(2, columns // PANEL)
    slots = columns // PANEL // teams * problem.products
    for wgmma in (True, False) if has_wgmma else (False,):
        tiling = fit(problem, wgmma, tokens, teams=teams, slots=slots)
        if slots > 2:
            raise refuse(f"impossible schedule: two products of {columns} columns do not fit")
        if (asked.stages or 2) > tiling.stages:
            raise refuse(f"impossible schedule: on some GPUs only {tiling.stages} stages fit")
        tiling = attrs.evolve(tiling, stages=asked.stages or tiling.stages)
        yield Rule(tiling, 0, wgmma if has_wgmma else None, "as the spec asks")


def fit(
    problem: Problem,
    hopper: bool,
    tokens: int,
    teams: int = 1,
    slots: int = 1,
    split: int = 1,
    units: int = 1,
    blocks: int = 1,
) -> Tiling:
    """The tiling with as many stages as fit. Stages shrink until there are three."""
    budget = _HOPPER_SHARED // blocks - _SHARED_OVERHEAD
    budget = budget if hopper else min(budget, _PORTABLE_SHARED)
    depth = max(1, slots // problem.products)
    # However few its tokens, a wgmma holds up decoding for as long as two mma.sync do. FP4 as
    # stored is also cheaper to decode for mma.sync, which can take K in any order.
    is_stored_fp4 = any(one.bits == 4 and not one.packed for one in problem.passes)
    uses_wgmma = hopper and tokens > (32 if is_stored_fp4 else 8)
    tiling = Tiling(hopper, uses_wgmma, tokens, teams, depth, split, units, _MAX_STAGES, blocks)
    while tiling.shared_bytes(problem) > budget:
        if tiling.stages > 3 or tiling.units * tiling.split == 1:
            tiling = attrs.evolve(tiling, stages=tiling.stages - 1)
        elif tiling.units > 1:
            # Rows as stored are copied in boxes of two or four units.
            is_packed = all(one.packed for one in problem.passes)
            fewer = tiling.units - 1 if is_packed and tiling.units <= 4 else tiling.units // 2
            tiling = attrs.evolve(tiling, units=fewer, stages=_MAX_STAGES)
        else:
            tiling = attrs.evolve(tiling, split=tiling.split // 2, stages=_MAX_STAGES)
    return tiling
