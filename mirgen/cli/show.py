"""`mirgen show`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from mirgen.backends.cache.cubins import fetch_cubin
from mirgen.cli.selection import ArchOption, VariantWords, local_targets, pick_variant
from mirgen.compiler.cuda.text import comment
from mirgen.ir.dims import spell
from mirgen.plan.kernels import Kernel, Plan
from mirgen.plan.targets import Target, parse_target


def show(
    words: VariantWords,
    arch: ArchOption = None,
    summary: Annotated[bool, typer.Option("--summary", help="Leave out the CUDA.")] = False,
) -> None:
    """Print a variant's CUDA, schedule, registers and spills."""
    targets = sorted(set(map(parse_target, arch))) if arch else local_targets()[0]
    _, variant = pick_variant(words)
    steps = variant.plan.kernels[-1].step + 1
    for rules in _rules_by_kernel(variant.plan, targets):
        kernel = rules[0]
        own_targets = [
            one for one in targets if any(rule.runs_on(one.capability) for rule in rules)
        ]
        if not summary:
            typer.echo(kernel.source)
        title = variant.label + (f", kernel {kernel.step + 1} of {steps}" if steps > 1 else "")
        title += f", schedule {kernel.schedule}" if kernel.schedule else ""
        # As comments, so that the output still compiles.
        for line in (title, *_schedule(rules), *_resources(kernel, own_targets, variant.label)):
            typer.echo(f"// {comment(line)}")


def _rules_by_kernel(plan: Plan, targets: list[Target]) -> list[list[Kernel]]:
    """A plan repeats a kernel for each range of rows that it serves."""
    found: dict[tuple[int, str, str], list[Kernel]] = {}
    for rule in plan.kernels:
        if any(rule.runs_on(target.capability) for target in targets):
            found.setdefault((rule.step, rule.schedule, rule.source), []).append(rule)
    return list(found.values())


def _schedule(rules: list[Kernel]) -> Iterator[str]:
    kernel = rules[0]
    yield f"Grid:   {spell(kernel.grid)}"
    yield f"Block:  {' x '.join(map(str, kernel.block))} threads"
    yield f"Shared: {spell(kernel.shared_bytes)} bytes, dynamic"
    yield from (f"Why:    {rule.reason}" for rule in rules)


def _resources(kernel: Kernel, targets: list[Target], label: str) -> Iterator[str]:
    for target in targets:
        cubin = fetch_cubin(kernel.source, target, label=label)
        for entry, used in sorted(cubin.resources.items()):
            yield (
                f"{target} {entry}: {used.registers} registers; bytes: {used.spill_bytes} spilled, "
                f"{used.stack_bytes} of stack, {used.shared_bytes} static shared"
            )
