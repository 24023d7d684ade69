"""Deals a row's chunks out to its threads."""

from __future__ import annotations

import math

import attrs

from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import Local, Locals, Spread
from mirgen.compiler.rows.schedule import RowSchedule
from mirgen.ir.requests import WARP

_MAX_UNROLLED_STEPS = 32


@attrs.frozen
class Sweep:
    """One pass of a row's threads over its chunks, each a few neighbouring values."""

    chunk: Index
    # The loop, if a thread has several chunks.
    step: Local | None
    # Threads past the end repeat the last chunk, so that they can load and shuffle unguarded.
    live: Local | None


class Threads:
    def __init__(self, locals: Locals, schedule: RowSchedule) -> None:
        self.schedule = schedule
        self._locals = locals
        self._sweeps: dict[tuple[int, int], Sweep] = {}
        self._steps: dict[int, Local] = {}
        count = schedule.threads_per_row
        self.thread = self._lane(locals.scalar("thread", "int", "threadIdx.x"), count)
        self.slice = locals.scalar("slice", "int", f"block % {schedule.slices}")
        self.slice.size = schedule.slices

    def _lane(self, variable: Local, size: int) -> Local:
        variable.size = size
        variable.team = math.gcd(size, self.schedule.threads_per_row, WARP)
        variable.spread = Spread(variable.spread.loops, variable, 1)
        return variable

    def sweep(self, chunks: int, *, whole_row: bool = False) -> Sweep:
        """With `whole_row`, this block covers every chunk even where blocks share the row."""
        key = (chunks, 1 if whole_row else self.schedule.slices)
        if key not in self._sweeps:
            self._sweeps[key] = self._new_sweep(*key)
        return self._sweeps[key]

    def _new_sweep(self, chunks: int, slices: int) -> Sweep:
        threads = self.schedule.threads_per_row
        steps = math.ceil(chunks / (threads * slices))
        chunk, step = Index.of(self.thread), None
        if steps > 1:
            unrolled = self.schedule.resident and steps <= _MAX_UNROLLED_STEPS
            if steps not in self._steps:
                self._steps[steps] = self._locals.loop("step", steps, unrolled)
            step = self._steps[steps]
            chunk += Index.of(step) * threads
        if slices > 1:
            chunk += Index.of(self.slice) * (steps * threads)
        if chunk.high < chunks:
            return Sweep(chunk, step, None)
        live = self._locals.scalar("in_row", "bool", f"{chunk} < {chunks}", chunk.spread)
        clamped = self._locals.scalar("chunk", "int", f"min({chunk}, {chunks - 1})", chunk.spread)
        return Sweep(Index.of(self._lane(clamped, chunks)), step, live)

    def is_resident(self, loops: frozenset[Local]) -> bool:
        """Whether a value that varies with just these loops can stay in registers."""
        return len(loops) <= 1 and all(
            loop.unrolled and self._steps.get(loop.size) is loop for loop in loops
        )
