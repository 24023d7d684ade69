"""Time on the CPU: of a launch, and of an operator's first call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import torch

from benchmarks.inputs import GLOBAL_SCALE, normal, scalar
from benchmarks.report import Row, describe, number, print_cells, print_header, verdict
from benchmarks.selection import Selection
from mirgen import ops

_TRITON = "launch: Triton"
_HIDDEN = 4096
# Few enough that the driver's queue never fills and makes the host wait.
_CALLS_PER_BATCH = 200

# A name, what measures it, and the microseconds or the earlier measurement to stay under.
_Measurement: TypeAlias = tuple[str, Callable[[], float], float | str | None]


def run(selection: Selection) -> Iterator[Row]:
    print_header("Host time (µs)", ["Case", "Time", "Target"])
    times: dict[str, float | None] = {}
    with tempfile.TemporaryDirectory() as cache:
        peers: list[_Measurement] = [
            ("launch: torch.add", _torch_add, None),
            (_TRITON, _triton_add, None),
        ]
        ours: list[_Measurement] = [
            ("launch: rms_norm_nvfp4, PyTorch", partial(_rms_norm_nvfp4, torch.detach), _TRITON),
            ("launch: rms_norm_nvfp4, CuPy", partial(_rms_norm_nvfp4, _to_cupy), _TRITON),
            ("first call: cold cache", partial(_first_call, cache), 1_000_000),
            ("first call: warm cache", partial(_warm_first_call, cache), 50_000),
        ]
        for name, measure, limit in [*peers, *ours] if selection.peers else ours:
            if selection.takes(name):
                row = _row(name, measure, times.get(limit) if isinstance(limit, str) else limit)
                times[name] = row.times.get("host")
                yield row


def _row(name: str, measure: Callable[[], float], limit: float | None) -> Row:
    try:
        elapsed = measure()
    except Exception as error:  # noqa: BLE001
        print_cells([name, "-", f"FAILED: {describe(error)}"])
        return Row(name, failures={"host": describe(error)})
    target = f"under {number(limit)} {verdict(elapsed < limit)}" if limit else ""
    print_cells([name, number(elapsed), target])
    return Row(name, {"host": elapsed})


def time_on_host(call: Callable[[], Any]) -> float:
    """The median microseconds that `call` takes to return."""
    call()
    batches = []
    for _ in range(15):
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(_CALLS_PER_BATCH):
            call()
        batches.append(time.perf_counter() - started)
    return 1e6 * statistics.median(batches) / _CALLS_PER_BATCH


def _torch_add() -> float:
    x, y, out = (normal(_HIDDEN) for _ in range(3))
    return time_on_host(lambda: torch.add(x, y, out=out))


def _triton_add() -> float:
    from benchmarks.peers import triton_add

    return time_on_host(triton_add.launcher(*(normal(_HIDDEN) for _ in range(3))))


def _to_cupy(tensor: torch.Tensor) -> Any:
    import cupy

    return cupy.asarray(tensor.cpu().numpy())


def _rms_norm_nvfp4(convert: Callable[[torch.Tensor], Any]) -> float:
    # In f16, which both libraries take from NumPy.
    x, weight = (convert(one.half()) for one in (normal(1, _HIDDEN), normal(_HIDDEN)))
    global_scale = convert(scalar(GLOBAL_SCALE))
    out = ops.rms_norm_nvfp4(x, weight, global_scale)
    return time_on_host(lambda: ops.rms_norm_nvfp4(x, weight, global_scale, out=out))


def _first_call(cache: str) -> float:
    # NVRTC keeps a cache of its own, which would make a cold call warm.
    environment = os.environ | {"MIRGEN_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    command = [sys.executable, "-m", "benchmarks.first_call"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if process.returncode:
        raise ChildProcessError(process.stderr.strip().rpartition("\n")[2])
    return float(process.stdout)


def _warm_first_call(cache: str) -> float:
    if not any(os.scandir(cache)):
        _first_call(cache)
    return _first_call(cache)
