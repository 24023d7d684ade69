"""The statements with which a row's threads combine their parts of a reduction."""

from __future__ import annotations

from collections.abc import Sequence

from mirgen.compiler.lowering.locals import Local, Locals, Routine
from mirgen.compiler.rows.schedule import RowSchedule
from mirgen.ir.requests import WARP

BARRIER = "__syncthreads();"
_PARTIAL_BYTES = 4 * 1024
# Of the 48 KiB that a kernel may declare.
_COLUMN_BYTES = 40 * 1024


def each(width: int, statement: str) -> str:
    return f"UNROLL for (int i = 0; i < {width}; ++i) {statement}" if width > 1 else statement


def guarded(conditions: Sequence[object], statement: str) -> str:
    condition = " && ".join(str(one) for one in conditions if one is not None)
    return f"if ({condition}) {statement}" if condition else statement


def element(local: Local) -> str:
    """Element `i` of a local, inside its own definition."""
    return f"{local.itself}[i]" if local.width > 1 else local.itself


def across_lanes(op: str, local: Local, team: int) -> list[str]:
    own = element(local)
    return [each(local.width, f"{own} = reduce_lanes<{op}, {team}>({own});")] if team > 1 else []


class Exchanges:
    def __init__(self, locals: Locals, schedule: RowSchedule) -> None:
        self._locals = locals
        self._schedule = schedule
        self._partial_bytes = self._column_bytes = 0
        self._partials: dict[str, Local] = {}
        self._inboxes = 0

    def across_row(self, op: str, local: Local) -> list[str]:
        threads, total = self._schedule.threads_per_row, local.itself
        if threads <= WARP:
            return across_lanes(op, local, threads)
        self._partial_bytes += max(16, self._schedule.block_threads // WARP * _bytes(local))
        # Once shared memory runs short, reductions take turns with one array, at a barrier each.
        shares = self._partial_bytes > _PARTIAL_BYTES
        if not shares or local.type not in self._partials:
            self._partials[local.type] = self._shared(local, f"[{threads // WARP}]")
        own = f"{self._partials[local.type]}[threadIdx.y]"
        reduction = f"{total} = reduce_warps<{op}>({total}, {own});"
        return [BARRIER, reduction, BARRIER] if shares else [reduction]

    def across_cluster(self, op: str, local: Local) -> list[str]:
        self._inboxes += 1
        inbox = f"inboxes[{self._inboxes - 1}]"
        return [
            *self.across_row(op, local),
            f"{local.itself} = {inbox}.reduce<{op}>({local.itself});",
        ]

    def opening(self) -> list[str]:
        """What a block does first, if it exchanges anything with the others of its cluster."""
        inboxes = f"ClusterInbox<{self._schedule.slices}> inboxes[{self._inboxes}]"
        return [f"__shared__ {inboxes};", "open_inboxes(inboxes);"] if self._inboxes else []

    def across_columns(self, op: str, local: Local, period: int) -> list[str] | None:
        """Between threads that lie a multiple of `period` apart. None if there is no room."""
        threads, own = self._schedule.threads_per_row, element(local)
        lines = []
        if period < WARP:
            lines.append(each(local.width, f"{own} = reduce_apart<{op}, {period}>({own});"))
        if (groups := threads // max(period, WARP)) == 1:
            return lines
        needed = self._schedule.rows_per_block * groups * period * local.width * _bytes(local)
        if self._column_bytes + needed > _COLUMN_BYTES:
            return None
        self._column_bytes += needed
        partials = self._shared(local, f"[{groups}][{period}][{local.width}]")
        values = local.itself if local.width > 1 else f"&{local.itself}"
        return [*lines, f"reduce_columns<{op}>({values}, {partials}[threadIdx.y]);"]

    def _shared(self, local: Local, extents: str) -> Local:
        partials = self._locals.new(f"{local.hint}_partials", "")
        array = f"{local.type} {partials.itself}[ROWS_PER_BLOCK]{extents}"
        partials.definition = Routine(head=(f"__shared__ __align__(16) {array};",), waits=True)
        return partials


def _bytes(local: Local) -> int:
    return 4 if local.type == "float" else 8
