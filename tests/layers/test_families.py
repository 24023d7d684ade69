"""Every MoE family in transformers matches its own modules, or is refused. None is wrong."""

import copy
import json
import re
import warnings

import pytest

import mirgen as mg
from mirgen import ops
from mirgen.layers import Checkpoint
from mirgen.layers.checkpoints.config_keys import SETTINGS

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import family_support as families  # noqa: E402
from family_support import EXPERTS, TOP_K, assert_near, output_of, tiny_config, tiny_model  # noqa: E402
from transformers_support import share_routing  # noqa: E402

from mirgen.layers.transformers import convert  # noqa: E402

each_package = pytest.mark.parametrize("package", families.moe_packages())

# These must match, as their configs' defaults describe them.
WELL_KNOWN = {
    "afmoe", "cohere2_moe", "deepseek_v2", "deepseek_v3", "deepseek_v32", "dots1", "ernie4_5_moe",
    "exaone_moe", "glm4_moe", "glm_moe_dsa", "gpt_oss", "hunyuan_v1_moe", "jamba", "kimi_linear",
    "laguna", "lfm2_moe", "mimo_v2_flash", "minimax", "minimax_m2", "minimax_m3_vl_text",
    "mistral4", "mixtral", "nemotron_h", "olmoe", "qwen2_moe", "qwen3_5_moe_text", "qwen3_moe",
    "qwen3_next", "qwen3_vl_moe_text",
}  # fmt: skip
WELL_KNOWN_EXPERTS = WELL_KNOWN | {
    "aria_text", "bailing_hybrid", "deepseek_v4", "gemma4_text", "granitemoe", "llama4_text",
    "phimoe", "step3p5",
}  # fmt: skip
# Values that are no family's defaults, for the fields that match.
UNUSUAL = {
    r"\w*rout\w*_scal(e|ing_factor)": 1.75,
    r"n_group": 4,
    r"topk_group": 2,
    r"swiglu_limit": 3.0,
    r"swiglu_alpha": 1.25,
    r"hidden_act": "gelu_pytorch_tanh",
    r"expert_selection_fn": "sigmoid",
    r"zero_expert_num": 0,
}
# Settings that few models have, each tried on its own where a config has that field.
AWKWARD = {
    "topk_method": {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2},
    "swiglu_limits": {"swiglu_limits": [3.0, 3.0]},
    "expert_swiglu_limit_list": {"expert_swiglu_limit_list": [3.0, 3.0]},
    "moe_router_logit_softcapping": {"moe_router_logit_softcapping": 1.0},
    "moe_latent_size": {"moe_latent_size": 32},
}


def other_settings(config_class):
    defaults = families.fields(config_class)
    unusual = {
        name: value
        for name in defaults
        for pattern, value in UNUSUAL.items()
        if re.fullmatch(pattern, name)
    }
    if "norm_topk_prob" in defaults:
        unusual["norm_topk_prob"] = not defaults["norm_topk_prob"]
    return [unusual] * bool(unusual) + [one for key, one in AWKWARD.items() if key in defaults]


def last_experts(model):
    """The layer's number, and the name of the module that holds the router and the experts."""
    if model.config.model_type in ("doge", "jetmoe"):
        return 1, None
    names = [name for name, _ in model.named_modules() if "vision_moe" not in name]
    *_, name = (name.removesuffix(".experts") for name in names if name.endswith(".experts"))
    return int(re.findall(r"\b\d+\b", name)[0]), name


def large_inputs(width):
    """Their products pass every family's limit."""
    torch.manual_seed(0)
    ids = torch.rand(24, EXPERTS).argsort()[:, :TOP_K].contiguous()
    return (torch.randn(24, width) * 8).bfloat16(), ids, torch.rand(ids.shape).bfloat16()


def in_f32(experts, x, ids, routing):
    experts, x, routing = copy.deepcopy(experts).float(), x.float(), routing.float()
    if type(experts).__name__ != "Llama4TextExperts":
        return experts(x, ids, routing)
    # As its block calls it: every expert gets every token, times its weight.
    weighted = x * by_expert(ids, routing).T[:, :, None]
    return experts(weighted.flatten(end_dim=1)).view(weighted.shape).sum(0)


def experts_match(checkpoint, model):
    number, name = last_experts(model)
    try:
        layer = checkpoint.moe(number)
    except mg.MirgenError:
        return False
    config, block = checkpoint.config, model.get_submodule(name)
    sizes = config.experts, config.expert_intermediate_size, config.expert_hidden_size
    assert layer.up.shape == sizes
    for key, down in block.named_parameters():
        if re.search("shared.*down_proj", key):
            assert config.shared_intermediate_size == down.numel() // config.hidden_size
    x, ids, routing = large_inputs(config.expert_hidden_size)
    arrays = x.float().numpy().astype(layer.up.dtype), ids.numpy(), routing.float().numpy()
    ours = torch.from_numpy(layer(*arrays, out_dtype=mg.f32))
    assert_near(ours, in_f32(block.experts, x, ids, routing), 1e-2)
    return True


def last_calls(model, **modules):
    """The arguments and the result of each module that runs when the model does."""
    calls = {}
    for name, module in modules.items():
        module.register_forward_hook(lambda _, *call, name=name: calls.update({name: call}))
    output_of(model)
    return calls


def routing_in(model, block):
    """The router's logits, and the ids and weights with which the block sums its experts."""
    router = block.gate if hasattr(block, "gate") else block.router
    (linear,) = (one for one in router.modules() if hasattr(one, "weight") and one.weight.ndim == 2)
    calls = last_calls(model, block=block, router=router, linear=linear, experts=block.experts)
    x = calls.get("linear", calls["router"])[0][0].flatten(end_dim=-2)
    logits = torch.nn.functional.linear(x, linear.weight, getattr(linear, "bias", None))
    arguments, routed = calls["experts"]
    if len(arguments) == 1:
        # Llama 4's experts take no ids. Its router gives a weight for each of them.
        weights, ids = calls["router"][1][0].topk(TOP_K)
        return logits, ids, weights
    # In transformers 5.17, Aria's experts take the logits.
    ids, weights = arguments[1:] if arguments[2:] else block.experts.route_tokens_to_experts(logits)
    # Some families apply their factor after the experts. Silencing those shows it.
    whole = calls["block"][1]
    block.experts.register_forward_hook(lambda _, __, output: output * 0)
    rest = last_calls(model, block=block)["block"][1]
    share = (whole[0] - rest[0] if isinstance(whole, tuple) else whole - rest).flatten()
    if share.numel() == routed.numel():
        factor = share @ routed.flatten() / routed.square().sum()
        if (share - factor * routed.flatten()).norm() < 1e-3 * share.norm():
            weights = weights * factor
    return logits, ids, weights


def stated(config, *names):
    """Those options of `ops.route`, or None if one is refused."""
    try:
        return {name: getattr(config, f"router_{name}") for name in names}
    except mg.MirgenError:
        return None


def by_expert(ids, weights):
    ids, weights = (one.flatten(end_dim=-2) for one in (ids, weights))
    return torch.zeros(len(ids), EXPERTS).scatter(1, ids.long(), weights)


def router_matches(config, model):
    """Whether both its choices and its weights do. It may state only the choices."""
    choosing = stated(config, "score", "groups", "top_groups")
    weighing = stated(config, "renormalize", "factor")
    # ops.route refuses any other score by name.
    if not choosing or choosing["score"] not in ("softmax", "sigmoid"):
        return False
    block = model.float().get_submodule(last_experts(model)[1])
    logits, ids, weights = routing_in(model, block)
    tensors = block.state_dict().items()
    biases = [one.flatten() for key, one in tensors if re.search("(correction|expert)_bias", key)]
    assert bool(biases) == config.arithmetic.family.selection_bias
    options = choosing | (weighing or {}) | {"bias": next(iter(biases), None)}
    ours = by_expert(*ops.route(logits, config.top_k, **options))
    theirs = by_expert(ids, weights)
    assert torch.equal(ours != 0, theirs != 0)
    if weighing:
        torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=0)
    return bool(weighing)


def assert_defaults_are_known(folder, config_class, config):
    """A config that leaves out what is the default anyway is read the same."""
    file, defaults = folder / "config.json", families.fields(config_class)
    saved, keys = json.loads(file.read_text()), " ".join(SETTINGS.values()).split()
    canonical = {stored: name for name, stored in config_class.attribute_map.items()}
    usual = [key for key in keys if key in defaults or canonical.get(key) in defaults]
    file.write_text(json.dumps({key: one for key, one in saved.items() if key not in usual}))
    assert Checkpoint(folder, "cpu").config == config


def outcome(model, folder):
    """Whether the experts and the router match. One that neither does nor is refused fails."""
    model.save_pretrained(folder)
    checkpoint = Checkpoint(folder, "cpu")
    return experts_match(checkpoint, model), router_matches(checkpoint.config, model)


@pytest.mark.slow
@each_package
def test_a_checkpoint_matches_or_is_refused(package, tmp_path):
    for config_class in families.moe_config_classes(package):
        name, folder = config_class.model_type, tmp_path / config_class.model_type
        experts, router = outcome(tiny_model(tiny_config(config_class)), folder)
        assert experts or name not in WELL_KNOWN_EXPERTS
        assert router or name not in WELL_KNOWN
        if experts or router:
            assert_defaults_are_known(folder, config_class, Checkpoint(folder, "cpu").config)
        for number, settings in enumerate(other_settings(config_class)):
            print(name, settings)
            model = tiny_model(tiny_config(config_class, **settings))
            is_matched, _ = outcome(model, folder / str(number))
            if any("limit" in key for key in settings.keys() & AWKWARD):
                assert is_matched
                assert converts(tiny_model(tiny_config(config_class, **settings)))


@pytest.mark.parametrize(
    ("model_type", "matches"),
    [
        *((one, True) for one in ("gemma4", "minimax_m3_vl", "qwen3_5_moe", "qwen3_vl_moe")),
        *((one, True) for one in ("llama4", "step3p7")),
        ("ernie4_5_vl_moe", False),
    ],
)
def test_experts_beside_a_vision_tower(model_type, matches, tmp_path):
    """The whole model is saved under other names, or in another layout, than its text part."""
    model = tiny_model(families.tiny_multimodal_config(model_type))
    model.save_pretrained(tmp_path)
    assert experts_match(Checkpoint(tmp_path, "cpu"), model.get_decoder()) == matches


def converts(original):
    """Whether its experts are converted. If not they are reported, or the model is refused."""
    model = copy.deepcopy(original)
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            convert(model)
    except mg.MirgenError:
        assert list(model.state_dict()) == list(original.state_dict())
        assert torch.equal(output_of(model), output_of(original))
        return False
    routed = re.compile(r"\.(experts|mlp\.(in|out)put_linear)\.(?!router|.*bias)")
    left = [name for name, one in model.named_parameters() if routed.search(name) and one.ndim > 1]
    for name in left:
        assert re.sub(r"\b\d+\b", "*", name) in str(said[-1].message)
    for name, module in model.named_modules():
        if hasattr(module, "mirgen_layer"):
            inputs = large_inputs(module.mirgen_layer.up.shape[-1])
            assert_near(module(*inputs), in_f32(original.get_submodule(name), *inputs), 1e-2)
    share_routing(original, model)
    theirs = output_of(original)
    assert_near(output_of(model), theirs)
    return not left


@pytest.mark.slow
@each_package
def test_a_model_converts_or_is_refused(package):
    for config_class in families.moe_config_classes(package):
        is_converted = converts(tiny_model(tiny_config(config_class)))
        assert is_converted or config_class.model_type not in WELL_KNOWN_EXPERTS


def test_the_well_known_families_are_found():
    classes = map(families.moe_config_classes, families.moe_packages())
    assert {one.model_type for each in classes for one in each} >= WELL_KNOWN_EXPERTS
