"""The shapes that `mirgen tune` tries. They include every default one."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mirgen.compiler.products.hopper.costs import H200, DenseCosts, has_long_tiles
from mirgen.compiler.products.hopper.rules import CLUSTER_SHAPES, CUT_SHAPES, promoting_shapes
from mirgen.compiler.products.hopper.tiling import HopperTiling
from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import Shape

# More units won wherever they fit, and `fit` takes away those that do not.
WHOLE_TILES = (
    *(Shape(tokens, units=4, blocks=3) for tokens in (8, 16)),
    *(Shape(tokens, slots=2, units=4, blocks=2) for tokens in (8, 16, 32, 48, 64)),
    *(Shape(tokens, split=2, units=4) for tokens in (8, 16, 32)),
    *(Shape(tokens, split=2, units=2, blocks=2) for tokens in (8, 16)),
    *(Shape(tokens, split=4, units=4) for tokens in (8, 16)),
    Shape(8, slots=2, units=4, blocks=3),
    Shape(16, slots=2, split=2, units=4),
    Shape(32, split=4, units=2),
    Shape(32, teams=2, split=2, units=2),
    *(Shape(tokens, teams=2, slots=2, units=2) for tokens in (64, 80, 96, 128, 144)),
    Shape(64, teams=2, units=4),
    *(Shape(tokens, teams=2, units=2) for tokens in (128, 192, 256)),
    Shape(96, slots=2, units=2),
    *(Shape(tokens, split=2, units=2) for tokens in (64, 128)),
)


def trials(problem: Problem, rows: int) -> Iterator[Shape]:
    yield from (*WHOLE_TILES, *promoting_shapes(problem))
    if has_long_tiles(problem):
        yield from CUT_SHAPES
        for shape in CLUSTER_SHAPES:
            # Clusters that cannot all run at once have no chance.
            if DenseCosts(problem, HopperTiling.fit(problem, shape), H200)(rows) < math.inf:
                yield shape
