import copy

import pytest

import mirgen as mg
from mirgen import ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from mirgen.layers.transformers import convert  # noqa: E402

# All four attention matrices are 64 by 64, so they share their kernels.
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_hidden_layers": 2,
    "num_experts_per_tok": 2,
    "vocab_size": 50,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96, "norm_topk_prob": True},
    "gpt_oss": {"num_local_experts": 4},
}
TEXT = torch.arange(14).reshape(2, 7) * 3


def random_model(family, dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    # Large enough for the layers and their biases to decide the logits.
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data.normal_(std=1 / 8)
    return model.eval()


def round_weights(model, format):
    """Gives the model the values that `format` can hold."""
    for name, parameter in model.model.layers.named_parameters():
        if not name.endswith(("_proj", "_proj.weight")):
            continue
        bank, gpt_oss = parameter.ndim == 3, model.config.model_type == "gpt_oss"
        rows = parameter.data.mT if bank and gpt_oss else parameter.data
        # Gate and up each have their own global scale.
        for part in rows.chunk(2, dim=1) if "gate_up" in name else [rows]:
            scale = "amax" if format is mg.nvfp4 else None
            quantized = ops.quantize(part.cpu().contiguous(), format, scale, bank=bank)
            part.copy_(ops.dequantize(quantized))


def share_routing(leader, follower):
    """A near tie in a router could otherwise pick another expert, which no tolerance covers."""
    routings = []
    for first, second in zip(leader.model.layers, follower.model.layers, strict=True):
        first.mlp.experts.register_forward_pre_hook(lambda _, args: routings.append(args[1:]))
        second.mlp.experts.register_forward_pre_hook(lambda _, args: (args[0], *routings.pop(0)))


@pytest.mark.backends("torch_cpu", "torch")
@pytest.mark.parametrize(
    ("family", "format"),
    [("qwen3_moe", None), ("qwen3_moe", mg.nvfp4), ("gpt_oss", None), ("gpt_oss", mg.mxfp4)],
    ids=str,
)
def test_a_model_matches_its_eager_logits(backend, family, format):
    eager = random_model(family).to(backend.device)
    converted = convert(copy.deepcopy(eager), format)
    assert not [name for name, _ in converted.named_parameters() if name.endswith("_proj")]
    assert not [name for name, _ in converted.named_parameters() if "_proj." in name]
    if format:
        round_weights(eager, format)
    share_routing(eager, converted)
    with torch.no_grad():
        theirs, ours = (one(TEXT.to(backend.device)).logits.float() for one in (eager, converted))
    assert (ours - theirs).norm() < 2e-2 * theirs.norm()


def test_generating_with_skipped_experts():
    model = convert(random_model("qwen3_moe"), mg.mxfp8, skip=["layers.0", "lm_head"])
    first, second = model.model.layers
    assert type(first.self_attn.q_proj) is type(model.lm_head) is torch.nn.Linear
    assert second.mlp.experts.mirgen_layer.gate.format is mg.mxfp8
    assert model.generate(TEXT, max_new_tokens=3, do_sample=False).shape == (2, 10)


def test_rows_that_are_not_whole_blocks_stay_plain():
    model = convert(random_model("qwen3_moe", moe_intermediate_size=48), mg.mxfp4)
    layer = model.model.layers[0].mlp.experts.mirgen_layer
    assert (layer.gate.format, layer.down.dtype) == (mg.mxfp4, torch.bfloat16)
    assert model(TEXT).logits.isfinite().all()


@pytest.mark.parametrize(
    ("settings", "format", "message"),
    [
        ({"dtype": torch.float32}, None, "q_proj is torch.float32"),
        ({"hidden_act": "gelu"}, None, "layers.0.mlp.experts has an activation"),
        ({}, "nvfp4", "format must be"),
    ],
)
def test_a_refused_model_is_left_as_it_was(settings, format, message):
    model = random_model("qwen3_moe", **settings)
    names = list(model.state_dict())
    with pytest.raises(mg.MirgenError, match=message):
        convert(model, format)
    assert list(model.state_dict()) == names


def test_a_converted_model_is_not_saved_without_its_weights(tmp_path):
    with pytest.raises(mg.MirgenError, match="has no state_dict"):
        convert(random_model("gpt_oss")).save_pretrained(tmp_path)
