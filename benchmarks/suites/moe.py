"""Whole mixture-of-experts layers, from ids and routing weights to the combined output."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import attrs
import torch

import mirgen as mg
from benchmarks.cases import Case, Contender, Table, Trial, mean_over
from benchmarks.checking import LAYER_TOLERANCE, PEER_TOLERANCE, require_close, sample_rows, values
from benchmarks.inputs import in_bf16, normal, stored_bytes, weights
from benchmarks.peers import moe_formulas
from benchmarks.peers.compiling import compiled
from benchmarks.peers.humming_products import Product, Settings, settings_to_try
from benchmarks.routing import Load
from mirgen import ops
from mirgen.layers import MoE, SwiGLU

HUMMING, PIPELINE = "Humming", "grouped_mm"
_TOKEN_COUNTS = (1, 16, 256, 4096)
_SAMPLED_TOKENS = 5


@attrs.frozen
class Model:
    name: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    # With biases and the clamped SwiGLU.
    is_gpt_oss: bool = False


QWEN3 = Model("qwen3", experts=128, top_k=8, hidden=2048, intermediate=768)
GPT_OSS = Model("gpt-oss", experts=32, top_k=4, hidden=2880, intermediate=2880, is_gpt_oss=True)


def tables() -> list[Table]:
    def cases(model: Model, format: mg.Format | None) -> list[Case]:
        return [
            layer(model, format, tokens, skewed)
            for skewed in (False, True)
            for tokens in _TOKEN_COUNTS
        ]

    quantized = cases(QWEN3, mg.nvfp4) + cases(GPT_OSS, mg.mxfp4)
    plain = cases(QWEN3, None)
    return [
        Table("MoE layers in bf16", plain, PIPELINE, [mean_over(plain)]),
        Table("MoE layers with FP4 weights", quantized, HUMMING, [mean_over(quantized)]),
    ]


def layer(model: Model, format: mg.Format | None, tokens: int, skewed: bool) -> Case:
    load = Load(tokens, model.experts, model.top_k, skewed)
    contenders = [Contender("mirgen", Layer.ours, is_peer=False)]
    if format:
        contenders += [
            Contender(HUMMING, partial(Layer.humming, settings=one), str(one))
            for one in settings_to_try(load.rows, model.hidden, model.intermediate, "indexed")
        ]
    contenders.append(Contender(PIPELINE, Layer.pipeline))
    per_expert = 3 * model.hidden * model.intermediate
    return Case(
        f"{model.name} {format or 'bf16'} {'skewed' if skewed else 'uniform'} T={tokens}",
        partial(Layer, model, format, load),
        contenders,
        traffic=stored_bytes(load.live_experts * per_expert, format)
        + 2 * stored_bytes(tokens * model.hidden),
        flops=2 * load.rows * per_expert,
    )


class Layer:
    def __init__(self, model: Model, format: mg.Format | None, load: Load, turns: int) -> None:
        self.model, self.load = model, load
        experts, hidden, intermediate = model.experts, model.hidden, model.intermediate
        self.gate_up = weights(experts, 2 * intermediate, hidden, format=format)
        self.down = weights(experts, hidden, intermediate, format=format)
        self.gate_up_bias = normal(experts, 2 * intermediate) if model.is_gpt_oss else None
        self.down_bias = normal(experts, hidden) if model.is_gpt_oss else None
        self.activation = moe_formulas.clamped_swiglu if model.is_gpt_oss else moe_formulas.swiglu
        # The x, ids and routing weights of each turn.
        self.inputs = [
            (normal(load.tokens, hidden), one.ids, normal(*one.ids.shape).float().softmax(-1))
            for one in load.routings(turns)
        ]

    def ours(self) -> Trial:
        half = self.model.intermediate
        options = {}
        if self.gate_up_bias is not None:
            options = {
                "gate_bias": self.gate_up_bias[:, :half],
                "up_bias": self.gate_up_bias[:, half:],
                "down_bias": self.down_bias,
                "activation": SwiGLU(moe_formulas.ALPHA, moe_formulas.LIMIT, moe_formulas.UP_SHIFT),
            }
        moe = MoE(self.gate_up[:, :half], self.gate_up[:, half:], self.down, **options)
        return self._trial(lambda turn: moe(*self.inputs[turn]), LAYER_TOLERANCE)

    def pipeline(self) -> Trial:
        moe = compiled(moe_formulas.grouped_mm_layer)
        parameters = in_bf16(self.gate_up), in_bf16(self.down), self.gate_up_bias, self.down_bias
        return self._trial(
            lambda turn: moe(*self.inputs[turn], self.activation, *parameters), PEER_TOLERANCE
        )

    def humming(self, settings: Settings) -> Trial:
        gate_up = Product(self.gate_up, self.load.rows, settings, self.gate_up_bias)
        down = Product(self.down, self.load.rows, settings, self.down_bias)
        routed = [
            (gate_up.indexed(ids), down.indexed(ids.reshape(-1, 1))) for _, ids, _ in self.inputs
        ]
        activation, combine = compiled(self.activation), compiled(moe_formulas.combine)

        def call(turn: int) -> Any:
            x, ids, routing = self.inputs[turn]
            first, second = routed[turn]
            # Humming's tables are made beforehand, so it is charged mirgen's dispatch instead.
            ops.moe_dispatch(ids, self.model.experts)
            return combine(second(activation(first(x))), routing)

        return self._trial(call, PEER_TOLERANCE)

    def _trial(self, call: Callable[[int], Any], tolerance: float) -> Trial:
        def check(result: torch.Tensor) -> None:
            tokens, expected = self._expected
            require_close(result[tokens], expected, tolerance)

        return Trial(call, check)

    @cached_property
    def _expected(self) -> tuple[list[int], torch.Tensor]:
        tokens = sample_rows(self.load.tokens, _SAMPLED_TOKENS)
        x, ids, routing = (one[tokens] for one in self.inputs[-1])
        outputs = [
            torch.stack([self._expert(row, expert) for expert in experts])
            for row, experts in zip(x, ids.tolist(), strict=True)
        ]
        return tokens, moe_formulas.weighted_sum(torch.stack(outputs), routing)

    def _expert(self, x: torch.Tensor, expert: int) -> torch.Tensor:
        def product(row: torch.Tensor, bank: Any, bias: torch.Tensor | None) -> torch.Tensor:
            result = values(bank[expert]) @ row.float()
            return (result if bias is None else result + bias[expert]).bfloat16()

        gated = self.activation(product(x, self.gate_up, self.gate_up_bias))
        return product(gated, self.down, self.down_bias)
