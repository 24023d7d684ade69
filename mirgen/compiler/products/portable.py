"""The family for sm_80 and later: every thread copies, and multiplies with mma.sync.

Its default tilings were not timed on any GPU that takes them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Self

import attrs

from mirgen.compiler.products.family import Family, Rule, up_to
from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import WARPGROUP, Shape, Tiling

# The least that any target's multiprocessor has, and what the driver takes for each block.
_SHARED, _RESERVED_SHARED = 100 * 1024, 1024
PORTABLE_SHARED = _SHARED - _RESERVED_SHARED

_TRIALS = (
    *(Shape(tokens, split=2, units=2, blocks=2) for tokens in (8, 16, 32)),
    *(Shape(tokens, split=4, units=2) for tokens in (8, 16)),
    *(Shape(tokens, slots=2, units=4, blocks=2) for tokens in (8, 16)),
    Shape(64, split=2, units=2),
    *(Shape(tokens, teams=2, units=2, blocks=2) for tokens in (32, 64)),
    Shape(128, teams=2, units=2),
    *(Shape(tokens, teams=2, slots=2) for tokens in (64, 128)),
    *(Shape(tokens, teams=2, slots=2, units=2) for tokens in (32, 64, 96)),
)


@attrs.frozen(kw_only=True)
class PortableTiling(Tiling):
    template = "matmul/portable.cu.j2"

    @classmethod
    def fit(cls, problem: Problem, shape: Shape) -> Self:
        tiling = super().fit(problem, shape)
        if shape.blocks > 1 and tiling.stages < 2:
            return cls.fit(problem, attrs.evolve(shape, blocks=shape.blocks - 1))
        return tiling

    @property
    def kind(self) -> str:
        return "mma" if self.aligned else "unaligned"

    @property
    def threads(self) -> int:
        return WARPGROUP * self.teams * self.split

    @property
    def shared_budget(self) -> int:
        return _SHARED // self.blocks_per_sm - _RESERVED_SHARED

    def shared_bytes(self, problem: Problem) -> int:
        return max(self.stages * self.stage_bytes(problem), self.epilogue_bytes(problem))

    def copy_threads(self, problem: Problem) -> int:
        return self.threads


def unaligned_rule(problem: Problem) -> Rule:
    """The last rule of every product."""
    tiling = attrs.evolve(PortableTiling.fit(problem, Shape(32)), stages=2, aligned=False)
    return Rule(tiling, 0, "for arrays that are not aligned to 16 bytes")


def _rules(problem: Problem) -> Iterator[Rule]:
    yield up_to(problem, 12, PortableTiling.fit(problem, Shape(16, split=2, units=2, blocks=2)))
    yield Rule(PortableTiling.fit(problem, Shape(64, teams=2, slots=2)), 0, "many rows")


PORTABLE = Family(
    name="mma", tiling=PortableTiling, rules=_rules, trials=lambda problem, rows: _TRIALS
)
