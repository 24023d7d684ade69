"""Time on the CPU: of a launch, and of an operator's first call."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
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
_BATCHES = 50

_Call: TypeAlias = Callable[[], Any]


def run(selection: Selection) -> Iterator[Row]:
    yield from _launches(selection)
    with tempfile.TemporaryDirectory() as cache:
        for name, measure, most in (
            ("first call: cold cache", _first_call, 1_000_000),
            ("first call: warm cache", _warm_first_call, 50_000),
        ):
            if not selection.takes(name):
                continue
            try:
                yield Row(name, {HOST: measure(cache)}, targets=[Target(most, column=HOST)])
            except Exception as error:  # noqa: BLE001
                yield Row(name, failures={HOST: describe(error)})


def _launches(selection: Selection) -> Iterator[Row]:
    peers = {_TORCH_ADD: _torch_add, _TRITON: _triton_add} if selection.peers else {}
    ours = {
        "launch: rms_norm_nvfp4, PyTorch": partial(_rms_norm_nvfp4, torch.detach),
        "launch: rms_norm_nvfp4, CuPy": partial(_rms_norm_nvfp4, _to_cupy),
    }
    calls: dict[str, _Call] = {}
    for name, prepare in (peers | ours).items():
        if not selection.takes(name):
            continue
        try:
            call = prepare()
            call()
            calls[name] = call
        except Exception as error:  # noqa: BLE001
            yield Row(name, failures={HOST: describe(error)})
    targets = [Target(_TRITON, 1, HOST), Target(_TORCH_ADD, 1 / 1.3, HOST)]
    for name, microseconds in _times_on_host(calls).items():
        yield Row(name, {HOST: microseconds}, targets=targets if name in ours else [])


def _times_on_host(calls: Mapping[str, _Call]) -> dict[str, float]:
    """The median microseconds that each takes to return, in turns, as a host's pace drifts."""
    batches: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(_BATCHES):
        for name, call in calls.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(_CALLS_PER_BATCH):
                call()
            batches[name].append(time.perf_counter() - started)
    return {name: 1e6 * statistics.median(own) / _CALLS_PER_BATCH for name, own in batches.items()}


def _torch_add() -> _Call:
    x, y, out = (normal(_HIDDEN) for _ in range(3))
    return lambda: torch.add(x, y, out=out)


def _triton_add() -> _Call:
    from benchmarks.peers import triton_add

    launch: _Call = triton_add.launcher(*(normal(_HIDDEN) for _ in range(3)))
    return launch


def _to_cupy(tensor: torch.Tensor) -> Any:
    import cupy

    return cupy.asarray(tensor.cpu().numpy())


def _rms_norm_nvfp4(convert: Callable[[torch.Tensor], Any]) -> _Call:
    # In f16, which both libraries take from NumPy.
    x, weight = (convert(one.half()) for one in (normal(1, _HIDDEN), normal(_HIDDEN)))
    global_scale = convert(scalar(GLOBAL_SCALE))
    out = ops.rms_norm_nvfp4(x, weight, global_scale)
    return lambda: ops.rms_norm_nvfp4(x, weight, global_scale, out=out)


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
