"""The real vLLM serves each kind of checkpoint on mirgen. `make test-vllm` runs these on a CPU."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import vllm_support
from vllm_support import serve

import mirgen as mg

pytest.importorskip("vllm")

import torch
from model_support import assert_agree, write_models

from mirgen import ops
from mirgen.api.launcher import Launcher
from mirgen.layers.checkpoints.model_variants import model_variants
from mirgen.layers.checkpoints.vllm_shapes import Ranks
from mirgen.packages.records import read_record

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="they need the CPU platform")


@pytest.fixture(autouse=True)
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("MIRGEN_RECORD", str(tmp_path / "run.jsonl"))
    for one in vars(ops).values():
        if isinstance(one, Launcher):
            one._calls.clear()
    # vLLM compiles parts of even an eager model, which takes minutes on a CPU.
    with torch.compiler.set_stance("force_eager"):
        yield


def serve_apart(folder, environment, **options):
    """In a process of its own. Also returns its log."""
    result = folder.parent / "result.npz"
    command = [sys.executable, vllm_support.__file__, folder, json.dumps(options), result]
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    log = process.stdout + process.stderr
    assert not process.returncode, log[-8000:]
    return *np.load(result).values(), log


def assert_warm_covers(folder, ranks, operators):
    used, problems = read_record(folder.parent / "run.jsonl")
    assert not problems
    assert {one.declaration.name for one in used} >= operators
    for path in (folder, folder / "config.json"):
        listed = {one.label for one in model_variants(path, ranks=ranks)}
        assert not {one.label for one in used} - listed


@pytest.mark.parametrize(
    ("family", "quantizer", "operators"),
    [
        ("qwen2_moe", "modelopt-nvfp4", {"linear", "moe"}),
        ("qwen3_moe", "compressed-nvfp4", {"linear", "moe"}),
        ("gpt_oss", "gpt-oss", {"moe"}),
        ("qwen2_moe", "fp8-block", {"scaled_linear", "extended_moe"}),
        ("qwen3_moe", "fp8-ue8m0", {"scaled_linear", "extended_moe"}),
        ("qwen3_moe", "modelopt-fp8", {"scaled_linear", "extended_moe"}),
        ("qwen3_moe", "modelopt-mixed", {"scaled_linear", "moe"}),
        ("mixtral", "compressed-fp8", {"scaled_linear", "extended_moe"}),
        ("qwen3_moe", "compressed-w8a8", {"scaled_linear", "extended_moe"}),
        ("qwen3_moe", "compressed-w4a16", {"linear", "moe"}),
        ("qwen3_moe", "compressed-zeros", {"linear", "moe"}),
        ("qwen2_moe", "awq", {"linear", "moe"}),
        ("mixtral", "gptq", {"linear", "moe"}),
        ("qwen3_moe", "gptq-8-by-row", {"linear", "moe"}),
        ("llama", "gptq-scattered", {"scaled_linear"}),
    ],
    ids=lambda one: one if isinstance(one, str) else "",
)
def test_one_rank(tmp_path, family, quantizer, operators):
    quantized, plain = write_models(tmp_path, family, quantizer)
    texts, ours = serve(quantized)
    assert_agree(ours, plain, quantizer, texts)
    assert_warm_covers(quantized, Ranks(), operators)


@pytest.mark.parametrize(
    ("family", "quantizer", "deals_experts"),
    [
        ("qwen2_moe", "modelopt-nvfp4", False),
        ("qwen2_moe", "fp8-block", True),
        ("qwen3_moe", "fp8-block", False),
        ("mixtral", "awq", False),
        ("gpt_oss", "gpt-oss", False),
        ("gpt_oss", "gpt-oss", True),
    ],
)
def test_two_ranks(tmp_path, family, quantizer, deals_experts):
    quantized, plain = write_models(tmp_path, family, quantizer)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": deals_experts}
    texts, ours, log = serve_apart(quantized, {"TORCH_COMPILE_DISABLE": "1"}, **options)
    assert_agree(ours, plain, quantizer, texts)
    assert_warm_covers(quantized, Ranks(2, deals_experts), set())
    assert "mirgen runs the expert layers" in log
    assert "mirgen leaves" not in log


def test_compiled_and_again_from_the_compile_cache(tmp_path):
    quantized, plain = write_models(tmp_path, "qwen2_moe", "modelopt-nvfp4")
    environment = {"VLLM_CACHE_ROOT": str(tmp_path / "vllm")}
    runs = [serve_apart(quantized, environment, enforce_eager=False) for _ in range(2)]
    for texts, ours, _ in runs:
        assert_agree(ours, plain, "modelopt-nvfp4", texts)
    assert ["Directly load" in log for *_, log in runs] == [False, True]
    np.testing.assert_array_equal(runs[0][1], runs[1][1])
