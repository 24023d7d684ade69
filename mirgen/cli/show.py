"""`mirgen show`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from mirgen.cli.selection import ArchOption, VariantWords, local_targets, pick_variant
from mirgen.codegen.plan import Kernel
from mirgen.codegen.text import comment
from mirgen.language.dims import spell
from mirgen.runtime.cache import fetch_cubin
from mirgen.runtime.targets import Target, parse_target


def show(
    words: VariantWords,
    arch: ArchOption = None,
    summary: Annotated[bool, typer.Option("--summary", help="Leave out the CUDA.")] = False,
) -> None:
    """Print a variant's CUDA, schedule, registers and spills."""
    targets = sorted(set(map(parse_target, arch))) if arch else local_targets()[0]
    _, variant = pick_variant(words)
    steps = variant.plan.kernels[-1].step + 1
    for kernel in variant.plan.kernels:
        own_targets = [target for target in targets if kernel.runs_on(target.capability)]
        if not own_targets:
            continue
        if not summary:
            typer.echo(kernel.source)
        title = variant.label + (f", kernel {kernel.step + 1} of {steps}" if steps > 1 else "")
        title += f", schedule {kernel.schedule}" if kernel.schedule else ""
        # As comments, so that the output still compiles.
        for line in (title, *_schedule(kernel), *_resources(kernel, own_targets, variant.label)):
            typer.echo(f"// {comment(line)}")


def _schedule(kernel: Kernel) -> Iterator[str]:
    yield f"Grid:   {spell(kernel.grid)}"
    yield f"Block:  {' x '.join(map(str, kernel.block))} threads"
    yield f"Shared: {spell(kernel.shared_bytes)} bytes, dynamic"
    yield f"Why:    {kernel.reason}"


def _resources(kernel: Kernel, targets: list[Target], label: str) -> Iterator[str]:
    for target in targets:
        cubin = fetch_cubin(kernel.source, target, label=label)
        for entry, used in sorted(cubin.resources.items()):
            yield (
                f"{target} {entry}: {used.registers} registers; bytes: {used.spill_bytes} spilled, "
                f"{used.stack_bytes} of stack, {used.shared_bytes} static shared"
            )
