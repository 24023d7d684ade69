"""Times the cases of a table, one contender after another."""

from collections.abc import Iterator, Mapping
from functools import cache

from benchmarks.cases import FLOOR, Case, Table
from benchmarks.failures import describe
from benchmarks.results import Row
from benchmarks.timing import Limits, time_calls, turns_for
from benchmarks.warming import Job


def measure_table(
    table: Table, number: int, limits: Limits, failures: Mapping[Job, str]
) -> Iterator[Row]:
    for case_number, case in enumerate(table.cases):
        failed = {
            job.contender: reason
            for job, reason in failures.items()
            if (job.table, job.case) == (number, case_number)
        }
        yield measure_case(case, limits, failed)


def measure_case(case: Case, limits: Limits, failed: Mapping[int, str]) -> Row:
    """`failed` gives the reason for each contender, by position, that is not to be run."""
    row = Row(case.name, {FLOOR: limits.floor(case.traffic, case.flops)})
    turns = turns_for(case.traffic)
    operands = cache(case.make_operands)
    for position, contender in enumerate(case.contenders):
        if position in failed:
            row.add_failure(contender, failed[position])
            continue
        try:
            trial = contender.prepare(operands(turns))
            row.add_time(contender, time_calls(trial.call, turns, trial.check))
        except Exception as error:  # noqa: BLE001
            row.add_failure(contender, describe(error))
    return row
