"""Writes a row launch with the usual schedule, and tries tiles where that serves it badly."""

from __future__ import annotations

import math
from contextlib import suppress

import attrs

from mirgen.compiler.rows.cooperation import last_axis
from mirgen.compiler.rows.kernel import RowKernel, write_row_kernel
from mirgen.compiler.rows.schedule import choose_rows, cluster_rows, store_length, tiled_rows
from mirgen.errors import MirgenError
from mirgen.ir.dims import static_size
from mirgen.ir.graph import Program, RowLaunch, reachable
from mirgen.ir.ops import REDUCTIONS
from mirgen.plan.kernels import Kernel

# A thread that loads more than this leaves most of the GPU idle on a few rows.
_MANY_LOADS = 160
# The values of a tile: 32 for each of 256 threads.
_BEST_TILE = 8192
# A tile's rows cover whole lines of memory.
_NARROWEST_TILE = 32
# Each trial writes the kernel again.
_TRIALS_OF_A_KIND, _MOST_NODES = 4, 400


def best_row_kernel(program: Program, launch: RowLaunch) -> RowKernel:
    usual = write_row_kernel(program, launch, choose_rows(launch))
    if _drops_blocks(usual):
        usual = write_row_kernel(program, launch, choose_rows(launch, may_slice=False))
    nodes = reachable(launch.roots)
    asked = launch.schedule
    is_open = not (asked.threads_per_row or asked.rows_per_block) and len(nodes) <= _MOST_NODES
    if not is_open or not (usual.races or _loaded(usual) > _MANY_LOADS):
        return usual
    reduced = [static_size(node.inputs[0].shape) for node in nodes if node.op in REDUCTIONS]
    length = max([*map(store_length, launch.stores), *reduced])
    kernels = [usual]
    for tiles in _tilings(launch, length):
        # One that needs too much code is no candidate.
        with suppress(MirgenError):
            kernels.append(write_row_kernel(program, launch, tiled_rows(launch, length, tiles)))
    return min((one for one in kernels if one is usual or not _drops_blocks(one)), key=_cost)


def _tilings(launch: RowLaunch, length: int) -> list[tuple[int, int]]:
    widest = max(launch.stores, key=store_length)
    size = store_length(widest)
    across = widest.quantized[1] if widest.quantized else last_axis(widest.value)
    options = [
        (parts, columns)
        for parts in _divisors(size)
        for run in [min(across, size // parts)]
        for columns in (_divisors(run) if size // across >= 2 * parts else [1])
        if not size // parts % run
        and (parts * columns == 1 or run // columns >= min(across, _NARROWEST_TILE))
    ]
    options.sort(
        key=lambda one: (abs(math.log2(length / math.prod(one) / _BEST_TILE)) // 1, one[1])
    )
    # The likeliest to be independent cut along the graph's own axes, or else only one way.
    shapes = [
        [one for one in node.shape if isinstance(one, int)] for node in reachable(launch.roots)
    ]
    leading = {math.prod(shape[:end]) for shape in shapes for end in range(len(shape) + 1)}
    sizes = {1, *(size for shape in shapes for size in shape)}
    kinds = (
        [one for one in options if one[0] in leading and one[1] == 1],
        [one for one in options if one[0] == 1 and one[1] in sizes],
        [one for one in options if one[1] == 1],
        [one for one in options if one[0] == 1],
        options,
    )
    return [*dict.fromkeys(one for kind in kinds for one in kind[:_TRIALS_OF_A_KIND])]


def _divisors(number: int) -> list[int]:
    small = [one for one in range(1, math.isqrt(number) + 1) if not number % one]
    return sorted({*small, *(number // one for one in small)})


def _loaded(written: RowKernel) -> int:
    return max(one.loaded for one in written.sections)


def _drops_blocks(written: RowKernel) -> bool:
    return any(one.drops_blocks for one in written.sections)


def _cost(written: RowKernel) -> tuple[bool, float]:
    """What all of a row's threads load counts most, and then a long wait for any one of them."""
    schedule, loaded = written.schedule, max(_loaded(written), 1)
    threads = schedule.threads_per_row
    return bool(written.races), (
        math.log2(loaded * threads * schedule.slices)
        + 0.5 * max(0, math.log2(loaded / 64))
        + 0.2 * abs(math.log2(threads / 256))
    )


def with_cluster(program: Program, launch: RowLaunch, single: RowKernel) -> list[Kernel]:
    """The launch's kernels, where a cluster may take the place of one block on Hopper."""
    is_open = not (launch.schedule.threads_per_row or launch.schedule.rows_per_block)
    schedule = cluster_rows(launch, single.schedule)
    if schedule and is_open and len(single.sections) == 1:
        written = write_row_kernel(program, launch, schedule)
        if not written.races and written.in_place >= single.in_place and written.kernel.needs:
            others = attrs.evolve(single.kernel, replaced_on=(written.kernel.needs,))
            return [attrs.evolve(written.kernel, schedule="cluster"), others]
    return [single.kernel]
