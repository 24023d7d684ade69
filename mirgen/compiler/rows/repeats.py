"""Finds the work that a row kernel would repeat, and says what stays slow."""

from __future__ import annotations

from collections.abc import Iterator

from mirgen.compiler.rows.kernel import RowKernel
from mirgen.compiler.rows.schedule import loops_at_run_time
from mirgen.ir.dims import run_time_axes, spans_in, static_size
from mirgen.ir.graph import Node, RowLaunch, reachable

# A reduction is worth a launch of its own if a thread takes so many terms, of so many copies.
_MANY_TERMS, _MANY_COPIES = 256, 8
# A thread takes longer over so many loads than a launch does.
_SERIAL_LOADS = 4096


def repeated_reductions(written: RowKernel) -> Iterator[Node]:
    """Long ones that many threads each work out for themselves, outermost first."""
    threads = written.schedule.threads_per_row * written.schedule.slices
    for section in written.sections:
        for node, terms in section.terms.items():
            copies = terms * threads / static_size(node.inputs[0].shape)
            if terms >= _MANY_TERMS and copies > _MANY_COPIES:
                yield node


def can_park(node: Node, launch: RowLaunch) -> bool:
    """Not where it has rows that the launch may never ask for, such as those of a table."""
    own = {axis for store in launch.stores for axis in run_time_axes(store.value.shape)}
    is_stored = any(store.value is node for store in launch.stores)
    return not is_stored and own.issuperset(run_time_axes(node.shape))


def loops_of_other_rows(launch: RowLaunch) -> list[Node]:
    """Run-time loops that a store with more run-time axes would repeat along all of those."""
    loops: dict[Node, None] = {}
    for store in launch.stores:
        axes = run_time_axes(store.value.shape)
        own = [
            one
            for one in reachable(store.roots)
            if loops_at_run_time(one) and not spans_in(one.shape)
            if set(run_time_axes(one.shape)) < set(axes)
        ]
        loops |= dict.fromkeys(one for one in reachable(store.roots, own) if one in own)
    return [*loops]


def slowness_notes(written: RowKernel) -> Iterator[str]:
    repeated = [*repeated_reductions(written)]
    for node in repeated:
        yield (
            f"many threads each repeat the {node.op} at {node.location}, since ids pick its rows; "
            "pick the rows first, or make it a step of a pipeline"
        )
    loaded = max(one.loaded for one in written.sections)
    if loaded >= _SERIAL_LOADS and not repeated:
        yield (
            f"each thread loads {loaded:,} values in turn, since the row does not fall into "
            "independent tiles; reduce in the steps of a pipeline"
        )


def race_notes(launch: RowLaunch, written: RowKernel) -> Iterator[str]:
    for store in launch.stores:
        if store.buffer in written.races:
            why = "one block would store what another still has to load"
            if store.at is not None and not store.unique:
                why = "two ids may be equal; where they never are, store with unique=True"
            yield f"{store.buffer.name} is copied through the workspace, since {why}"
