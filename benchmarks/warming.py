"""Fills the compilers' caches on disk from many processes, ahead of the timing.

It also finds the contenders that fail, so that no faulting kernel spoils the process that times.
"""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch

from benchmarks.failures import describe
from benchmarks.selection import Selection, select_tables

_PATIENCE_SECONDS = 90
# Each holds a CUDA context and one turn's operands.
_GPU_BYTES_PER_WORKER = 5 * 10**9


class Job(NamedTuple):
    """Positions in the selected tables."""

    table: int
    case: int
    contender: int


def warm_caches(selection: Selection) -> dict[Job, str]:
    """Calls every contender once, and returns the reasons of those that failed."""
    # The workers are the parallelism; inductor would start a pool of its own in each.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    pending = deque(
        Job(table_number, case_number, contender)
        for table_number, table in enumerate(select_tables(selection))
        for case_number, case in enumerate(table.cases)
        for contender in range(len(case.contenders))
    )
    failures: dict[Job, str] = {}
    compiled: SimpleQueue[Job] = SimpleQueue()
    workers = _worker_count(len(pending))
    with ThreadPoolExecutor(workers) as threads:
        feeders = [
            threads.submit(_feed, selection, pending, compiled, failures) for _ in range(workers)
        ]
        # Importing the peers takes a while, and so does loading from a warm cache: start meanwhile.
        for position, contender in enumerate(select_tables(selection)[0].cases[0].contenders):
            if contender.is_peer:
                _call_once(selection, Job(0, 0, position))
        while not all(feeder.done() for feeder in feeders):
            with suppress(Empty):
                _call_once(selection, compiled.get(timeout=0.1))
    for feeder in feeders:
        feeder.result()
    return failures


def _worker_count(jobs: int) -> int:
    room = torch.cuda.mem_get_info()[0] // _GPU_BYTES_PER_WORKER
    return max(min(jobs, len(os.sched_getaffinity(0)) - 1, int(room) - 1), 1)


def _drain(pending: deque[Job]) -> Iterator[Job]:
    with suppress(IndexError):
        while True:
            yield pending.popleft()


def _feed(
    selection: Selection, pending: deque[Job], compiled: SimpleQueue[Job], failures: dict[Job, str]
) -> None:
    """Keeps one worker busy, and replaces it after a failure, which may have broken its context."""
    context = multiprocessing.get_context("spawn")
    while pending:
        ours, theirs = context.Pipe()
        worker = context.Process(target=_work, args=(selection, theirs), daemon=True)
        worker.start()
        theirs.close()
        for job in _drain(pending):
            if failure := _ask(ours, job):
                failures[job] = failure
                break
            compiled.put(job)
        ours.close()
        worker.join(timeout=2)
        worker.kill()
        worker.join()


def _ask(worker: Connection, job: Job) -> str | None:
    try:
        worker.send(job)
        if not worker.poll(_PATIENCE_SECONDS):
            return f"no result in {_PATIENCE_SECONDS} s"
        failure: str | None = worker.recv()
    except (EOFError, OSError):
        return "its process died"
    return failure


def _work(selection: Selection, parent: Connection) -> None:
    torch.set_num_threads(1)
    with suppress(EOFError):
        while True:
            parent.send(_call_once(selection, parent.recv()))


def _call_once(selection: Selection, job: Job) -> str | None:
    case = select_tables(selection)[job.table].cases[job.case]
    try:
        # There may be room later, when the workers have gone.
        with suppress(torch.OutOfMemoryError):
            case.contenders[job.contender].prepare(case.make_operands(1)).call(0)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except Exception as error:  # noqa: BLE001
        return describe(error)
    return None
