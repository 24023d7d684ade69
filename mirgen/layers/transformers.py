"""Puts mirgen's layers into a transformers model. Importing this imports PyTorch."""

from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

import mirgen as mg
from mirgen import ops
from mirgen.layers.activations import GeGLU, SwiGLU
from mirgen.layers.linear import Linear
from mirgen.layers.moe import MoE
from mirgen.layers.stored_experts import gate_and_up

try:
    import torch
    from transformers.integrations.moe import ExpertsInterface
except ImportError as error:
    raise mg.MirgenError(f"{error}: install mirgen[transformers]") from None

__all__ = ["convert"]

ModelT = TypeVar("ModelT")

# The output head and the routers, which quantizers leave alone: a rounding there changes a choice.
_SENSITIVE = ("lm_head", "gate", "router", "shared_expert_gate")


def convert(
    model: ModelT, format: mg.Format | None = None, *, skip: Collection[str] = _SENSITIVE
) -> ModelT:
    """Runs a bf16 or f16 model's linear and expert layers on mirgen, in place, and returns it.

    `format` quantizes each weight whose rows are whole blocks. `skip` names modules to leave,
    with all that they hold. The old weights are freed, so move the model to its device first.
    """
    root: Any = model
    if not isinstance(root, torch.nn.Module):
        raise mg.MirgenError(f"convert takes a transformers model, not {type(model).__name__}")
    if format not in (None, mg.nvfp4, mg.mxfp4, mg.mxfp8):
        raise mg.MirgenError(f"convert: format must be mg.nvfp4, mxfp4 or mxfp8, not {format!r}")
    names = _chosen_modules(root, [skip] if isinstance(skip, str) else skip)
    root.requires_grad_(False)
    root.register_state_dict_pre_hook(_refuse_saving)
    has_experts = False
    # By name, so that nothing keeps one module's old weights alive while the next is converted.
    for name in names:
        module = root.get_submodule(name)
        if _is_experts(module):
            _convert_experts(module, format)
            has_experts = True
        else:
            root.set_submodule(name, _Linear(module, format))
    if has_experts:
        ExpertsInterface.register("mirgen", _run_experts)
        root.set_experts_implementation("mirgen")
    return model


class _Linear(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, original: Any, format: mg.Format | None) -> None:
        super().__init__()
        self.in_features, self.out_features = original.in_features, original.out_features
        self.layer = Linear(_quantized(original.weight, format), original.bias)

    def forward(self, x: Any) -> Any:
        return self.layer(x.contiguous())


def _convert_experts(module: Any, format: mg.Format | None) -> None:
    both, down, interleaved = module.gate_up_proj, module.down_proj, not module.is_concatenated
    if module.is_transposed:
        both, down = both.mT, down.mT
    gate, up, down = (_quantized(one, format) for one in (*gate_and_up(both, interleaved), down))
    gate_bias = up_bias = down_bias = None
    if module.has_bias:
        gate_bias, up_bias = gate_and_up(module.gate_up_proj_bias, interleaved)
        down_bias = module.down_proj_bias
    activation = _activation(module)
    assert activation is not None
    module.mirgen_layer = MoE(gate, up, down, gate_bias, up_bias, down_bias, activation)
    del module.gate_up_proj, module.down_proj


def _run_experts(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    arguments = hidden_states, top_k_index, top_k_weights
    if not hasattr(module, "mirgen_layer"):
        # It was skipped, or belongs to another model that shares the config.
        return type(module).forward.__wrapped__(module, *arguments)
    return module.mirgen_layer(*(one.contiguous() for one in arguments))


def _quantized(weight: Any, format: mg.Format | None) -> Any:
    if format is None or not format.fits(weight.shape[-1]):
        return weight.detach()
    global_scale = "amax" if format.global_scale else None
    return ops.quantize(weight.contiguous(), format, global_scale, bank=weight.ndim == 3)


def _chosen_modules(root: Any, skip: Collection[str]) -> list[str]:
    """Every refusal comes from here, before the model is changed."""
    names = []
    for name, module in root.named_modules():
        skipped = any(f".{part}." in f".{name}." for part in skip)
        # A subclass of Linear may compute something else.
        if skipped or not (type(module) is torch.nn.Linear or _is_experts(module)):
            continue
        if problem := _problem(module):
            raise mg.MirgenError(f"convert: {name} {problem}")
        names.append(name)
    if not names:
        raise mg.MirgenError("convert: the model has no linear or expert layers left to convert")
    return names


def _problem(module: Any) -> str | None:
    weight = module.down_proj if _is_experts(module) else module.weight
    if weight.dtype not in (torch.bfloat16, torch.float16):
        return f"is {weight.dtype}; load the model with dtype=torch.bfloat16 or torch.float16"
    if weight.device.type not in ("cpu", "cuda"):
        return f"is on {weight.device}, but must be on the CPU or a CUDA device"
    if _is_experts(module) and _activation(module) is None:
        return "has an activation or a norm that mirgen lacks; name it in skip="
    return None


def _is_experts(module: Any) -> bool:
    """Whether it goes through `ExpertsInterface`, and still has its weights."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def _activation(module: Any) -> SwiGLU | GeGLU | None:
    if module.config.model_type == "gpt_oss":
        return SwiGLU(module.alpha, module.limit, 1)
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        return None
    # Families name their activations in many ways, so this looks at what the module computes.
    samples = torch.linspace(-40, 40, 81, dtype=torch.float32)
    gate, up = torch.meshgrid(samples, samples, indexing="ij")
    theirs = module._apply_gate(torch.cat([gate, up], dim=-1))
    functional = torch.nn.functional
    if torch.allclose(theirs, functional.silu(gate) * up, atol=1e-4):
        return SwiGLU()
    if torch.allclose(theirs, functional.gelu(gate, approximate="tanh") * up, atol=1e-4):
        return GeGLU()
    return None


def _refuse_saving(*_: Any) -> NoReturn:
    raise mg.MirgenError("a converted model has no state_dict, since its weights are packed")
