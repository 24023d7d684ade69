"""The geometry of published models, and random weights as their quantizers would store them."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs

Tensors = Iterator[tuple[str, Any]]

_QWEN3 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151_936,
}
_GPT_OSS = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "vocab_size": 201_088,
}
_ROUTERS = [f"model.layers.{layer}.mlp.gate" for layer in range(48)]
_NVFP4_GROUP = {
    "targets": ["Linear"],
    "weights": {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16},
}
# Layers add little to a token's embedding, which then sends each token to other experts.
_OUTPUT_GAIN = 0.05


class Random:
    """The same numbers in every process."""

    def __init__(self, device: Any) -> None:
        import torch

        self.torch = torch
        self._options = {"generator": torch.Generator(device).manual_seed(0), "device": device}

    def normal(self, *shape: int, spread: float) -> Any:
        return (self.torch.randn(shape, **self._options) * spread).bfloat16()

    def around(self, *shape: int, middle: float) -> Any:
        return (self.torch.rand(shape, **self._options) + 0.5) * middle

    def bytes(self, *shape: int) -> Any:
        return self.torch.randint(256, shape, dtype=self.torch.uint8, **self._options)


# Each gives the tensors of a bank [matrices, N, K] whose values have about that spread.


def _nvfp4(random: Random, count: int, n: int, k: int, spread: float) -> dict[str, Any]:
    # vLLM keeps one global scale for stacked matrices, so published models make them equal.
    factor = random.around(count, middle=0) + spread / (3 * 64)
    scales = random.around(count, n, k // 16, middle=64).to(random.torch.float8_e4m3fn)
    tensors = {"weight": random.bytes(count, n, k // 2), "weight_scale": scales}
    return tensors | {"weight_scale_2": factor, "input_scale": factor * 0 + 1}


def _fp8(random: Random, count: int, n: int, k: int, spread: float) -> dict[str, Any]:
    codes = random.normal(count, n, k, spread=32).to(random.torch.float8_e4m3fn)
    scales = random.around(count, n // 128, k // 128, middle=spread / 32)
    return {"weight": codes, "weight_scale_inv": scales}


def _awq(random: Random, count: int, n: int, k: int, spread: float) -> dict[str, Any]:
    words = random.torch.int32
    # Zero points of 7 and 8, which centre the codes.
    zeros = 0x77 + (random.bytes(count, k // 128, n // 2) & 0x11)
    scales = random.around(count, k // 128, n, middle=spread / 4.6).half()
    data = random.bytes(count, k, n // 2)
    return {"qweight": data.view(words), "qzeros": zeros.view(words), "scales": scales}


def _plain(random: Random, count: int, n: int, k: int, spread: float) -> dict[str, Any]:
    return {
        "weight": random.normal(count, n, k, spread=spread),
        "bias": random.normal(count, n, spread=0.01),
    }


@attrs.frozen
class Model:
    title: str
    geometry: dict[str, Any]
    quantization: dict[str, Any]
    bank: Callable[[Random, int, int, int, float], dict[str, Any]]

    @property
    def config(self) -> dict[str, Any]:
        usual = {
            "dtype": "bfloat16",
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": False,
        }
        return usual | self.geometry | {"quantization_config": self.quantization}

    def tensors(self, device: Any) -> Tensors:
        random, sizes = Random(device), self.geometry
        hidden, vocabulary, head = (sizes[key] for key in ("hidden_size", "vocab_size", "head_dim"))
        queries, keys = (sizes[f"num_{one}_heads"] * head for one in ("attention", "key_value"))
        ones = random.torch.ones(hidden, device=device).bfloat16()
        yield "model.embed_tokens.weight", random.normal(vocabulary, hidden, spread=1)
        yield "lm_head.weight", random.normal(vocabulary, hidden, spread=hidden**-0.5)
        yield "model.norm.weight", ones
        for number in range(sizes["num_hidden_layers"]):
            layer = f"model.layers.{number}"
            for norm in ("input", "post_attention"):
                yield f"{layer}.{norm}_layernorm.weight", ones
            for role, rows in {"q": queries, "k": keys, "v": keys}.items():
                yield from self._matrices(random, [f"{layer}.self_attn.{role}_proj"], rows, hidden)
            yield from self._matrices(random, [f"{layer}.self_attn.o_proj"], hidden, queries)
            rest = self._gpt_oss if sizes["model_type"] == "gpt_oss" else self._qwen3
            yield from rest(random, layer)

    def _matrices(self, random: Random, names: list[str], n: int, k: int) -> Tensors:
        gain = _OUTPUT_GAIN if names[0].endswith(("o_proj", "down_proj")) else 1
        for suffix, bank in self.bank(random, len(names), n, k, gain * k**-0.5).items():
            yield from ((f"{name}.{suffix}", one) for name, one in zip(names, bank, strict=True))

    def _qwen3(self, random: Random, layer: str) -> Tensors:
        sizes = self.geometry
        hidden, width = sizes["hidden_size"], sizes["moe_intermediate_size"]
        for role in "qk":
            yield (
                f"{layer}.self_attn.{role}_norm.weight",
                random.around(sizes["head_dim"], middle=1).bfloat16(),
            )
        count = sizes["num_experts"]
        yield f"{layer}.mlp.gate.weight", random.normal(count, hidden, spread=hidden**-0.5)
        for role, shape in {
            "gate": (width, hidden),
            "up": (width, hidden),
            "down": (hidden, width),
        }.items():
            names = [f"{layer}.mlp.experts.{one}.{role}_proj" for one in range(count)]
            yield from self._matrices(random, names, *shape)

    def _gpt_oss(self, random: Random, layer: str) -> Tensors:
        sizes = self.geometry
        hidden, width, count = (
            sizes[key] for key in ("hidden_size", "intermediate_size", "num_local_experts")
        )
        yield f"{layer}.self_attn.sinks", random.normal(sizes["num_attention_heads"], spread=1)
        yield from self._matrices(random, [f"{layer}.mlp.router"], count, hidden)
        for name, (n, k, exponent) in {
            "gate_up": (2 * width, hidden, 119),
            "down": (hidden, width, 115),
        }.items():
            bank = f"{layer}.mlp.experts.{name}_proj"
            yield f"{bank}_blocks", random.bytes(count, n, k // 32, 16)
            yield f"{bank}_scales", exponent + random.bytes(count, n, k // 32) % 2
            yield f"{bank}_bias", random.normal(count, n, spread=0.01)


MODELS = {
    "nvfp4": Model(
        "Qwen3-30B-A3B, NVFP4",
        _QWEN3,
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
        | {"ignore": ["lm_head", *_ROUTERS], "config_groups": {"group_0": _NVFP4_GROUP}},
        _nvfp4,
    ),
    "fp8": Model(
        "Qwen3-30B-A3B, block FP8",
        _QWEN3,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        | {"modules_to_not_convert": ["lm_head", *_ROUTERS]},
        _fp8,
    ),
    "awq": Model(
        "Qwen3-30B-A3B, AWQ",
        _QWEN3,
        {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
        | {"modules_to_not_convert": ["lm_head", *_ROUTERS]},
        _awq,
    ),
    "gpt-oss": Model("gpt-oss-20b, MXFP4", _GPT_OSS, {"quant_method": "mxfp4"}, _plain),
}
