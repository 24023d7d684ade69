"""Deals a row's chunks out to its threads."""

from __future__ import annotations

import math

import attrs

from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import Local, Locals, Spread
from mirgen.compiler.rows.schedule import RowSchedule
from mirgen.ir.requests import WARP

_MAX_UNROLLED_STEPS = 32
# So many narrow loads are in flight in a loop that is too long to unroll.
_NARROW_BATCH = 8


@attrs.frozen
class Sweep:
    """One pass of a row's threads over its chunks, each a few neighbouring values."""

    chunk: Index
    # The loop, if a thread has several chunks.
    step: Local | None
    # Threads past the end repeat the last chunk, so that they can load and shuffle unguarded.
    live: Local | None
    # Whether they start again from the first instead, and what they load there is of use.
    wraps: bool = False


class Threads:
    def __init__(self, locals: Locals, schedule: RowSchedule) -> None:
        self.schedule = schedule
        self._locals = locals
        self._sweeps: dict[tuple[int, int], Sweep] = {}
        self._steps: dict[int, Local] = {}
        # The blocks of a row that have something to store.
        self.busy_slices = 1
        count = schedule.threads_per_row
        self.thread = self._lane(locals.scalar("thread", "int", "threadIdx.x"), count)
        self.slice = locals.scalar("slice", "int", f"block % {schedule.slices}")
        self.slice.size = schedule.slices

    def _lane(self, variable: Local, size: int) -> Local:
        variable.size = size
        variable.team = math.gcd(size, self.schedule.threads_per_row, WARP)
        variable.spread = Spread(variable.spread.loops, variable, 1)
        return variable

    def sweep(self, chunks: int, across: int | None = None) -> Sweep:
        """The row's blocks share it. `across` counts the chunks along a store's last axis."""
        slices, tiles = self.schedule.slices, self.schedule.tiles
        if tiles and across and not chunks % slices:
            part = chunks // tiles[0]
            across = min(across, part)
            if not part % across and not across % tiles[1]:
                own, run, tile = (
                    self.own_sweep(chunks // slices),
                    across // tiles[1],
                    Index.of(self.slice),
                )
                corner = tile // tiles[1] * part + tile % tiles[1] * run
                self.busy_slices = slices
                return attrs.evolve(own, chunk=corner + own.chunk // run * across + own.chunk % run)
        each = math.ceil(chunks / (self.schedule.threads_per_row * slices))
        each = 1 if self.schedule.is_narrow else each
        busy = math.ceil(chunks / (each * self.schedule.threads_per_row))
        self.busy_slices = max(self.busy_slices, busy)
        return self._cached(chunks, slices)

    def own_sweep(self, chunks: int) -> Sweep:
        """This block covers every chunk, even where blocks share the row."""
        return self._cached(chunks, 1)

    def _cached(self, chunks: int, slices: int) -> Sweep:
        if (chunks, slices) not in self._sweeps:
            self._sweeps[chunks, slices] = self._new_sweep(chunks, slices)
        return self._sweeps[chunks, slices]

    def step(self, steps: int) -> Local | None:
        """Loops of one length share a variable, so that they can share what they load."""
        if steps > 1 and steps not in self._steps:
            unrolled = self.schedule.resident and steps <= _MAX_UNROLLED_STEPS
            step = self._steps[steps] = self._locals.loop("step", steps, unrolled)
            if self.schedule.is_narrow and not unrolled:
                step.is_batched, step.batch = True, _NARROW_BATCH
        return self._steps.get(steps)

    def _new_sweep(self, chunks: int, slices: int) -> Sweep:
        threads = self.schedule.threads_per_row
        steps = math.ceil(chunks / (threads * slices))
        chunk, step = Index.of(self.thread), self.step(steps)
        # Where blocks take turns, only the last step can pass the end and needs a test.
        strides = (slices, 1) if self.schedule.is_narrow else (1, steps)
        if step:
            chunk += Index.of(step) * (strides[0] * threads)
        if slices > 1:
            chunk += Index.of(self.slice) * (strides[1] * threads)
        if chunk.high < chunks:
            return Sweep(chunk, step, None)
        test, within = f"{chunk} < {chunks}", f"min({chunk}, {chunks - 1})"
        if step and step.is_batched:
            test, within = f"!{step}.is_late || {test}", f"{step}.is_late ? {within} : {chunk}"
        live = self._locals.scalar("in_row", "bool", test, chunk.spread)
        if self.schedule.tiles and slices == 1 and not threads % chunks:
            return Sweep(chunk % chunks, step, live, wraps=True)
        clamped = self._locals.scalar("chunk", "int", within, chunk.spread)
        return Sweep(Index.of(self._lane(clamped, chunks)), step, live)

    def is_resident(self, loops: frozenset[Local]) -> bool:
        """Whether a value that varies with just these loops can stay in registers."""
        return len(loops) <= 1 and all(
            loop.unrolled and self._steps.get(loop.size) is loop for loop in loops
        )
