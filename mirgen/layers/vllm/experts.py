"""vLLM's routed experts, on `MoE`. vLLM routes, runs the shared experts and sums over the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

import mirgen as mg
from mirgen.layers.activations import GeGLU, LateClampedSwiGLU, SquaredReLU, SwiGLU
from mirgen.layers.checkpoints.stored_experts import gate_and_up
from mirgen.layers.moe import MoE
from mirgen.layers.vllm.holding import blank, hold, take, unused_parameter
from mirgen.layers.vllm.modules import Stored, UnsupportedError
from mirgen.specs.dispatch import MAX_EXPERTS, MAX_TOP_K

# vLLM's names for gate and up together, and for down.
_BANKS = ("w13", "w2")
# Its loader for gpt-oss has its own names, and splits by whole blocks.
_GPT_OSS_NAMES = {"_blocks": "weight", "_scales": "weight_scale"}


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, stored: Stored) -> None:
        super().__init__(layer.moe_config)
        self._stored, self._is_gpt_oss = stored, stored.method == "gpt-oss"
        self.summary = "expert", str(stored.scheme.format)
        self._activation = _activation(layer, self._is_gpt_oss)
        self._first, self._step = _placement(layer.expert_map_manager.expert_map)
        if reason := self._obstacle():
            raise UnsupportedError(reason)
        if not self._is_gpt_oss:
            share = self.moe.intermediate_size_per_partition
            stored.check_split([share], share if self.moe.moe_parallel_config.tp_size > 1 else None)

    def _obstacle(self) -> str | None:
        moe, ranks, scheme = self.moe, self.moe.moe_parallel_config, self._stored.scheme
        obstacles = {
            "experts are balanced over the ranks (EPLB)": ranks.enable_eplb,
            "tokens are sent to their experts' ranks": ranks.dp_size > 1
            or ranks.use_all2all_kernels,
            "their experts may get adapters": moe.is_lora_enabled,
            f"they compute in {moe.in_dtype}": moe.in_dtype not in (torch.bfloat16, torch.float16),
            "their experts have biases": moe.has_bias and not self._is_gpt_oss,
            "their experts' groups are scattered": scheme.is_scattered,
            "their experts' scales have four axes": len(scheme.scales.axes) > 2,
            "they have too many experts": moe.experts_per_token > MAX_TOP_K
            or not 0 < moe.num_local_experts <= MAX_EXPERTS,
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        share = intermediate_size_per_partition
        return hidden_size, share + -share % mg.mxfp4.row_multiple if self._is_gpt_oss else share

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int,
        params_dtype: Any, **extra_weight_attrs: Any,
    ) -> None:  # fmt: skip
        self._lengths = hidden, share = hidden_size, intermediate_size_per_partition
        halves = 1 + self.moe.is_act_and_mul
        shapes = dict(zip(_BANKS, [(halves * share, hidden), (hidden, share)], strict=True))

        def add(name: str, data: Any, **attributes: Any) -> None:
            own = torch.nn.Parameter(data, requires_grad=False)
            vars(own).update({"weight_loader": extra_weight_attrs["weight_loader"]} | attributes)
            layer.register_parameter(name, own)

        for bank, shape in shapes.items():
            for role, (_, dtype) in self._stored.tensors.items():
                field, name = self._stored.field(role), self._name(bank, role)
                if role == "groups":
                    add(name, torch.empty(0), weight_loader=_check_groups)
                    continue
                leading = [num_experts, *[halves] * (bank == "w13" and not field.axes)]
                split = "block" if "c" in field.axes else "channel" if field.axes else "tensor"
                data = blank(field, role, dtype, leading, field.entries(*shape))
                add(name, data, quant_method=split, is_transposed=field.is_transposed)
            if self.moe.has_bias:
                add(f"{bank}_bias", torch.zeros(num_experts, shape[0], dtype=params_dtype))
            for suffix in self._stored.unused:
                layer.register_parameter(f"{bank}_{suffix[1:]}", unused_parameter())

    def _name(self, bank: str, role: str) -> str:
        suffix, _ = self._stored.tensors[role]
        return f"{bank}_{_GPT_OSS_NAMES.get(suffix, suffix[1:])}"

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "mirgen_layer"):
            return
        roles, scheme = self._stored.tensors.keys() - {"groups"}, self._stored.scheme
        both, down = (
            {role: take(layer, self._name(one, role)) for role in roles} for one in _BANKS
        )
        tensors = {"up": both, "down": down}
        if self.moe.is_act_and_mul:
            halves = {role: self._halves(role, one) for role, one in both.items()}
            tensors["gate"], tensors["up"] = (
                {role: pair[side] for role, pair in halves.items()} for side in (0, 1)
            )
        parts = {
            name: scheme.assemble(self._as_stored(own)).weight for name, own in tensors.items()
        }
        if self.moe.has_bias:
            parts["gate_bias"], parts["up_bias"] = gate_and_up(take(layer, "w13_bias"), True)
            parts["down_bias"] = take(layer, "w2_bias")
        own = MoE(
            **{"gate": None} | parts,
            activation=self._activation,
            first_expert=self._first,
            expert_step=self._step,
            input_format=scheme.served_input_format(*self._lengths),
            routing_on_input=bool(layer.apply_router_weight_on_input),
        )
        hold(layer, "w2_weight", own, own.down)

    def _halves(self, role: str, tensor: Any) -> Any:
        """Copies, so that the whole is freed whichever of them a layer keeps."""
        axis = 1 + max(self._stored.field(role).axes.find("r"), 0)
        halves = gate_and_up(tensor, True) if self._is_gpt_oss else tensor.chunk(2, axis)
        return [one.clone(memory_format=torch.contiguous_format) for one in halves]

    def _as_stored(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """vLLM has joined the two axes of gpt-oss's columns."""
        return tensors | {"data": tensors["data"][..., None]} if self._is_gpt_oss else tensors

    def apply(
        self, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *_: Any, **__: Any
    ) -> Any:
        return torch.ops.mirgen_vllm.experts(x, layer.w2_weight, topk_ids, topk_weights)


def _activation(layer: Any, is_gpt_oss: bool) -> Callable[..., mg.Value]:
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, shift = layer.swiglu_alpha, layer.swiglu_beta
    # vLLM's "swigluoai" takes gate and up in turns, as only gpt-oss stores them.
    if (name == "swigluoai") == is_gpt_oss:
        if is_gpt_oss:
            return SwiGLU(alpha or 1.702, limit or 7, 1 if shift is None else shift)
        if name == "swigluoai_uninterleave" and None not in (alpha, limit, shift):
            return SwiGLU(alpha, limit, shift)
        if name == "silu" and alpha in (None, 1) and not shift:
            return SwiGLU(limit=limit or None)
        plain: dict[str, Callable[..., mg.Value]] = {
            "gelu_tanh": GeGLU(),
            "relu2_no_mul": SquaredReLU(),
        }
        plain["swiglustep"] = LateClampedSwiGLU(7)
        if name in plain and not (alpha or limit or shift):
            return plain[name]
    raise UnsupportedError(f"their activation is {name}")


def _placement(expert_map: Any) -> tuple[int, int]:
    """This rank's first expert, and the step to its next."""
    if expert_map is None:
        return 0, 1
    places = {place: expert for expert, place in enumerate(expert_map.tolist()) if place >= 0}
    first = places.get(0, 0)
    step = places.get(1, first + 1) - first
    if step < 1 or any(expert != first + place * step for place, expert in places.items()):
        raise UnsupportedError("a rank's experts are not evenly spaced")
    return first, step


def _check_groups(parameter: Any, loaded: Any, name: str = "g_idx", *_: Any, **__: Any) -> bool:
    if (loaded.diff() < 0).any():
        raise mg.MirgenError(f"{name} scatters its groups, but the config does not say so")
    return True
