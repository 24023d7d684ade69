"""Takes one variant's candidates through compiling, checking and timing."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future

import attrs

from mirgen.api.variant import Variant
from mirgen.backends.cache.cubins import fetch_cubin
from mirgen.backends.cuda.nvrtc import Cubin
from mirgen.check.comparison import MismatchError
from mirgen.check.devices import Device
from mirgen.compiler.build import Site, plan_with_sites
from mirgen.compiler.tuning.choices import Choice, spans_of
from mirgen.compiler.tuning.search import Request
from mirgen.errors import MirgenError
from mirgen.ir.requests import Schedule
from mirgen.plan.kernels import Kernel, choose
from mirgen.plan.targets import Target
from mirgen.tune.candidates import (
    Candidate,
    PlanLauncher,
    candidate_for,
    requests_at,
    rows_and_groups,
)
from mirgen.tune.checks import Check, against_reference, against_result
from mirgen.tune.contest import Clock, Rotation, Timing, hold_contest, rotation_of
from mirgen.tune.inputs import Inputs


@attrs.define
class Search:
    """What is known so far of one launch."""

    site: Site
    # Those still in the running, with the row counts that each is tried at.
    entries: dict[Candidate, list[int]] = attrs.field(factory=dict)
    # Each with its reason.
    skipped: list[str] = attrs.field(factory=list)
    timings: dict[int, Timing] = attrs.field(factory=dict)


class Tuner:
    """`report` hears at once of each wrong candidate, since one may leave the GPU unusable."""

    def __init__(
        self,
        variant: Variant,
        device: Device,
        rows: Sequence[int],
        groups: int,
        report: Callable[[str], None],
    ) -> None:
        plan, self.sites = plan_with_sites(variant.program)
        self.target = Target(device.capability)
        self.wrong = 0
        self._default = PlanLauncher(variant, plan)
        self._inputs = Inputs(variant, device, groups)
        self._sizes = {count: self._inputs.sizes(count) for count in sorted(rows)}
        self._report = report

    def run(self, pool: Executor, clock: Clock, footprint: int) -> Iterator[Search]:
        """The finished search of each launch that its spec does not pin."""
        for kernel in self._default.own.plan.kernels:
            if kernel.runs_on(self.target.capability):
                self._compile(pool, kernel)
        searches = [self._enter(site) for site in self.sites if not site.is_pinned]
        cubins = {one: self._compile(pool, one.kernel) for own in searches for one in own.entries}
        if not cubins:
            yield from searches
            return

        # The compiles go on meanwhile.
        checks = list(self._reference_check())
        rotations: dict[int, Rotation] = {}
        for rows in self._sizes:
            arguments = self._inputs.arguments(rows)
            checks.append((rows, against_result(self._default, self._inputs, arguments)))
            # Each launch reads only a part of the arguments.
            reach = footprint * len(self.sites)
            rotations[rows] = rotation_of(self._default, self._inputs, arguments, rows, reach)

        for search in searches:
            for one in list(search.entries):
                if problem := _unfit(cubins[one]):
                    search.skipped.append(f"{one.name} {problem}")
                if problem or not self._passes(search, one, checks):
                    del search.entries[one]
        for search in searches:
            self._time(search, rotations, clock)
            yield search

    def default_name(self, site: Site, rows: int) -> str:
        own = [one for one in self._default.own.plan.kernels if one.step == site.step]
        usable = [one for one in own if one.runs_on(self.target.capability)]
        kernel = choose(usable, self._inputs.device.card, self._sizes[rows])
        return kernel.schedule or "rows_{}x{}".format(*kernel.block)

    def choice(self, search: Search) -> Choice | None:
        """None if the default schedule won everywhere."""
        winners: dict[int, Request | None] = {}
        groups = None
        for rows, timing in search.timings.items():
            request = timing.winner.request if timing.winner else None
            if isinstance(request, Schedule):
                return request
            if search.site.multiplies:
                own_rows, groups = rows_and_groups(search.site, self._sizes[rows])
                winners[own_rows] = request
        return spans_of(winners, groups) or None

    def _compile(self, pool: Executor, kernel: Kernel) -> Future[Cubin]:
        return pool.submit(fetch_cubin, kernel.source, self.target, label=self._default.own.label)

    def _enter(self, site: Site) -> Search:
        wanted: dict[Request | Schedule, list[int]] = {}
        for rows, sizes in self._sizes.items():
            for request in requests_at(site, self.target, sizes):
                wanted.setdefault(request, []).append(rows)
        search = Search(site)
        for request, counts in wanted.items():
            try:
                search.entries[candidate_for(self._default, site, self.target, request)] = counts
            except MirgenError as error:
                search.skipped.append(f"{getattr(request, 'name', request)}: {error}")
        return search

    def _reference_check(self) -> Iterator[tuple[int | None, Check]]:
        check = against_reference(self._default, self._inputs.device)
        if check is None:
            self._report("The weights are too large for the reference; the default stands for it.")
            return
        try:
            check(self._default)
        except MismatchError as error:
            raise MirgenError(f"the default schedule differs from the reference: {error}") from None
        yield None, check

    def _passes(
        self, search: Search, candidate: Candidate, checks: Sequence[tuple[int | None, Check]]
    ) -> bool:
        for rows, check in checks:
            try:
                if rows is None or rows in search.entries[candidate]:
                    check(candidate.launcher)
            except MirgenError as error:
                basis = "the reference" if rows is None else f"the default at {rows} rows"
                self._report(
                    f"WRONG  {search.site.name}, {candidate.name}, against {basis}: {error}"
                )
                self.wrong += 1
                return False
        return True

    def _time(self, search: Search, rotations: dict[int, Rotation], clock: Clock) -> None:
        # A row's bits must not depend on how many rows came with it.
        contests = [[rows] for rows in rotations] if search.site.multiplies else [list(rotations)]
        for counts in contests:
            entrants = [one for one, own in search.entries.items() if counts[0] in own]
            own_rotations = [rotations[rows] for rows in counts]
            timings = hold_contest(self._default, entrants, search.site.step, own_rotations, clock)
            search.timings |= zip(counts, timings, strict=True)


def _unfit(cubin: Future[Cubin]) -> str | None:
    try:
        resources = cubin.result().resources
    except MirgenError as error:
        return " ".join(str(error).partition("): ")[2].split())
    spilled = max((one.spill_bytes for one in resources.values()), default=0)
    return f"spills {spilled} bytes of registers" if spilled else None
