"""Time on the CPU: of a launch, and of an operator's first call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from benchmarks.cases import Target
from benchmarks.failures import describe
from benchmarks.inputs import GLOBAL_SCALE, normal, scalar
from benchmarks.results import HOST, Heading, Row
from benchmarks.selection import Selection
from mirgen import ops

HEADING = Heading("Host time", [HOST])

_TORCH_ADD, _TRITON = "launch: torch.add", "launch: Triton"
_HIDDEN = 4096
# Few enough that the driver's queue never fills and makes the host wait.
_CALLS_PER_BATCH = 200

_Measurement: TypeAlias = tuple[str, Callable[[], float], Sequence[Target]]


def run(selection: Selection) -> Iterator[Row]:
    launch = [Target(_TRITON, 1, HOST), Target(_TORCH_ADD, 1 / 1.3, HOST)]
    cold, warm = [Target(1_000_000, column=HOST)], [Target(50_000, column=HOST)]
    with tempfile.TemporaryDirectory() as cache:
        peers: list[_Measurement] = [(_TORCH_ADD, _torch_add, []), (_TRITON, _triton_add, [])]
        ours: list[_Measurement] = [
            ("launch: rms_norm_nvfp4, PyTorch", partial(_rms_norm_nvfp4, torch.detach), launch),
            ("launch: rms_norm_nvfp4, CuPy", partial(_rms_norm_nvfp4, _to_cupy), launch),
            ("first call: cold cache", partial(_first_call, cache), cold),
            ("first call: warm cache", partial(_warm_first_call, cache), warm),
        ]
        for name, measure, targets in [*peers, *ours] if selection.peers else ours:
            if selection.takes(name):
                yield _row(name, measure, targets)


def _row(name: str, measure: Callable[[], float], targets: Sequence[Target]) -> Row:
    try:
        return Row(name, {HOST: measure()}, targets=list(targets))
    except Exception as error:  # noqa: BLE001
        return Row(name, failures={HOST: describe(error)})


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
