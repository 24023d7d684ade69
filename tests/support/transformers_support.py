"""Small Qwen3-MoE and gpt-oss models whose layers decide their logits."""

import torch
import transformers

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


def share_routing(leader, follower):
    """A near tie in a router could otherwise pick another expert, which no tolerance covers."""
    routings = []
    for name, module in leader.named_modules():
        if hasattr(module, "is_concatenated"):
            module.register_forward_pre_hook(lambda _, args: routings.append(args[1:]))
            follower.get_submodule(name).register_forward_pre_hook(
                lambda _, args: (args[0], *routings.pop(0))
            )
