"""Results as Markdown."""

import statistics
from collections.abc import Iterable, Iterator, Mapping

from benchmarks.cases import FLOOR, Mean, columns_of
from benchmarks.results import HOST, Heading, Results, Row


def machine_line(results: Results) -> str:
    return ", ".join([results.card, *map(" ".join, results.versions.items())]) + "."


def limits_line(limits: Mapping[str, float]) -> str:
    return (
        f"Limits: copy {limits['bytes_per_microsecond'] / 1e6:.2f} TB/s, "
        f"bf16 {limits['flops_per_microsecond'] / 1e6:.0f} TFLOP/s."
    )


def all_lines(results: Results, chart: str | None = None) -> Iterator[str]:
    """`chart` is the file name of an image to show."""
    yield machine_line(results)
    if results.limits:
        yield limits_line(results.limits)
    if chart:
        yield f"\n![The results against token count]({chart})"
    for table in results.tables:
        yield from table_lines(table, [row for row in results.rows if row.table == table.title])


def table_lines(table: Heading, rows: Iterable[Row]) -> Iterator[str]:
    """Each row's line comes as soon as the row does."""
    is_host = table.columns == [HOST]
    columns = ["Time"] if is_host else [*table.columns, f"Speed / {table.rival}", "Of limit"]
    yield f"\n### {table.title} (µs)\n"
    yield _line(["Case", *columns])
    yield "|" + "-|" * (len(columns) + 1)
    seen: dict[str, Row] = {}
    for row in rows:
        seen[row.name] = row
        cells = [_number(row.times.get(column)) for column in table.columns]
        if not is_host:
            share = speed(row, FLOOR)
            cells += [_number(speed(row, table.rival)), f"{share:.0%}" if share else "-"]
        yield _line([row.name, *cells])
    for mean in table.means:
        if line := _mean_line(mean, seen, table.rival):
            yield f"\n{line}"
    for row in seen.values():
        for label, reason in row.failures.items():
            yield f"\nFAILED {row.name}, {label}: {reason}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def speed(row: Row, rival: str) -> float | None:
    """mirgen's speed as a multiple of the rival's, if both were measured."""
    ours = row.times.get("mirgen")
    theirs = [row.times[column] for column in columns_of(rival) if column in row.times]
    return min(theirs) / ours if ours and theirs else None


def _mean_line(mean: Mean, rows: Mapping[str, Row], rival: str) -> str | None:
    speeds = [ratio for name in mean.cases if name in rows and (ratio := speed(rows[name], rival))]
    if not speeds:
        return None
    count = f"{len(speeds)}" + (f" of {len(mean.cases)}" if len(speeds) < len(mean.cases) else "")
    return (
        f"Geometric mean of {count}{mean.scope}: {statistics.geometric_mean(speeds):.2f}x {rival}"
    )
