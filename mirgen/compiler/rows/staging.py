"""Passes a value through shared memory, where a row's threads would compute it too often."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mirgen.compiler.lowering.fragments import Fragments, Lowering
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import UNIFORM, Formula, Routine
from mirgen.compiler.lowering.positions import Position
from mirgen.compiler.rows.cooperation import Cooperation
from mirgen.compiler.rows.exchanges import BARRIER, guarded
from mirgen.compiler.rows.threads import Threads
from mirgen.ir.dims import static_size
from mirgen.ir.graph import Node
from mirgen.ir.ops import LEAVES, MOVES, REDUCTIONS
from mirgen.ir.requests import WARP

# Every target gives a block 99 KiB; the rest is left for the reductions.
_STAGING_BYTES = 80 * 1024
# A trip through shared memory and a barrier costs about as much as this many operations a value.
_STAGING_COST = 8
# Computing each value twice is still cheaper than that trip.
_TOLERATED_REPEATS = 2


class Staging:
    def __init__(
        self, lowering: Lowering, threads: Threads, cooperation: Cooperation, nodes: Sequence[Node]
    ) -> None:
        self._lowering = lowering
        self._locals = lowering.locals
        self._threads = threads
        self._schedule = threads.schedule
        self._cooperation = cooperation
        self.shared_bytes = 0
        self._costs: dict[Node, int] = {}
        for node in nodes:
            own = _STAGING_COST if node.op in REDUCTIONS else int(node.op not in LEAVES | MOVES)
            inputs = sum(self._costs[one] for one in node.inputs)
            self._costs[node] = min(_STAGING_COST, own + inputs)

    def stage(self, node: Node, fragments: Fragments) -> Fragments:
        """Serves a costly, often repeated value from shared memory. Returns what is left to do."""
        size = static_size(node.shape)
        floats = math.ceil(size / WARP) * (WARP + 4)
        needed = 4 * floats * self._schedule.rows_per_block
        rows = next((position.rows for position, _ in fragments), None)
        if (
            self._costs[node] < _STAGING_COST
            or node.dtype.kind != "float"
            or node.op in MOVES
            or size == 1
            or self._schedule.slices > 1
            or self._schedule.tiles
            or self.shared_bytes + needed > _STAGING_BYTES
            or rows is None
            or any(position.rows != rows for position, _ in fragments)
            or Position(rows, Index()).spread != UNIFORM
            or self._repeats(node, fragments) <= _TOLERATED_REPEATS
        ):
            return fragments
        hint = next(iter(fragments.values())).hint
        place = f"{self.shared_bytes // 4} + threadIdx.y * {floats}".removeprefix("0 + ")
        row = self._locals.scalar(
            f"{hint}_shared", "float*", f"reinterpret_cast<float*>(dynamic_shared()) + {place}"
        )
        self.shared_bytes += needed

        sweep, width, team = self._cooperation.cover(node, size)
        index = sweep.chunk // team * width
        values = self._lowering.fragment(node, Position(rows, index), width)
        leader = f"{sweep.chunk % team} == 0" if team > 1 else None
        staging = self._locals.new("", "")
        staging.definition = Routine(
            variable=sweep.step,
            body=(guarded([sweep.live, leader], f"store_staged({row}, {index}, {values.array});"),),
            tail=(BARRIER,),
            waits=True,
        )
        # Reading through this name orders the reads after the barrier.
        ready = self._locals.new(f"{hint}_staged", "const float*")
        ready.definition = Routine(head=(f"{ready.itself} = {row};",), needs=(staging,))
        for (position, width), local in fragments.items():
            vector = self._locals.new(hint, f"Vector<float, {width}>", 1, local.spread)
            vector.definition = Formula(f"load_staged<{width}>({ready}, {position.index})")
            vector.named = True
            self._lowering.index_vector(local, vector)
        return {}

    def _repeats(self, node: Node, fragments: Fragments) -> float:
        """How many times over the row's threads would compute `node` without staging."""
        computed = 0.0
        for position, width in fragments:
            spread = position.spread
            turns = math.prod(loop.size for loop in spread.loops)
            teams = max(1, self._schedule.threads_per_row // spread.lanes)
            if spread.lane is not None and spread.lane is not self._threads.thread:
                # Threads past the end of the row would idle anyway.
                steps = math.prod(loop.size for loop in spread.lane.spread.loops)
                teams = min(teams, math.ceil(spread.lane.size / spread.lanes / steps))
            computed += width * turns * teams
        return computed / static_size(node.shape)
