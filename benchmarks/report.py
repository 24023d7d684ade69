"""Results as Markdown, with a verdict on each target."""

import statistics
from collections.abc import Iterable, Iterator, Mapping

from benchmarks.cases import FLOOR, Mean, Target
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
        yield f"\n![Time against token count]({chart})"
    for table in results.tables:
        yield from table_lines(table, [row for row in results.rows if row.table == table.title])


def table_lines(table: Heading, rows: Iterable[Row]) -> Iterator[str]:
    """Each row's line comes as soon as the row does."""
    is_host = table.columns == [HOST]
    columns = ["Time"] if is_host else [*table.columns, f"Speed / {table.rival}", "Of limit"]
    yield f"\n### {table.title} (µs)\n"
    yield _line(["Case", *columns, "Targets"])
    yield "|" + "-|" * (len(columns) + 2)
    seen: dict[str, Row] = {}
    for row in rows:
        seen[row.name] = row
        cells = [_number(row.times.get(column)) for column in table.columns]
        if is_host:
            notes = [_judge_host(target, row, seen) for target in row.targets]
        else:
            ratio, share = (Target(rival).achieved(row.times) for rival in (table.rival, FLOOR))
            cells += [_number(ratio), f"{share:.0%}" if share else "-"]
            notes = [_judge(target, row, table.rival) for target in row.targets]
        notes += [f"FAILED {label}: {reason}" for label, reason in row.failures.items()]
        yield _line([row.name, *cells, "; ".join(filter(None, notes))])
    for mean in table.means:
        if line := _judge_mean(mean, seen, table.rival):
            yield f"\n{line}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _verdict(met: bool) -> str:
    return "ok" if met else "**missed**"


def _judge(target: Target, row: Row, table_rival: str) -> str | None:
    achieved = target.achieved(row.times)
    if achieved is None:
        return None
    if target.rival == FLOOR:
        goal = f"{target.ratio:.0%}"
    elif not isinstance(target.rival, str):
        goal = f"{target.rival:g} µs"
    elif (target.column, target.rival) == ("mirgen", table_rival):
        goal = f"{target.ratio:.3g}x"
    else:
        goal = f"{target.column} {target.ratio:.3g}x {target.rival}"
    return f"{goal} {_verdict(achieved >= target.ratio)}"


def _judge_host(target: Target, row: Row, rows: Mapping[str, Row]) -> str | None:
    """Here a rival is another row, and times are compared rather than speeds."""
    times = {name: one.times[HOST] for name, one in rows.items() if one.times}
    achieved = target.achieved(times | row.times)
    if achieved is None:
        return None
    if isinstance(target.rival, str):
        rival = target.rival.rpartition(": ")[2]
        goal = f"{1 / achieved:.2f}x {rival}'s time, at most {1 / target.ratio:.3g}x"
    else:
        goal = f"under {target.rival / 1000:g} ms"
    return f"{goal} {_verdict(achieved >= target.ratio)}"


def _judge_mean(mean: Mean, rows: Mapping[str, Row], rival: str) -> str | None:
    ratios = [
        ratio / level
        for name, level in mean.levels.items()
        if name in rows and (ratio := Target(rival).achieved(rows[name].times))
    ]
    if not ratios:
        return None
    value = statistics.geometric_mean(ratios)
    whole = len(ratios) == len(mean.levels)
    verdict = _verdict(value >= mean.ratio) if whole else f"needs all {len(mean.levels)}"
    return (
        f"Geometric mean of {len(ratios)}{mean.scope}: {value:.2f}x {mean.against or rival} "
        f"({mean.ratio:g}x {verdict})"
    )
