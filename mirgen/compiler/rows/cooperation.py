"""Deals the terms of a row's reductions out to its threads."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from mirgen.compiler.lowering.fragments import Lowering
from mirgen.compiler.lowering.index import Digits, Index
from mirgen.compiler.lowering.locals import UNIFORM, Local, Routine, Spread, merge
from mirgen.compiler.lowering.positions import Position, even_run
from mirgen.compiler.rows.exchanges import Exchanges, across_lanes, each, element, guarded
from mirgen.compiler.rows.schedule import (
    looping_team,
    loops_at_run_time,
    power_of_two_in,
    reduces_neighbours,
)
from mirgen.compiler.rows.threads import Sweep, Threads
from mirgen.ir.dims import UNLIMITED, static_size, term_of
from mirgen.ir.graph import Node, reachable
from mirgen.ir.ops import LOOKUPS, REDUCTIONS, Op
from mirgen.ir.requests import WARP

_MAX_UNROLLED_TERMS, _CALLBACK_TERMS = 16, 2
# The terms that a turn of a run-time loop loads together.
_TERMS_A_TURN = 4


class Cooperation:
    def __init__(self, lowering: Lowering, threads: Threads, nodes: Sequence[Node]) -> None:
        self._lowering = lowering
        self._locals = lowering.locals
        self._threads = threads
        self._schedule = threads.schedule
        self.exchanges = Exchanges(self._locals, self._schedule)
        # For each static reduction, the terms that one thread takes.
        self.terms: Counter[Node] = Counter()
        lowering.rules |= dict.fromkeys(REDUCTIONS, self._reduce)
        lowering.rules[Op.FIND_GROUP] = self._find_group
        self._teams: dict[Node, int] = {}
        for node in nodes:
            self._teams[node] = self._team(node)

    def _team(self, node: Node) -> int:
        """The neighbouring threads that would best share each element."""
        if reduces_neighbours(node):
            return math.gcd(self._chunks(node)[0], self._threads.thread.team)
        size = static_size(node.shape)
        teams = [
            self._teams[one]
            for one in node.inputs
            if static_size(one.shape) <= size * 4
            and not (node.op in LOOKUPS | {Op.VIEW} and static_size(one.shape) < size)
        ]
        if loops_at_run_time(node):
            teams.append(math.gcd(looping_team(node), self._threads.thread.team))
        return max(teams, default=1)

    def _chunks(self, node: Node) -> tuple[int, int]:
        """The count and width of the chunks in what `node` reduces to one element."""
        length = int(node.reduced_size)
        width = min(self._schedule.vector, power_of_two_in(length))
        return length // width, width

    def cover(self, node: Node, run: int) -> tuple[Sweep, int, int]:
        """A sweep over all of `node`, the width of a chunk, and the threads for each element.

        Elements that come from reducing neighbours get a team of threads each.
        """
        size, team = static_size(node.shape), self._teams[node]
        if size > 1 and team > 1:
            return self._threads.sweep(size * team, last_axis(node) * team), 1, team
        width = math.gcd(self._schedule.vector, run)
        return self._threads.sweep(size // width, last_axis(node) // width), width, 1

    def _reduce(self, node: Node, position: Position, local: Local) -> None:
        if loops_at_run_time(node):
            self._reduce_at_run_time(node, position, local)
            return
        inner = static_size(node.shape[node.axis + 1 :])
        if self._lowering.narrows(node, position, local, inner):
            return
        length, op = int(node.reduced_size), node.op.title()
        start = Position(
            position.rows, position.index // inner * (length * inner) + position.index % inner
        )
        local.named = True
        if inner > 1:
            sweep, finish = self._down_columns(node, position, local)
            self._accumulate(node, local, start + sweep.chunk * inner, local.width, sweep, finish)
            return
        chunks, width = self._chunks(node)
        spread, threads = position.spread, self._schedule.threads_per_row
        if spread == UNIFORM and chunks > 1 and threads > 1:
            # The blocks of a cluster want the same element, unless it depends on which they are.
            is_common = not position.index.terms and not any(row.checked for row in position.rows)
            if self._schedule.is_cluster and is_common and chunks > threads:
                sweep, finish = (
                    self._threads.sweep(chunks),
                    self.exchanges.across_cluster(op, local),
                )
            else:
                sweep, finish = (
                    self._threads.own_sweep(chunks),
                    self.exchanges.across_row(op, local),
                )
        else:
            lane, team = self._sharers(spread, chunks)
            term = self._term(chunks // team)
            chunk = Index.of(lane) % team + (Index.of(term) * team if term else 0)
            sweep, finish = Sweep(chunk, term, None), across_lanes(op, local, team)
        self._accumulate(node, local, start + sweep.chunk * width, width, sweep, finish)

    def _sharers(self, spread: Spread, terms: int = 0) -> tuple[Local, int]:
        """Neighbouring threads that want the same element split its terms between them."""
        lane = spread.lane or self._threads.thread
        return lane, math.gcd(terms, spread.lanes, lane.team)

    def _down_columns(
        self, node: Node, position: Position, local: Local
    ) -> tuple[Sweep, list[str]]:
        """In a tile, threads that want the same element lie a period apart, and split its terms."""
        length, threads = int(node.reduced_size), self._schedule.threads_per_row
        period = max(self._period(position), self._teams[node.inputs[0]])
        groups = threads // period
        if self._schedule.tiles and groups > 1 and not length % groups:
            finish = self.exchanges.across_columns(node.op.title(), local, period)
            if finish is not None:
                step = self._threads.step(length // groups)
                own = Index.of(self._threads.thread) // period
                return Sweep(own + (Index.of(step) * groups if step else 0), step, None), finish
        term = self._term(length)
        return Sweep(Index.of(term) if term else Index(), term, None), []

    def _period(self, position: Position) -> int:
        """After how many threads `position` repeats."""
        threads, period = self._schedule.threads_per_row, 1
        if position.spread.loops or any(row.spread != UNIFORM for row in position.rows):
            return threads
        for atom, _ in position.index.terms:
            if atom.spread == UNIFORM:
                continue
            is_digit = isinstance(atom, Digits) and atom.base == Index.of(self._threads.thread)
            if not (isinstance(atom, Digits) and is_digit and atom.modulus):
                return threads
            period = math.lcm(period, atom.divisor * atom.modulus)
        return threads if threads % period else period

    def _reduce_at_run_time(self, node: Node, position: Position, local: Local) -> None:
        lowering, scalar, source = self._lowering, self._locals.scalar, node.inputs[0]
        run = math.gcd(static_size(node.shape), *(even_run(one, node) for one in node.bounds))
        if lowering.narrows(node, position, local, run):
            return
        bounds = [
            str(lowering.fragment(one, position.within(node.shape, one.shape), 1))
            for one in node.bounds
        ]
        start, stop = bounds or ["0", f"i64({lowering.fields.size(term_of(node.reduced_size))})"]
        lane, team = self._sharers(position.spread)
        count = _TERMS_A_TURN if team < WARP else 2
        turn, term = (
            self._locals.loop("turn", UNLIMITED, False),
            self._locals.loop("term", count, True),
        )
        length = scalar("length", "u32", f"{stop} - {start}", position.spread)
        code = f"int(({length} + {count * team - 1}) / {count * team})"
        if _shuffles_within(node):
            code = f"reduce_lanes<Max, 32>({code})"
        turns = scalar("turns", "int", code, position.spread)
        turn.bound, turn.batch = str(turns), 4 if team == 1 else 1
        own = Index.of(term) * team + Index.of(lane) % team
        spread = merge([position.spread, turn.spread, own.spread])
        offset = scalar("offset", "u32", f"u32({turn}) * {count * team} + {own}", spread)
        # Past the end it repeats a term, so that loads need no guard.
        last = scalar("last", "u32", f"max({stop} - 1, 0LL)", position.spread)
        place = scalar("place", "i64", f"min(u32({start}) + {offset}, {last})", spread)
        coordinates = position.coordinates(node.shape)
        coordinates[node.axis] = place
        head, update = self._updates(
            node, local, Position.of(coordinates, source.shape), local.width
        )
        test = f"{offset} < {length}"
        body = guarded([test], f"{{ {update} }}" if local.width > 1 else update)
        terms = self._locals.routine(Routine(variable=term, body=(body,)))
        local.named = True
        local.definition = Routine(
            head=(head,),
            variable=turn,
            needs=(turns, terms),
            tail=tuple(across_lanes(node.op.title(), local, team)),
        )

    def _find_group(self, node: Node, position: Position, local: Local) -> None:
        """The threads that share a row look at different groups, and keep the one that holds it."""
        lowering, (rows, offsets) = self._lowering, node.inputs
        if lowering.narrows(node, position, local, 1):
            return
        spread, count = position.spread, rows.shape[0]
        lane, team = self._sharers(spread)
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
        if count <= 1:
            return None
        # A template writes a callback out several times, within loops of its own.
        batch = _CALLBACK_TERMS * self._lowering.is_in_loop
        term = self._locals.loop("term", count, count <= (batch or _MAX_UNROLLED_TERMS))
        term.batch = batch
        return term

    def _accumulate(
        self,
        node: Node,
        local: Local,
        first: Position,
        width: int,
        sweep: Sweep,
        finish: Sequence[str],
    ) -> None:
        self.terms[node] += width * turns_of(first.spread.loops)
        head, update = self._updates(node, local, first, width)
        body = guarded([sweep.live], f"{{ {update} }}" if sweep.live and width > 1 else update)
        local.definition = Routine(
            head=(head,), variable=sweep.step, body=(body,), tail=tuple(finish)
        )

    def _updates(self, node: Node, local: Local, first: Position, width: int) -> tuple[str, str]:
        """The statement that starts `local`, and the one that takes in the terms at `first`."""
        source, total = node.inputs[0], element(local)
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
        return each(local.width, f"{total} = {start};"), each(width, update)


def last_axis(node: Node) -> int:
    """The innermost static size other than 1."""
    return next((size for size in reversed(node.shape) if isinstance(size, int) and size > 1), 1)


def turns_of(loops: frozenset[Local]) -> int:
    """One of unknown length counts once."""
    return math.prod(loop.size for loop in loops if not loop.bound)


def _shuffles_within(node: Node) -> bool:
    """Whether the terms hold reductions of their own, which a whole warp must enter together."""
    varying = [one for one in reachable(node.operands) if node.reduced_size in one.shape]
    tables = reachable(one.inputs[0] for one in varying if one.op in LOOKUPS)
    return any(one.op in REDUCTIONS | {Op.FIND_GROUP} for one in (*varying, *tables))
