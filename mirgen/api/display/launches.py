"""A plan's launches as text."""

from collections.abc import Iterator, Sequence

import attrs

from mirgen.ir.dims import spell
from mirgen.plan.kernels import Kernel, Plan
from mirgen.plan.targets import Target


@attrs.frozen
class ShownKernel:
    """A plan repeats a kernel for each range of rows that it serves. This stands for them all."""

    rules: Sequence[Kernel]
    # Which of the plan's kernels it is, such as "kernel 4 of 6" and "schedule wgmma_64x32".
    place: Sequence[str]
    targets: Sequence[Target]

    @property
    def source(self) -> str:
        return self.rules[0].source

    def launch_lines(self) -> Iterator[str]:
        kernel = self.rules[0]
        yield f"Grid:   {spell(kernel.grid)}"
        yield f"Block:  {' x '.join(map(str, kernel.block))} threads"
        yield f"Shared: {spell(kernel.shared_bytes)} bytes, dynamic"
        yield from (f"Why:    {rule.reason}" for rule in self.rules)
        yield from (f"Slow:   {note}" for note in kernel.notes)


def shown_kernels(plan: Plan, targets: Sequence[Target]) -> Iterator[ShownKernel]:
    """Those that run on any of the targets."""
    found: dict[tuple[int, str, str], list[Kernel]] = {}
    for rule in plan.kernels:
        if any(rule.runs_on(target.capability) for target in targets):
            found.setdefault((rule.step, rule.schedule, rule.source), []).append(rule)
    steps = plan.kernels[-1].step + 1
    for (step, schedule, _), rules in found.items():
        place = [f"kernel {step + 1} of {steps}"] if steps > 1 else []
        place += [f"schedule {schedule}"] if schedule else []
        own = [one for one in targets if any(rule.runs_on(one.capability) for rule in rules)]
        yield ShownKernel(rules, place, own)
