"""The `mirgen` command."""

import sys
from collections.abc import Sequence
from typing import NoReturn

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


def main(arguments: Sequence[str] | None = None) -> None:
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
