"""Host time of calls as a server makes them: other arrays each time, and new token counts."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from benchmarks.checking import LAYER_TOLERANCE, require_close, values

_MOST_TOKENS = 2048
# Few enough that the driver's queue never fills, even with several launches in a call.
_CALLS_PER_BATCH = 50
# Close enough together to meet every schedule, so that no timed call compiles or loads a kernel.
# The counts that the other suites use are among these, or larger.
_WARMING_COUNTS = (*range(1, 16), *range(16, _MOST_TOKENS + 1, 8))
_NEW_COUNTS = sorted(set(range(1, _MOST_TOKENS)) - set(_WARMING_COUNTS))
# Each call starts a token later than the last one, and a new count has one repeat.
POOL_TOKENS = _MOST_TOKENS + len(_WARMING_COUNTS) + 2 * len(_NEW_COUNTS)


@attrs.frozen
class Subject:
    """`call` takes the same tokens of each of `pools`, and treats every token on its own."""

    call: Callable[..., Any]
    # Each has POOL_TOKENS entries on its first axis.
    pools: Sequence[torch.Tensor]


def time_repeated_and_new(subject: Subject) -> tuple[float, float]:
    """The median microseconds of a call with the last call's token count, and with an unseen one.

    Counts stay seen, so this can measure a subject only once in a process.
    """
    starts = itertools.count()

    def windows(counts: Sequence[int]) -> list[slice]:
        return [slice(start, start + count) for count, start in zip(counts, starts, strict=False)]

    # The largest first, so that PyTorch's allocator already holds what the others need.
    expected = values(subject.call(*subject.pools))
    _time_batch(subject, windows(_WARMING_COUNTS[::-1]), expected)
    counts = random.Random(0).sample(_NEW_COUNTS, len(_NEW_COUNTS))
    repeated, new = [], []
    # In turns, as a host's pace drifts.
    for end in range(_CALLS_PER_BATCH, len(counts) + 1, _CALLS_PER_BATCH):
        batch = counts[end - _CALLS_PER_BATCH : end]
        new.append(_time_batch(subject, windows(batch), expected))
        repeated.append(_time_batch(subject, windows(batch[-1:] * len(batch)), expected))
    return statistics.median(repeated), statistics.median(new)


def _time_batch(subject: Subject, windows: Sequence[slice], expected: torch.Tensor) -> float:
    """Microseconds a call. Slicing comes before the clock starts, and checking after it stops."""
    call = subject.call
    *others, last = [[pool[window] for pool in subject.pools] for window in windows]
    torch.cuda.synchronize()
    started = time.perf_counter()
    for arguments in others:
        call(*arguments)
    result = call(*last)
    elapsed = time.perf_counter() - started
    require_close(values(result), expected[windows[-1]], LAYER_TOLERANCE)
    return 1e6 * elapsed / len(windows)
