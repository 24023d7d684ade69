"""Host and device memory, over a server's lifetime and while a model loads."""

import json
import subprocess
import sys
import tracemalloc

import million_calls
import pytest
from checkpoint_support import MODELOPT, config_of, expert_shards, write_checkpoint
from product_support import random_weight

from mirgen.layers import Checkpoint


@pytest.mark.backends("cupy", "torch")
def test_a_million_calls_grow_no_memory(backend):
    command = [sys.executable, million_calls.__file__, backend.name]
    growth = json.loads(subprocess.check_output(command))
    print(growth)
    assert growth["calls"] >= 1_000_000
    # Fragments add under 2 MB, once. A pointer for each call would add 8 MB.
    assert growth["resident"] < 6_000_000
    # A plan is some 300 objects.
    assert growth["objects"] < 5000
    assert growth["pool_used"] == growth["pool_reserved"] == 0
    assert growth["of_100_deliberate_leaks"] >= 100
    # The driver may add a few buffers to its own launch queue. There are thousands of counts.
    assert growth["device_allocations"] < 10


@pytest.mark.backends("cupy")
@pytest.mark.parametrize(("kind", "experts"), [("bf16", 32), ("nvfp4", 96)])
def test_loading_to_the_device_keeps_host_memory_near_one_layer(backend, tmp_path, kind, experts):
    bank = random_weight(kind, experts, 256, 512)
    parts = {"gate": bank, "up": bank, "down": random_weight(kind, experts, 512, 256)}
    layers = [expert_shards(parts, f"model.layers.{layer}.mlp.experts") for layer in range(6)]
    tensors = {name: array for shards in layers for one in shards for name, array in one.items()}
    write_checkpoint(tmp_path, config_of(parts, **MODELOPT), tensors)
    layer_bytes = (tmp_path / "model.safetensors").stat().st_size / len(layers)
    checkpoint = Checkpoint(tmp_path)
    # The first layer also loads the packing kernels.
    loaded = [checkpoint.moe(0)]
    resident = million_calls.resident_bytes()
    tracemalloc.start()
    try:
        loaded += map(checkpoint.moe, range(1, len(layers)))
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < layer_bytes * 1.5
    assert kept < layer_bytes / 10
    # Pinned copies and mapped pages, which tracemalloc does not see, would add five layers.
    assert million_calls.resident_bytes() - resident < layer_bytes * 2
