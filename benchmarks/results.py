"""What a run measured, and what it is held to. As JSON, it is all that a report needs."""

import json
from pathlib import Path
from typing import Any

import attrs

from benchmarks.cases import Contender, Mean, Target

# The one column of the table of host times.
HOST = "host"


@attrs.define
class Row:
    name: str
    # The best of each column. All times are in microseconds.
    times: dict[str, float] = attrs.field(factory=dict)
    formulations: dict[str, float] = attrs.field(factory=dict)
    failures: dict[str, str] = attrs.field(factory=dict)
    targets: list[Target] = attrs.field(factory=list)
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
    tables = [Heading(**_with_objects(one, "means", Mean)) for one in saved.get("tables", [])]
    rows = [Row(**_with_objects(one, "targets", Target)) for one in saved["rows"]]
    return Results(saved["card"], saved["versions"], saved.get("limits", {}), tables, rows)


def _with_objects(fields: dict[str, Any], name: str, kind: type) -> dict[str, Any]:
    return fields | {name: [kind(**one) for one in fields.get(name, [])]}
