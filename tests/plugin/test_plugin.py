"""The real vLLM serves each kind of checkpoint on mirgen. `make test-vllm` runs these on a CPU."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import vllm_support
from vllm_support import serve, serve_apart

import mirgen as mg

pytest.importorskip("vllm")

import torch
import vllm
from model_support import assert_agree, edit_config, edit_tensors, write_models
from quantizer_support import nvfp4

from mirgen import ops
from mirgen.api.launcher import Launcher
from mirgen.layers.checkpoints.model_variants import model_variants
from mirgen.layers.checkpoints.vllm_shapes import Ranks
from mirgen.layers.pytorch.loading import _as_tensor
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
    if quantizer == "gptq-scattered" and not vllm.__version__.startswith("0.24"):
        pytest.skip("later releases of vLLM refuse desc_act themselves")
    quantized, plain = write_models(tmp_path, family, quantizer)
    texts, ours = serve(quantized)
    assert_agree(ours, plain, quantizer, texts)
    assert_warm_covers(quantized, Ranks(), operators)


@pytest.mark.parametrize(
    ("family", "quantizer", "deals_experts", "operators"),
    [
        ("qwen2_moe", "modelopt-nvfp4", False, {"linear", "moe"}),
        ("qwen2_moe", "fp8-block", True, {"scaled_linear", "extended_moe"}),
        ("qwen3_moe", "fp8-block", False, {"scaled_linear", "extended_moe"}),
        ("mixtral", "awq", False, {"linear", "moe"}),
        ("gpt_oss", "gpt-oss", False, {"moe"}),
        ("gpt_oss", "gpt-oss", True, {"moe"}),
    ],
    ids=lambda one: "" if isinstance(one, set) else str(one),
)
def test_two_ranks(tmp_path, family, quantizer, deals_experts, operators):
    quantized, plain = write_models(tmp_path, family, quantizer)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": deals_experts}
    texts, ours = serve(quantized, **options)
    assert_agree(ours, plain, quantizer, texts)
    assert_warm_covers(quantized, Ranks(2, deals_experts), operators)


@pytest.mark.slow
def test_compiled_and_again_from_the_compile_cache(tmp_path):
    quantized, plain = write_models(tmp_path, "qwen2_moe", "modelopt-nvfp4")
    environment = {"VLLM_CACHE_ROOT": str(tmp_path / "vllm")}
    runs = [serve_apart(quantized, environment, enforce_eager=False) for _ in range(2)]
    for texts, ours, _ in runs:
        assert_agree(ours, plain, "modelopt-nvfp4", texts)
    assert ["Directly load" in log for *_, log in runs] == [False, True]
    np.testing.assert_array_equal(runs[0][1], runs[1][1])


def test_a_quantized_head_and_the_settings_in_a_file_of_their_own(tmp_path):
    quantized, plain = write_models(tmp_path, "llama", "modelopt-nvfp4")
    head, values = nvfp4(np.random.default_rng(1), 128, 256)
    own = {f"lm_head{key}": tensor_of(one) for key, one in head.items()}
    edit_tensors(quantized, lambda tensors: tensors.update(own))
    edit_tensors(plain, lambda tensors: tensors.update({"lm_head.weight": tensor_of(values)}))
    edit_config(quantized, quantization_config=None)
    stated = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None}
    beside = {"producer": {"name": "modelopt"}, "quantization": stated | {"exclude_modules": []}}
    (quantized / "hf_quant_config.json").write_text(json.dumps(beside))
    texts, ours = serve(quantized)
    assert_agree(ours, plain, "modelopt-nvfp4", texts)
    edit_config(quantized, tie_word_embeddings=True)
    with pytest.raises(mg.MirgenError, match="cannot tie a quantized lm_head"):
        serve(quantized)


def test_mixed_formats_that_only_the_file_beside_the_config_lists(tmp_path):
    quantized, plain = write_models(tmp_path, "qwen3_moe", "modelopt-mixed")
    stated = json.loads((quantized / "config.json").read_text())["quantization_config"]
    (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    del stated["quantized_layers"]
    edit_config(quantized, quantization_config=stated)
    texts, ours = serve(quantized)
    assert_agree(ours, plain, "modelopt-mixed", texts)


def tensor_of(array):
    return _as_tensor(np.asarray(array), "cpu")


def test_dummy_weights_need_only_the_config(tmp_path):
    quantized, _ = write_models(tmp_path, "qwen3_moe", "awq")
    (quantized / "model.safetensors").unlink()
    assert np.isfinite(serve(quantized, load_format="dummy")[1]).all()
    assert_warm_covers(quantized, Ranks(), {"linear", "moe"})


def test_a_scale_that_is_missing_is_named(tmp_path):
    quantized, _ = write_models(tmp_path, "qwen3_moe", "modelopt-nvfp4")
    missing = "model.layers.0.mlp.experts.2.up_proj.weight_scale_2"
    edit_tensors(quantized, lambda tensors: tensors.pop(missing))
    with pytest.raises(
        mg.MirgenError, match=r"w13_weight_scale_2 of model\.layers\.0.* is missing"
    ):
        serve(quantized)


def test_what_mirgen_cannot_run_goes_to_vllm_with_one_line(tmp_path, monkeypatch, caplog):
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    def stock_method(self, layer, prefix):
        # vLLM has no FP8 kernel for this CPU.
        if isinstance(layer, LinearBase):
            asked.append(prefix)
            return UnquantizedLinearMethod()
        return None

    quantized, asked = write_models(tmp_path, "llama", "fp8-block")[0], []
    names = [f"model.layers.{layer}.mlp.down_proj" for layer in range(2)]
    extra = {f"{name}.pre_quant_scale": torch.ones(256) for name in names}
    edit_tensors(quantized, lambda tensors: tensors.update(extra))
    monkeypatch.setattr(Fp8Config, "get_quant_method", stock_method)
    serve(quantized, load_format="dummy")
    assert asked == names
    [line] = {one for one in caplog.records if "mirgen leaves" in one.getMessage()}
    assert "pre_quant_scale" in line.getMessage()


def test_the_config_survives_the_trip_to_a_worker(tmp_path):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    quantized, plain = write_models(tmp_path, "llama", "fp8-block")
    vllm_support.import_model_class(quantized)
    options = {"quantization": "mirgen", "skip_tokenizer_init": True}
    config = EngineArgs(str(quantized), **options).create_engine_config().quant_config
    copy = pickle.loads(pickle.dumps(config))
    assert isinstance(copy, Fp8Config)
    assert copy.mirgen_modules.linear("model.layers.0.mlp.down_proj", {}).method == "fp8"
    with pytest.raises(mg.MirgenError, match="is not quantized"):
        EngineArgs(str(plain), **options).create_engine_config()


def test_unless_it_is_asked_for_mirgen_is_not_even_imported(tmp_path):
    quantized, _ = write_models(tmp_path, "llama", "fp8-block")
    script = """
import sys, vllm_support
from vllm.engine.arg_utils import EngineArgs
vllm_support.import_model_class(sys.argv[1])
config = EngineArgs(sys.argv[1], skip_tokenizer_init=True).create_engine_config()
assert config.model_config.quantization == "fp8"
assert {"mirgen", "mirgen_vllm"} & set(sys.modules) == {"mirgen_vllm"}
"""
    support = Path(vllm_support.__file__).parent
    subprocess.run([sys.executable, "-c", script, quantized], cwd=support, check=True)
