"""What the plug-in makes of a checkpoint's headers, which it can tell without vLLM."""

from types import SimpleNamespace

import pytest
from quantizer_support import QUANTIZERS

import mirgen as mg
from mirgen.layers.vllm.modules import Modules, UnsupportedError

QKV = "model.layers.0.self_attn.qkv_proj"
LLAMA_4 = {"model_type": "llama4", "text_config": {"model_type": "llama4_text", "head_dim": 128}}


@pytest.mark.parametrize("quantizer", ["awq", "gptq", "compressed-zeros"])
def test_llama_4_is_refused_where_vllm_would_reorder_only_some_tensors(quantizer):
    with pytest.raises(mg.MirgenError, match="reorders the rows of q and k") as caught:
        Modules(LLAMA_4, QUANTIZERS[quantizer][0], {}).linear(QKV, {})
    assert not isinstance(caught.value, UnsupportedError)


@pytest.mark.parametrize("quantizer", ["modelopt-nvfp4", "fp8-block", "compressed-w4a16"])
def test_llama_4_is_taken_where_every_tensor_follows(quantizer):
    assert Modules(LLAMA_4, QUANTIZERS[quantizer][0], {}).linear(QKV, {})


def test_a_tensor_that_vllm_renames_has_only_its_new_name():
    headers = {"up.weight": {"dtype": "F8_E4M3", "shape": [8, 8]}}
    headers["up.weight_scale_inv"] = {"dtype": "F32", "shape": []}
    modules = Modules({}, {"quant_method": "fp8"}, headers)
    modules.rename(
        SimpleNamespace(apply_list=lambda names: [one.removesuffix("_inv") for one in names])
    )
    assert modules.linear("up", {}).tensors["scales"] == (".weight_scale", "F32")


def test_a_share_that_cuts_a_block_goes_back_to_vllm():
    stored = Modules({}, QUANTIZERS["fp8-block"][0], {}).linear(QKV, {})
    stored.check_split([128, 256], 384)
    for rows, columns in [([128, 192], None), ([128], 192)]:
        with pytest.raises(UnsupportedError, match="cuts the blocks"):
            stored.check_split(rows, columns)
