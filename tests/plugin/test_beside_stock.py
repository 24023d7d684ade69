"""On a GPU, the plug-in and vLLM's own kernels serve the same checkpoint alike."""

import numpy as np
import pytest
from serving_support import output_of, start_python
from vllm_support import serve, serve_apart

from mirgen.backends.cuda.driver import gpu

pytest.importorskip("vllm")

import torch
from model_support import assert_agree, errors_of, write_models

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "quantizer"),
    [
        ("qwen2_moe", "modelopt-nvfp4-tied"),
        ("gpt_oss", "gpt-oss"),
        ("qwen2_moe", "fp8-block"),
        ("mixtral", "compressed-fp8"),
        ("qwen3_moe", "awq"),
        ("mixtral", "gptq"),
    ],
)
def test_it_is_as_near_to_transformers_as_vllms_own(tmp_path, family, quantizer):
    quantized, plain = write_models(tmp_path, family, quantizer)
    with torch.compiler.set_stance("force_eager"):
        texts, ours = serve(quantized)
        errors = assert_agree(ours, plain, quantizer, texts)
        stock_texts, theirs = serve(quantized, quantization=None)
    stock_errors = errors_of(theirs, plain, quantizer, stock_texts)
    assert np.median(errors) < 1.5 * np.median(stock_errors)
    # Both had the same prompts.
    between = np.sqrt(((ours - theirs)[:, :8] ** 2).mean(-1))
    print(f"between them: median {np.median(between):.4f}")
    assert np.median(between) < 3 * np.median(errors)


def test_graphed_and_again_from_the_compile_cache_with_no_compiling(tmp_path):
    quantized, plain = write_models(tmp_path, "qwen3_moe", "modelopt-nvfp4")
    caches = {"VLLM_CACHE_ROOT": str(tmp_path / "vllm"), "MIRGEN_CACHE_DIR": str(tmp_path / "own")}
    warm = ["-m", "mirgen", "warm", "--vllm", "--model", quantized, "--arch", gpu(0).target]
    output_of(start_python(*warm, **caches))
    options = {"enforce_eager": False, "compilation_config": {"cudagraph_capture_sizes": [4]}}
    for is_restart in (False, True):
        texts, ours, log = serve_apart(quantized, caches | {"MIRGEN_NO_COMPILE": "1"}, **options)
        assert_agree(ours, plain, "modelopt-nvfp4", texts)
        assert ("Directly load" in log) == is_restart
        assert "Graph capturing finished" in log
