"""The default tilings of Hopper's family. The figures are of an H200."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from mirgen.compiler.products.family import Rule, up_to
from mirgen.compiler.products.hopper.costs import (
    MULTIPROCESSORS,
    dense_cycles,
    group_cost,
    may_gain_from_clusters,
    weight_kind,
)
from mirgen.compiler.products.hopper.tiling import HopperTiling
from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import Shape, Tiling
from mirgen.ir.dims import ceil_divide, join
from mirgen.ir.packing import PANEL

_fit = HopperTiling.fit

# Which is best depends mostly on how full the last wave is.
_DENSE_SHAPES = (
    *(Shape(tokens, split=2, units=4) for tokens in (8, 16, 32)),
    *(Shape(tokens, split=2, units=2) for tokens in (64, 96, 128)),
    *(Shape(64, teams=teams, units=4) for teams in (2, 3)),
    *(Shape(tokens, teams=2, units=2) for tokens in (96, 128, 192, 256)),
    Shape(128, teams=3, units=2),
    *(Shape(tokens, teams=2, slots=2, units=2) for tokens in (128, 144)),
)
# The widest that leave room to decode, beside a second set of sums.
_PROMOTING_SHAPES = tuple(Shape(tokens, teams=2, units=2) for tokens in (144, 160))
CLUSTER_SHAPES = (
    *(Shape(tokens, split=2, units=4, cluster=n) for tokens in (8, 16, 32) for n in (2, 3, 4)),
    *(Shape(tokens, units=4, blocks=3, cluster=4) for tokens in (8, 16)),
    *(Shape(64, split=2, units=2, cluster=n) for n in (2, 3)),
    *(Shape(tokens, split=2, units=2, cluster=2) for tokens in (96, 128)),
    Shape(128, teams=2, units=2, cluster=2),
)
# Where a rule may give way to the next: at whole tiles. The last count stands for all beyond.
_DENSE_ROWS = (
    *sorted({shape.tokens * tiles for shape in _DENSE_SHAPES for tiles in range(1, 9)}),
    *range(2560, 4097, 512),
    *(6144, 8192, 2**20),
)
_GROUP_ROWS = range(56, 425, 8)
# Each tiling is a kernel to compile, so it must save more than this somewhere.
_WORTHWHILE = 1.06


def default_rules(problem: Problem) -> Iterator[Rule]:
    return _dense(problem) if problem.groups is None else _grouped(problem)


def _grouped(problem: Problem) -> Iterator[Rule]:
    """A group that spills into a second tile is decoded twice, so tiles leave room to spare."""
    yield from _few_groups(problem)
    if weight_kind(problem) == "plain":
        # With nothing to decode, spare tokens cost next to nothing.
        yield up_to(problem, 4, _few_plain_rows(problem))
        # Half as wide as the next, so that a stage reads twice as far along each row. Spare tokens
        # would still have to be promoted.
        rows, tokens = (26, 32) if problem.promotes else (32, 96)
        yield up_to(problem, rows, _fit(problem, Shape(tokens, slots=2, units=2)))
    else:
        for rows, tokens in ((5, 8), (26, 32), (36, 48), (52, 64)):
            yield up_to(problem, rows, _fit(problem, Shape(tokens, slots=2, units=4, blocks=2)))
    wide = _roomy(problem, [Shape(tokens, teams=2, slots=2, units=2) for tokens in (96, 128, 144)])
    # With more rows still the last tile matters little, and this one keeps the most stages.
    last = wide[:2][-1]
    if problem.products == 1:
        narrow = [Shape(192, teams=2, units=2)] * (weight_kind(problem) == "plain")
        wide += _roomy(problem, [*narrow, *promoting_shapes(problem)])
    best = _cheapest(wide, _GROUP_ROWS, lambda one, rows: group_cost(problem, one, rows))
    yield from _ranges(problem, [*_GROUP_ROWS, 0], [*best, last])


def _few_groups(problem: Problem) -> Iterator[Rule]:
    """Each row may then be a group, and what counts is to keep every multiprocessor busy."""
    assert problem.groups is not None
    is_paired = problem.products > 1
    if weight_kind(problem) == "plain":
        first = _few_plain_rows(problem)
    else:
        first = _fit(problem, Shape(8, split=2, units=2, blocks=2))
    across = join("*", ceil_divide(problem.columns, PANEL * first.depth), problem.jobs)
    room = 2 * MULTIPROCESSORS // (first.depth * problem.products)
    limit = join("-", room, join("*", problem.rows, across))
    yield Rule(first, limit, "so few rows that all their tiles run at once")
    if not is_paired:
        limit = join("-", join("//", problem.groups, 2), problem.rows)
        yield Rule(_thin(problem, 8), limit, "few groups have rows, so thin tiles spread best")
    elif weight_kind(problem) == "plain":
        limit = join("-", 2 * MULTIPROCESSORS, join("*", problem.rows, across))
        yield Rule(_thin(problem, 8), limit, "up to two tiles a multiprocessor")


def _few_plain_rows(problem: Problem) -> Tiling:
    return _fit(problem, Shape(8, slots=2, units=2, blocks=2))


def _thin(problem: Problem, tokens: int) -> Tiling:
    return _fit(problem, Shape(tokens, units=4, blocks=3))


def _dense(problem: Problem) -> Iterator[Rule]:
    tilings = _roomy(problem, [*_DENSE_SHAPES, *promoting_shapes(problem)])
    if may_gain_from_clusters(problem):
        tilings += (one for one in _roomy(problem, CLUSTER_SHAPES) if one.suits_cluster(problem))
    best = _cheapest(tilings, _DENSE_ROWS, lambda one, rows: dense_cycles(problem, one, rows))
    return _ranges(problem, _DENSE_ROWS, [_in_one_wave(problem, one) for one in best])


def promoting_shapes(problem: Problem) -> Sequence[Shape]:
    return _PROMOTING_SHAPES if problem.promotes and problem.passes[0].decodes else ()


def _roomy(problem: Problem, shapes: Iterable[Shape]) -> list[Tiling]:
    """The tilings whose sums fit in registers."""
    most = 192 if problem.promotes else 144
    tilings = (_fit(problem, shape) for shape in shapes)
    return [
        one for one in tilings if one.held_registers(problem) <= (64 if one.teams > 2 else most)
    ]


def _in_one_wave(problem: Problem, tiling: Tiling) -> Tiling:
    """With few tokens, a last wave that is partly empty cannot keep the memory busy."""
    if not isinstance(problem.columns, int) or problem.jobs * problem.products * problem.span > 1:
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
            yield up_to(problem, rows, tiling)
    yield Rule(best[-1], 0, "many rows")
