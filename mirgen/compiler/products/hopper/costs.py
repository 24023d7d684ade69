"""Estimates what a Hopper tiling takes, in cycles.

The constants are those of one multiprocessor, which Hopper's GPUs have in common, and are fitted to
timings on an H100. The number of multiprocessors and the memory's bandwidth come from a Card.
"""

from __future__ import annotations

import math
from functools import lru_cache

from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import Tiling
from mirgen.plan.kernels import Card

H200, H100, H100_PCIE = Card(132, 4800), Card(132, 3350), Card(114, 2000)
CARDS = {H200: "H200", H100: "H100", H100_PCIE: "H100 PCIe"}
# The share of the multiprocessors that clusters of each size get to themselves. One cannot span two
# of the GPU's processing clusters, whose sizes vary from chip to chip, so 3 and 4 leave a margin.
_USABLE = {1: 1, 2: 1, 3: 0.82, 4: 0.85}
# A shorter tile takes about a microsecond, and sharing it would save too little for a compile.
_SHORTEST_SHARED_TILE = 1024
_ASSUMED_COLUMNS = 4096

_LAUNCH = 3640
# A thin block leaves room for the next kernel to start beside it.
_THIN_LAUNCH = 3100
# For each KiB of the first stage.
_FILL = 6.1
# For each token of a panel: through the staging area, from the registers, and under the next tile.
_STORE, _LAST_HELD_STORE, _HELD_STORE = 19, 9.3, 4.3
_NEW_TILE = 500
# To pass sums on, and then for each token of a panel that a block sends or takes in.
_IN_CLUSTER, _CLUSTER_SEND = 210, 9.3
_HANDOVER, _SEND, _RECEIVE = 2440, 17, 0.9
# For a block to work out its stretch of the tiles that are cut.
_DIVIDING = 940
# In bytes a cycle: for one multiprocessor alone, for each while all read L2, and for each GB/s.
_ALONE, _L2, _DRAM = 110, 116, 0.56
# What a stage waits to be filled again, if all multiprocessors are reading.
_LATENCY = 740
# The blocks of a cluster share their way to memory.
_CLUSTER_WAIT = 1.22
# A single warpgroup cannot keep a multiprocessor busy.
_LONE_WARPGROUP = 1.8
# The higher, the better the longest of several bounds hides the others.
_SHARPNESS = 2.5
# A quarter of a unit takes a constant, and so much a token. These are below what the hardware
# needs, since the bounds of memory add to them.
_TENSOR_CORES = (1, 0.41)
_DECODING = (27.7, 0.315)
_PROMOTING = (4, 0.57)
_TRANSPOSED = (0, 0.6)
# Where each thread reads the scales of many rows of x; and in a grouped product, as a factor.
_SCALE_READING, _GROUP_SCALE_READING = (21.7, 0.68), 1.35
# The tokens that cost a grouped tile as much as fetching and decoding its weights does.
_TILE_OVERHEAD = {"packed": 22, "stored": 32, "plain": 128}


def weight_kind(problem: Problem) -> str:
    own = problem.passes[0]
    return "plain" if not own.decodes else "packed" if own.packed else "stored"


def has_long_tiles(problem: Problem) -> bool:
    return problem.groups is None and problem.passes[0].length >= _SHORTEST_SHARED_TILE


def _reads_scales(problem: Problem, tiling: Tiling) -> bool:
    return problem.passes[0].has_x_scales and not tiling.is_transposed(problem)


def _longest(*bounds: float) -> float:
    return float(sum(one**_SHARPNESS for one in bounds) ** (1 / _SHARPNESS))


def _step_cycles(problem: Problem, tiling: Tiling, tokens: int) -> float:
    """To decode and multiply a quarter of a unit. The two overlap only in a wide product."""
    kind = weight_kind(problem)
    if not tiling.uses_wgmma:
        return {"packed": 26, "stored": 33, "plain": 0}[kind] + 0.65 * tokens
    line: tuple[float, float] = _PROMOTING if problem.promotes else _TENSOR_CORES
    if problem.passes[0].has_x_scales:
        line = _SCALE_READING if _reads_scales(problem, tiling) else _TRANSPOSED
    products = line[0] + line[1] * tokens
    if kind == "plain":
        return products
    return max(_DECODING[0] + _DECODING[1] * tokens, products) + (16 if kind == "stored" else 0)


def _steps(problem: Problem, tiling: Tiling) -> float:
    """Of one tile."""
    each = sum(one.products * 4 * one.length / one.unit for one in problem.passes)
    return tiling.teams * tiling.depth * each / problem.jobs


def _handover_cycles(problem: Problem, tiling: Tiling, senders: float = 1) -> float:
    return _HANDOVER + (_SEND + _RECEIVE * senders) * tiling.sum_panels(problem) * tiling.tokens


@lru_cache(maxsize=64)
def handover_stages(problem: Problem, tiling: Tiling) -> int:
    """What cutting a tile along K costs, in the stages of a block that has memory to itself."""
    alone = DenseCosts(problem, tiling, H200).wave(tiling.tokens, tiles=1, down=1)
    return math.ceil(
        _handover_cycles(problem, tiling) * tiling.stage_count(problem) / max(alone, 1)
    )


class DenseCosts:
    """Waves of tiles, each against the time that its bytes take."""

    def __init__(self, problem: Problem, tiling: Tiling, card: Card) -> None:
        columns = problem.columns if isinstance(problem.columns, int) else _ASSUMED_COLUMNS
        self._problem, self._tiling = problem, tiling
        self._multiprocessors, self._bandwidth = card
        self._across = max(math.ceil(columns / tiling.columns) * problem.jobs, 1)
        self._widths, self._fewest = tiling.widths(problem), tiling.fewest_rows(problem)

    def wave(self, rows: int, tiles: float, down: int, share: float = 1) -> float:
        """For so many tiles at once, of which `down` share their weights, and a `share` of each."""
        problem, tiling = self._problem, self._tiling
        width = next(one for one in self._widths if one >= rows)
        weights = problem.passes[0].panel_bytes(4) / 16
        x = 32 * rows / (tiling.teams * tiling.depth * problem.products)
        sharing = math.ceil(tiles / self._multiprocessors)
        own = sharing * _step_cycles(problem, tiling, width)
        if tiling.teams * tiling.split == 1:
            own *= _LONE_WARPGROUP
        from_dram = (weights / down + x / self._across) / (_DRAM * self._bandwidth)
        from_l2 = (weights + x / tiling.pair) / (_L2 * self._multiprocessors)
        memory = tiles * _longest(from_dram, from_l2)
        in_flight = (tiling.stages - 1) * 4 * tiling.units * tiling.sum_panels(problem)
        latency = _LATENCY * tiles / self._multiprocessors
        waiting = (weights + x) / _ALONE + latency / in_flight
        waiting *= _CLUSTER_WAIT if tiling.cluster > 1 else 1
        return share * _steps(problem, tiling) * _longest(own, waiting, memory)

    def __call__(self, rows: int) -> float:
        problem, tiling, across = self._problem, self._tiling, self._across
        places = int(self._multiprocessors * _USABLE[tiling.cluster] * tiling.blocks_per_sm)
        down = math.ceil(rows / tiling.tokens)
        filling = math.ceil(down * across / places) * places // across
        down = min(filling, math.ceil(rows / self._fewest))
        rows, tiles, panels = math.ceil(rows / down), down * across, tiling.teams * tiling.depth
        stages, sums = tiling.stage_count(problem), tiling.sum_panels(problem) * tiling.tokens
        first: float = _LAUNCH if tiling.blocks_per_sm == 1 else _THIN_LAUNCH
        first += _FILL * tiling.stage_bytes(problem) / 1024
        first += (_LAST_HELD_STORE if tiling.holds else _STORE) * panels * rows
        if tiling.cluster > 1:
            # These blocks are not persistent, so one that had to wait would start from cold.
            if tiles * tiling.cluster > places:
                return math.inf
            share = math.ceil(stages / tiling.cluster) / stages
            sending = _IN_CLUSTER + _CLUSTER_SEND * (tiling.cluster - 1) * sums
            return first + self.wave(rows, tiles * tiling.cluster, down, share) + sending
        between = _NEW_TILE + (_HELD_STORE if tiling.holds else _STORE) * panels * rows
        waves, rest = divmod(tiles, places)
        whole = waves * (self.wave(rows, places, down) + between) - between
        whole += self.wave(rows, rest, down) + between if rest else 0
        if tiling.parts == 1:
            return first + whole
        first, blocks = first + _DIVIDING, min(places, tiles * tiling.parts)
        # The kernel cuts tiles only where that saves stages.
        last_wave = math.ceil(rest * stages / blocks) + handover_stages(problem, tiling)
        if not rest or last_wave >= stages:
            return first + whole
        share = math.ceil(tiles * stages / blocks) / stages
        # Only the wider tilings keep the tiles of one column in step.
        cut = self.wave(rows, blocks, down if tiling.tokens >= 64 else 1, share) + waves * between
        return first + cut + _handover_cycles(problem, tiling, math.ceil(blocks / tiles))


def group_cost(problem: Problem, tiling: Tiling, average: int) -> float:
    """In tokens, when rows fall into groups at random: the tiles that a group is likely to need."""
    spread = math.sqrt(2 * average)
    ends = range(0, 2 * average, tiling.tokens)
    tiles = sum(math.erfc((end + 0.5 - average) / spread) / 2 for end in ends)
    # Tiles with half the slots fetch x twice as often.
    tokens = tiling.tokens * (1 if tiling.depth * problem.products > 1 else 4 / 3)
    tokens *= _GROUP_SCALE_READING if _reads_scales(problem, tiling) else 1
    return tiles * (tokens + _TILE_OVERHEAD[weight_kind(problem)])
