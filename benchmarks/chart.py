"""Draws a run against token count: `python -m benchmarks.chart results.json chart.svg`."""

import re
import sys
from pathlib import Path
from typing import Any

from benchmarks.report import speed
from benchmarks.results import Results, load

_PANELS = {
    "dense nvfp4": "Linear, NVFP4, N = K = 8,192",
    "qwen3 nvfp4 uniform": "Qwen3-30B-A3B MoE layer, NVFP4",
    "gpt-oss mxfp4 uniform": "gpt-oss-20b MoE layer, MXFP4",
}
# Each column of the results, with its legend entry and line style.
_LINES: dict[str, tuple[str, dict[str, Any]]] = {
    "mirgen": ("mirgen", {"color": "#0b6e4f", "marker": "o", "linewidth": 2.2, "zorder": 3}),
    "Humming": ("Humming", {"color": "#d1495b", "marker": "s"}),
    "torch bf16": ("PyTorch, bf16 weights", {"color": "#5b7db1", "marker": "^"}),
    "grouped_mm": ("PyTorch, bf16 weights", {"color": "#5b7db1", "marker": "^"}),
    "floor": ("limit", {"color": "#777777", "linestyle": "--"}),
}


def panels_of(results: Results) -> dict[str, dict[int, dict[str, float]]]:
    """The times of each panel that the run has, by title and token count."""
    panels = {
        title: {
            int(match[1]): row.times
            for row in results.rows
            if (match := re.fullmatch(rf"{prefix} T=(\d+)", row.name))
        }
        for prefix, title in _PANELS.items()
    }
    return {title: by_tokens for title, by_tokens in panels.items() if by_tokens}


def sweeps_of(results: Results) -> dict[str, dict[int, float]]:
    """mirgen's speed against the best peer in each table of the sweep, by token count."""
    sweeps = {
        f"{table.title}\nagainst {table.rival}": {
            int(match[1]): ratio
            for row in results.rows
            if row.table == table.title and (match := re.fullmatch(r"sweep .* T=(\d+)", row.name))
            if (ratio := speed(row, table.rival))
        }
        for table in results.tables
    }
    return {title: by_tokens for title, by_tokens in sweeps.items() if by_tokens}


def draw(results: Results, path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mirgen", "font.size": 9})
    kinds = (_draw_times, panels_of(results)), (_draw_speeds, sweeps_of(results))
    rows = [(draw_row, panels) for draw_row, panels in kinds if panels]
    across = max(len(panels) for _, panels in rows)
    figure = Figure(figsize=(3.5 * across, 3.4 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), across, squeeze=False)
    for row, (draw_row, panels) in zip(grid, rows, strict=True):
        for axes, title in zip(row, panels, strict=False):
            axes.set(title=title, xlabel="tokens", xscale="log")
            axes.grid(alpha=0.25)
        draw_row(row, [*panels.values()], results.card)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_times(row: Any, panels: list[Any], card: str) -> None:
    for axes, by_tokens in zip(row, panels, strict=False):
        for column, (label, style) in _LINES.items():
            points = {tokens: own[column] for tokens, own in by_tokens.items() if column in own}
            if points:
                axes.loglog(list(points), list(points.values()), label=label, markersize=4, **style)
        axes.set_xticks(list(by_tokens), [f"{tokens:,}" for tokens in by_tokens])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,.0f}")
    row[0].set_ylabel(f"µs on an {card} (lower is better)")
    row[0].legend(frameon=False)


def _draw_speeds(row: Any, panels: list[Any], card: str) -> None:
    speeds = [one for by_tokens in panels for one in by_tokens.values()]
    for axes, by_tokens in zip(row, panels, strict=False):
        axes.axhline(1, **_LINES["floor"][1])
        axes.scatter(list(by_tokens), list(by_tokens.values()), color=_LINES["mirgen"][1]["color"])
        axes.set_ylim(0.9 * min(1, *speeds), 1.05 * max(1, *speeds))
        axes.xaxis.set_major_formatter("{x:,.0f}")
    row[0].set_ylabel(f"Speed / peer on an {card}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(load(Path(sys.argv[1])), Path(sys.argv[2]))
