"""Prints results as Markdown, each row as soon as it is known."""

import importlib.metadata
import statistics
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import attrs

from benchmarks.cases import FLOOR, Contender, Table, Target

_PACKAGES = ("mirgen", "cupy-cuda12x", "cupy-cuda13x", "torch", "triton")
_OPTIONAL_PEERS = ("torchao", "humming-kernels")
_LONGEST_REASON = 160


@attrs.define
class Row:
    name: str
    # The best of each column. All times are in microseconds.
    times: dict[str, float] = attrs.field(factory=dict)
    formulations: dict[str, float] = attrs.field(factory=dict)
    failures: dict[str, str] = attrs.field(factory=dict)

    def add_time(self, contender: Contender, time: float) -> None:
        self.times[contender.column] = min(time, self.times.get(contender.column, time))
        if contender.formulation:
            self.formulations[_label(contender)] = time

    def add_failure(self, contender: Contender, reason: str) -> None:
        self.failures[_label(contender)] = reason


def _label(contender: Contender) -> str:
    return ", ".join(filter(None, (contender.column, contender.formulation)))


def describe(error: Exception) -> str:
    """One short line that fits in a cell."""
    message = " ".join(str(error).replace("|", "/").split())[:_LONGEST_REASON]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: {message}"


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES + _OPTIONAL_PEERS:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def print_line(text: str) -> None:
    print(text, flush=True)


def print_header(title: str, columns: Sequence[str]) -> None:
    print_line(f"\n### {title}\n")
    print_cells(columns)
    print_line("|" + "-|" * len(columns))


def print_cells(cells: Iterable[str]) -> None:
    print_line(f"| {' | '.join(cells)} |")


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def verdict(met: bool) -> str:
    return "ok" if met else "MISSED"


def print_table(table: Table, rows: Iterable[Row]) -> Iterator[Row]:
    """Passes each row on once it is printed."""
    headings = ["Case", *table.columns, f"Speed / {table.rival}", "Of limit", "Targets"]
    print_header(f"{table.title} (µs)", headings)
    ratios = []
    for case, row in zip(table.cases, rows, strict=True):
        ratio, share = (Target(rival).achieved(row.times) for rival in (table.rival, FLOOR))
        ratios += [ratio] if ratio else []
        notes = [_judge(target, row.times, table) for target in case.targets]
        notes += [f"FAILED {label}: {reason}" for label, reason in row.failures.items()]
        times = [number(row.times.get(column)) for column in table.columns]
        of_limit = f"{share:.0%}" if share else "-"
        print_cells([row.name, *times, number(ratio), of_limit, "; ".join(filter(None, notes))])
        yield row
    if ratios and table.mean_target:
        mean = statistics.geometric_mean(ratios)
        print_line(
            f"\nGeometric mean of {len(ratios)}: {mean:.2f}x {table.rival} "
            f"({table.mean_target:g}x {verdict(mean >= table.mean_target)})"
        )


def _judge(target: Target, times: Mapping[str, float], table: Table) -> str | None:
    achieved = target.achieved(times)
    if achieved is None:
        return None
    if target.rival == FLOOR:
        goal = f"{target.ratio:.0%}"
    elif not isinstance(target.rival, str):
        goal = f"{target.rival:g} µs"
    elif (target.column, target.rival) == ("mirgen", table.rival):
        goal = f"{target.ratio:.3g}x"
    else:
        goal = f"{target.column} {target.ratio:.3g}x {target.rival}"
    return f"{goal} {verdict(achieved >= target.ratio)}"
