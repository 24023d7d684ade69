"""The schedule of a row kernel.

There is one for each variant, whatever the row count, so that a row's sums are always added in
the same order.
"""

import math
from collections.abc import Sequence

import attrs

from mirgen.ir.dims import Extent, bounded, run_time_axes, static_size
from mirgen.ir.graph import Node, RowLaunch, Store, reachable
from mirgen.ir.ops import LEAVES, MOVES, REDUCTIONS, Op
from mirgen.ir.requests import MAX_THREADS, WARP

# 32 to 64 bytes of loads per thread keep the memory system busy at full occupancy.
_VALUES_PER_THREAD = 32
# Beyond this a row would spill out of the 64 registers that a full block leaves each thread.
_MAX_RESIDENT_VALUES = 32
_BLOCK_THREADS = 128
# Where nothing calls for large shares, small ones spread a few rows over the GPU at no cost.
_INDEPENDENT_VALUES = 16
# A loop of unknown length waits for memory in each turn, so a row gets about this many threads.
_LOOPING_THREADS, _LOOPING_VECTOR = 4096, 4
# Rows from this length on are not mere lists of ids.
_LONG_ROW = 256
# Loads of at most so many values each take a register, of which a thread would best fill so many.
_NARROW, _NARROW_VALUES = 2, 28
# The largest cluster that every Hopper GPU can run, and the best sizes for a block of it.
_MAX_CLUSTER, _CLUSTER_THREADS, _REREADING_THREADS = 8, 256, 512
# Past this, a row's one block would be alone on its multiprocessor, and wait for its own loads.
_CLUSTER_FROM = 16_384
_THREAD_COUNTS = (1, 2, 4, 8, 16, *range(WARP, MAX_THREADS + 1, WARP))
CLUSTER_VALUES = _MAX_CLUSTER * MAX_THREADS * _MAX_RESIDENT_VALUES


@attrs.frozen
class RowSchedule:
    threads_per_row: int
    rows_per_block: int
    vector: int
    # The blocks that share one row, where its parts are independent.
    slices: int
    # Whether a thread's share of a row stays in registers; if not, each pass reads it again.
    resident: bool
    # Whether ptxas should keep loads ahead of a row's barrier, not delay them to save registers.
    # In larger blocks those registers would cost a whole block of occupancy.
    loads_early: bool
    reason: str
    # If the slices are tiles: the parts of a store's first axes, and those of its last.
    tiles: tuple[int, int] | None = None
    # Whether the slices form a cluster, and so can share a reduction.
    is_cluster: bool = False
    # Whether a long row's length allows no wide loads, so that each of its many steps counts.
    is_narrow: bool = False

    @property
    def block_threads(self) -> int:
        return self.threads_per_row * self.rows_per_block


def power_of_two_in(number: int) -> int:
    """The largest power of two that divides `number`."""
    return number & -number


def reduces_neighbours(node: Node) -> bool:
    """Whether `node` reduces elements that lie next to each other."""
    is_static = node.op in REDUCTIONS and isinstance(node.reduced_size, int)
    return is_static and static_size(node.shape[node.axis + 1 :]) == 1


def loops_at_run_time(node: Node) -> bool:
    return node.op in REDUCTIONS and isinstance(node.reduced_size, Extent)


def looping_team(node: Node) -> int:
    """The threads that such a reduction would like for each element."""
    [most] = bounded((node.reduced_size,))
    useful = most // 8 if isinstance(most, int) else WARP
    wanted = min(WARP, useful, _LOOPING_THREADS // static_size(node.shape))
    return 1 << max(wanted.bit_length() - 1, 0)


def store_length(store: Store) -> int:
    """The values per row that a store stands for."""
    if store.quantized is None:
        return static_size(store.value.shape)
    return static_size(store.value.shape[:-1]) * store.quantized[1]


def row_length(launch: RowLaunch) -> int:
    """The most values per row that a launch stores or reduces."""
    reduced = filter(reduces_neighbours, reachable(launch.roots))
    lengths = [static_size(node.inputs[0].shape) for node in reduced]
    return max(*map(store_length, launch.stores), *lengths, 1)


def choose_rows(launch: RowLaunch, may_slice: bool = True) -> RowSchedule:
    asked = launch.schedule
    nodes = reachable(launch.roots)
    looping = [node for node in nodes if loops_at_run_time(node)]
    length = row_length(launch)
    vector = asked.vector or (_LOOPING_VECTOR if looping else _vector(launch, length))
    width = min(vector, power_of_two_in(length))
    share = _share(length, width, nodes)
    if looping:
        size, team = max((static_size(node.shape), looping_team(node)) for node in looping)
        if team > 1 and size >= length:
            length, width = size * team, 1
        share = width
    spans_warps = _spans_warps(nodes, width)
    coupled = (
        spans_warps
        or any(node.op is Op.LOAD and node.buffer.role == "mutable" for node in nodes)
        or (length <= MAX_THREADS * _MAX_RESIDENT_VALUES and any(map(_shuffles, nodes)))
    )
    most = MAX_THREADS // (asked.rows_per_block or 1)
    candidates = (
        [asked.threads_per_row]
        if asked.threads_per_row
        else [
            threads
            for threads in _THREAD_COUNTS
            if threads <= most and threads * (asked.rows_per_block or WARP) % WARP == 0
        ]
    )
    if not candidates:
        raise launch.declaration.location.error(
            f"impossible schedule: no block of whole warps has {asked.rows_per_block} rows"
        )
    slicings = [1]
    if may_slice and not coupled and not asked.threads_per_row:
        is_small = looping or not _wants_large_shares(nodes)
        slicings = _slicings(length, share if is_small else 2 * _VALUES_PER_THREAD)
    threads, slices = min(
        ((threads, slices) for slices in slicings for threads in candidates),
        key=lambda option: _cost(length // width, share / width, *option),
    )
    schedule = _dealt(launch, length, vector, width, threads, slices)
    if slices > 1:
        reason = (
            f"{schedule.reason}; the parts of a row are independent, so {slices} blocks share it"
        )
        schedule = attrs.evolve(schedule, reason=reason)
    fits = schedule.resident and WARP < threads <= _BLOCK_THREADS // schedule.rows_per_block
    return attrs.evolve(schedule, loads_early=spans_warps and fits)


def tiled_rows(launch: RowLaunch, length: int, tiles: tuple[int, int]) -> RowSchedule:
    """With a block for each tile of a row that holds `length` values in all."""
    slices = math.prod(tiles)
    vector = launch.schedule.vector or _vector(launch, length)
    width = min(vector, power_of_two_in(length // slices))
    # Only powers of two can share a reduction down columns.
    threads = min(
        (WARP << shift for shift in range(6)),
        key=lambda threads: _cost(length // width, _VALUES_PER_THREAD / width, threads, slices),
    )
    schedule = _dealt(launch, length, vector, width, threads, slices)
    reason = f"{schedule.reason}; a block takes one of {tiles[0]} x {tiles[1]} independent tiles"
    return attrs.evolve(schedule, tiles=tiles, reason=reason)


def cluster_rows(launch: RowLaunch, single: RowSchedule) -> RowSchedule | None:
    """For rows too long for the one block that `single` gives them."""
    length = row_length(launch)
    width = min(single.vector, power_of_two_in(length))
    nodes = reachable(launch.roots)
    is_whole = any(reduces_neighbours(one) and static_size(one.shape) == 1 for one in nodes)
    if single.slices > 1 or single.tiles or length <= _CLUSTER_FROM or not is_whole:
        return None
    share = _share(length, width, nodes)
    blocks = min(_MAX_CLUSTER, math.ceil(length / (_CLUSTER_THREADS * share)))
    threads = min(
        range(_BLOCK_THREADS, MAX_THREADS + 1, WARP),
        key=lambda threads: _cost(length // width, share / width, threads, blocks),
    )
    # So many registers for so few bytes cost more than reading the row again from L2. A block
    # that holds several arrays' values is the sooner alone on its multiprocessor.
    most = MAX_THREADS if share >= _NARROW_VALUES * width else _REREADING_THREADS
    rereads = width <= _NARROW and length > blocks * most * share
    threads = _REREADING_THREADS if rereads else threads
    schedule = _dealt(launch, length, single.vector, width, threads, blocks, not rereads)
    reason = f"{schedule.reason}; a cluster of {blocks} blocks shares a row and its reductions"
    return attrs.evolve(schedule, is_cluster=True, reason=reason)


def _dealt(
    launch: RowLaunch,
    length: int,
    vector: int,
    width: int,
    threads: int,
    slices: int,
    resident: bool = True,
) -> RowSchedule:
    values = math.ceil(length // width / (threads * slices)) * width
    resident &= values <= _MAX_RESIDENT_VALUES * (2 if threads <= MAX_THREADS // 4 else 1)
    rows = launch.schedule.rows_per_block or max(1, _BLOCK_THREADS // threads)
    is_narrow = width <= _NARROW < vector and length >= _LONG_ROW
    resident &= not is_narrow or values <= _MAX_RESIDENT_VALUES * width
    where = "in registers" if resident else "and reads them again in each pass"
    reason = f"rows of {length}: each thread takes {values} values, {width} at a time, {where}"
    return RowSchedule(threads, rows, vector, slices, resident, False, reason, is_narrow=is_narrow)


def _spans_warps(nodes: Sequence[Node], width: int) -> bool:
    return any(reduces_neighbours(one) and int(one.reduced_size) > WARP * width for one in nodes)


def _wants_large_shares(nodes: Sequence[Node]) -> bool:
    """Each thread pays for a reduction or a search, and a small share of codes is few bytes."""
    return any(
        node.op in REDUCTIONS
        or node.op is Op.FIND_GROUP
        or (node.op is Op.LOAD and node.dtype.bits <= 8)
        for node in nodes
    )


def _share(length: int, width: int, nodes: Sequence[Node]) -> int:
    """The values that a thread would best take. Narrow loads need more of them in flight."""
    if length < _LONG_ROW:
        return min(_VALUES_PER_THREAD, 4 * width)
    loads = [one for one in nodes if one.op is Op.LOAD and 2 * static_size(one.shape) >= length]
    if _wants_large_shares(nodes):
        narrow = max(_NARROW_VALUES // max(len(loads), 1), _NARROW_VALUES // 4)
        return narrow * width if width <= _NARROW else min(_VALUES_PER_THREAD, 4 * width)
    is_light = width > _NARROW and sum(bool(run_time_axes(one.shape)) for one in loads) < 2
    return max(_INDEPENDENT_VALUES // (1 if is_light else 2), width)


def _vector(launch: RowLaunch, length: int) -> int:
    """Makes the widest store 16 bytes, since a wider one leaves gaps within a warp."""
    if any(store.quantized and store.quantized[0].per_byte > 1 for store in launch.stores):
        # Arithmetic binds here, and a thread that holds a whole block finds its scale once.
        return 16
    stored = [
        store.buffer.dtype.bits
        for store in launch.stores
        if 2 * static_size(store.value.shape) > length
    ]
    return 128 // max(stored, default=16)


def _shuffles(node: Node) -> bool:
    """Whether `node` rearranges computed values, which shared memory may have to carry."""
    return node.op is Op.CONCAT and any(one.op not in LEAVES | MOVES for one in node.inputs)


def _slicings(length: int, share: int) -> list[int]:
    even = math.ceil(length / (_BLOCK_THREADS * share))
    return list(range(even, even + 8))


def _cost(chunks: int, best_steps: float, threads: int, slices: int) -> float:
    """Idle threads cost the most; then a share or a block that is far from the ideal size."""
    steps = math.ceil(chunks / (threads * slices))
    idle = threads * slices * steps / chunks - 1
    share = math.log2(steps / best_steps)
    # Fewer than 8 threads cannot cover a 128-byte line of their row.
    scattered = max(0.0, math.log2(min(8, chunks) / threads))
    large = max(0.0, math.log2(threads / (2 * _BLOCK_THREADS)))
    return (
        4 * idle + (share if share > 0 else -0.3 * share) + scattered + 0.2 * large + 0.01 * slices
    )
