"""`mirgen warm`."""

import gc
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import attrs
import typer

from mirgen.api.variant import Variant
from mirgen.backends.cache.cubins import UnwritableCacheError, cache_folder, fetch_cubin, is_cached
from mirgen.backends.cuda.driver import driver_version, gpu_count
from mirgen.cli.selection import (
    ArchOption,
    JobsOption,
    TuningOption,
    following,
    launchers_in,
    local_targets,
    tuned_variants,
)
from mirgen.compiler.tuning.file import Tuning, read_tuning
from mirgen.errors import MirgenError, either
from mirgen.ir.formats import FORMATS
from mirgen.packages.loader import Package
from mirgen.packages.manifest import MANIFEST
from mirgen.packages.records import read_record
from mirgen.plan.targets import Target, parse_target

_FAILURES_SHOWN = 10


@attrs.frozen
class _Job:
    source: str
    target: Target
    label: str = attrs.field(eq=False)


def warm(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[SPEC | PACKAGE | RECORD]...",
            help="Spec files, generated packages, or files that MIRGEN_RECORD wrote. With none "
            "and no --model, the stock operators.",
        ),
    ] = None,
    models: Annotated[
        list[Path] | None,
        typer.Option("--model", help="A model's folder, or its config.json; may be repeated."),
    ] = None,
    quantize: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="The format that `convert` will give the model."),
    ] = None,
    vllm: Annotated[
        bool, typer.Option("--vllm", help="What the vLLM plug-in calls for the model.")
    ] = False,
    ranks: Annotated[
        int | None,
        typer.Option("--tensor-parallel-size", min=1, help="As vLLM will get it. Implies --vllm."),
    ] = None,
    deal_experts: Annotated[
        bool, typer.Option("--enable-expert-parallel", help="As vLLM will get it. Implies --vllm.")
    ] = False,
    arch: ArchOption = None,
    jobs: JobsOption = None,
    force: Annotated[bool, typer.Option("--force", help="Compile what is cached, too.")] = False,
    tuning: TuningOption = None,
) -> None:
    """Compile the kernels of specs, records and models into the cache. It needs no GPU."""
    targets, reason = (sorted(set(map(parse_target, arch))), "") if arch else local_targets()
    names = ", ".join(map(str, targets))
    if reason:
        typer.echo(f"Target: {names}, {reason}")
    # A cache for another machine need not suit this one's driver.
    driver = driver_version() if not arch and gpu_count() else None
    with following(tuning) as tuned, _collector_paused():
        server = (ranks or 1, deal_experts) if vllm or ranks or deal_experts else None
        of_models = _model_variants(models or [], quantize, server)
        variants, problems = _named_variants(paths or [], of_models, tuned)
        wanted = dict.fromkeys(
            _Job(kernel.source, target, variant.label)
            for variant in variants
            for kernel in variant.plan.kernels
            for target in targets
            if kernel.runs_on(target.capability)
        )
    for label in sorted(set(tuned) - {label for one in variants for label in one.identity.labels}):
        typer.echo(f"Skipped the tuned {label!r}, which is in nothing that was named")
    missing = [
        job
        for job in wanted
        if force or not is_cached(job.source, job.target, driver_version=driver)
    ]
    failures = _compile_all(missing, jobs or len(os.sched_getaffinity(0)), force, driver)
    if failures:
        shown = list(dict.fromkeys(failures))[:_FAILURES_SHOWN]
        summary = f"{len(failures)} of {len(wanted)} kernels failed"
        raise MirgenError("\n".join([summary, *shown, *problems]))
    cached = len(wanted) - len(missing)
    typer.echo(f"{names}: {len(missing)} compiled, {cached} already in {cache_folder()}")
    if problems:
        raise MirgenError("\n".join(["some of the record was not warmed", *problems]))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many small objects, which Python would search for cycles again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _named_variants(
    paths: list[Path], of_models: list[Variant], tuning: Tuning
) -> tuple[list[Variant], list[str]]:
    """Also returns the lines of records that cannot be warmed."""
    records = [path for path in paths if path.is_file() and path.suffix != ".py"]
    specs = [path for path in paths if path not in records]
    for path in specs:
        if not path.exists():
            raise MirgenError(f"{path} does not exist; name a spec, a package or a record")
        if (path / "config.json").exists() and not (path / MANIFEST).exists():
            raise MirgenError(f"{path} is a model's folder; name it with --model")
    has_specs = specs or not (records or of_models)
    variants = _listed_variants(specs or [None], tuning) if has_specs else []
    variants += of_models
    problems = []
    for record in records:
        found, lost = read_record(record)
        variants += found
        problems += lost
    return variants, problems


def _model_variants(
    models: list[Path], quantize: str | None, server: tuple[int, bool] | None
) -> list[Variant]:
    formats = {one.name: one for one in FORMATS}
    if not models:
        if quantize or server:
            raise MirgenError(f"{'--quantize' if quantize else '--vllm'} needs --model")
        return []
    if quantize and quantize.lower() not in formats:
        raise MirgenError(f"--quantize must be {either(list(formats))}, not {quantize!r}")
    if quantize and server:
        raise MirgenError("--quantize is for convert; the plug-in takes the weights as they are")
    # The layers load the stock package, which `generate` must be able to do without.
    from mirgen.layers.checkpoints.model_paths import model_path
    from mirgen.layers.checkpoints.model_variants import model_notes, model_variants
    from mirgen.layers.checkpoints.vllm_shapes import Ranks

    variants, ranks = [], Ranks(*server) if server else None
    for path in map(model_path, models):
        variants += model_variants(path, formats.get((quantize or "").lower()), ranks)
        for note in model_notes(path, routes=not server):
            typer.echo(note)
    return variants


def _listed_variants(paths: Sequence[Path | None], tuning: Tuning) -> list[Variant]:
    """Those that are tuned count as listed."""
    by_launcher = {}
    for path in paths:
        own_file = Package(path).tuning if path and path.is_dir() else None
        packaged = read_tuning(own_file) if own_file else {}
        for launcher in launchers_in(path):
            tuned = tuned_variants(launcher, {**packaged, **tuning})
            by_launcher[launcher] = launcher.listed_variants + tuned
    advice = 'list the sizes to compile, as in variants=[{"hidden": 4096}]'
    if not any(by_launcher.values()):
        raise MirgenError(f"no operator has a variant; {advice}")
    for launcher, variants in by_launcher.items():
        if not variants:
            typer.echo(f"Skipped {launcher.declaration.name}; {advice}")
    return [variant for variants in by_launcher.values() for variant in variants]


def _compile_all(
    jobs: list[_Job], threads: int, force: bool, driver: tuple[int, int] | None
) -> list[str]:
    """Returns what went wrong, in the order of the jobs."""
    if not jobs:
        return []
    # Slow to import, and a complete cache does without them.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    pool = ThreadPoolExecutor(threads)
    failures: dict[_Job, str] = {}
    with progress:
        try:
            futures = {
                pool.submit(
                    fetch_cubin,
                    job.source,
                    job.target,
                    label=job.label,
                    force=force,
                    driver_version=driver,
                    must_store=True,
                ): job
                for job in jobs
            }
            for future in progress.track(as_completed(futures), len(jobs), description="Compiling"):
                if isinstance(error := future.exception(), UnwritableCacheError):
                    raise error
                if error:
                    failures[futures[future]] = str(error)
        finally:
            pool.shutdown(cancel_futures=True)
    return [failures[job] for job in jobs if job in failures]
