"""Chooses the few tilings of a matrix product, and the row counts that each serves.

The figures are of an H200. Other GPUs get the portable tilings, which nothing was timed on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import attrs

from mirgen.compiler.products.costs import (
    MULTIPROCESSORS,
    dense_cycles,
    group_cost,
    may_gain_from_clusters,
    weight_kind,
)
from mirgen.compiler.products.tiling import Problem, Tiling
from mirgen.ir.dims import Term, ceil_divide, join
from mirgen.ir.graph import RowLaunch
from mirgen.ir.packing import PANEL

_HOPPER_SHARED = 228 * 1024
# The least that any target's multiprocessor has, and what it gives one block.
_PORTABLE_MULTIPROCESSOR = 100 * 1024
PORTABLE_SHARED = 99 * 1024
# What the driver takes for each block; and that with Hopper's barriers.
_RESERVED_SHARED, _SHARED_OVERHEAD = 1024, 2048
_MAX_STAGES = 8

# Tokens, teams, slots, split and units. Which is best depends mostly on how full the last wave is.
_DENSE_SHAPES = (
    *((tokens, 1, 1, 2, 4) for tokens in (8, 16, 32)),
    *((tokens, 1, 1, 2, 2) for tokens in (64, 96, 128)),
    *((64, teams, 1, 1, 4) for teams in (2, 3)),
    *((tokens, 2, 1, 1, 2) for tokens in (96, 128, 192, 256)),
    (128, 3, 1, 1, 2),
    *((tokens, 2, 2, 1, 2) for tokens in (128, 144)),
)
# Those five and the blocks a multiprocessor, with the sizes of cluster that may share such a tile.
CLUSTER_SHAPES = {
    **{(tokens, 1, 1, 2, 4, 1): (2, 3, 4) for tokens in (8, 16, 32)},
    **{(tokens, 1, 1, 1, 4, 3): (4,) for tokens in (8, 16)},
    (64, 1, 1, 2, 2, 1): (2, 3),
    **{(tokens, 1, 1, 2, 2, 1): (2,) for tokens in (96, 128)},
    (128, 2, 1, 1, 2, 1): (2,),
}
# Where a rule may give way to the next: at whole tiles. The last count stands for all beyond.
_DENSE_ROWS = (
    *sorted({shape[0] * tiles for shape in _DENSE_SHAPES for tiles in range(1, 9)}),
    *range(2560, 4097, 512),
    *(6144, 8192, 2**20),
)
_GROUP_ROWS = range(56, 425, 8)
# Each tiling is a kernel to compile, so it must save more than this somewhere.
_WORTHWHILE = 1.06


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
    has_hopper = problem.suits_hopper
    if launch.schedule.tile or launch.schedule.stages:
        return [*_requested(problem, launch, has_hopper), fallback]
    others = False if has_hopper else None
    portable = [
        _up_to(problem, 12, fit(problem, False, 16, split=2, units=2, blocks=2), others),
        Rule(fit(problem, False, 64, teams=2, slots=2), 0, others, "many rows"),
    ]
    hopper = _dense(problem) if problem.groups is None else _grouped(problem)
    return [*(hopper if has_hopper else ()), *portable, fallback]


def _up_to(problem: Problem, rows: int, tiling: Tiling, hopper: bool | None = True) -> Rule:
    limit = join("-", join("*", problem.groups or 1, rows), problem.rows)
    average = "" if problem.groups is None else " a group, on average"
    return Rule(tiling, limit, hopper, f"up to {rows} rows{average}")


def _grouped(problem: Problem) -> Iterator[Rule]:
    """A group that spills into a second tile is decoded twice, so tiles leave room to spare."""
    yield from _few_groups(problem)
    if weight_kind(problem) == "plain":
        # With nothing to decode, spare tokens cost next to nothing.
        yield _up_to(problem, 4, _few_plain_rows(problem))
        # Half as wide as the next, so that a stage reads twice as far along each row.
        yield _up_to(problem, 32, fit(problem, True, 96, slots=2, units=2))
    else:
        for rows, tokens in ((5, 8), (26, 32), (36, 48), (52, 64)):
            yield _up_to(problem, rows, fit(problem, True, tokens, slots=2, units=4, blocks=2))
    wide = [fit(problem, True, tokens, teams=2, slots=2, units=2) for tokens in (96, 128, 144)]
    if weight_kind(problem) == "plain" and problem.products == 1:
        wide.append(fit(problem, True, 192, teams=2, units=2))
    best = _cheapest(wide, _GROUP_ROWS, lambda one, rows: group_cost(problem, one, rows))
    # With more rows still the last tile matters little, and this one keeps the most stages.
    yield from _ranges(problem, [*_GROUP_ROWS, 0], [*best, wide[1]])


def _few_groups(problem: Problem) -> Iterator[Rule]:
    """Each row may then be a group, and what counts is to keep every multiprocessor busy."""
    assert problem.groups is not None
    is_paired = problem.products > 1
    if weight_kind(problem) == "plain":
        first = _few_plain_rows(problem)
    else:
        first = fit(problem, True, 8, split=2, units=2, blocks=2)
    across = join("*", ceil_divide(problem.columns, PANEL * first.depth), problem.jobs)
    room = 2 * MULTIPROCESSORS // (first.depth * problem.products)
    limit = join("-", room, join("*", problem.rows, across))
    yield Rule(first, limit, True, "so few rows that all their tiles run at once")
    if not is_paired:
        limit = join("-", join("//", problem.groups, 2), problem.rows)
        yield Rule(
            _thin(problem, 8), limit, True, "few groups have rows, so thin tiles spread best"
        )
    elif weight_kind(problem) == "plain":
        limit = join("-", 2 * MULTIPROCESSORS, join("*", problem.rows, across))
        yield Rule(_thin(problem, 8), limit, True, "up to two tiles a multiprocessor")


def _few_plain_rows(problem: Problem) -> Tiling:
    return fit(problem, True, 8, slots=2, units=2, blocks=2)


def _thin(problem: Problem, tokens: int) -> Tiling:
    return fit(problem, True, tokens, units=4, blocks=3)


def _dense(problem: Problem) -> Iterator[Rule]:
    tilings = [
        fit(problem, True, tokens, teams, slots, split, units)
        for tokens, teams, slots, split, units in _DENSE_SHAPES
        # More sums would not fit in registers.
        if max(slots, problem.products) * tokens <= (128 if teams > 2 else 288)
    ]
    if may_gain_from_clusters(problem):
        for shape, sizes in CLUSTER_SHAPES.items():
            whole = fit(problem, True, *shape)
            own = (attrs.evolve(whole, cluster=size) for size in sizes)
            tilings += (one for one in own if one.suits_cluster(problem))
    best = _cheapest(tilings, _DENSE_ROWS, lambda one, rows: dense_cycles(problem, one, rows))
    return _ranges(problem, _DENSE_ROWS, [_in_one_wave(problem, one) for one in best])


def _in_one_wave(problem: Problem, tiling: Tiling) -> Tiling:
    """With few tokens, a last wave that is partly empty cannot keep the memory busy."""
    if not isinstance(problem.columns, int) or problem.jobs * problem.products > 1:
        return tiling
    waves, kind = math.ceil(problem.columns / PANEL / MULTIPROCESSORS), weight_kind(problem)
    if (waves, kind) == (3, "packed") and tiling.tokens <= 16:
        return _thin(problem, tiling.tokens)
    if (waves, kind) == (2, "plain") and tiling.tokens == 8:
        return _few_plain_rows(problem)
    return tiling


def _cheapest(
    tilings: Sequence[Tiling], counts: Sequence[int], cost: Callable[[Tiling, int], float]
) -> list[Tiling]:
    """A tiling for each row count, out of as few as serve."""
    tilings = list(dict.fromkeys(tilings))
    kept = list(range(len(tilings)))
    # For each count, the cost and number of each tiling that is kept, cheapest first.
    rankings = [sorted((cost(tilings[number], rows), number) for number in kept) for rows in counts]
    least = [ranking[0][0] for ranking in rankings]

    def loss_without(dropped: int) -> float:
        losses = [
            ranking[1 if ranking[0][1] == dropped else 0][0] / best
            for ranking, best in zip(rankings, least, strict=True)
        ]
        # The fewest rows and the most are so common that any loss there is too much.
        return max(losses) if losses[0] == losses[-1] == 1 else _WORTHWHILE

    while len(kept) > 1 and loss_without(spare := min(kept, key=loss_without)) < _WORTHWHILE:
        kept.remove(spare)
        rankings = [[one for one in ranking if one[1] != spare] for ranking in rankings]
    return [tilings[ranking[0][1]] for ranking in rankings]


def _ranges(problem: Problem, counts: Sequence[int], best: Sequence[Tiling]) -> Iterator[Rule]:
    for rows, tiling, following in zip(counts, best, best[1:], strict=False):
        if tiling != following:
            yield _up_to(problem, rows, tiling)
    yield Rule(best[-1], 0, True, "many rows")


def _requested(problem: Problem, launch: RowLaunch, has_hopper: bool) -> Iterator[Rule]:
    asked, refuse = launch.schedule, launch.declaration.location.error
    tokens, columns = asked.tile or (64, 2 * PANEL)
    teams = min(2, columns // PANEL)
    slots = columns // PANEL // teams * problem.products
    for hopper in (True, False) if has_hopper else (False,):
        tiling = fit(problem, hopper, tokens, teams=teams, slots=slots)
        if slots > 2:
            raise refuse(f"impossible schedule: two products of {columns} columns do not fit")
        # A request need not count scales as stored, which may take the room of its last stage.
        spare = any(one.has_stored_scales for one in problem.passes)
        if (asked.stages or 2) > tiling.stages + spare or tiling.stages < 2:
            raise refuse(f"impossible schedule: on some GPUs only {tiling.stages} stages fit")
        tiling = attrs.evolve(tiling, stages=min(asked.stages or _MAX_STAGES, tiling.stages))
        yield Rule(tiling, 0, hopper if has_hopper else None, "as the spec asks")


def fit(
    problem: Problem,
    hopper: bool,
    tokens: int,
    teams: int = 1,
    slots: int = 1,
    split: int = 1,
    units: int = 1,
    blocks: int = 1,
    cluster: int = 1,
) -> Tiling:
    """The tiling with as many stages as fit. Stages shrink until there are three."""
    if hopper:
        budget = _HOPPER_SHARED // blocks - _SHARED_OVERHEAD
    else:
        budget = _PORTABLE_MULTIPROCESSOR // blocks - _RESERVED_SHARED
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
    if not hopper and blocks > 1 and tiling.stages < 2:
        return fit(problem, hopper, tokens, teams, slots, split, units, blocks - 1, cluster)
    return attrs.evolve(tiling, cluster=cluster)
