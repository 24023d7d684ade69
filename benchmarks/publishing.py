"""Writes a run into the pages of the manual, with their charts beside them."""

import re
from collections.abc import Iterator
from pathlib import Path

import attrs

from benchmarks import chart, report
from benchmarks.results import Results

# The suites of each page.
_PAGES = {
    "performance": ("rows", "fusions", "products", "moe"),
    "performance-sweep": ("sweep",),
    "performance-formats": ("formats", "host"),
    "performance-decode": ("decode", "everyday"),
}
SUITES = tuple(suite for suites in _PAGES.values() for suite in suites)

_TITLE = "## Results"
_SECTION = re.compile(rf"^{_TITLE}$.*?(?=\n^## |\Z)", re.MULTILINE | re.DOTALL)


def publish(results: Results, folder: Path) -> None:
    """The charts come last, since they alone need matplotlib."""
    charts = {}
    for name, own in _by_page(results):
        page, image = folder / f"{name}.md", folder / f"{name}.svg"
        if chart.panels_of(own) or chart.sweeps_of(own):
            charts[image] = own
        _rewrite(page, [*report.all_lines(own, image.name if image in charts else None)])
    for image, own in charts.items():
        chart.draw(own, image)


def _by_page(results: Results) -> Iterator[tuple[str, Results]]:
    for name, suites in _PAGES.items():
        tables = [one for suite in suites for one in results.tables if one.suite == suite]
        titles = {one.title for one in tables}
        if rows := [row for row in results.rows if row.table in titles]:
            yield name, attrs.evolve(results, tables=tables, rows=rows)


def _rewrite(page: Path, lines: list[str]) -> None:
    section = "\n".join([_TITLE, "", *lines, ""])
    text = page.read_text(encoding="utf-8") if page.exists() else "# Performance\n"
    text, found = _SECTION.subn(lambda _: section, text, count=1)
    page.write_text(text if found else f"{text}\n{section}", encoding="utf-8")
