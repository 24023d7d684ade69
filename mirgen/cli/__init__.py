"""The `mirgen` command."""

import gc
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from mirgen.cli import cache
from mirgen.cli.bench import bench
from mirgen.cli.check import check
from mirgen.cli.doctor import doctor
from mirgen.cli.generate import generate
from mirgen.cli.show import show
from mirgen.cli.tune import tune
from mirgen.cli.warm import warm
from mirgen.errors import MirgenError

app = typer.Typer(
    help="A kernel compiler for quantized LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, warm, check, show, bench, tune, doctor):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if not wanted:
        return
    from importlib import metadata  # Slow to import, and few commands need it.

    try:
        typer.echo(f"mirgen {metadata.version('mirgen')}")
    except metadata.PackageNotFoundError:
        raise MirgenError("mirgen has no version, since it is not installed; use pip") from None
    raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:
        # The process is ours, and what it has imported lasts, so collections need not search that.
        gc.freeze()
    try:
        app(arguments, prog_name="mirgen")
    except (MirgenError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        _fail(
            f"unexpected {type(error).__name__}: {error}\n"
            "This may be a bug in mirgen; `python -X dev -m mirgen ...` shows where it arose"
        )


def _fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    sys.exit(1)
