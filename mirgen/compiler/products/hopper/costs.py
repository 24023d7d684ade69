"""Estimates what a Hopper tiling takes. The constants are fitted to timings on an H200."""

from __future__ import annotations

import math

from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import Tiling
from mirgen.ir.packing import PANEL

MULTIPROCESSORS = 132
# How many clusters of each size get multiprocessors to themselves. One cannot span two of the
# GPU's processing clusters, whose sizes vary from chip to chip, so 3 and 4 leave a margin.
_CLUSTERS = {1: MULTIPROCESSORS, 2: 66, 3: 36, 4: 28}
# From this many panels on, whole tiles fill the GPU about as well as shared ones.
_FEWEST_WHOLE_TILES = 96
# A shorter tile takes about a microsecond, and sharing it would save too little for a compile.
_SHORTEST_SHARED_TILE = 1024

# In cycles.
_LAUNCH = 4800
_STORE_PER_TOKEN = 14
_SEND_PER_TOKEN = 16
# In bytes a cycle for one multiprocessor: alone, with all reading L2, and with all reading DRAM.
_ALONE, _L2, _DRAM = 69, 58, 18
_HALF_EMPTY = 1.1
_LONE_WARPGROUP = 1.2
# The tokens that cost a grouped tile as much as fetching and decoding its weights does.
_TILE_OVERHEAD = {"packed": 22, "stored": 32, "plain": 128}


def weight_kind(problem: Problem) -> str:
    own = problem.passes[0]
    return "plain" if not own.decodes else "packed" if own.packed else "stored"


def may_gain_from_clusters(problem: Problem) -> bool:
    """Whether it is known to have few tiles when it has few rows, and long ones."""
    return (
        problem.groups is None
        and isinstance(problem.columns, int)
        and problem.columns * problem.jobs < PANEL * _FEWEST_WHOLE_TILES
        and problem.passes[0].length >= _SHORTEST_SHARED_TILE
    )


def _scale_reading(problem: Problem, tiling: Tiling) -> float:
    """How much longer a step takes where each thread reads the scales of many rows of x."""
    reads = problem.passes[0].has_x_scales and not tiling.is_transposed(problem)
    return 1.35 if reads else 1


def _step_cycles(problem: Problem, tiling: Tiling) -> float:
    """To decode and multiply a quarter of a unit. The two overlap only in a wide product."""
    kind, tokens = weight_kind(problem), tiling.tokens
    if not tiling.uses_wgmma:
        return {"packed": 26, "stored": 33, "plain": 0}[kind] + 0.65 * tokens
    # The tensor cores take half a cycle a token, and only the widest tile keeps them always busy.
    products = tokens / 2 + (256 - tokens) / 14
    if problem.promotes:
        # Promotion hides behind another team's products, and a wider tile does not hide it better.
        products = max(products, 0.57 * tokens) * _scale_reading(problem, tiling)
    if kind == "plain":
        return products
    return max(31 + 0.3 * tokens, products) + (16 if kind == "stored" else 0)


def dense_cycles(problem: Problem, tiling: Tiling, rows: int) -> float:
    """Waves of tiles, against the time that their bytes take."""
    columns = problem.columns if isinstance(problem.columns, int) else 4096
    panels, tokens = tiling.teams * tiling.depth, tiling.tokens
    across = math.ceil(columns / (PANEL * panels)) * problem.jobs
    tiles = math.ceil(rows / tokens) * across
    steps = panels * sum(one.products * 4 * one.length / one.unit for one in problem.passes)
    steps /= problem.jobs
    weight_bytes = problem.passes[0].panel_bytes(4) / 16
    fetched = weight_bytes + 32 * tokens / (panels * problem.products)
    step = max(_step_cycles(problem, tiling), fetched / _ALONE)
    waves = math.ceil(tiles / _CLUSTERS[tiling.cluster])
    tile = steps * step + _STORE_PER_TOKEN * panels * min(rows, tokens)
    busy = waves * tile if tiling.cluster == 1 else _in_clusters(problem, tiling, tile, waves)
    from_dram, from_l2 = across * weight_bytes / _DRAM, tiles * fetched / _L2
    memory = steps * math.hypot(from_dram, from_l2) / MULTIPROCESSORS
    # Where the two are close, neither hides the other entirely.
    cycles = _LAUNCH + (busy**4 + memory**4) ** 0.25
    # Spare tokens take room in the ring that would otherwise hold weights in flight.
    return float(cycles * (_HALF_EMPTY if tokens >= 2 * rows else 1))


def _in_clusters(problem: Problem, tiling: Tiling, tile: float, waves: int) -> float:
    """From the cycles that one block would take for the tile."""
    # These blocks are not persistent, so one that had to wait for room would start from cold.
    if waves > tiling.blocks_per_sm:
        return math.inf
    stages = math.ceil(problem.passes[0].unit_count / (tiling.split * tiling.units))
    share = math.ceil(stages / tiling.cluster) / stages
    sent = (tiling.cluster - 1) * tiling.sum_panels(problem) * tiling.tokens
    # A single warpgroup cannot keep a multiprocessor busy.
    pace = _LONE_WARPGROUP if waves * tiling.teams * tiling.split == 1 else 1
    return waves * (share * tile * pace + _SEND_PER_TOKEN * sent)


def group_cost(problem: Problem, tiling: Tiling, average: int) -> float:
    """In tokens, when rows fall into groups at random: the tiles that a group is likely to need."""
    spread = math.sqrt(2 * average)
    ends = range(0, 2 * average, tiling.tokens)
    tiles = sum(math.erfc((end + 0.5 - average) / spread) / 2 for end in ends)
    # Tiles with half the slots fetch x twice as often.
    tokens = tiling.tokens * (1 if tiling.depth * problem.products > 1 else 4 / 3)
    return tiles * (tokens * _scale_reading(problem, tiling) + _TILE_OVERHEAD[weight_kind(problem)])
