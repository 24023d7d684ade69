"""The experts of a transformers model on mirgen. Importing this imports PyTorch."""

import copy
from functools import partial
from typing import Any

import attrs
import torch
from transformers.integrations.moe import ExpertsInterface

import mirgen as mg
from mirgen.layers.activations import GeGLU, LateClampedSwiGLU, SquaredReLU, SwiGLU
from mirgen.layers.checkpoints.arithmetic import KnownActivation, read_arithmetic
from mirgen.layers.checkpoints.config_keys import keys_of
from mirgen.layers.checkpoints.families import Refusal
from mirgen.layers.checkpoints.stored_experts import gate_and_up
from mirgen.layers.moe import MoE
from mirgen.layers.pytorch.linear import quantized

_IMPLEMENTATION = "mirgen"
_UNDERSTOOD_FLAGS = ("has_gate", "has_bias")


@attrs.frozen
class Layout:
    """What `ExpertsInterface` says of a module. The defaults are those of Llama 4, outside it."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = True
    is_concatenated: bool = True

    @classmethod
    def of(cls, module: Any) -> "Layout":
        names = () if _is_llama4(module) else attrs.fields_dict(cls)
        return cls(**{name: getattr(module, name) for name in names})

    @property
    def weight_names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"


def _is_llama4(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_experts(module: Any) -> bool:
    """Whether mirgen can take its place, and it still has its weights."""
    is_known = hasattr(module, "is_concatenated") or _is_llama4(module)
    return is_known and hasattr(module, "down_proj")


def experts_problem(module: Any) -> str | None:
    """What the module computes that `MoE` does not."""
    layout = Layout.of(module)
    weights = layout.weight_names
    understood = [*weights, *(f"{name}_bias" for name in weights if layout.has_bias)]
    tensors = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    flags = [name for name, value in vars(module).items() if name.startswith("has_") and value]
    if unknown := [
        one for one in (*tensors, *flags) if one not in (*understood, *_UNDERSTOOD_FLAGS)
    ]:
        return f"has {unknown[0]}, which mirgen does not apply"
    return None if activation_of(module) else "has an activation that mirgen lacks"


def install_experts(root: Any, name: str, layer: MoE) -> None:
    """The module is changed only once its layer is known to run."""
    module, block = root.get_submodule(name), root.get_submodule(name.rpartition(".")[0])
    if _is_llama4(module):
        layer.workspace_bytes(1, block.top_k)
        block.forward, module.forward = partial(_run_llama4, block), partial(_run, module)
    else:
        stated = (getattr(module.config, key, None) for key in keys_of("top_k"))
        layer.workspace_bytes(1, next((one for one in stated if isinstance(one, int)), 1))
        # With a config of its own, no later change to the model's can bring back code that needs
        # the weights, and experts that are skipped keep their implementation.
        module.config = copy.deepcopy(module.config)
        module.config._experts_implementation = _IMPLEMENTATION
    module.mirgen_layer = layer
    for weight in Layout.of(module).weight_names:
        delattr(module, weight)


def _run(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    arguments = hidden_states, top_k_index, top_k_weights
    if not hasattr(module, "mirgen_layer"):
        # The whole model was set to this implementation, and these experts were not converted.
        return type(module).forward.__wrapped__(module, *arguments)
    return module.mirgen_layer(*(one.contiguous() for one in arguments))


ExpertsInterface.register(_IMPLEMENTATION, _run)


def _run_llama4(block: Any, hidden_states: Any) -> tuple[Any, Any]:
    """Its own code gives every token to every expert, with a weight of 0 for most."""
    x = hidden_states.flatten(end_dim=-2)
    scores, logits = block.router(x)
    weights, ids = scores.topk(block.top_k)
    return block.shared_expert(x) + block.experts(x, ids, weights), logits


def layer_of(module: Any, format: mg.Format | None) -> MoE:
    layout = Layout.of(module)
    names, interleaved = layout.weight_names, not layout.is_concatenated
    first, down = (getattr(module, name) for name in names)
    if layout.is_transposed:
        first, down = first.mT, down.mT
    first_bias, down_bias = (getattr(module, f"{name}_bias", None) for name in names)
    gate, up, gate_bias, up_bias = None, first, None, first_bias
    if layout.has_gate:
        gate, up = gate_and_up(first, interleaved)
        if first_bias is not None:
            gate_bias, up_bias = gate_and_up(first_bias, interleaved)
    activation = activation_of(module)
    assert activation is not None
    return MoE(
        None if gate is None else quantized(gate, format),
        quantized(up, format),
        quantized(down, format),
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
        activation=activation,
        routing_on_input=_is_llama4(module),
    )


def activation_of(module: Any) -> KnownActivation | None:
    """The config only suggests one. What the module computes decides."""
    layout = Layout.of(module)
    # Fine steps where the functions bend, and magnitudes beyond any limit.
    magnitudes = torch.cat([torch.arange(0.25, 8, 0.25), 2.0 ** torch.arange(3, 17)]).float()
    samples = torch.cat([-magnitudes, magnitudes]).to(module.down_proj.device)
    gate, up = torch.meshgrid(samples, samples, indexing="ij")
    candidates: list[KnownActivation | Refusal] = [SwiGLU(), GeGLU(), SwiGLU(1.702, 7, 1)]
    if _is_llama4(module):
        theirs = module.act_fn(gate) * up
    elif layout.has_gate:
        both = torch.stack([gate, up], dim=-2 if layout.is_concatenated else -1).flatten(-2)
        theirs = module._apply_gate(both)
        stated = read_arithmetic(module.config.to_dict())
        candidates += [stated.activation, *map(LateClampedSwiGLU, filter(None, stated.late_limits))]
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
        up = up.clamp(-limit, limit)
    if isinstance(activation, LateClampedSwiGLU):
        return torch.nn.functional.silu(gate).clamp(max=limit) * up
    gate = gate.clamp(max=limit) if limit else gate
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_shift)
