"""Puts tuned kernels into a variant's plan."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

import attrs

from mirgen.compiler.build import Site, plan_with_sites
from mirgen.compiler.products.family import Rule
from mirgen.compiler.products.kernel import problem_of, write_product_kernels
from mirgen.compiler.products.portable import PORTABLE_SHARED
from mirgen.compiler.rows.kernel import write_row_kernel
from mirgen.compiler.tuning import TUNING_VARIABLE
from mirgen.compiler.tuning.choices import Choice, Span
from mirgen.compiler.tuning.file import Choices, Tuning, read_tuning, within
from mirgen.compiler.tuning.search import row_schedule_for, tiling_for
from mirgen.errors import MirgenError
from mirgen.ir.dims import evaluate
from mirgen.ir.graph import Program
from mirgen.ir.identity import words_of_label
from mirgen.ir.requests import Schedule
from mirgen.plan.kernels import Kernel, Plan
from mirgen.plan.targets import Target


def named_file() -> Path | None:
    name = os.environ.get(TUNING_VARIABLE)
    return Path(os.path.expanduser(name)) if name else None  # noqa: PTH111 (never raises)


def named_tuning() -> Tuning:
    return read_tuning(path) if (path := named_file()) else {}


def tuned_plan(program: Program, packaged: Path | None, is_stored: bool) -> Plan | None:
    """None if no file changes the plan. On each target, MIRGEN_TUNING goes before a package."""
    if is_stored and not _labels_in(named_tuning(), program):
        return None
    entries = {
        target: (path, choices)
        for path in (packaged, named_file())
        if path
        for tuning in [read_tuning(path)]
        for label in _labels_in(tuning, program)
        for target, choices in tuning[label].items()
    }
    if not entries:
        return None
    plan, sites = plan_with_sites(program)
    for target, (path, choices) in sorted(entries.items()):
        place = f"{path}: {program.label}: {target}"
        _warn_of_lost_launches(place, choices, sites)
        for site in sites:
            if site.name in choices and not site.is_pinned:
                with within(f"{place}: {site.name}"):
                    plan = with_choice(plan, site, target, choices[site.name])
    return plan


def _labels_in(tuning: Tuning, program: Program) -> list[str]:
    """Those that name the variant, its own last. One may lack options that were added later."""
    declaration, settings = program.declaration, program.settings
    identity = declaration.identity(settings)
    defaults = declaration.choose({})
    stated = [one for one in identity.settings if one.name not in identity.arranged]
    words = {one.name: f"{one.name}={one.word}".replace("'", "") for one in stated}
    needed = {word for name, word in words.items() if defaults.get(name) != settings[name]}

    def is_older(label: str) -> bool:
        operator, own = words_of_label(label)
        return operator == identity.operator and needed <= {*own} < {*words.values()}

    return [*filter(is_older, tuning), *(one for one in reversed(identity.labels) if one in tuning)]


def _warn_of_lost_launches(place: str, choices: Choices, sites: list[Site]) -> None:
    """Not an error, since a file must outlast a change to the steps of a pipeline."""
    for name in sorted(set(choices) - {site.name for site in sites}):
        warnings.warn(f"{place}: there is no launch {name!r}; tune again", RuntimeWarning, 1)


def with_choice(plan: Plan, site: Site, target: Target, choice: Choice) -> Plan:
    """The plan with tuned kernels ahead of the site's own."""
    if isinstance(choice, Schedule) == site.multiplies:
        wanted = "a product takes a list" if site.multiplies else "a row kernel takes an object"
        raise MirgenError(f"{wanted}; tune again")
    kernels = list(plan.kernels)
    own = [place for place, kernel in enumerate(kernels) if kernel.step == site.step]
    default = kernels[own[-1]]
    if isinstance(choice, Schedule):
        tuned = [_row_kernel(plan, site, choice, default)]
        # None may even serve as the fallback, or a row's bits would depend on its alignment.
        for place in (one for one in own if kernels[one].runs_on(target.capability)):
            replaced = (*kernels[place].replaced_on, target.capability)
            kernels[place] = attrs.evolve(kernels[place], replaced_on=replaced)
    else:
        tuned = [_product_kernel(site, target, span) for span in choice]
    kernels[own[0] : own[0]] = [
        attrs.evolve(one, step=site.step, partial=default.partial, tuned_for=target.capability)
        for one in tuned
    ]
    return attrs.evolve(plan, kernels=tuple(kernels))


def _row_kernel(plan: Plan, site: Site, request: Schedule, default: Kernel) -> Kernel:
    schedule = row_schedule_for(site.launch, request)
    written = write_row_kernel(site.program, site.launch, schedule)
    in_place = {(output.name, source.name) for output, source in written.in_place}
    if written.races or not in_place >= plan.in_place:
        raise MirgenError("with this schedule, a thread would overwrite what another must read")
    needed, usual = (evaluate(one.shared_bytes, {}) for one in (written.kernel, default))
    if needed > max(usual, PORTABLE_SHARED):
        raise MirgenError("this schedule does not fit in shared memory")
    name = f"rows_{schedule.threads_per_row}x{schedule.rows_per_block}_v{schedule.vector}"
    name += f"_in{schedule.slices}" if schedule.slices > 1 else ""
    return attrs.evolve(written.kernel, schedule=name, reason=f"tuned; {schedule.reason}")


def _product_kernel(site: Site, target: Target, span: Span) -> Kernel:
    problem = problem_of(site.launch)
    if (span.groups is None) != (problem.groups is None):
        raise MirgenError("groups must be given for a grouped product, and for no other")
    tiling = tiling_for(problem, span.request, target.capability)
    rule = Rule(tiling, span.limit(problem), f"tuned for {span}")
    [kernel] = write_product_kernels(site.program, site.launch, site.previous, [rule])
    return attrs.evolve(kernel, schedule=span.request.name)
