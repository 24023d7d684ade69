"""One engine, in a process of its own. It starts, warms up, and is timed when told to."""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from benchmarks.serving.models import Model

# No usage reports, no socket that leaves this host, and the engine in this process.
_SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
_REPEATS = 5


@attrs.frozen
class Work:
    """A decode step is the difference of a long and a short generation."""

    title: str
    prompts: int
    prompt_length: int
    lengths: tuple[int, ...]

    def draw(self, model: Model, seed: int) -> Any:
        shape = self.prompts, self.prompt_length
        return (
            np.random.default_rng(seed).integers(model.geometry["vocab_size"], size=shape).tolist()
        )


WORK = (
    Work("decode, batch 1", 1, 32, (8, 136)),
    Work("decode, batch 32", 32, 32, (8, 72)),
    Work("prefill, 4 x 4,000", 4, 4000, (1,)),
)


# From a length and a seed for the prompts: the seconds taken, and each prompt's new tokens.
Generate = Callable[[Work, int, int], tuple[float, list[list[int]]]]
Start = Callable[[Model, Path, tuple[Work, ...]], Generate]


def run(model: Model, start: Start, work: tuple[Work, ...], pipe: Connection) -> None:
    os.environ.update(_SETTINGS)
    # A failed engine may never exit, so only the closed pipe tells of it.
    with pipe, tempfile.TemporaryDirectory() as folder:
        generate = start(model, Path(folder), work)
        pipe.send({one.title: generate(one, one.lengths[0], 0)[1] for one in work})
        pipe.recv()
        pipe.send({one.title: _milliseconds(generate, one) for one in work})


def _milliseconds(generate: Generate, work: Work) -> float:
    times = [
        statistics.median(generate(work, length, seed)[0] for seed in range(1, 1 + _REPEATS))
        for length in work.lengths
    ]
    if len(times) == 1:
        return 1e3 * times[0]
    return 1e3 * (times[1] - times[0]) / (work.lengths[1] - work.lengths[0])


def start_vllm(model: Model, folder: Path, work: tuple[Work, ...], **options: Any) -> Generate:
    import vllm
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.v1.executor import uniproc_executor

    class RandomLoader(DummyModelLoader):  # type: ignore[misc]
        def load_weights(self, module: Any, model_config: Any) -> None:
            module.load_weights(model.tensors(next(module.parameters()).device))

    register_model_loader("random")(RandomLoader)
    # Its own rendezvous listens on every interface.
    uniproc_executor.get_distributed_init_method = lambda *_: f"file://{folder}/store"
    [name] = model.geometry["architectures"]
    vllm.ModelRegistry.register_model(name, vllm.ModelRegistry.models[name].load_model_cls())
    (folder / "config.json").write_text(json.dumps(model.config))
    usual = {
        "load_format": "random",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": max(one.prompt_length + one.lengths[-1] for one in work),
        "max_num_seqs": max(one.prompts for one in work),
        "max_num_batched_tokens": max(one.prompts * one.prompt_length for one in work),
        "kv_cache_memory_bytes": 2 * 2**30,
        "gpu_memory_utilization": 0.05,
        "compilation_config": {"cudagraph_capture_sizes": sorted({one.prompts for one in work})},
    }
    engine = vllm.LLM(str(folder), **usual | options)

    def generate(own: Work, length: int, seed: int) -> tuple[float, list[list[int]]]:
        requests = [{"prompt_token_ids": one} for one in own.draw(model, seed)]
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=length, ignore_eos=True, detokenize=False
        )
        start = time.perf_counter()
        results = engine.generate(requests, sampling, use_tqdm=False)
        return time.perf_counter() - start, [[*one.outputs[0].token_ids] for one in results]

    return generate
