"""Time on the CPU: of a launch, of a call with a new token count, and of a first call."""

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

import mirgen as mg
from benchmarks.failures import describe
from benchmarks.inputs import GLOBAL_SCALE, normal, scalar, weights
from benchmarks.results import HOST, Heading, Row
from benchmarks.selection import Selection
from benchmarks.suites.moe import QWEN3
from benchmarks.token_counts import POOL_TOKENS, Subject, time_repeated_and_new
from mirgen import ops
from mirgen.layers import Linear, MoE

HEADING = Heading("Host time", [HOST], suite="host")

_HIDDEN = 4096
# Few enough that the driver's queue never fills and makes the host wait.
_CALLS_PER_BATCH = 200
_BATCHES = 50

_Call: TypeAlias = Callable[[], Any]


def run(selection: Selection) -> Iterator[Row]:
    yield from _launches(selection)
    yield from _token_counts(selection)
    with tempfile.TemporaryDirectory() as cache:
        for name, measure in (
            ("first call: cold cache", _first_call),
            ("first call: warm cache", _warm_first_call),
        ):
            if not selection.takes(name):
                continue
            try:
                yield Row(name, {HOST: measure(cache)})
            except Exception as error:  # noqa: BLE001
                yield Row(name, failures={HOST: describe(error)})


def _launches(selection: Selection) -> Iterator[Row]:
    peers = {"launch: torch.add": _torch_add, "launch: Triton": _triton_add}
    ours = {
        "launch: rms_norm_nvfp4, PyTorch": partial(_rms_norm_nvfp4, torch.detach),
        "launch: rms_norm_nvfp4, CuPy": partial(_rms_norm_nvfp4, _to_cupy),
    }
    calls: dict[str, _Call] = {}
    for name, prepare in (peers | ours if selection.peers else ours).items():
        if not selection.takes(name):
            continue
        try:
            call = prepare()
            call()
            calls[name] = call
        except Exception as error:  # noqa: BLE001
            yield Row(name, failures={HOST: describe(error)})
    for name, microseconds in _times_on_host(calls).items():
        yield Row(name, {HOST: microseconds})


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


def _token_counts(selection: Selection) -> Iterator[Row]:
    peers = {"F.linear": _torch_linear, "F.rms_norm": _torch_rms_norm}
    ours = {"Linear": _linear, "rms_norm_nvfp4": _norm, "MoE": _moe}
    for subject, prepare in (peers | ours if selection.peers else ours).items():
        names = [f"{kind} token count: {subject}" for kind in ("repeated", "new")]
        if not any(map(selection.takes, names)):
            continue
        try:
            times = time_repeated_and_new(prepare())
            rows = [Row(name, {HOST: one}) for name, one in zip(names, times, strict=True)]
        except Exception as error:  # noqa: BLE001
            rows = [Row(name, failures={HOST: describe(error)}) for name in names]
        yield from (row for row in rows if selection.takes(row.name))


def _torch_linear() -> Subject:
    weight = weights(_HIDDEN, _HIDDEN)
    return Subject(lambda x: torch.nn.functional.linear(x, weight), [normal(POOL_TOKENS, _HIDDEN)])


def _torch_rms_norm() -> Subject:
    weight = normal(_HIDDEN)
    return Subject(
        lambda x: torch.nn.functional.rms_norm(x, (_HIDDEN,), weight),
        [normal(POOL_TOKENS, _HIDDEN)],
    )


def _linear() -> Subject:
    layer = Linear(weights(_HIDDEN, _HIDDEN, format=mg.nvfp4))
    return Subject(layer, [normal(POOL_TOKENS, _HIDDEN)])


def _norm() -> Subject:
    weight, global_scale = normal(_HIDDEN), scalar(GLOBAL_SCALE)
    return Subject(
        lambda x: ops.rms_norm_nvfp4(x, weight, global_scale), [normal(POOL_TOKENS, _HIDDEN)]
    )


def _moe() -> Subject:
    experts, hidden, intermediate = QWEN3.experts, QWEN3.hidden, QWEN3.intermediate
    gate, up = (weights(experts, intermediate, hidden, format=mg.nvfp4) for _ in range(2))
    layer = MoE(gate, up, weights(experts, hidden, intermediate, format=mg.nvfp4))
    scores, ids = normal(POOL_TOKENS, experts, dtype=torch.float32).topk(QWEN3.top_k)
    return Subject(layer, [normal(POOL_TOKENS, hidden), ids.int(), scores.softmax(-1)])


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
