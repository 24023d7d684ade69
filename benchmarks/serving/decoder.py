"""The decoder of examples/decoder as an engine, and what a step of it has to read."""

import importlib
import json
import time
from pathlib import Path

import mirgen as mg
from benchmarks.serving.engine import WORK, Generate, Work
from benchmarks.serving.models import Model
from examples.decoder.graphs import capture
from examples.decoder.model import Batch, Decoder
from mirgen.layers import Checkpoint

STEPS = (*WORK[:2], Work("decode, batch 1, context 4,096", 1, 4096, (8, 136)))


def start(model: Model, folder: Path, work: tuple[Work, ...]) -> Generate:
    import cupy

    _save(model, folder)
    batch = max(one.prompts for one in work)
    length = max(one.prompt_length + one.lengths[-1] for one in work)
    decoder = Decoder(model.config, Checkpoint(folder), cupy.asarray, batch, length)

    def generate(own: Work, length: int, seed: int) -> tuple[float, list[list[int]]]:
        batch = Batch(decoder, own.draw(model, seed), temperature=0)
        batch.step()
        tokens, replay = [batch.ids.tolist()], capture(batch.step)
        began = time.perf_counter()
        for _ in range(length - 1):
            replay()
            # As a server has to, it reads each token before the next step.
            tokens.append(batch.ids.tolist())
        return time.perf_counter() - began, [[*one] for one in zip(*tokens, strict=True)]

    return generate


def _save(model: Model, folder: Path) -> None:
    save_file = importlib.import_module("safetensors.torch").save_file
    tensors = {name: one.cpu() for name, one in model.tensors("cuda")}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config))


def step_bytes(model: Model, work: Work) -> float:
    """Of Qwen3-MoE in NVFP4 with even routing: the head, and each layer's weights and keys."""
    from benchmarks.inputs import stored_bytes

    sizes = model.geometry
    hidden, experts, head = sizes["hidden_size"], sizes["num_experts"], sizes["head_dim"]
    queries, keys = (sizes[f"num_{one}_heads"] * head for one in ("attention", "key_value"))
    live = experts * (1 - (1 - sizes["num_experts_per_tok"] / experts) ** work.prompts)
    rows = 2 * (queries + keys) + 3 * round(live * sizes["moe_intermediate_size"])
    context = work.prompts * (work.prompt_length + sum(work.lengths) // 2)
    plain = experts * hidden + 2 * context * keys
    layer = stored_bytes(rows * hidden, mg.nvfp4) + stored_bytes(plain)
    return float(sizes["num_hidden_layers"] * layer + stored_bytes(sizes["vocab_size"] * hidden))
