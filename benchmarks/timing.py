"""Times work on the GPU, and finds the card's limits.

A timed function takes a turn number, and each turn must read other memory than the last few.
"""

import gc
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import attrs
import torch

from benchmarks.inputs import normal

BUDGET_MICROSECONDS = 30_000
# So much that what a replay leaves unwritten in L2 hardly counts.
_BYTES_PER_REPLAY = 2**31


def turns_for(traffic: int) -> int:
    """How many calls go in one graph, when each moves `traffic` bytes."""
    return min(max(_BYTES_PER_REPLAY // traffic, 4), 64)


def time_calls(
    call: Callable[[int], Any], turns: int, check: Callable[[Any], None] | None = None
) -> float:
    """The median microseconds per call, in replays of a graph of `call(0)` to `call(turns - 1)`.

    `check` gets the result of the last turn, once that turn has run exactly once.
    """
    call(0)  # Compiling and tuning cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with _without_collection(), torch.cuda.graph(graph):
        # All are kept, or the allocator would give every turn the same output.
        results = [call(turn) for turn in range(turns)]
    graph.replay()
    if check:
        check(results[-1])
    estimate = min(_time_replays(graph, 2))
    replays = min(max(math.ceil(BUDGET_MICROSECONDS / estimate), 5), 100)
    return statistics.median(_time_replays(graph, replays)) / turns


@contextmanager
def _without_collection() -> Iterator[None]:
    """Collecting an earlier graph would spoil a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _time_replays(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for start, end in events:
        # A read empties L2 and leaves no dirty lines. It also hides the graph's launch.
        _ballast().sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [1000 * start.elapsed_time(end) for start, end in events]


@cache
def _ballast() -> torch.Tensor:
    return torch.ones(l2_bytes(), dtype=torch.float32, device="cuda")


def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties().L2_cache_size)


@attrs.frozen
class Limits:
    bytes_per_microsecond: float
    flops_per_microsecond: float

    def floor(self, traffic: int, flops: int = 0) -> float:
        """The microseconds that this work takes at whichever limit binds."""
        return max(traffic / self.bytes_per_microsecond, flops / self.flops_per_microsecond)


def measure_limits() -> Limits:
    sources = [normal(16_384, 16_384) for _ in range(4)]
    # A captured copy_ goes to the copy engine, which is slower than a kernel.
    copy = time_calls(lambda turn: torch.neg(sources[turn]), len(sources))
    side = 8192
    squares = [normal(side, side) for _ in range(4)]
    product = time_calls(lambda turn: squares[turn] @ squares[turn - 1].T, len(squares))
    return Limits(2 * sources[0].nbytes / copy, 2 * side**3 / product)
