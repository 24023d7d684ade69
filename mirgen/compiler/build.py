"""Makes the Plan of a Program."""

from collections.abc import Iterator

import attrs

from mirgen.compiler.fusion import obstacles, park, products_in, set_apart
from mirgen.compiler.products.kernel import write_product_kernels
from mirgen.compiler.rows.kernel import write_row_kernel
from mirgen.compiler.signature import array_of, signature_of
from mirgen.compiler.template_kernel import write_template_kernel
from mirgen.ir.graph import Buffer, Node, Program, RowLaunch, Store, TemplateLaunch
from mirgen.ir.ops import Op
from mirgen.ir.requests import Schedule
from mirgen.ir.types import comparison, u8
from mirgen.plan.kernels import Kernel, Plan


@attrs.frozen
class Site:
    """A step of a plan whose kernels mirgen writes, and so could write with another schedule."""

    # Its operator's, with "#2" and so on where that makes several launches.
    name: str
    step: int
    program: Program
    launch: RowLaunch
    # The step before, if it is a site too.
    previous: RowLaunch | None

    @property
    def multiplies(self) -> bool:
        return bool(products_in(self.launch.roots))

    @property
    def is_pinned(self) -> bool:
        return self.launch.schedule != Schedule()


def build_plan(program: Program) -> Plan:
    return plan_with_sites(program)[0]


def plan_with_sites(program: Program) -> tuple[Plan, list[Site]]:
    steps: list[list[Kernel]] = []
    sites: list[Site] = []
    buffers, names = list(program.buffers), dict(program.names)
    in_place: frozenset[tuple[Buffer, Buffer]] = frozenset()
    zeroed: set[Buffer] = set()
    pending = list(reversed(program.launches))
    while pending:
        launch = pending.pop()
        whole = attrs.evolve(program, buffers=tuple(buffers), names=names)
        if isinstance(launch, TemplateLaunch):
            steps.append([write_template_kernel(program, launch)])
            continue
        if in_the_way := obstacles(launch):
            pending += reversed(set_apart(launch) or park(launch, in_the_way[0], buffers, names))
            continue
        previous = sites[-1].launch if sites and sites[-1].step == len(steps) - 1 else None
        if products_in(launch.roots):
            step = write_product_kernels(whole, launch, previous)
        else:
            written = write_row_kernel(whole, launch)
            if written.races:
                # The first half gets a schedule of its own, under which other stores may race.
                pending += reversed([*_defer_stores(launch, written.races, buffers)])
                continue
            step, in_place = [written.kernel], written.in_place
        name = launch.declaration.name
        earlier = sum(site.launch.declaration.name == name for site in sites)
        numbered = f"{name}#{earlier + 1}" if earlier else name
        sites.append(Site(numbered, len(steps), whole, launch, previous))
        fresh = [
            store.buffer
            for store in launch.stores
            if store.buffer.zeroed and store.buffer not in zeroed
        ]
        zeroed.update(fresh)
        partial = tuple(dict.fromkeys(buffer.name for buffer in fresh))
        steps.append([attrs.evolve(kernel, partial=partial) for kernel in step])
    kernels = [attrs.evolve(one, step=number) for number, step in enumerate(steps) for one in step]
    temporaries = tuple(array_of(one) for one in buffers if one.role == "temporary")
    pairs = {(output.name, source.name) for output, source in in_place if len(kernels) == 1}
    return Plan(signature_of(program), tuple(kernels), temporaries, frozenset(pairs)), sites


def _defer_stores(
    launch: RowLaunch, races: frozenset[Buffer], buffers: list[Buffer]
) -> Iterator[RowLaunch]:
    """Two launches: the first leaves racing stores in the workspace, and the second makes them."""
    first: list[Store] = []
    second: list[Store] = []

    def hold(node: Node, name: str) -> Node:
        dtype = u8 if node.dtype is comparison else node.dtype
        buffer = Buffer(f"{name}.{len(buffers)}", dtype, node.shape, "temporary")
        buffers.append(buffer)
        first.append(Store(buffer, node))
        return Node(len(first), Op.LOAD, (), node.shape, dtype, buffer, node.location)

    for store in launch.stores:
        if store.buffer in races:
            value = hold(store.value, f"{store.buffer.name}.new")
            at = store.at and hold(store.at, f"{store.buffer.name}.ids")
            mask = store.mask and hold(store.mask, f"{store.buffer.name}.mask")
            second.append(attrs.evolve(store, value=value, at=at, mask=mask))
        else:
            first.append(store)
    return (RowLaunch(launch.declaration, tuple(stores)) for stores in (first, second))
