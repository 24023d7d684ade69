"""The schedules that are tried for one launch, each in a plan of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import attrs

from mirgen.api.launcher import Launcher
from mirgen.api.variant import Variant
from mirgen.compiler.build import Site
from mirgen.compiler.products.kernel import problem_of
from mirgen.compiler.tuning.choices import Choice, Span
from mirgen.compiler.tuning.plans import with_choice
from mirgen.compiler.tuning.search import Request, product_requests, row_requests
from mirgen.ir.declaration import Settings
from mirgen.ir.dims import UNLIMITED, evaluate
from mirgen.ir.requests import Schedule
from mirgen.plan.kernels import Kernel, Plan
from mirgen.plan.targets import Target


class PlanLauncher(Launcher):
    """Runs one variant with the given plan, whatever a package or a tuning file says."""

    def __init__(self, variant: Variant, plan: Plan) -> None:
        super().__init__(variant.declaration)
        self.own = Variant(variant.declaration, variant.settings)
        self.own.program, self.own.plan = variant.program, plan

    def variant(self, settings: Settings) -> Variant:
        return self.own

    def only(self, step: int) -> PlanLauncher:
        """Runs one step, on the workspace that a whole call has left."""
        kernels = tuple(kernel for kernel in self.own.plan.kernels if kernel.step == step)
        return PlanLauncher(self.own, attrs.evolve(self.own.plan, kernels=kernels))


@attrs.frozen(eq=False)
class Candidate:
    request: Request | Schedule
    kernel: Kernel
    launcher: PlanLauncher

    @property
    def name(self) -> str:
        return self.kernel.schedule


def rows_and_groups(site: Site, sizes: Mapping[str, int]) -> tuple[int, int | None]:
    """Those of a product, which in a pipeline need not be the rows of the call."""
    problem = problem_of(site.launch)
    groups = None if problem.groups is None else evaluate(problem.groups, sizes)
    return evaluate(problem.rows, sizes), groups


def requests_at(
    site: Site, target: Target, sizes: Mapping[str, int]
) -> Iterable[Request | Schedule]:
    if not site.multiplies:
        return row_requests(site.launch)
    rows, groups = rows_and_groups(site, sizes)
    return product_requests(problem_of(site.launch), target.capability, rows / (groups or 1))


def candidate_for(
    default: PlanLauncher, site: Site, target: Target, request: Request | Schedule
) -> Candidate:
    """It is written as a tuning file's entry would be, but for any number of rows."""
    choice: Choice
    if isinstance(request, Request):
        groups = None if problem_of(site.launch).groups is None else 1
        choice = (Span(1, UNLIMITED, groups, request),)
    else:
        choice = request
    plan = with_choice(default.own.plan, site, target, choice)
    kernel = next(kernel for kernel in plan.kernels if kernel.tuned_for)
    return Candidate(request, kernel, PlanLauncher(default.own, plan))
