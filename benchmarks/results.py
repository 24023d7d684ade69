"""What a run measured. As JSON, it is all that a report needs."""

import json
from pathlib import Path
from typing import Any

import attrs

from benchmarks.cases import Contender, Mean

# The one column of the table of host times.
HOST = "host"


@attrs.define
class Row:
    name: str
    # The best of each column. All times are in microseconds.
    times: dict[str, float] = attrs.field(factory=dict)
    formulations: dict[str, float] = attrs.field(factory=dict)
    failures: dict[str, str] = attrs.field(factory=dict)
    # The title of its table.
    table: str = ""

    def add_time(self, contender: Contender, time: float) -> None:
        self.times[contender.column] = min(time, self.times.get(contender.column, time))
        if contender.formulation:
            self.formulations[_label(contender)] = time

    def add_failure(self, contender: Contender, reason: str) -> None:
        self.failures[_label(contender)] = reason


def _label(contender: Contender) -> str:
    return ", ".join(filter(None, (contender.column, contender.formulation)))


@attrs.frozen
class Heading:
    """A table, less its rows."""

    title: str
    columns: list[str]
    rival: str = ""
    means: list[Mean] = attrs.field(factory=list)
    # The first release saved none, and had only the page of this one.
    suite: str = "rows"


@attrs.define
class Results:
    card: str
    versions: dict[str, str]
    limits: dict[str, float] = attrs.field(factory=dict)
    tables: list[Heading] = attrs.field(factory=list)
    rows: list[Row] = attrs.field(factory=list)

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(attrs.asdict(self), indent=1) + "\n", encoding="utf-8")


def load(path: Path) -> Results:
    saved = json.loads(path.read_text(encoding="utf-8"))
    tables = [
        Heading(**one | {"means": _means(one.get("means", []))}) for one in saved.get("tables", [])
    ]
    # Earlier releases saved more fields.
    known = attrs.fields_dict(Row).keys()
    rows = [Row(**{name: one[name] for name in known & one.keys()}) for one in saved["rows"]]
    return Results(saved["card"], saved["versions"], saved.get("limits", {}), tables, rows)


def _means(saved: list[dict[str, Any]]) -> list[Mean]:
    # Earlier releases saved the cases as the keys of "levels".
    return [Mean(list(one.get("cases") or one["levels"]), one["scope"]) for one in saved]
