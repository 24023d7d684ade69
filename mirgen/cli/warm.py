"""`mirgen warm`."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Annotated

import attrs
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from mirgen.cli.selection import ArchOption, launchers_in, local_targets
from mirgen.errors import MirgenError
from mirgen.runtime.cache import cache_folder, fetch_cubin, is_cached
from mirgen.runtime.driver import driver_version, gpu_count
from mirgen.runtime.targets import Target, parse_target
from mirgen.runtime.variant import Variant

_FAILURES_SHOWN = 10


@attrs.frozen
class _Job:
    source: str
    target: Target
    label: str = attrs.field(eq=False)


def warm(
    specs: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SPEC]...",
            help="Spec files or generated packages. By default, the stock operators.",
        ),
    ] = None,
    arch: ArchOption = None,
    jobs: Annotated[
        int | None,
        typer.Option("--jobs", "-j", min=1, help="Compiles at once. By default, one per core."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Compile what is cached, too.")] = False,
) -> None:
    """Compile every listed variant into the cache. It needs no GPU."""
    targets, reason = (sorted(set(map(parse_target, arch))), "") if arch else local_targets()
    names = ", ".join(map(str, targets))
    if reason:
        typer.echo(f"Target: {names}, {reason}")
    # A cache for another machine need not suit this one's driver.
    driver = driver_version() if not arch and gpu_count() else None
    wanted = dict.fromkeys(
        _Job(kernel.source, target, variant.label)
        for variant in _listed_variants(specs or [None])
        for kernel in variant.plan.kernels
        for target in targets
        if kernel.runs_on(target.capability)
    )
    missing = [
        job
        for job in wanted
        if force or not is_cached(job.source, job.target, driver_version=driver)
    ]
    failures = _compile_all(missing, jobs or len(os.sched_getaffinity(0)), force, driver)
    if failures:
        shown = list(dict.fromkeys(failures))[:_FAILURES_SHOWN]
        raise MirgenError("\n".join([f"{len(failures)} of {len(wanted)} kernels failed", *shown]))
    cached = len(wanted) - len(missing)
    typer.echo(f"{names}: {len(missing)} compiled, {cached} already in {cache_folder()}")


def _listed_variants(paths: Sequence[Path | None]) -> list[Variant]:
    launchers = [launcher for path in paths for launcher in launchers_in(path)]
    advice = 'list the sizes to compile, as in variants=[{"hidden": 4096}]'
    if not any(launcher.listed_variants for launcher in launchers):
        raise MirgenError(f"no operator has a variant; {advice}")
    for launcher in launchers:
        if not launcher.listed_variants:
            typer.echo(f"Skipped {launcher.declaration.name}; {advice}")
    return [variant for launcher in launchers for variant in launcher.listed_variants]


def _compile_all(
    jobs: list[_Job], threads: int, force: bool, driver: tuple[int, int] | None
) -> list[str]:
    """Returns what went wrong, in the order of the jobs."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    pool = ThreadPoolExecutor(threads)
    failures: dict[_Job, str] = {}
    with progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mirgen cannot write")  # Here that is an error.
        try:
            futures = {
                pool.submit(
                    fetch_cubin,
                    job.source,
                    job.target,
                    label=job.label,
                    force=force,
                    driver_version=driver,
                ): job
                for job in jobs
            }
            for future in progress.track(as_completed(futures), len(jobs), description="Compiling"):
                if error := future.exception():
                    failures[futures[future]] = str(error)
                else:
                    _require_stored(futures[future])
        finally:
            pool.shutdown(cancel_futures=True)
    return [failures[job] for job in jobs if job in failures]


def _require_stored(job: _Job) -> None:
    try:
        # With --force, an old entry would hide a folder that is read-only.
        tempfile.TemporaryFile(dir=cache_folder() / job.target.name).close()
        reason = None if is_cached(job.source, job.target) else "is the disk full?"
    except OSError as error:
        reason = error.strerror
    if reason:
        raise MirgenError(
            f"cannot write to the cache {cache_folder()} ({reason}); "
            "set MIRGEN_CACHE_DIR to a writable folder"
        )
