"""Makes the Plan of a Program."""

from collections.abc import Iterator

import attrs

from mirgen.codegen.plan import Kernel, Plan, Temporary
from mirgen.codegen.row_kernel import write_row_kernel
from mirgen.codegen.template_kernel import write_template_kernel
from mirgen.language.dims import term_of
from mirgen.language.graph import Buffer, Node, Program, RowLaunch, Store, TemplateLaunch


def build_plan(program: Program) -> Plan:
    kernels: list[Kernel] = []
    buffers = list(program.buffers)
    in_place: frozenset[tuple[Buffer, Buffer]] = frozenset()
    pending = list(reversed(program.launches))
    while pending:
        launch = pending.pop()
        if isinstance(launch, TemplateLaunch):
            kernels.append(write_template_kernel(program, launch))
            continue
        written = write_row_kernel(attrs.evolve(program, buffers=tuple(buffers)), launch)
        if written.races:
            # The first half gets a schedule of its own, under which other stores may race.
            pending += reversed([*_defer_stores(launch, written.races, buffers)])
        else:
            kernels.append(written.kernel)
            in_place = written.in_place
    temporaries = tuple(
        Temporary(
            one.name, one.dtype.name, tuple(map(term_of, one.shape)), one.addressing, one.bank
        )
        for one in buffers
        if one.role == "temporary"
    )
    pairs = {(output.name, source.name) for output, source in in_place if len(kernels) == 1}
    return Plan(tuple(kernels), temporaries, frozenset(pairs))


def _defer_stores(
    launch: RowLaunch, races: frozenset[Buffer], buffers: list[Buffer]
) -> Iterator[RowLaunch]:
    """Two launches: the first leaves racing stores in the workspace, and the second makes them."""
    first: list[Store] = []
    second: list[Store] = []

    def park(node: Node, name: str) -> Node:
        buffer = Buffer(f"{name}.{len(buffers)}", node.dtype, node.shape, "temporary")
        buffers.append(buffer)
        first.append(Store(buffer, node))
        return Node(len(first), "load", (), node.shape, node.dtype, buffer, node.location)

    for store in launch.stores:
        if store.buffer in races:
            value = park(store.value, f"{store.buffer.name}.new")
            at = store.at and park(store.at, f"{store.buffer.name}.ids")
            second.append(attrs.evolve(store, value=value, at=at))
        else:
            first.append(store)
    return (RowLaunch(launch.declaration, tuple(stores)) for stores in (first, second))
