"""`mirgen check`: each kernel against its reference."""

from pathlib import Path
from typing import Annotated

import typer

from mirgen.check.cases import check_variant, variants_to_check
from mirgen.check.comparison import MismatchError
from mirgen.check.devices import best_device
from mirgen.errors import MirgenError
from mirgen.packages.loader import Package
from mirgen.packages.spec_files import load_specs


def check(
    specs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SPEC | PACKAGE]...",
            help="Spec files or generated packages; the stock operators by default.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option("--operator", help="Check only this operator.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seeds the random inputs.")] = 0,
) -> None:
    """Compare kernels with the reference on awkward inputs: on the GPU, else in the emulator."""
    folders = [path for path in specs or [] if path.is_dir()]
    files = [path for path in specs or [] if path not in folders]
    shipped = [launcher for folder in folders for launcher in Package(folder).launchers]
    loaded = load_specs(files) if files or not folders else []
    every = [*(one._launcher for spec in loaded for one in spec.operators.values()), *shipped]
    names = [launcher.declaration.name for launcher in every]
    if not names:
        raise MirgenError("there is no operator to check; declare one with @mg.operator")
    if unknown := set(only or ()) - set(names):
        raise MirgenError(f"no operator is named {min(unknown)}; there are {', '.join(names)}")
    launchers = [one for one in every if not only or one.declaration.name in only]
    work = [(one, variant) for one in launchers for variant in variants_to_check(one)]

    device = best_device()
    typer.echo(f"Checking against the reference on {device.name}.")
    failures = 0
    for launcher, variant in work:
        notes: list[str] = []
        try:
            calls = check_variant(
                launcher, variant, device, seed, for_any_gpu=launcher in shipped, note=notes.append
            )
        except MismatchError as error:
            failures += 1
            typer.echo(f"{typer.style('FAILED', fg='red')}  {variant.label}\n        {error}")
        else:
            typer.echo(f"{typer.style('ok', fg='green')}      {variant.label}: {calls} calls")
        for note in notes:
            typer.echo(f"        note: {note}")
    typer.echo(f"{len(work) - failures} of {len(work)} variants agree with the reference.")
    if failures:
        raise typer.Exit(1)
