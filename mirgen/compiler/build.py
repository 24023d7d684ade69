"""Makes the Plan of a Program."""

from collections.abc import Iterator, Sequence

import attrs

from mirgen.compiler.einsums import heavy_einsums, without_einsums
from mirgen.compiler.folds.grouping import first_fold
from mirgen.compiler.folds.kernel import needed_first, write_fold
from mirgen.compiler.folds.pieces import with_long_axes_as_spans
from mirgen.compiler.fusion import obstacles, park, products_in, set_apart
from mirgen.compiler.products.kernel import write_product_kernels
from mirgen.compiler.rewriting import Scratch, park_all
from mirgen.compiler.rows.choosing import best_row_kernel, with_cluster
from mirgen.compiler.rows.repeats import (
    can_park,
    loops_of_other_rows,
    race_notes,
    repeated_reductions,
    slowness_notes,
)
from mirgen.compiler.scans import first_scan, write_scan
from mirgen.compiler.signature import array_of, signature_of
from mirgen.compiler.template_kernel import write_template_kernel
from mirgen.compiler.views import viewed_by
from mirgen.ir.graph import Buffer, Node, Program, RowLaunch, Store, TemplateLaunch, reachable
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
    planner = _Planner(program)
    pending = list(reversed(program.launches))
    while pending:
        pending += reversed(planner.take(pending.pop()))
    return planner.plan(), planner.sites


class _Planner:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._scratch = Scratch(list(program.buffers), dict(program.names))
        self._steps: list[list[Kernel]] = []
        self.sites: list[Site] = []
        self._views: dict[Buffer, Buffer] = {}
        self._zeroed: set[Buffer] = set()
        # Those of the latest step.
        self._in_place: frozenset[tuple[Buffer, Buffer]] = frozenset()
        # For the next step.
        self._notes: list[str] = []
        self._noted: set[str] = set()

    @property
    def _whole(self) -> Program:
        buffers, names = tuple(self._scratch.buffers), self._scratch.names
        return attrs.evolve(self._program, buffers=buffers, names=names)

    def take(self, launch: RowLaunch | TemplateLaunch) -> Sequence[RowLaunch]:
        """Writes what it can of a launch, and returns the launches that remain of it."""
        scratch = self._scratch
        if isinstance(launch, TemplateLaunch):
            self._add([write_template_kernel(self._program, launch)])
            return []
        if in_the_way := obstacles(launch):
            return set_apart(launch) or park(launch, in_the_way[0], scratch.buffers, scratch.names)
        if products_in(launch.roots):
            self._add_site(launch, write_product_kernels(self._whole, launch, self._previous))
            return []
        if scan := first_scan(launch):
            written = write_scan(self._whole, launch, scan, scratch)
            if isinstance(written, Kernel):
                self._add([written])
                return []
            return written
        if fold := first_fold(launch):
            if early := needed_first(fold):
                return park_all(launch, early, scratch)
            kernel, rest = write_fold(self._whole, launch, fold, scratch)
            self._add([kernel])
            return [rest]
        if any(node.op is Op.EINSUM for node in reachable(launch.roots)):
            self._notes += heavy_einsums(launch)
            return [without_einsums(launch, scratch.names)]
        if spanned := with_long_axes_as_spans(launch, scratch.names):
            return [spanned]
        if looped := loops_of_other_rows(launch):
            return park_all(launch, looped, scratch)
        return self._take_views(launch) or self._take_rows(launch)

    def _take_views(self, launch: RowLaunch) -> list[RowLaunch]:
        """A copy gets a launch to itself, which a call can then leave out."""
        copies = [one for one in launch.stores if viewed_by(one, self._program)]
        if not copies or len(launch.stores) == 1:
            return []
        rest = tuple(one for one in launch.stores if one is not copies[0])
        return [RowLaunch(launch.declaration, stores) for stores in ((copies[0],), rest)]

    def _take_rows(self, launch: RowLaunch) -> Sequence[RowLaunch]:
        target = launch.stores[0].buffer
        if source := viewed_by(launch.stores[0], self._program):
            self._views[target] = source
            if source.role == "temporary":
                return []
        written = best_row_kernel(self._whole, launch)
        for node in repeated_reductions(written):
            if can_park(node, launch):
                return park_all(launch, [node], self._scratch)
        if written.races:
            # The first half gets a schedule of its own, under which other stores may race.
            self._notes += race_notes(launch, written)
            return [*_defer_stores(launch, written.races, self._scratch.buffers)]
        self._notes += slowness_notes(written)
        kernels = with_cluster(self._whole, launch, written)
        if source:
            reason = f"only where {source.name} is not contiguous"
            kernels = [
                attrs.evolve(one, copies=target.name, reason=f"{reason}; {one.reason}")
                for one in kernels
            ]
        self._add_site(launch, kernels)
        self._in_place = written.in_place
        return []

    @property
    def _previous(self) -> RowLaunch | None:
        is_site = self.sites and self.sites[-1].step == len(self._steps) - 1
        return self.sites[-1].launch if is_site and not self._steps[-1][0].copies else None

    def _add_site(self, launch: RowLaunch, kernels: list[Kernel]) -> None:
        name = launch.declaration.name
        earlier = sum(site.launch.declaration.name == name for site in self.sites)
        numbered = f"{name}#{earlier + 1}" if earlier else name
        self.sites.append(Site(numbered, len(self._steps), self._whole, launch, self._previous))
        buffers = dict.fromkeys(store.buffer for store in launch.stores)
        fresh = [one for one in buffers if one.zeroed and one not in self._zeroed]
        self._zeroed.update(fresh)
        self._add([attrs.evolve(one, partial=tuple(one.name for one in fresh)) for one in kernels])

    def _add(self, kernels: list[Kernel]) -> None:
        notes = [
            one
            for one in dict.fromkeys([*self._notes, *kernels[0].notes])
            if one not in self._noted
        ]
        self._steps.append(
            [attrs.evolve(one, step=len(self._steps), notes=tuple(notes)) for one in kernels]
        )
        self._noted.update(notes)
        self._notes, self._in_place = [], frozenset()

    def plan(self) -> Plan:
        temporaries = tuple(
            attrs.evolve(array_of(one), view_of=self._views[one].name if one in self._views else "")
            for one in self._scratch.buffers
            if one.role == "temporary"
        )
        # The earlier steps of one launch have read an input by the time that the last stores.
        pairs = self._in_place if len(self._program.launches) == 1 else ()
        return Plan(
            signature_of(self._program),
            tuple(kernel for step in self._steps for kernel in step),
            temporaries,
            frozenset(
                (output.name, source.name)
                for output, source in pairs
                if "temporary" not in (source.role, output.role)
            ),
        )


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
