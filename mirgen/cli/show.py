"""`mirgen show`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from mirgen.api.display.launches import ShownKernel, shown_kernels
from mirgen.backends.cache.cubins import fetch_cubin
from mirgen.cli.selection import ArchOption, VariantWords, local_targets, pick_variant
from mirgen.compiler.cuda.text import comment
from mirgen.plan.targets import parse_target


def show(
    words: VariantWords,
    arch: ArchOption = None,
    summary: Annotated[bool, typer.Option("--summary", help="Leave out the CUDA.")] = False,
) -> None:
    """Print a variant's CUDA, schedule, registers and spills."""
    targets = sorted(set(map(parse_target, arch))) if arch else local_targets()[0]
    _, variant = pick_variant(words)
    for kernel in shown_kernels(variant.plan, targets):
        if not summary:
            typer.echo(kernel.source)
        title = ", ".join([variant.label, *kernel.place])
        # As comments, so that the output still compiles.
        for line in (title, *kernel.launch_lines(), *_resources(kernel, variant.label)):
            typer.echo(f"// {comment(line)}")


def _resources(kernel: ShownKernel, label: str) -> Iterator[str]:
    for target in kernel.targets:
        cubin = fetch_cubin(kernel.source, target, label=label)
        for entry, used in sorted(cubin.resources.items()):
            yield (
                f"{target} {entry}: {used.registers} registers; bytes: {used.spill_bytes} spilled, "
                f"{used.stack_bytes} of stack, {used.shared_bytes} static shared"
            )
