"""Writes results into a page of the manual, with their chart beside it."""

import re
from pathlib import Path

from benchmarks import chart, report
from benchmarks.results import Results

_TITLE = "## Results"
_SECTION = re.compile(rf"^{_TITLE}$.*?(?=\n^## |\Z)", re.MULTILINE | re.DOTALL)


def publish(results: Results, page: Path) -> None:
    """The chart comes last, since it alone needs matplotlib."""
    image = page.with_suffix(".svg")
    has_chart = bool(chart.panels_of(results) or chart.sweeps_of(results))
    lines = report.all_lines(results, image.name if has_chart else None)
    section = "\n".join([_TITLE, "", *lines, ""])
    text = page.read_text(encoding="utf-8") if page.exists() else "# Performance\n"
    text, found = _SECTION.subn(lambda _: section, text, count=1)
    page.write_text(text if found else f"{text}\n{section}", encoding="utf-8")
    if has_chart:
        chart.draw(results, image)
