"""`mirgen bench`."""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import typer

from mirgen.check.comparison import compare
from mirgen.check.devices import Device, Gpu
from mirgen.check.roles import products
from mirgen.check.samples import sample_arguments, sample_sizes
from mirgen.cli.selection import DEFAULT_GROUPS, GroupsOption, VariantWords, pick_variant
from mirgen.cli.workloads import bytes_moved, copying, operations, rotating
from mirgen.errors import MirgenError

_DEFAULT_ROWS = (1, 128, 16384)
# The reference takes too long for more.
_ROWS_CHECKED = 1024
_COPY_BYTES = 256 << 20
_L2_FILLS = 4
_MIN_CALLS_PER_GRAPH = 16
_REPLAYS = 25
_REPLAYS_PER_WARM_UP = 5


def bench(
    words: VariantWords,
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, help="A row count; may be repeated. By default 1, 128 and 16384."),
    ] = None,
    groups: GroupsOption = DEFAULT_GROUPS,
) -> None:
    """Time a variant on the GPU, beside the time of a plain copy of as many bytes."""
    launcher, variant = pick_variant(words)
    device, footprint = timing_device("bench")
    limit = 2 * _COPY_BYTES / seconds_per_call(copying(_COPY_BYTES, device).calls)
    typer.echo(f"{variant.label}\non {device.name}, which copies {limit / 1e9:.0f} GB/s")
    multiplies = bool(products(variant.program))
    heading = f"{'rows':>8}{'us':>10}{'limit us':>10}{'GB/s':>8}{'of limit':>10}"
    typer.echo(heading + f"{'TFLOP/s':>10}" * multiplies)
    rng = np.random.default_rng(0)
    for count in rows or _DEFAULT_ROWS:
        try:
            checked = sample_arguments(variant, min(count, _ROWS_CHECKED), rng)
            compare(launcher, variant, checked, device)
            arguments = sample_arguments(variant, count, rng, groups)
            workload = rotating(launcher, arguments, device, footprint)
        except MemoryError:
            raise MirgenError(f"{count} rows do not fit in memory; give fewer --rows") from None
        sizes = sample_sizes(variant, count, groups)
        seconds, size = seconds_per_call(workload.calls), bytes_moved(variant, sizes, workload)
        del workload, arguments
        typer.echo(
            f"{count:8}{seconds * 1e6:10.2f}{size / limit * 1e6:10.2f}"
            f"{size / seconds / 1e9:8.0f}{size / seconds / limit:10.0%}"
            + f"{operations(variant, sizes) / seconds / 1e12:10.1f}"
            * multiplies
        )


def timing_device(command: str) -> tuple[Device, int]:
    """The GPU, and the bytes that calls must rotate over if its L2 cache is to serve nothing."""
    try:
        device = Gpu()
    except MirgenError as error:
        raise MirgenError(f"{command} needs a GPU and CuPy, but {error}") from None
    return device, _L2_FILLS * _l2_bytes()


def seconds_per_call(calls: Sequence[Callable[[], Any]], replays: int = _REPLAYS) -> float:
    """The median over replays of a CUDA graph, which leaves the host's time out."""
    from cupy import cuda

    captured = list(calls) * -(-_MIN_CALLS_PER_GRAPH // len(calls))
    warm_ups = replays // _REPLAYS_PER_WARM_UP
    cuda.runtime.deviceSynchronize()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for call in captured:
            call()
        graph = stream.end_capture()
        events = [cuda.Event() for _ in range(warm_ups + replays + 1)]
        for event in events:
            graph.launch(stream)
            event.record(stream)
        stream.synchronize()
    spans = itertools.pairwise(events[warm_ups:])
    milliseconds: float = statistics.median(cuda.get_elapsed_time(*span) for span in spans)
    return milliseconds / 1e3 / len(captured)


def _l2_bytes() -> int:
    from cupy import cuda

    return int(cuda.Device().attributes["L2CacheSize"])
