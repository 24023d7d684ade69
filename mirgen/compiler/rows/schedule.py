"""The schedule of a row kernel.

There is one for each variant, whatever the row count, so that a row's sums are always added in
the same order.
"""

import math

import attrs

from mirgen.ir.dims import static_size
from mirgen.ir.graph import Node, RowLaunch, Store, reachable
from mirgen.ir.ops import LEAVES, MOVES, REDUCTIONS, Op
from mirgen.ir.requests import MAX_THREADS, WARP

# 32 to 64 bytes of loads per thread keep the memory system busy at full occupancy.
_VALUES_PER_THREAD = 32
# Beyond this a row would spill out of the 64 registers that a full block leaves each thread.
_MAX_RESIDENT_VALUES = 32
_BLOCK_THREADS = 128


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

    @property
    def block_threads(self) -> int:
        return self.threads_per_row * self.rows_per_block


def power_of_two_in(number: int) -> int:
    """The largest power of two that divides `number`."""
    return number & -number


def reduces_neighbours(node: Node) -> bool:
    """Whether `node` reduces elements that lie next to each other."""
    return node.op in REDUCTIONS and static_size(node.shape[node.axis + 1 :]) == 1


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


def choose_rows(launch: RowLaunch) -> RowSchedule:
    asked = launch.schedule
    nodes = reachable(launch.roots)
    reduced = [node for node in nodes if reduces_neighbours(node)]
    length = row_length(launch)
    vector = asked.vector or _vector(launch, length)
    width = min(vector, power_of_two_in(length))
    chunks = length // width
    spans_warps = any(node.inputs[0].shape[node.axis] > WARP * width for node in reduced)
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
            for threads in (1, 2, 4, 8, 16, *range(WARP, MAX_THREADS + 1, WARP))
            if threads <= most and threads * (asked.rows_per_block or WARP) % WARP == 0
        ]
    )
    if not candidates:
        raise launch.declaration.location.error(
            f"impossible schedule: no block of whole warps has {asked.rows_per_block} rows"
        )
    slicings = [1] if coupled or asked.threads_per_row else _slicings(length)
    threads, slices = min(
        ((threads, slices) for slices in slicings for threads in candidates),
        key=lambda option: _cost(chunks, width, *option),
    )
    values = math.ceil(chunks / (threads * slices)) * width
    resident = values <= _MAX_RESIDENT_VALUES * (2 if threads <= MAX_THREADS // 4 else 1)
    rows = asked.rows_per_block or max(1, _BLOCK_THREADS // threads)
    where = "in registers" if resident else "and reads them again in each pass"
    reason = f"rows of {length}: each thread takes {values} values, {width} at a time, {where}"
    if slices > 1:
        reason += f"; the parts of a row are independent, so {slices} blocks share it"
    loads_early = spans_warps and resident and WARP < threads <= _BLOCK_THREADS // rows
    return RowSchedule(threads, rows, vector, slices, resident, loads_early, reason)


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


def _slicings(length: int) -> list[int]:
    even = math.ceil(length / (2 * _BLOCK_THREADS * _VALUES_PER_THREAD))
    return list(range(even, even + 8))


def _cost(chunks: int, width: int, threads: int, slices: int) -> float:
    """Idle threads cost the most; then a share or a block that is far from the ideal size."""
    steps = math.ceil(chunks / (threads * slices))
    idle = threads * slices * steps / chunks - 1
    share = math.log2(steps * width / min(_VALUES_PER_THREAD, 4 * width))
    # Fewer than 8 threads cannot cover a 128-byte line of their row.
    scattered = max(0.0, math.log2(min(8, chunks) / threads))
    large = max(0.0, math.log2(threads / (2 * _BLOCK_THREADS)))
    return (
        4 * idle + (share if share > 0 else -0.3 * share) + scattered + 0.2 * large + 0.01 * slices
    )
