"""The kernels of `mg.cumsum` and `mg.top_k`, in which a block takes a row."""

from __future__ import annotations

import math
from contextlib import suppress

from mirgen.compiler.callbacks import Callback, Callbacks, UnfitError
from mirgen.compiler.cuda.text import wide_type
from mirgen.compiler.lowering.index import Index
from mirgen.compiler.lowering.locals import Local
from mirgen.compiler.lowering.positions import Position
from mirgen.compiler.lowering.stores import store_statement
from mirgen.compiler.rewriting import Rewriter, Scratch, park_all
from mirgen.compiler.rows.schedule import power_of_two_in
from mirgen.ir.dims import join, product, run_time_axes, static_size
from mirgen.ir.graph import Node, Program, RowLaunch, reachable
from mirgen.ir.layouts import LINEAR
from mirgen.ir.ops import REDUCING, SCANS, Op
from mirgen.ir.requests import MAX_THREADS, WARP
from mirgen.ir.types import f32, i64
from mirgen.plan.kernels import Kernel

_RUN = 8
_SHARED_WORK = REDUCING | SCANS | {Op.FIND_GROUP}
# Of the groups of threads whose best entries give top_k its first floor.
_FEWEST_GROUPS = 64


def first_scan(launch: RowLaunch) -> Node | None:
    return next((node for node in reachable(launch.roots) if node.op in SCANS), None)


def write_scan(
    program: Program, launch: RowLaunch, scan: Node, scratch: Scratch
) -> Kernel | list[RowLaunch]:
    """The launch's kernel, or else two launches that are nearer to having one."""
    if any(node.op in _SHARED_WORK for node in reachable(scan.inputs)):
        return park_all(launch, scan.inputs, scratch)
    if _only_stores(launch, scan):
        with suppress(UnfitError):
            return _kernel(program, launch, scan)
    return park_all(launch, [scan], scratch)


def _only_stores(launch: RowLaunch, scan: Node) -> bool:
    """Whether a thread that has some of the scan's elements could make all stores of them."""
    return all(
        one is scan or one.op not in _SHARED_WORK for one in reachable(launch.roots)
    ) and all(
        store.value.shape == scan.shape
        and store.buffer.layout is LINEAR
        and store.buffer.role != "mutable"
        and store.at is store.mask is None
        for store in launch.stores
    )


def _kernel(program: Program, launch: RowLaunch, scan: Node) -> Kernel:
    source, axes = scan.inputs[0], run_time_axes(scan.shape)
    length, count = int(source.shape[-1]), int(scan.shape[-1])
    run, lines = min(_RUN, power_of_two_in(length)), static_size(scan.shape[:-1])
    callbacks = Callbacks(program, launch, (store.buffer for store in launch.stores))

    def callback(size: int, width: int) -> tuple[Callback, Position]:
        own = Callback(callbacks, axes)
        line, chunk = own.parameter("line", size=lines), own.parameter("chunk", size=size // width)
        return own, Position(own.rows, Index.of(line) * size + Index.of(chunk) * width)

    reader, position = callback(length, run)
    dtype = f32 if source.dtype.kind == "float" else i64
    reads = reader.returning(source, position, run, dtype)

    width = run if scan.op is Op.CUMSUM else 1
    writer, own = callback(count, width)
    found = writer.parameter("found", wide_type(dtype))
    found.width = width

    def supply(_: Node, position: Position, local: Local) -> str:
        if (position, local.width) != (own, width):
            raise UnfitError
        return found.each

    writer.supply = supply
    graph = Rewriter(callbacks.names)
    stores = graph.launch(launch, lambda node: graph.given("found", node) if node is scan else None)
    statements = [store_statement(writer.lowering, one, own, width) for one in stores.stores]
    writer.lower(stores.roots)
    writes = writer.lines(*(one.code for one in statements))

    groups = max(_FEWEST_GROUPS, 2 << (count - 1).bit_length())
    threads = min(MAX_THREADS, 1 << (math.ceil(length / (4 * run)) - 1).bit_length())
    threads = max(threads, groups if scan.op is Op.TOP_K else WARP)
    return callbacks.kernel(
        f"scan/{scan.op}.cu.j2",
        join("*", product(axes), lines),
        threads,
        f"mg.{scan.op} over {length} values has a kernel of its own, with a block for each row",
        lines=lines,
        length=length,
        count=count,
        run=run,
        groups=groups,
        type=wide_type(dtype),
        reads=reads,
        writes=writes,
    )
