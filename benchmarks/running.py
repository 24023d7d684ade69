"""One run on the GPU: measures each table, and prints its rows as they come."""

import importlib.metadata
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import attrs
import torch

from benchmarks import report
from benchmarks.measuring import measure_table
from benchmarks.results import Heading, Results, Row
from benchmarks.selection import Selection, select_tables
from benchmarks.suites import host
from benchmarks.timing import measure_limits
from benchmarks.warming import warm_caches

_PACKAGES = ("mirgen", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton")
_OPTIONAL_PEERS = ("torchao", "humming-kernels")


def run(selection: Selection, with_host: bool, files: Sequence[Path]) -> Results:
    """The results go into `files` after every row, so an interrupted run leaves what it has."""
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and a build of PyTorch that can use it.")
    results = Results(torch.cuda.get_device_name(), _versions())
    print(report.machine_line(results), flush=True)
    torch.manual_seed(0)

    def saved(table: Heading, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            row.table = table.title
            results.rows.append(row)
            for file in files:
                results.save(file)
            yield row

    def run_table(table: Heading, rows: Iterable[Row]) -> None:
        results.tables.append(table)
        for line in report.table_lines(table, saved(table, rows)):
            print(line, flush=True)

    if tables := select_tables(selection):
        started = time.perf_counter()
        failures, limits = warm_caches(selection), measure_limits()
        results.limits = attrs.asdict(limits)
        elapsed = time.perf_counter() - started
        print(f"{report.limits_line(results.limits)} Compiled in {elapsed:.0f} s.", flush=True)
        for number, table in enumerate(tables):
            heading = Heading(
                table.title, table.columns, table.rival, list(table.means), table.suite
            )
            run_table(heading, measure_table(table, number, limits, failures))
    if with_host:
        run_table(host.HEADING, host.run(selection))
    return results


def _versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES + _OPTIONAL_PEERS:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
