"""Writes the kernel of a row launch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import attrs

from mirgen.compiler.cuda.code_size import require_compilable
from mirgen.compiler.cuda.fields import Fields
from mirgen.compiler.cuda.library import helper_names
from mirgen.compiler.cuda.rendering import entry_of, render_cuda
from mirgen.compiler.cuda.text import Namer
from mirgen.compiler.lowering.emit import TooMuchCodeError
from mirgen.compiler.rows.schedule import RowSchedule, loops_at_run_time
from mirgen.compiler.rows.sections import Section, SectionWriter, padding_section
from mirgen.ir.declaration import Declaration
from mirgen.ir.dims import Extent, Term, join, run_time_axes, spell
from mirgen.ir.graph import Buffer, Program, RowLaunch, Store, reachable
from mirgen.ir.ops import Op
from mirgen.plan.kernels import Kernel

# Besides the helpers: the names that generated statements use.
_C_FUNCTIONS = "min max fmaf fabsf logf log1pf sqrtf sinf cosf rintf floorf ceilf"
RESERVED = frozenset({"args", "block", "i", "inboxes", *_C_FUNCTIONS.split()})
_HOPPER = 90


@attrs.frozen
class RowKernel:
    kernel: Kernel
    schedule: RowSchedule
    sections: tuple[Section, ...]
    # Buffers whose old values a thread might miss, because another has stored already.
    races: frozenset[Buffer]
    # (output, input) pairs in which each element is read only by the thread that stores it.
    in_place: frozenset[tuple[Buffer, Buffer]]


def write_row_kernel(program: Program, launch: RowLaunch, schedule: RowSchedule) -> RowKernel:
    reserved = RESERVED | helper_names()
    fields = Fields("args.", program.declaration.spanning_dims(program.settings), reserved)
    written = frozenset(store.buffer for store in launch.stores)
    groups: dict[tuple[Extent, ...], list[Store]] = {}
    for store in launch.stores:
        groups.setdefault(run_time_axes(store.value.shape), []).append(store)

    functions = Namer(reserved | {"run"})
    sections: dict[str, Section] = {}
    with refusing_too_much_code(launch.declaration):
        for axes, stores in groups.items():
            writer = SectionWriter(stores, written, schedule, fields, program.names)
            name = "_".join(["over", *map(str, axes)]) if axes else "once"
            sections[functions.take(name)] = writer.write(Namer(reserved))
    require_compilable(
        (line for one in sections.values() for line in one.lines), launch.declaration
    )
    for store in launch.stores:
        if store.buffer.layout.is_tiled and store.at is None and store.buffer.role != "mutable":
            padding = padding_section(store.buffer, schedule.block_threads, fields)
            sections[functions.take("pad_scales")] = padding

    grid: Term = 0
    alignments: dict[str, int] = {}
    for section in sections.values():
        grid = join("+", grid, section.blocks)
        alignments |= {
            name: max(own, alignments.get(name, 1)) for name, own in section.alignments.items()
        }
    # The last section takes whatever blocks are left.
    counts = [fields.size(section.blocks) for section in list(sections.values())[:-1]]
    declared = fields.declared(buffer.name for buffer in program.buffers)
    entry = entry_of(launch.declaration)
    shared_bytes = max(section.shared_bytes for section in sections.values())
    needs = _HOPPER if schedule.is_cluster else None
    source = render_cuda(
        "row.cu.j2",
        launch.declaration,
        needs=needs,
        label=label_of(program, launch),
        schedule=schedule,
        grid=spell(grid),
        shared_bytes=shared_bytes,
        fields=[declaration for _, declaration in declared],
        sections=sections,
        counts=counts,
        # Unless told that one block is enough, ptxas spills in a search for groups, and waits
        # for a loop's loads one by one.
        frees_registers=schedule.loads_early
        or any(
            node.op is Op.FIND_GROUP or loops_at_run_time(node) for node in reachable(launch.roots)
        ),
    )
    kernel = Kernel(
        source,
        entry,
        grid,
        (schedule.threads_per_row, schedule.rows_per_block),
        shared_bytes,
        tuple(field for field, _ in declared),
        bundled=True,
        general_entry=f"{entry}_unaligned",
        alignments=alignments,
        reason=schedule.reason,
        needs=needs,
    )
    parts = list(sections.values())
    return RowKernel(kernel, schedule, tuple(parts), _races(parts, groups), _in_place(parts))


@contextmanager
def refusing_too_much_code(declaration: Declaration) -> Iterator[None]:
    try:
        yield
    except (TooMuchCodeError, RecursionError):
        raise declaration.location.error(
            f"{declaration.name} needs too much code for one kernel, since its values are "
            "recomputed too often; split it into the steps of an @mg.pipeline"
        ) from None


def label_of(program: Program, launch: RowLaunch) -> str:
    return program.label if launch.declaration is program.declaration else launch.declaration.name


def _races(
    sections: list[Section], groups: dict[tuple[Extent, ...], list[Store]]
) -> frozenset[Buffer]:
    races = {buffer for section in sections for buffer in section.races}
    for section, stores in zip(sections, groups.values(), strict=False):
        others = [other for other in sections if other is not section]
        races |= {
            one.buffer for one in stores if any(one.buffer in other.loads for other in others)
        }
    return frozenset(races)


def _in_place(sections: list[Section]) -> frozenset[tuple[Buffer, Buffer]]:
    return frozenset(
        (output, source)
        for section in sections
        for output, stored in section.stores.items()
        for source, loads in section.loads.items()
        if (source.shape, source.dtype.bits) == (output.shape, output.dtype.bits)
        and loads == {attrs.evolve(stored, buffer=source)}
        and not any(source in other.loads for other in sections if other is not section)
    )
