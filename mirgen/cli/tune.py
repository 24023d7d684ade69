"""`mirgen tune`."""

import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from mirgen.backends.cache.cubins import may_compile
from mirgen.check.devices import REFERENCE, with_variable
from mirgen.cli.bench import seconds_per_call, timing_device
from mirgen.cli.selection import (
    DEFAULT_GROUPS,
    GroupsOption,
    JobsOption,
    VariantWords,
    pick_variant,
)
from mirgen.compiler.tuning import TUNING_VARIABLE
from mirgen.compiler.tuning.file import require_updatable, update_tuning
from mirgen.errors import MirgenError
from mirgen.tune.tuner import Search, Tuner

_DEFAULT_ROWS = (1, 16, 64, 256, 1024, 4096)


def tune(
    words: VariantWords,
    rows: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="A row count; may be repeated. By default 1, 16, 64, 256, 1024 and 4096."
        ),
    ] = None,
    groups: GroupsOption = DEFAULT_GROUPS,
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", envvar=TUNING_VARIABLE, help="The tuning file to add to."),
    ] = Path("tuning.json"),
    jobs: JobsOption = None,
    show_all: Annotated[
        bool, typer.Option("--all", help="Print every candidate's time, or why it was skipped.")
    ] = False,
) -> None:
    """Search a variant's schedules on the GPU, and write the fastest into a tuning file."""
    _, variant = pick_variant(words)
    out = out.expanduser()
    require_updatable(out)
    if not may_compile():
        raise MirgenError("tune compiles many kernels; unset MIRGEN_NO_COMPILE")
    device, footprint = timing_device("tune")
    tuner = Tuner(variant, device, rows or _DEFAULT_ROWS, groups, typer.echo)
    if all(site.is_pinned for site in tuner.sites):
        raise MirgenError(f"{variant.label} has only hand-written kernels or pinned schedules")
    typer.echo(f"{variant.label}\non {device.name}, for {tuner.target}")
    for site in tuner.sites:
        if site.is_pinned:
            typer.echo(f"{site.name} keeps the schedule that its spec pins")

    choices = {}
    try:
        with _scratch_compiler(jobs) as pool, device.selected():
            for search in tuner.run(pool, seconds_per_call, footprint):
                typer.echo("\n".join(_table(tuner, search, show_all)))
                if choice := tuner.choice(search):
                    choices[search.site.name] = choice
    except MemoryError:
        raise MirgenError(
            "the inputs do not fit in memory; give fewer --rows or --groups"
        ) from None
    update_tuning(out, variant.label, tuner.target, choices)
    typer.echo(f"{out}: {'tuned ' + ', '.join(choices) if choices else 'the defaults stay'}")
    if tuner.wrong:
        raise MirgenError(
            f"wrong candidates were left out ({tuner.wrong}); that is a bug in mirgen"
        )


@contextmanager
def _scratch_compiler(jobs: int | None) -> Iterator[Executor]:
    """Threads to compile on, into a cache that is thrown away and with no tuning file."""
    with (
        tempfile.TemporaryDirectory(prefix="mirgen-tune-") as folder,
        with_variable("MIRGEN_CACHE_DIR", folder),
        with_variable(TUNING_VARIABLE, ""),
        # Checks then only change its variable. Adding one would race with NVRTC's getenv.
        REFERENCE.selected(),
    ):
        pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def _table(tuner: Tuner, search: Search, show_all: bool) -> Iterator[str]:
    yield f"{search.site.name}: {len(search.entries)} timed, {len(search.skipped)} skipped"
    if search.timings:
        yield f"{'rows':>8}{'default us':>12}{'best us':>10}{'ratio':>7}  {'best':<24}default"
    for rows, timing in search.timings.items():
        best = timing.winner.name if timing.winner else "default"
        default = tuner.default_name(search.site, rows)
        yield (
            f"{rows:8}{timing.default * 1e6:12.2f}{timing.best * 1e6:10.2f}"
            f"{timing.default / timing.best:7.2f}  {best:<24}{default}"
        )
        if show_all:
            for one, seconds in sorted(timing.candidates.items(), key=lambda item: item[1]):
                yield f"{seconds * 1e6:30.2f}{timing.default / seconds:7.2f}  {one.name}"
    if show_all:
        yield from (f"  skipped: {reason}" for reason in search.skipped)
