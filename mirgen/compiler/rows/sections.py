"""The device function that makes all of a launch's stores over one set of run-time axes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs

from mirgen.compiler.cuda.fields import Fields
from mirgen.compiler.cuda.text import Namer
from mirgen.compiler.lowering.addressing import Addresses, contiguous_run
from mirgen.compiler.lowering.emit import Emitter
from mirgen.compiler.lowering.fragments import Access, Lowering
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import UNIFORM, Local, Locals, Routine
from mirgen.compiler.lowering.positions import Position
from mirgen.compiler.lowering.stores import store_statement
from mirgen.compiler.rows.cooperation import Cooperation, last_axis, turns_of
from mirgen.compiler.rows.exchanges import BARRIER, guarded
from mirgen.compiler.rows.schedule import RowSchedule, store_length
from mirgen.compiler.rows.staging import Staging
from mirgen.compiler.rows.threads import Sweep, Threads
from mirgen.ir.dims import Extent, Term, ceil_divide, join, product, run_time_axes, static_size
from mirgen.ir.graph import Buffer, Node, Store, reachable
from mirgen.ir.layouts import TILED

# Loads issued before any arithmetic may fill this many registers.
_EARLY_WORDS = 48
# About one wave. Later blocks start after the earlier kernel, and would gain nothing.
_PREFETCHING_BLOCKS = 256
_WAIT = "wait_for_earlier_kernel();"
_THREAD_RANGE = "__builtin_assume(threadIdx.x < THREADS_PER_ROW);"


@attrs.frozen
class Section:
    blocks: Term
    lines: list[str]
    shared_bytes: int = 0
    # Buffers that a thread may read after another has overwritten them.
    races: frozenset[Buffer] = frozenset()
    # For each buffer, where it is loaded; and stored, if each element has a thread to itself.
    loads: Mapping[Buffer, set[Access]] = attrs.field(factory=dict)
    stores: Mapping[Buffer, Access] = attrs.field(factory=dict)
    alignments: Mapping[str, int] = attrs.field(factory=dict)
    # The values that a thread loads, and its terms of each static reduction.
    loaded: int = 0
    terms: Mapping[Node, int] = attrs.field(factory=dict)
    # Whether some of a row's blocks store nothing.
    drops_blocks: bool = False


class SectionWriter:
    def __init__(
        self,
        stores: Sequence[Store],
        written: frozenset[Buffer],
        schedule: RowSchedule,
        fields: Fields,
        names: Mapping[Node, str],
    ) -> None:
        self._stores = stores
        self._schedule = schedule
        self._fields = fields
        self._locals = Locals()
        self._threads = Threads(self._locals, schedule)
        self._addresses = Addresses(self._locals, fields, written)
        self._lowering = Lowering(self._locals, fields, self._addresses, names)
        self._nodes = reachable(node for store in stores for node in store.roots)
        self._cooperation = Cooperation(self._lowering, self._threads, self._nodes)
        self._staging = Staging(self._lowering, self._threads, self._cooperation, self._nodes)
        self._axes = run_time_axes(stores[0].value.shape)
        self._rows, self._live_row = self._find_rows(self._axes)
        # For each loop: its store statements, and the values that they store.
        self._loops: dict[Local | None, tuple[list[str], list[Local]]] = {}
        # Where a buffer is stored, if no two rows store to one place; and if no two threads do.
        self._placed: dict[Buffer, Access] = {}
        self._exclusive: dict[Buffer, Access] = {}

    def _find_rows(self, axes: Sequence[Extent]) -> tuple[tuple[Local, ...], Local | None]:
        schedule, scalar = self._schedule, self._locals.scalar
        code = "block" if schedule.slices == 1 else f"block / {schedule.slices}"
        live = None
        if schedule.rows_per_block > 1:
            # Spare threads repeat the last row, so that they still reach every barrier.
            count = self._fields.size(product(axes))
            slot = scalar("slot", "i64", f"i64({code}) * ROWS_PER_BLOCK + threadIdx.y")
            live = scalar("live", "bool", f"{slot} < {count}")
            code = f"{live} ? {slot} : {count} - 1"
        rest = scalar("row", "i64", code)
        rows = []
        for axis in reversed(axes[1:]):
            size = self._fields.size(axis.term, enclosed=True)
            rows.append(scalar(f"{axis}_index", "i64", f"{rest} % {size}"))
            rest = scalar(f"{axes[0]}_index", "i64", f"{rest} / {size}")
        return ((rest, *reversed(rows)) if axes else ()), live

    def write(self, namer: Namer) -> Section:
        for store in self._stores:
            self._store(store)
        for node in reversed(self._nodes):
            fragments = self._lowering.take(node)
            self._lowering.define(node, self._staging.stage(node, fragments))
        self._lowering.finish()

        loads: dict[Buffer, set[Access]] = {}
        for access in self._lowering.loads.values():
            loads.setdefault(access.buffer, set()).add(access)
        exposed = {
            store.buffer
            for store in self._stores
            if loads.get(store.buffer, set()) - {self._exclusive.get(store.buffer)}
        }
        fenced = {buffer for buffer in exposed if self._barrier_protects(buffer, loads[buffer])}
        lines, loaded = self._emit(namer, bool(fenced))
        row_groups = ceil_divide(product(self._axes), self._schedule.rows_per_block)
        return Section(
            join("*", row_groups, self._schedule.slices),
            lines,
            self._staging.shared_bytes,
            frozenset(exposed - fenced),
            loads,
            self._exclusive,
            self._addresses.alignments,
            loaded,
            self._cooperation.terms,
            self._threads.busy_slices < self._schedule.slices,
        )

    def _barrier_protects(self, buffer: Buffer, loads: set[Access]) -> bool:
        """Whether each place is loaded only by the block that stores it, and before it does."""
        stored = self._placed.get(buffer)
        if stored is None or any(one.position.rows != stored.position.rows for one in loads):
            return False
        if loads == {stored} and (stored.position.index.terms or self._schedule.slices == 1):
            return True
        [store] = (one for one in self._stores if one.buffer is buffer)
        owner = self._owner(store, stored.position.index)
        return (
            self._holds_stores
            and owner is not None
            and all(self._owner(store, one.position.index) == owner for one in loads)
        )

    def _owner(self, store: Store, index: Index) -> tuple[Index, ...] | None:
        """What tells the block that stores a place, if that is the same for all of its threads."""
        size, (parts, columns) = static_size(store.value.shape), self._schedule.tiles or (1, 1)
        if self._schedule.slices != parts * columns or size % (parts * columns):
            return None
        across = min(last_axis(store.value), size // parts)
        if across % columns or size // parts % across:
            return None
        owner = (index // (size // parts), index % across // (across // columns))
        return owner if all(one.spread == UNIFORM for one in owner) else None

    @property
    def _holds_stores(self) -> bool:
        """Whether a thread can keep all that it stores in registers."""
        return all(step is None or step.unrolled for step in self._loops)

    def _emit(self, namer: Namer, fence: bool) -> tuple[list[str], int]:
        routine = self._locals.routine
        loops = self._loops.items()
        before, in_turn = [], [BARRIER] if fence and not self._holds_stores else []
        stores = [
            routine(Routine(variable=step, body=(*in_turn, *lines), needs=(*held,)))
            if in_turn
            else routine(Routine(variable=step, body=tuple(lines), defers=True))
            for step, (lines, held) in loops
        ]
        # A load cannot start before an earlier store, which costs too much where steps are many.
        if self._holds_stores and (fence or self._schedule.is_narrow):
            before = [
                routine(Routine(variable=step, needs=tuple(held))) for step, (_, held) in loops
            ]
        if fence and not in_turn:
            before.append(routine(Routine(head=(BARRIER,))))
            before[-1].comment = "Every load of the old values comes before any store."
        opening = [_THREAD_RANGE] * self._schedule.is_narrow + self._cooperation.exchanges.opening()
        wait = routine(Routine(head=(*opening, _WAIT)))
        emitter = Emitter(self._locals, [wait, *before, *stores], namer)
        loads = self._early_loads(emitter)
        known = [
            one for one in loads if one.address and not one.guard and one not in emitter.after_load
        ]
        early = [
            *([] if self._schedule.is_narrow else self._prefetches(emitter, known)),
            wait,
            *emitter.ahead(loads, "All loads first, so that they overlap."),
        ]
        # Reductions may read what a store overwrites, so all of them come first.
        fixed = [need for store in stores for need in emitter.prerequisites(store)]
        loaded = sum(
            self._lowering.loads[local].width * turns_of(emitter.loops[local])
            for local in emitter.order
            if local.words
        )
        return emitter.lines([*early, *fixed, *before, *stores]), loaded

    def _prefetches(self, emitter: Emitter, loads: Sequence[Local]) -> list[Local]:
        """One row prefetches what all rows read, since requests for one line wait in a queue."""
        own = [one for one in loads if self._lowering.loads[one].position.rows]
        first_row = f"block < {self._schedule.slices} && threadIdx.y == 0"
        comment = "The first blocks start while the kernel before is still running."
        return [
            routine
            for test, group in (
                (f"blockIdx.x < {_PREFETCHING_BLOCKS}", own),
                (first_row, [one for one in loads if one not in own]),
            )
            for routine in emitter.ahead(group, comment, f"if ({test}) prefetch_to_l2({{}});")
        ]

    def _early_loads(self, emitter: Emitter) -> list[Local]:
        loads = [
            local
            for local in emitter.order
            if local.words
            and local not in emitter.after_barrier
            and self._threads.is_resident(emitter.loops[local])
        ]
        # Rows come from device memory, while weights are in the cache already.
        loads.sort(key=lambda local: not self._lowering.loads[local].position.rows)
        chosen, words = [], 0
        for local in loads:
            words += local.words * math.prod(loop.size for loop in emitter.loops[local])
            if words <= _EARLY_WORDS:
                chosen.append(local)
        return chosen

    def _cover(self, store: Store) -> tuple[Sweep, int, int]:
        """A sweep over the store, the width of its chunks, and the threads for each element."""
        if store.quantized is None:
            scattered_elements = store.at is not None and len(store.buffer.shape) == store.at_axes
            run = 1 if scattered_elements else contiguous_run(store.buffer)
            return self._cooperation.cover(store.value, run)
        # Data and scales share a sweep, so that each scale is found once.
        format, length = store.quantized
        values = max(
            format.per_byte, math.gcd(self._schedule.vector, format.block_columns or length)
        )
        chunks, size = store_length(store) // values, static_size(store.value.shape)
        return (
            self._threads.sweep(chunks, length // values),
            max(1, size // chunks),
            max(1, chunks // size),
        )

    def _store(self, store: Store) -> None:
        sweep, width, team = self._cover(store)
        position = Position(self._rows, sweep.chunk // team * width)
        statement = store_statement(self._lowering, store, position, width)
        leader = f"{sweep.chunk % team} == 0" if team > 1 else None
        lines, held = self._loops.setdefault(sweep.step, ([], []))
        lines.append(
            guarded([self._live_row, sweep.live, leader, *statement.conditions], statement.code)
        )
        held += statement.held
        stored_once = sum(one.buffer is store.buffer for one in self._stores) == 1
        if store.at is None or (store.unique and stored_once):
            access = self._placed[store.buffer] = Access(store.buffer, statement.position, width)
            alone = position.index.terms or self._schedule.threads_per_row == 1
            if team == 1 and alone and not sweep.wraps:
                self._exclusive[store.buffer] = access


def padding_section(buffer: Buffer, block_threads: int, fields: Fields) -> Section:
    """Zeroes the rows that pad a tiled buffer, in blocks of its own."""
    first = int(buffer.bank)
    matrices, rows = product(buffer.shape[:first]), product(buffer.shape[first:-1])
    columns = int(buffer.shape[-1])
    is_ragged = join("-", ceil_divide(rows, TILED.ROWS), join("//", rows, TILED.ROWS))
    tasks = join("*", matrices, TILED.across(columns) * 32)
    arguments = (
        f"{fields.address(buffer, writes=True)}, {fields.size(matrices)}, {fields.size(rows)}"
    )
    lines = [
        _WAIT,
        "const i64 task = "
        "(i64(block) * ROWS_PER_BLOCK + threadIdx.y) * THREADS_PER_ROW + threadIdx.x;",
        f"zero_tile_padding<{columns}, ALIGNED>({arguments}, task);",
    ]
    blocks = join("*", is_ragged, ceil_divide(tasks, block_threads))
    return Section(blocks, lines, alignments={buffer.name: 4})
