"""`mirgen check`: each kernel against its reference."""

from pathlib import Path
from typing import Annotated

import typer

from mirgen.checking.cases import check_variant, variants_to_check
from mirgen.checking.comparison import MismatchError
from mirgen.checking.devices import best_device
from mirgen.errors import MirgenError
from mirgen.packages.spec_files import load_specs


def check(
    specs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SPEC]...", help="Spec files; the stock operators by default."),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option("--operator", help="Check only this operator.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the random inputs.")] = 0,
) -> None:
    """Compare kernels with the reference on awkward inputs: on the GPU, else in the emulator."""
    operators = [item for spec in load_specs(specs or []) for item in spec.operators.items()]
    names = [name for name, _ in operators]
    if not names:
        raise MirgenError("there is no operator to check; declare one with @mg.operator")
    if unknown := set(only or ()) - set(names):
        raise MirgenError(f"no operator is named {min(unknown)}; there are {', '.join(names)}")
    launchers = [operator._launcher for name, operator in operators if not only or name in only]
    work = [(one, variant) for one in launchers for variant in variants_to_check(one)]

    device = best_device()
    typer.echo(f"Checking against the reference on {device.name}.")
    failures = 0
    for launcher, variant in work:
        try:
            calls = check_variant(launcher, variant, device, seed)
        except MismatchError as error:
            failures += 1
            typer.echo(f"{typer.style('FAILED', fg='red')}  {variant.label}\n        {error}")
        else:
            typer.echo(f"{typer.style('ok', fg='green')}      {variant.label}: {calls} calls")
    typer.echo(f"{len(work) - failures} of {len(work)} variants agree with the reference.")
    if failures:
        raise typer.Exit(1)
