"""The schedules that a tuning file may ask for, and those that `mirgen tune` tries."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

import attrs

from mirgen.compiler.products.choosing import family_for
from mirgen.compiler.products.family import Family
from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import Shape, Tiling
from mirgen.compiler.rows.schedule import RowSchedule, choose_rows, store_length
from mirgen.errors import MirgenError, either
from mirgen.ir.graph import RowLaunch
from mirgen.ir.requests import MAX_THREADS, WARP, Schedule

_REGISTERS_PER_SM = 65536
_MAX_REGISTERS = 255
# What a multiplying thread needs besides its sums, at the very least.
_WORKING_REGISTERS = 24
_MAX_WARPGROUPS = 4
_ALLOWED = {
    "tokens": (8, 16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256),
    "teams": (1, 2, 3),
    "slots": (1, 2),
    "split": (1, 2, 4),
    "units": (1, 2, 4),
    "blocks": (1, 2, 3),
    "cluster": (1, 2, 3, 4),
    "parts": (1, 2, 4, 8),
}

# However many rows there are, tiles from this size up may be the best.
_LARGE_TILE = 96


@attrs.frozen
class Request:
    family: Family
    shape: Shape

    def __attrs_post_init__(self) -> None:
        for name, allowed in _ALLOWED.items():
            if type(value := getattr(self.shape, name)) is not int or value not in allowed:
                raise MirgenError(f"{name} must be {either([*map(str, allowed)])}")
        if self.shape.teams * self.shape.split > _MAX_WARPGROUPS:
            raise MirgenError(f"teams times split must be at most {_MAX_WARPGROUPS}")

    @property
    def name(self) -> str:
        own = self.shape
        shared = [f"{key}{n}" for key, n in (("c", own.cluster), ("p", own.parts)) if n > 1]
        counts = f"t{own.teams}s{own.slots}k{own.split}u{own.units}b{own.blocks}"
        return f"{self.family.name}_{own.tokens}_{counts}{''.join(shared)}"


def tiling_for(problem: Problem, request: Request, capability: int) -> Tiling:
    """Refuses a request whose kernel could hang, or would not fit."""
    if not problem.is_whole_pieces:
        raise MirgenError("rows of this length only have the unaligned kernel")
    if not request.family.serves(problem, capability):
        raise MirgenError(f"{request.family.name} {request.family.limits}")
    tiling = request.family.tiling.fit(problem, request.shape)
    # With one stage, the copies and the products would wait for each other.
    if tiling.stages < 2:
        raise MirgenError(f"{request.name} does not fit in shared memory")
    if not tiling.can_share_tiles(problem):
        needs = (
            "parts need hopper, a dense product with one pass along K, one block, no cluster,"
            if tiling.parts > 1
            else "a cluster needs hopper, a dense product, a stage of K for each block,"
        )
        raise MirgenError(f"{request.name} cannot be: {needs} and room for their sums")
    share = min(_REGISTERS_PER_SM // (tiling.threads * tiling.blocks_per_sm), _MAX_REGISTERS)
    _, registers = tiling.registers(problem) or (0, share)
    if tiling.held_registers(problem) + _WORKING_REGISTERS > registers:
        raise MirgenError(f"{request.name} does not fit in registers")
    return tiling


def product_requests(problem: Problem, capability: int, rows: float) -> list[Request]:
    """Those worth timing at so many rows, or rows a group. No two give the same tiling."""
    if problem.groups is None:
        # Small tiles may win by filling the GPU.
        fewest, most = rows / 8, 2 * rows
    else:
        # Groups are uneven, and one that spills into a second tile is decoded twice.
        fewest, most = rows / 2, 2 * (rows + 2 * math.sqrt(rows))
    family = family_for(problem, capability)
    by_tiling: dict[Tiling, Request] = {}
    for shape in family.trials(problem, math.ceil(rows)):
        if min(fewest, _LARGE_TILE) <= shape.tokens <= max(most, 16):
            with suppress(MirgenError):
                request = Request(family, shape)
                by_tiling.setdefault(tiling_for(problem, request, capability), request)
    return sorted(by_tiling.values(), key=lambda one: (one.shape.is_shared, one.shape.tokens))


def row_schedule_for(launch: RowLaunch, request: Schedule) -> RowSchedule:
    """What the launch would get if its spec made this request."""
    declaration = attrs.evolve(launch.declaration, schedule=request)
    return choose_rows(attrs.evolve(launch, declaration=declaration))


def row_requests(launch: RowLaunch) -> list[Schedule]:
    """No two give the same schedule, and none gives the default one."""
    default = choose_rows(launch)
    by_schedule: dict[RowSchedule, Schedule] = {}
    for request in _row_neighbours(default, max(map(store_length, launch.stores))):
        by_schedule.setdefault(row_schedule_for(launch, request), request)
    return [request for schedule, request in by_schedule.items() if schedule != default]


def _row_neighbours(default: RowSchedule, length: int) -> Iterator[Schedule]:
    vectors = [one for one in (4, 8, 16, 32) if default.vector / 2 <= one <= 2 * default.vector]
    # Only with the threads left open may several blocks share a row.
    yield from (Schedule(vector=vector) for vector in vectors)
    # A reduction may read far more than it stores.
    counts = [default.threads_per_row * factor for factor in (0.25, 0.5, 1, 2, 4)]
    for vector in vectors:
        shares = [length / (vector * steps) for steps in (1, 2, 4) if length >= vector * steps]
        for count, block in itertools.product(counts + shares, (128, 256)):
            if count <= MAX_THREADS:
                threads = _whole_warps_or_part(count)
                rows = max(1, block // threads)
                yield Schedule(threads_per_row=threads, rows_per_block=rows, vector=vector)


def _whole_warps_or_part(threads: float) -> int:
    if threads > WARP:
        return math.ceil(threads / WARP) * WARP
    return 1 << (math.ceil(threads) - 1).bit_length()
