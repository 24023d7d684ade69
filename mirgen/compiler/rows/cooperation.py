"""Work that a row's threads share: reductions, and values passed through shared memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mirgen.compiler.lowering.fragments import Fragments, Lowering
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import UNIFORM, Formula, Local, Routine, merge
from mirgen.compiler.lowering.positions import Position
from mirgen.compiler.rows.schedule import power_of_two_in, reduces_neighbours
from mirgen.compiler.rows.threads import Sweep, Threads
from mirgen.ir.dims import UNLIMITED, static_size, term_of
from mirgen.ir.graph import Node
from mirgen.ir.ops import LEAVES, MOVES, REDUCTIONS, Op
from mirgen.ir.requests import WARP

_MAX_UNROLLED_TERMS = 16
# Every target gives a block 99 KiB; the rest is left for the reductions.
_STAGING_BYTES = 80 * 1024
_PARTIAL_BYTES = 4 * 1024
# A trip through shared memory and a barrier costs about as much as this many operations a value.
_STAGING_COST = 8
# Computing each value twice is still cheaper than that trip.
_TOLERATED_REPEATS = 2
_BARRIER = "__syncthreads();"


def each(width: int, statement: str) -> str:
    return f"UNROLL for (int i = 0; i < {width}; ++i) {statement}" if width > 1 else statement


def guarded(conditions: Sequence[object], statement: str) -> str:
    condition = " && ".join(str(one) for one in conditions if one is not None)
    return f"if ({condition}) {statement}" if condition else statement


class Cooperation:
    def __init__(self, lowering: Lowering, threads: Threads, nodes: Sequence[Node]) -> None:
        self._lowering = lowering
        self._locals = lowering.locals
        self._threads = threads
        self._schedule = threads.schedule
        self.shared_bytes = 0
        self._partial_bytes = 0
        self._partials: dict[str, Local] = {}
        lowering.rules |= dict.fromkeys(REDUCTIONS, self._reduce)
        lowering.rules[Op.FIND_GROUP] = self._find_group
        self._costs: dict[Node, int] = {}
        self._teams: dict[Node, int] = {}
        for node in nodes:
            self._estimate(node)

    def _estimate(self, node: Node) -> None:
        own = _STAGING_COST if node.op in REDUCTIONS else int(node.op not in LEAVES | MOVES)
        self._costs[node] = min(_STAGING_COST, own + sum(self._costs[one] for one in node.inputs))
        size = static_size(node.shape)
        teams = [
            self._teams[one]
            for one in node.inputs
            if static_size(one.shape) <= size * 4
            and not (node.op is Op.VIEW and static_size(one.shape) < size)
        ]
        if reduces_neighbours(node):
            teams = [math.gcd(self._chunks(node)[0], self._threads.thread.team)]
        self._teams[node] = max(teams, default=1)

    def _chunks(self, node: Node) -> tuple[int, int]:
        """The count and width of the chunks in what `node` reduces to one element."""
        length = int(node.inputs[0].shape[node.axis])
        width = min(self._schedule.vector, power_of_two_in(length))
        return length // width, width

    def cover(self, node: Node, run: int) -> tuple[Sweep, int, int]:
        """A sweep over all of `node`, the width of a chunk, and the threads for each element.

        Elements that come from reducing neighbours get a team of threads each.
        """
        size, team = static_size(node.shape), self._teams[node]
        if size > 1 and team > 1:
            return self._threads.sweep(size * team), 1, team
        width = math.gcd(self._schedule.vector, run)
        return self._threads.sweep(size // width), width, 1

    def _reduce(self, node: Node, position: Position, local: Local) -> None:
        inner = static_size(node.shape[node.axis + 1 :])
        if self._lowering.narrows(node, position, local, inner):
            return
        length = int(node.inputs[0].shape[node.axis])
        start = Position(
            position.rows, position.index // inner * (length * inner) + position.index % inner
        )
        local.named = True
        if inner > 1:
            term = self._term(length)
            first = start + (Index.of(term) * inner if term else 0)
            self._accumulate(node, local, first, local.width, Sweep(Index(), term, None), ())
            return
        chunks, width = self._chunks(node)
        spread = position.spread
        if spread == UNIFORM and chunks > 1 and self._schedule.threads_per_row > 1:
            sweep = self._threads.sweep(chunks, whole_row=True)
            self._accumulate(
                node,
                local,
                start + sweep.chunk * width,
                width,
                sweep,
                self._across_row(node, local),
            )
            return
        # Neighbouring threads that want the same element split its terms between them.
        lane = spread.lane or self._threads.thread
        team = math.gcd(chunks, spread.lanes, lane.team)
        term = self._term(chunks // team)
        chunk = Index.of(lane) % team + (Index.of(term) * team if term else 0)
        finish = [f"{local.itself} = reduce_lanes<{node.op.title()}, {team}>({local.itself});"]
        self._accumulate(
            node,
            local,
            start + chunk * width,
            width,
            Sweep(chunk, term, None),
            finish if team > 1 else (),
        )

    def _find_group(self, node: Node, position: Position, local: Local) -> None:
        """The threads that share a row look at different groups, and keep the one that holds it."""
        lowering, (rows, offsets) = self._lowering, node.inputs
        if lowering.narrows(node, position, local, 1):
            return
        spread, count = position.spread, rows.shape[0]
        lane = spread.lane or self._threads.thread
        team = math.gcd(spread.lanes, lane.team)
        term = self._locals.loop("first", UNLIMITED, unrolled=False)
        total = lowering.fields.size(term_of(count), enclosed=True)
        term.bound = f"({total} + {team - 1}) / {team}"
        code = f"min(i64({term} * {team} + {Index.of(lane) % team}), i64({total} - 1))"
        group = self._locals.scalar("candidate", "i64", code, merge([term.spread, lane.spread]))
        own = Position.of([lowering.entry(group, count)], rows.shape)
        within = (
            f"u64({position.coordinates(node.shape)[0]}) - {lowering.fragment(offsets, own, 1)}"
        )
        found = local.itself
        local.definition = Routine(
            head=(f"{found} = -1;",),
            variable=term,
            body=(
                f"if (u64({within}) < u64({lowering.fragment(rows, own, 1)})) {found} = {group};",
            ),
            tail=(f"{found} = reduce_lanes<Max, {team}>(int({found}));",) if team > 1 else (),
        )

    def _term(self, count: int) -> Local | None:
        return self._locals.loop("term", count, count <= _MAX_UNROLLED_TERMS) if count > 1 else None

    def _across_row(self, node: Node, local: Local) -> list[str]:
        threads, op, total = self._schedule.threads_per_row, node.op.title(), local.itself
        if threads <= WARP:
            return [f"{total} = reduce_lanes<{op}, {threads}>({total});"]
        words = self._schedule.block_threads // WARP * (1 if local.type == "float" else 2)
        self._partial_bytes += max(16, 4 * words)
        # Once shared memory runs short, reductions take turns with one array, at a barrier each.
        shares = self._partial_bytes > _PARTIAL_BYTES
        if not shares or local.type not in self._partials:
            partials = self._partials[local.type] = self._locals.new(f"{local.hint}_partials", "")
            extents = f"[ROWS_PER_BLOCK][{threads // WARP}]"
            declaration = f"__shared__ __align__(16) {local.type} {partials.itself}{extents};"
            partials.definition = Routine(head=(declaration,), waits=True)
        own = f"{self._partials[local.type]}[threadIdx.y]"
        reduction = f"{total} = reduce_warps<{op}>({total}, {own});"
        return [_BARRIER, reduction, _BARRIER] if shares else [reduction]

    def _accumulate(
        self,
        node: Node,
        local: Local,
        first: Position,
        width: int,
        sweep: Sweep,
        finish: Sequence[str],
    ) -> None:
        source = node.inputs[0]
        total = f"{local.itself}[i]" if local.width > 1 else local.itself
        is_float = local.type == "float"
        fused = node.op is Op.SUM and is_float and source.op is Op.MULTIPLY
        terms = [
            self._lowering.fragment(one, first, width).each
            for one in (source.inputs if fused else [source])
        ]
        if fused:
            update = f"{total} = fmaf({terms[0]}, {terms[1]}, {total});"
        elif node.op is Op.SUM and is_float:
            update = f"{total} += {terms[0]};"
        elif node.op is Op.SUM:
            update = f"{total} = i64(u64({total}) + {terms[0]});"
        else:
            update = f"{total} = {'max_nan' if is_float else 'max'}({total}, {terms[0]});"
        start = "0" if node.op is Op.SUM else f"lowest<{local.type}>()"
        update = each(width, update)
        local.definition = Routine(
            head=(each(local.width, f"{total} = {start};"),),
            variable=sweep.step,
            body=(
                guarded([sweep.live], f"{{ {update} }}" if sweep.live and width > 1 else update),
            ),
            tail=tuple(finish),
        )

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

        sweep, width, team = self.cover(node, size)
        index = sweep.chunk // team * width
        values = self._lowering.fragment(node, Position(rows, index), width)
        leader = f"{sweep.chunk % team} == 0" if team > 1 else None
        staging = self._locals.new("", "")
        staging.definition = Routine(
            variable=sweep.step,
            body=(guarded([sweep.live, leader], f"store_staged({row}, {index}, {values.array});"),),
            tail=(_BARRIER,),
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
