"""Measures mirgen beside its peers and the card's limits, and prints Markdown tables."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import torch

from benchmarks import report
from benchmarks.measuring import measure_table
from benchmarks.selection import Selection, select_tables
from benchmarks.suites import host
from benchmarks.timing import measure_limits
from benchmarks.warming import warm_caches

SUITES = ("rows", "fusions", "host", "products", "moe")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; or all")
    parser.add_argument(
        "--only", action="append", metavar="TEXT", help="cases with this in their name; may repeat"
    )
    parser.add_argument("--no-peers", action="store_true", help="time mirgen alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results here too")
    arguments = parser.parse_args()
    for suite in arguments.suites:
        if suite not in SUITES:
            parser.error(f"there is no suite {suite!r}; choose from {', '.join(SUITES)}")
    return arguments


def run_tables(selection: Selection, results: dict[str, Any]) -> Iterator[report.Row]:
    started = time.perf_counter()
    failures = warm_caches(selection)
    limits = measure_limits()
    results["limits"] = attrs.asdict(limits)
    report.print_line(
        f"Limits: copy {limits.bytes_per_microsecond / 1e6:.2f} TB/s, "
        f"bf16 {limits.flops_per_microsecond / 1e6:.0f} TFLOP/s. "
        f"Compiled in {time.perf_counter() - started:.0f} s."
    )
    for number, table in enumerate(select_tables(selection)):
        yield from report.print_table(table, measure_table(table, number, limits, failures))


def run(arguments: argparse.Namespace, results: dict[str, Any]) -> Iterator[report.Row]:
    suites = arguments.suites or SUITES
    selection = Selection(
        tuple(suite for suite in suites if suite != "host"),
        tuple(arguments.only or [""]),
        peers=not arguments.no_peers,
    )
    if select_tables(selection):
        yield from run_tables(selection, results)
    if "host" in suites:
        yield from host.run(selection)


def main() -> None:
    arguments = parse_arguments()
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a GPU, and a build of PyTorch that can use it.")
    card, versions = torch.cuda.get_device_name(), report.versions()
    report.print_line(", ".join([card, *map(" ".join, versions.items())]))
    torch.manual_seed(0)
    rows: list[dict[str, Any]] = []
    results = {"card": card, "versions": versions, "rows": rows}
    for row in run(arguments, results):
        rows.append(attrs.asdict(row))
        # After every row, so that an interrupted run leaves what it has.
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    if not rows:
        sys.exit("No case was selected.")
    sys.exit(any(row["failures"] for row in rows))


if __name__ == "__main__":
    main()
