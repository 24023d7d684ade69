"""Runs a small model in vLLM, in this process or as a script in another."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

# No usage reports, and no socket that leaves this host.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_OMP_THREADS_BIND="nobind")

PROMPT_LENGTH, TEXT_LENGTH, VOCABULARY = 8, 16, 128


def import_model_class(folder):
    """vLLM would otherwise do so in another process, which takes 20 s."""
    from vllm import ModelRegistry

    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


def start(folder, **options):
    import torch
    import vllm
    from vllm.v1.executor import multiproc_executor, uniproc_executor

    # vLLM's own rendezvous listens on every interface.
    for executor in (multiproc_executor, uniproc_executor):
        executor.get_distributed_init_method = lambda *_: f"file://{tempfile.mkdtemp()}/store"
    import_model_class(folder)
    usual = {"quantization": "mirgen", "enforce_eager": True, "skip_tokenizer_init": True}
    usual |= {"max_model_len": 32, "max_num_batched_tokens": 32, "max_num_seqs": 4}
    usual |= {"kv_cache_memory_bytes": 2**24, "gpu_memory_utilization": 0.01}
    usual |= {"max_logprobs": VOCABULARY, "enable_prefix_caching": False}
    if not torch.cuda.is_available():
        usual["compilation_config"] = {"custom_ops": ["none"]}
    return vllm.LLM(str(folder), **usual | options)


def serve(folder, **options):
    """Continues three prompts. Returns the texts, and the log-probabilities after each token."""
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    prompts = np.random.default_rng(0).integers(3, VOCABULARY, (3, PROMPT_LENGTH)).tolist()
    sampling = vllm.SamplingParams(
        temperature=0,
        max_tokens=TEXT_LENGTH - PROMPT_LENGTH + 1,
        ignore_eos=True,
        logprobs=VOCABULARY,
        prompt_logprobs=VOCABULARY,
        detokenize=False,
    )
    engine = None
    try:
        engine = start(folder, **options)
        requests = [{"prompt_token_ids": one} for one in prompts]
        results = engine.generate(requests, sampling, use_tqdm=False)
    finally:
        if engine:
            engine.llm_engine.engine_core.shutdown()
        del engine
        gc.collect()
        cleanup_dist_env_and_memory()
    texts = [[*one.prompt_token_ids, *one.outputs[0].token_ids[:-1]] for one in results]
    steps = [[*one.prompt_logprobs[1:], *one.outputs[0].logprobs] for one in results]
    values = [
        [[step[token].logprob for token in range(VOCABULARY)] for step in one] for one in steps
    ]
    return np.array(texts), np.array(values, np.float32)


def serve_apart(folder, environment, **options):
    """In a process of its own. Also returns its log."""
    result = folder.parent / "result.npz"
    command = [sys.executable, __file__, folder, json.dumps(options), result]
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    log = process.stdout + process.stderr
    assert not process.returncode, log[-8000:]
    return *np.load(result).values(), log


if __name__ == "__main__":
    folder, options, result = sys.argv[1:]
    np.savez(result, *serve(folder, **json.loads(options)))
