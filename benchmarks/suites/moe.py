"""Whole mixture-of-experts layers, from ids and routing weights to the combined output."""

from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import torch

import mirgen as mg
from benchmarks.cases import Case, Contender, Table, Trial, mean_over
from benchmarks.checking import (
    LAYER_TOLERANCE,
    PEER_TOLERANCE,
    QUANTIZING_LAYER_TOLERANCE,
    require_close,
    sample_rows,
    values,
)
from benchmarks.inputs import in_bf16, normal, stored_bytes, weights
from benchmarks.peers import formats, moe_formulas
from benchmarks.peers.compiling import compiled
from benchmarks.peers.humming_products import Product, Settings, settings_to_try
from benchmarks.product_cases import at_bf16_rate
from benchmarks.routing import Load
from mirgen import ops
from mirgen.layers import MoE, SwiGLU

HUMMING, PIPELINE, BF16_LAYER = "Humming", "grouped_mm", "bf16 layer"
_TOKEN_COUNTS = (1, 16, 256, 4096)
_SAMPLED_TOKENS = 5
# What a product sees of its input, for each `input_format` that a layer here takes.
_AS_MULTIPLIED: dict[mg.Format | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: torch.Tensor.float,
    mg.fp8_group128: lambda x: formats.decode("fp8_group128", *formats.to_fp8_group128(x)),
}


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
    return _case(model, format, load, contenders)


def quantizing_layer(model: Model, format: mg.Format, input_format: mg.Format, tokens: int) -> Case:
    """Beside mirgen's own layer with the same weights in bf16."""
    contenders = [
        Contender("mirgen", partial(Layer.ours, input_format=input_format), is_peer=False),
        Contender(BF16_LAYER, Layer.ours_in_bf16, is_peer=False),
    ]
    case = _case(model, format, Load(tokens, model.experts, model.top_k), contenders)
    return attrs.evolve(case, flops=at_bf16_rate(case.flops, input_format))


def _case(model: Model, format: mg.Format | None, load: Load, contenders: list[Contender]) -> Case:
    per_expert = 3 * model.hidden * model.intermediate
    return Case(
        f"{model.name} {format or 'bf16'} {'skewed' if load.skewed else 'uniform'} T={load.tokens}",
        partial(Layer, model, format, load),
        contenders,
        traffic=stored_bytes(load.live_experts * per_expert, format)
        + 2 * stored_bytes(load.tokens * model.hidden),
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

    def ours(self, input_format: mg.Format | None = None) -> Trial:
        return self._ours(self.gate_up, self.down, input_format)

    def ours_in_bf16(self) -> Trial:
        return self._ours(in_bf16(self.gate_up), in_bf16(self.down), None)

    def _ours(self, gate_up: Any, down: Any, input_format: mg.Format | None) -> Trial:
        half = self.model.intermediate
        options = {}
        if self.gate_up_bias is not None:
            options = {
                "gate_bias": self.gate_up_bias[:, :half],
                "up_bias": self.gate_up_bias[:, half:],
                "down_bias": self.down_bias,
                "activation": SwiGLU(moe_formulas.ALPHA, moe_formulas.LIMIT, moe_formulas.UP_SHIFT),
            }
        moe = MoE(gate_up[:, :half], gate_up[:, half:], down, input_format=input_format, **options)
        tolerance = QUANTIZING_LAYER_TOLERANCE if input_format else LAYER_TOLERANCE
        return self._trial(lambda turn: moe(*self.inputs[turn]), tolerance, input_format)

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

    def _trial(
        self, call: Callable[[int], Any], tolerance: float, input_format: mg.Format | None = None
    ) -> Trial:
        def check(result: torch.Tensor) -> None:
            tokens = sample_rows(self.load.tokens, _SAMPLED_TOKENS)
            require_close(result[tokens], self._expected(tokens, input_format), tolerance)

        return Trial(call, check)

    def _expected(self, tokens: list[int], input_format: mg.Format | None) -> torch.Tensor:
        x, ids, routing = (one[tokens] for one in self.inputs[-1])
        outputs = [
            torch.stack([self._expert(row, expert, input_format) for expert in experts])
            for row, experts in zip(x, ids.tolist(), strict=True)
        ]
        return moe_formulas.weighted_sum(torch.stack(outputs), routing)

    def _expert(self, x: torch.Tensor, expert: int, input_format: mg.Format | None) -> torch.Tensor:
        def product(row: torch.Tensor, bank: Any, bias: torch.Tensor | None) -> torch.Tensor:
            result = values(bank[expert]) @ _AS_MULTIPLIED[input_format](row)
            return (result if bias is None else result + bias[expert]).bfloat16()

        gated = self.activation(product(x, self.gate_up, self.gate_up_bias))
        return product(gated, self.down, self.down_bias)
