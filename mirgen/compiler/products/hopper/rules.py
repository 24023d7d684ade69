"""The default tilings of Hopper's family."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import attrs

from mirgen.compiler.products.family import Rule, up_to
from mirgen.compiler.products.hopper.costs import (
    CARDS,
    H100_PCIE,
    DenseCosts,
    group_cost,
    has_long_tiles,
    weight_kind,
)
from mirgen.compiler.products.hopper.selection import cheapest
from mirgen.compiler.products.hopper.tiling import HopperTiling
from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import Shape, Tiling
from mirgen.errors import either
from mirgen.ir.dims import ceil_divide, join
from mirgen.ir.packing import PANEL
from mirgen.plan.kernels import MULTIPROCESSORS, Card

_fit = HopperTiling.fit

_NARROW = tuple(Shape(tokens, split=2, units=4) for tokens in (8, 16, 32))
# From 64 tokens on, a tiling also has main loops for fewer, down to half.
_ONE_PANEL = tuple(Shape(tokens, split=2, units=2) for tokens in (64, 128))
_THIN = tuple(Shape(tokens, units=4, blocks=3) for tokens in (8, 16))
_MIDDLE = Shape(64, teams=2, units=4)
_WIDE = (
    Shape(128, teams=2, units=2),
    Shape(128, teams=2, slots=2, units=2),
    Shape(192, teams=2, units=2),
    Shape(256, teams=2, units=2),
)
_WHOLE_SHAPES = (*_NARROW, *_ONE_PANEL, _MIDDLE, *_WIDE)
# A cluster passes sums on soonest, but only evens out a single wave.
CLUSTER_SHAPES = (
    *(attrs.evolve(one, cluster=n) for one in (*_NARROW, _ONE_PANEL[0]) for n in (2, 3, 4)),
    *(attrs.evolve(one, cluster=2) for one in (_ONE_PANEL[1], _WIDE[0])),
)
CUT_SHAPES = (
    *(attrs.evolve(one, parts=8) for one in (*_NARROW, _ONE_PANEL[0], _MIDDLE)),
    *(attrs.evolve(one, parts=4) for one in _WIDE),
)
# The widest that leave room to decode, beside a second set of sums.
_PROMOTING_SHAPES = tuple(Shape(tokens, teams=2, units=2) for tokens in (144, 160))
# Where a rule may give way to the next. The last count stands for all beyond.
_DENSE_ROWS = (
    *(1, 8, 16, 32, 48, 64, 80, 96, 112),
    *(quarters << shift for shift in range(5, 11) for quarters in (4, 5, 6, 7)),
    *(8192, 2**20),
)
_GROUP_ROWS = range(56, 425, 8)
# How much a loss on each card counts toward compiling one more kernel.
_CARD_WEIGHTS = [0.25 if card == H100_PCIE else 1 for card in CARDS]


@lru_cache(maxsize=256)
def default_rules(problem: Problem) -> tuple[Rule, ...]:
    return tuple(_dense(problem) if problem.groups is None else _grouped(problem))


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
    [best] = cheapest({one: [[group_cost(problem, one, n) for n in _GROUP_ROWS]] for one in wide})
    yield from (_rule(problem, *one) for one in _ranges([*_GROUP_ROWS, 0], [*best, last]))


def _few_groups(problem: Problem) -> Iterator[Rule]:
    """Each row may then be a group, and what counts is to keep every multiprocessor busy."""
    assert problem.groups is not None
    is_paired = problem.products > 1
    if weight_kind(problem) == "plain":
        first = _few_plain_rows(problem)
    else:
        first = _fit(problem, Shape(8, split=2, units=2, blocks=2))
    across = join("*", ceil_divide(problem.columns, PANEL * first.depth), problem.jobs)
    two_each = join("*", MULTIPROCESSORS, 2)
    room = join("//", two_each, first.depth * problem.products)
    limit = join("-", room, join("*", problem.rows, across))
    yield Rule(first, limit, "so few rows that all their tiles run at once")
    if not is_paired:
        limit = join("-", join("//", problem.groups, 2), problem.rows)
        yield Rule(
            _fit(problem, _THIN[0]), limit, "few groups have rows, so thin tiles spread best"
        )
    elif weight_kind(problem) == "plain":
        limit = join("-", two_each, join("*", problem.rows, across))
        yield Rule(_fit(problem, _THIN[0]), limit, "up to two tiles a multiprocessor")


def _few_plain_rows(problem: Problem) -> Tiling:
    return _fit(problem, Shape(8, slots=2, units=2, blocks=2))


def _dense(problem: Problem) -> Iterator[Rule]:
    """Cards share a rule where they agree."""
    tilings = _dense_tilings(problem)
    costs = {one: [_dense_costs(problem, one, card) for card in CARDS] for one in tilings}
    cards_of: dict[tuple[float, Tiling], tuple[Card, ...]] = {}
    for card, best in zip(CARDS, cheapest(costs, _CARD_WEIGHTS), strict=True):
        for key in _ranges(_DENSE_ROWS, best):
            cards_of[key] = (*cards_of.get(key, ()), card)
    agree = all(len(cards) == len(CARDS) for cards in cards_of.values())
    for (rows, tiling), cards in sorted(cards_of.items(), key=lambda item: item[0][0]):
        rule = _rule(problem, rows, tiling)
        where = f", on an {either([CARDS[one] for one in cards])}" * (len(cards) < len(CARDS))
        yield rule if agree else attrs.evolve(rule, reason=rule.reason + where, cards=cards)


def _dense_tilings(problem: Problem) -> list[Tiling]:
    """Thin blocks start sooner, but their short stages read memory less well."""
    others = (*CLUSTER_SHAPES, *CUT_SHAPES) if has_long_tiles(problem) else _THIN
    tilings = _roomy(problem, [*_WHOLE_SHAPES, *promoting_shapes(problem), *others])
    return [one for one in tilings if one.can_share_tiles(problem) and _pays(problem, one)]


def _pays(problem: Problem, tiling: Tiling) -> bool:
    """A second panel leaves too few registers to decode or to promote."""
    is_busy = problem.promotes or problem.passes[0].decodes
    return tiling.depth == 1 or not is_busy or tiling.is_transposed(problem)


def _dense_costs(problem: Problem, tiling: Tiling, card: Card) -> list[float]:
    """The model fails for a tile with room for twice the rows, and for narrow ones in a column."""
    cycles = DenseCosts(problem, tiling, card)
    fewest = tiling.tokens // 2 if tiling.tokens > 8 else 0
    most = math.inf if tiling.tokens >= 64 else tiling.tokens
    return [cycles(rows) if fewest < rows <= most else math.inf for rows in _DENSE_ROWS]


def promoting_shapes(problem: Problem) -> Sequence[Shape]:
    return _PROMOTING_SHAPES if problem.promotes and problem.passes[0].decodes else ()


def _roomy(problem: Problem, shapes: Iterable[Shape]) -> list[Tiling]:
    """The tilings whose sums fit in registers."""
    most = 192 if problem.promotes else 144
    tilings = (_fit(problem, shape) for shape in shapes)
    return [one for one in tilings if one.held_registers(problem) <= most]


def _ranges(counts: Sequence[int], best: Sequence[Tiling]) -> Iterator[tuple[float, Tiling]]:
    """Each tiling with the most rows that it takes."""
    for rows, (tiling, following) in zip(counts, itertools.pairwise(best), strict=False):
        if tiling != following:
            yield rows, tiling
    yield math.inf, best[-1]


def _rule(problem: Problem, rows: float, tiling: Tiling) -> Rule:
    return Rule(tiling, 0, "many rows") if rows == math.inf else up_to(problem, int(rows), tiling)
