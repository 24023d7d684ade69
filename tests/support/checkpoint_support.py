"""The sample checkpoints, and a way to write others."""

import json

import pytest
from folders import DATA
from support import e4m3

import mirgen as mg

SAMPLES = DATA / "checkpoints"
PREFIX = "model.layers.0.mlp.experts"
MODELOPT = {"quantization_config": {"quant_algo": "NVFP4"}}


def write_checkpoint(folder, config, *shards):
    """Each shard is a dict of arrays. Several get an index."""
    save_file = pytest.importorskip("safetensors.numpy").save_file
    (folder / "config.json").write_text(json.dumps(config))
    index = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number}.safetensors" if len(shards) > 1 else "model.safetensors"
        save_file({name: array.copy() for name, array in shard.items()}, folder / file)
        index |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def config_of(parts, **settings):
    experts, intermediate, hidden = parts["gate"].shape
    sizes = {"hidden_size": hidden, "moe_intermediate_size": intermediate, "num_experts": experts}
    return sizes | {"num_experts_per_tok": 2} | settings


def expert_shards(parts, prefix=PREFIX, names=("gate_proj", "up_proj", "down_proj")):
    """The tensors of each expert. Quantized ones are named as ModelOpt names them."""
    shards = [{} for _ in range(len(parts["gate"]))]
    for expert, shard in enumerate(shards):
        for role, projection in zip(("gate", "up", "down"), names, strict=True):
            name, weight = f"{prefix}.{expert}.{projection}", parts[role][expert]
            if isinstance(weight, mg.QuantizedTensor):
                shard[f"{name}.weight_scale"] = weight.scales.view(e4m3)
                shard[f"{name}.weight_scale_2"] = weight.global_scale.reshape(())
                weight = weight.data
            shard[f"{name}.weight"] = weight
            if f"{role}_bias" in parts:
                shard[f"{name}.bias"] = parts[f"{role}_bias"][expert]
    return shards
