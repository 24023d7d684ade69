"""Draws time against token count: `python -m benchmarks.chart results.json chart.svg`."""

import re
import sys
from pathlib import Path
from typing import Any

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


def draw(results: Results, path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mirgen", "font.size": 9})
    measured = panels_of(results)
    figure = Figure(figsize=(3.5 * len(measured), 3.4), layout="constrained")
    (panels,) = figure.subplots(1, len(measured), squeeze=False)
    for axes, (title, by_tokens) in zip(panels, measured.items(), strict=True):
        for column, (label, style) in _LINES.items():
            points = {tokens: own[column] for tokens, own in by_tokens.items() if column in own}
            if points:
                axes.loglog(list(points), list(points.values()), label=label, markersize=4, **style)
        axes.set(title=title, xlabel="tokens")
        axes.set_xticks(list(by_tokens), [f"{tokens:,}" for tokens in by_tokens])
        axes.set_xticks([], minor=True)
        axes.yaxis.set_major_formatter("{x:,.0f}")
        axes.grid(alpha=0.25)
    panels[0].set_ylabel(f"µs on an {results.card} (lower is better)")
    panels[0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(load(Path(sys.argv[1])), Path(sys.argv[2]))
