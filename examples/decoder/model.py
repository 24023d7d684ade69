"""The weights and the cache of a model, and its step. Arrays may be of any library."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

import mirgen as mg
from examples.decoder import specs
from mirgen import ops

PAGE = 16
# Attention's workspace grows with the rows of a call.
_PROMPT_ROWS = 256
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama", "qwen3_moe"),
    "hidden_act": (None, "silu"),
    "mlp_bias": (None, False),
    "sliding_window": (None,),
}


def rope_table(config: dict[str, Any], dim: int, length: int) -> Any:
    """Each position's cosines, then its sines."""
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    frequencies = rope.get("rope_theta", 10_000.0) ** -(np.arange(0, dim, 2) / dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        ends = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, ends, (1 / rope["factor"], 1))
    elif kind != "default":
        raise mg.MirgenError(f"this example has no RoPE of the type {kind!r}")
    angles = np.arange(length)[:, None] * frequencies
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


class Layer:
    def __init__(self, checkpoint: Any, number: int, has_experts: bool, last_norm: str) -> None:
        def weight(name: str) -> Any:
            return checkpoint.weight(f"model.layers.{number}.{name}")

        attention = f"model.layers.{number}.self_attn"
        self.qkv = checkpoint.linear(*(f"{attention}.{one}_proj" for one in "qkv"))
        self.output = checkpoint.linear(f"{attention}.o_proj")
        self.middle_norm = weight("post_attention_layernorm")
        self.last_norm = checkpoint.weight(last_norm)
        self.q_norm = self.k_norm = self.router = None
        if has_experts:
            self.q_norm, self.k_norm = weight("self_attn.q_norm"), weight("self_attn.k_norm")
            experts = checkpoint.moe(number)
            extras = experts.columns, experts.gate_bias, experts.up_bias, experts.down_bias
            if any(one is not None for one in extras):
                raise mg.MirgenError("this example has no experts with scattered groups or biases")
            self.router, self.mlp = weight("mlp.gate"), [experts.gate, experts.up, experts.down]
        else:
            names = (f"mlp.{one}_proj" for one in ("gate", "up", "down"))
            self.mlp = [mg.pack(weight(name)) for name in names]


class Decoder:
    """It caches `batch` sequences of `length` tokens. `place` puts an array on the device."""

    def __init__(
        self, config: dict[str, Any], checkpoint: Any, place: Callable[[Any], Any],
        batch: int, length: int,
    ) -> None:  # fmt: skip
        for key, allowed in _SUPPORTED.items():
            if config.get(key) not in allowed:
                raise mg.MirgenError(f"this example has no {key} of {config.get(key)!r}")
        self.config, self.place, self.eps = config, place, config.get("rms_norm_eps", 1e-6)
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.dim = config.get("head_dim") or config["hidden_size"] // self.heads
        self.table = checkpoint.weight("model.embed_tokens")
        is_tied = config.get("tie_word_embeddings")
        self.head = self.table if is_tied else mg.pack(checkpoint.weight("lm_head"))
        count, has_experts = config["num_hidden_layers"], config["model_type"] == "qwen3_moe"
        norms = [*(f"model.layers.{one}.input_layernorm" for one in range(count)), "model.norm"]
        self.first_norm = checkpoint.weight(norms[0])
        self.layers = [Layer(checkpoint, one, has_experts, norms[one + 1]) for one in range(count)]
        self.cos_sin = place(rope_table(config, self.dim, length))
        self.pages = np.arange(batch * -(-length // PAGE), dtype=np.int32).reshape(batch, -1)
        empty = np.zeros((self.pages.size, PAGE, self.kv_heads, self.dim), ml_dtypes.bfloat16)
        self.caches = [[place(empty.copy()) for _ in "kv"] for _ in self.layers]

    def hidden(self, ids: Any, positions: Any, pages: Any) -> Any:
        """Each row is a token, with its sequence's pages. It sees the rows before it there."""
        x, residual, slots, lengths = specs.embed(
            ids, positions, pages, self.table, self.first_norm, self.eps, PAGE
        )
        keys, values = self.heads, self.heads + self.kv_heads
        for layer, (k_cache, v_cache) in zip(self.layers, self.caches, strict=True):
            qkv = layer.qkv(x).reshape(len(x), -1, self.dim)
            q, k, v = qkv[:, :keys], qkv[:, keys:values], qkv[:, values:]
            q = ops.qk_norm_rope_cache(
                q, k, v, layer.q_norm, layer.k_norm, self.cos_sin, positions,
                k_cache, v_cache, slots, eps=self.eps,
            )  # fmt: skip
            x = ops.paged_attention(q, k_cache, v_cache, pages, lengths, batch_invariant=False)
            x = layer.output(x.reshape(len(x), -1))
            x = ops.rms_norm(x, layer.middle_norm, self.eps, residual=residual)
            x = self._mlp(layer, x, residual)
        return x

    def _mlp(self, layer: Layer, x: Any, residual: Any) -> Any:
        gate, up, down = layer.mlp
        if layer.router is None:
            x = ops.linear(specs.gated(x, gate, up), down)
            return ops.rms_norm(x, layer.last_norm, self.eps, residual=residual)
        # One token has no expert twice, and so nothing to sort.
        return specs.mixture(
            x, layer.router, gate, up, down, residual, layer.last_norm, self.eps,
            self.config["num_experts_per_tok"], bool(self.config.get("norm_topk_prob")), len(x) > 1,
        )  # fmt: skip


class Batch:
    """Sequences that are being generated. `ids` holds the newest token of each."""

    def __init__(self, decoder: Decoder, prompts: list[list[int]], seed: int = 0, **sampling: Any):
        self._decoder, self._sampling, place = decoder, sampling, decoder.place
        rows = [(token, at, row) for row, one in enumerate(prompts) for at, token in enumerate(one)]
        ids, positions, owners = np.array(rows, np.int32).T
        is_last = np.diff(owners, append=-1) != 0
        earlier = np.flatnonzero(~is_last)
        columns = ids, positions, decoder.pages[owners]
        for start in range(0, len(earlier), _PROMPT_ROWS):
            decoder.hidden(*(place(one[earlier[start : start + _PROMPT_ROWS]]) for one in columns))
        self.ids, self.positions, self._pages = (place(one[is_last]) for one in columns)
        self._seeds = place(seed + np.arange(len(prompts), dtype=np.int64))

    def step(self) -> Any:
        """Draws the next tokens and returns their logits. A CUDA graph of it can be replayed."""
        x = self._decoder.hidden(self.ids, self.positions, self._pages)
        logits = specs.logits(x, self._decoder.head)
        seeds = specs.advance(self.positions, self._seeds)
        ops.sample(logits, seeds, out=self.ids, **self._sampling)
        return logits
