"""Which tables, cases and contenders a run covers."""

import importlib
from collections.abc import Sequence
from functools import cache

import attrs

from benchmarks.cases import Case, Table


@attrs.frozen
class Selection:
    suites: tuple[str, ...]
    # A case is taken if its name holds any of these.
    only: tuple[str, ...] = ("",)
    peers: bool = True

    def takes(self, name: str) -> bool:
        return any(text in name for text in self.only)


@cache
def select_tables(selection: Selection) -> Sequence[Table]:
    tables = [
        attrs.evolve(table, cases=_select_cases(table, selection), suite=suite)
        for suite in selection.suites
        for table in importlib.import_module(f"benchmarks.suites.{suite}").tables()
    ]
    return [table for table in tables if table.cases]


def _select_cases(table: Table, selection: Selection) -> list[Case]:
    cases = [
        attrs.evolve(
            case, contenders=[one for one in case.contenders if selection.peers or not one.is_peer]
        )
        for case in table.cases
        if selection.takes(case.name)
    ]
    return [case for case in cases if case.contenders]
