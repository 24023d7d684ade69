"""The experts of a transformers model on mirgen. Importing this imports PyTorch."""

import copy
from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface

import mirgen as mg
from mirgen.layers.activations import GeGLU, SquaredReLU, SwiGLU
from mirgen.layers.checkpoints.arithmetic import KnownActivation, read_arithmetic
from mirgen.layers.checkpoints.config_keys import keys_of
from mirgen.layers.checkpoints.families import Refusal
from mirgen.layers.checkpoints.stored_experts import gate_and_up
from mirgen.layers.moe import MoE
from mirgen.layers.pytorch.linear import quantized

_IMPLEMENTATION = "mirgen"
_UNDERSTOOD_FLAGS = ("has_gate", "has_bias")


def is_experts(module: Any) -> bool:
    """Whether it goes through `ExpertsInterface`, and still has its weights."""
    return hasattr(module, "is_concatenated") and hasattr(module, "down_proj")


def experts_problem(module: Any) -> str | None:
    """What the module computes that `MoE` does not."""
    weights = _weight_names(module)
    understood = [*weights, *(f"{name}_bias" for name in weights if module.has_bias)]
    tensors = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    flags = [name for name, value in vars(module).items() if name.startswith("has_") and value]
    if unknown := [
        one for one in (*tensors, *flags) if one not in (*understood, *_UNDERSTOOD_FLAGS)
    ]:
        return f"has {unknown[0]}, which mirgen does not apply"
    return None if _activation(module) else "has an activation that mirgen lacks"


def convert_experts(module: Any, format: mg.Format | None) -> None:
    """The module is changed only once its layer is known to run."""
    layer = _layer(module, format)
    stated = (getattr(module.config, key, None) for key in keys_of("top_k"))
    layer.workspace_bytes(1, next((one for one in stated if isinstance(one, int)), 1))
    # With a config of its own, no later change to the model's can bring back code that needs the
    # weights, and experts that are skipped keep their implementation.
    config = copy.deepcopy(module.config)
    config._experts_implementation = _IMPLEMENTATION
    module.mirgen_layer, module.config = layer, config
    for name in _weight_names(module):
        delattr(module, name)


def _run(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    arguments = hidden_states, top_k_index, top_k_weights
    if not hasattr(module, "mirgen_layer"):
        # The whole model was set to this implementation, and these experts were not converted.
        return type(module).forward.__wrapped__(module, *arguments)
    return module.mirgen_layer(*(one.contiguous() for one in arguments))


ExpertsInterface.register(_IMPLEMENTATION, _run)


def _weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _layer(module: Any, format: mg.Format | None) -> MoE:
    names, interleaved = _weight_names(module), not module.is_concatenated
    first, down = (getattr(module, name) for name in names)
    if module.is_transposed:
        first, down = first.mT, down.mT
    first_bias, down_bias = (getattr(module, f"{name}_bias", None) for name in names)
    gate_bias, up_bias = None, first_bias
    if module.has_gate:
        gate, up = (quantized(one, format) for one in gate_and_up(first, interleaved))
        if first_bias is not None:
            gate_bias, up_bias = gate_and_up(first_bias, interleaved)
    else:
        gate = up = mg.pack(quantized(first, format))
    activation = _activation(module)
    assert activation is not None
    return MoE(gate, up, quantized(down, format), gate_bias, up_bias, down_bias, activation)


def _activation(module: Any) -> KnownActivation | None:
    """The config only suggests one. What the module computes decides."""
    # Fine steps where the functions bend, and magnitudes beyond any limit.
    magnitudes = torch.cat([torch.arange(0.25, 8, 0.25), 2.0 ** torch.arange(3, 17)]).float()
    samples = torch.cat([-magnitudes, magnitudes]).to(module.down_proj.device)
    gate, up = torch.meshgrid(samples, samples, indexing="ij")
    candidates: list[KnownActivation | Refusal]
    if module.has_gate:
        both = torch.stack([gate, up], dim=-2 if module.is_concatenated else -1).flatten(-2)
        theirs = module._apply_gate(both)
        stated = read_arithmetic(module.config.to_dict()).activation
        candidates = [SwiGLU(), GeGLU(), SwiGLU(1.702, 7, 1), stated]
    else:
        theirs, candidates = module.act_fn(up), [SquaredReLU()]
    for one in candidates:
        # Each error is held against the size of up, which multiplies it.
        if not isinstance(one, Refusal):
            ours, scale = _evaluate(one, gate, up), 1 + up.abs()
            if torch.allclose(theirs / scale, ours / scale, atol=1e-5):
                return one
    return None


def _evaluate(activation: KnownActivation, gate: Any, up: Any) -> Any:
    if isinstance(activation, SquaredReLU):
        return up.relu() ** 2
    if isinstance(activation, GeGLU):
        return torch.nn.functional.gelu(gate, approximate="tanh") * up
    if limit := activation.limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_shift)
