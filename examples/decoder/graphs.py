"""Runs a step as one CUDA graph, with CuPy."""

from collections.abc import Callable
from typing import Any


def capture(step: Callable[[], Any]) -> Callable[[], Any]:
    """A function that replays `step` and gives its result, which is the same array each time."""
    import cupy

    # CuPy would hand the graph's arrays out again, so they get a pool of their own.
    pool, stream = cupy.cuda.MemoryPool(), cupy.cuda.Stream(non_blocking=True)
    with stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        result = step()
        graph = stream.end_capture()

    def replay(kept: object = pool) -> Any:
        graph.launch()
        return result

    return replay
