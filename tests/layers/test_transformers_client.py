import copy
import warnings

import pytest

import mirgen as mg
from mirgen import ops

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from family_support import assert_near, output_of, tiny_config, tiny_model  # noqa: E402
from transformers_support import TEXT, random_model, share_routing  # noqa: E402

from mirgen.layers.pytorch import experts as torch_experts  # noqa: E402
from mirgen.layers.pytorch.linear import TorchLinear, is_linear, matrix_of  # noqa: E402
from mirgen.layers.transformers import convert  # noqa: E402

INT4_BY_32 = mg.Format("int4_by_32", mg.u4, 32, mg.bf16, zero="integer")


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
    model = convert(random_model("qwen3_moe"), mg.mxfp8, skip=["layers.0", "lm_head", "gate"])
    first, second = model.model.layers
    assert type(first.self_attn.q_proj) is type(model.lm_head) is torch.nn.Linear
    assert second.mlp.experts.mirgen_layer.gate.format is mg.mxfp8
    assert model.generate(TEXT, max_new_tokens=3, do_sample=False).shape == (2, 10)


def test_rows_that_are_not_whole_blocks_stay_plain():
    with pytest.warns(RuntimeWarning, match="experts.down_proj: .* not whole mxfp4 blocks"):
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


def test_a_model_that_converts_whole_gives_no_warning():
    with warnings.catch_warnings(action="error"):
        convert(random_model("gpt_oss"), mg.nvfp4)


@pytest.mark.filterwarnings("ignore:convert left")
@pytest.mark.parametrize("format", [None, mg.mxfp4], ids=str)
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        # The first two read a weight's type, Mamba multiplies by one, and RWKV rescales some.
        ("deepseek_v32", {"first_k_dense_replace": 2}),
        ("t5", {}),
        ("mamba", {}),
        ("rwkv", {"rescale_every": 1}),
    ],
)
def test_a_model_that_reads_its_weights(family, settings, format):
    eager = tiny_model(tiny_config(transformers.CONFIG_MAPPING[family], **settings))
    for name, module in eager.named_modules():
        if type(module) is torch.nn.Linear and name != "lm_head":
            module.weight.normal_(std=1 / 8)
            if format:
                module.weight.copy_(ops.dequantize(ops.quantize(module.weight, format)))
    assert_near(output_of(convert(copy.deepcopy(eager), format)), output_of(eager))


@pytest.mark.backends("torch_cpu", "torch")
def test_a_quantized_weight_is_decoded_when_it_is_used(backend):
    model = torch.nn.Sequential(torch.nn.Linear(1056, 8, dtype=torch.bfloat16)).requires_grad_(
        False
    )
    decoded = ops.dequantize(ops.quantize(model[0].weight, mg.mxfp4)).to(backend.device)
    (layer,) = convert(model.to(backend.device), mg.mxfp4)
    weight = layer.weight
    assert (weight.dtype, weight.shape, weight.device) == (decoded.dtype, (8, 1056), decoded.device)
    assert torch.equal(weight[:, 5:], decoded[:, 5:])
    layer.weight.data.mul_(4)
    assert torch.equal(layer.weight.float(), decoded.float() * 4)


def test_experts_that_are_left_are_reported_with_their_share():
    model = tiny_model(tiny_config(transformers.DbrxConfig))
    sizes = {name: one.numel() for name, one in model.named_parameters()}
    share = sum(size for name, size in sizes.items() if ".experts." in name) / sum(sizes.values())
    with pytest.warns(RuntimeWarning, match=f"(?s)left {share:.1%} .*experts.*DbrxExpertGLU"):
        convert(model, mg.nvfp4)


@pytest.mark.parametrize("format", [None, mg.fp8_block128, INT4_BY_32], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_conv1d_and_a_subclass_of_linear(family, format):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 96}
    eager = tiny_model(transformers.AutoConfig.for_model(family, **sizes))
    names = [name for name, one in eager.transformer.h.named_modules() if is_linear(one)]
    matrices = [matrix_of(eager.transformer.h.get_submodule(name)) for name in names]
    for matrix in matrices:
        matrix.normal_(std=1 / 8)
    with warnings.catch_warnings(action="error"):
        model = convert(copy.deepcopy(eager), format)
    for matrix in matrices if format else ():
        matrix.copy_(ops.dequantize(ops.quantize(matrix.contiguous(), format)))
    assert len(names) == 4
    for name in names:
        ours, theirs = (one.transformer.h.get_submodule(name) for one in (model, eager))
        assert isinstance(ours, TorchLinear)
        assert_near(ours.weight, theirs.weight)
    assert_near(output_of(model), output_of(eager))


def test_a_subclass_that_computes_something_else_is_left():
    class Capped(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).clamp(max=50)

    model = torch.nn.Sequential(torch.nn.Linear(8, 8), Capped(8, 8)).bfloat16()
    with pytest.warns(RuntimeWarning, match="no layer for Capped"):
        assert type(convert(model)[1]) is Capped


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda linear: linear.float(), "it is torch.float32"),
        (lambda linear: linear.register_forward_hook(lambda *_: None), "it has hooks"),
    ],
)
def test_a_module_that_cannot_be_replaced_is_reported(change, message):
    model = random_model("qwen3_moe")
    change(original := model.model.layers[1].self_attn.o_proj)
    with pytest.warns(RuntimeWarning, match=f"self_attn.o_proj.weight: {message}"):
        assert convert(model).model.layers[1].self_attn.o_proj is original


def test_experts_beyond_a_limit_of_the_kernels_stay_and_run():
    model = random_model("qwen3_moe", num_experts=40, num_experts_per_tok=33)
    with pytest.warns(RuntimeWarning, match="experts.down_proj: .*must be at most 32"):
        assert convert(model)(TEXT).logits.isfinite().all()


def test_a_limit_that_the_config_lacks_is_not_passed_over():
    model = random_model("gpt_oss")
    model.model.layers[1].mlp.experts.limit = 7.5
    with pytest.raises(mg.MirgenError, match=r"layers\.1\.mlp\.experts has an activation"):
        convert(model)
    model = random_model("qwen3_moe")
    capped = torch.nn.Sequential(torch.nn.Hardtanh(-500, 500), torch.nn.SiLU())
    model.model.layers[0].mlp.experts.act_fn = capped
    with pytest.raises(mg.MirgenError, match=r"layers\.0\.mlp\.experts has an activation"):
        convert(model)


def test_an_unknown_tensor_of_the_experts_is_named():
    model = random_model("qwen3_moe")
    model.model.layers[1].mlp.experts.register_buffer("output_scale", torch.ones(4))
    with pytest.raises(mg.MirgenError, match="experts has output_scale"):
        convert(model)


@torch.no_grad()
def test_a_model_runs_after_memory_runs_out_midway(monkeypatch):
    eager, build = random_model("qwen3_moe"), torch_experts.MoE
    model = copy.deepcopy(eager)

    def build_once(*parts, **options):
        monkeypatch.setattr(torch_experts, "MoE", lambda *_, **__: bytes(2**62))
        return build(*parts, **options)

    monkeypatch.setattr(torch_experts, "MoE", build_once)
    with pytest.raises(MemoryError):
        convert(model)
    share_routing(eager, model)
    theirs = eager(TEXT).logits
    assert_near(model(TEXT).logits, theirs)


@torch.no_grad()
def test_a_part_of_a_model_converts_and_stays_converted():
    model = random_model("qwen3_moe")
    convert(model.model.layers[0])
    before = model(TEXT).logits
    model.set_experts_implementation("eager")
    assert torch.equal(model(TEXT).logits, before)


def test_a_module_with_two_names_is_converted_under_both():
    linear = torch.nn.Linear(32, 32, dtype=torch.bfloat16)
    first, second = convert(torch.nn.Sequential(linear, linear), mg.nvfp4)
    assert first is second is not linear
