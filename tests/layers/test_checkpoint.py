import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from checkpoint_support import (
    MODELOPT,
    PREFIX,
    SAMPLES,
    config_of,
    expert_shards,
    write_checkpoint,
)
from moe_support import (
    assert_close,
    clamped_swiglu,
    exact_layer,
    random_experts,
    random_inputs,
    swiglu,
)
from product_support import random_weight, wide
from support import assert_same, e4m3, f32, normal

import mirgen as mg
from mirgen.backends.cuda.driver import gpu_count
from mirgen.layers import Checkpoint

pytest.importorskip("safetensors")

both_devices = pytest.mark.backends("reference", "cupy")

MOE_SAMPLES = {
    "modelopt-nvfp4": mg.nvfp4,
    "compressed-tensors-nvfp4": mg.nvfp4,
    "compressed-tensors-mxfp4": mg.mxfp4,
    "gpt-oss-mxfp4": mg.mxfp4,
}
ALL_SAMPLES = MOE_SAMPLES | {"mlx-mxfp8": mg.mxfp8}
NVFP4 = random_experts("nvfp4")
GATE = f"{PREFIX}.1.gate_proj"


def opened(backend, folder):
    return Checkpoint(folder, "cuda" if backend.name == "cupy" else "cpu")


def assert_holds(folder, parts, activation=swiglu):
    """Experts 1 to 3 of the folder's layer are those of `parts`."""
    x, ids, routing = random_inputs(9)
    y = Checkpoint(folder, "cpu").moe(0, range(1, 4))(x, ids, routing)
    own = np.where((ids >= 1) & (ids < 4), ids, -1)
    assert_close(y, exact_layer(x, own, routing, parts, activation))


@both_devices
@pytest.mark.parametrize("sample", ALL_SAMPLES)
def test_weights_decode_as_their_library_decodes_them(backend, sample):
    checkpoint = opened(backend, SAMPLES / sample)
    for name, decoded in np.load(SAMPLES / sample / "decoded.npz").items():
        weight = backend.get(checkpoint.weight(name))
        assert weight.format is ALL_SAMPLES[sample]
        # The MX formats are exact in bf16, to which some libraries round.
        np.testing.assert_allclose(wide(weight), decoded, rtol=2**-8 * (weight.format is mg.nvfp4))


@both_devices
@pytest.mark.parametrize("sample", MOE_SAMPLES)
def test_the_layer_of_each_sample(backend, sample):
    decoded = np.load(SAMPLES / sample / "decoded.npz")
    parts, activation = {}, swiglu
    if sample.startswith("gpt-oss"):
        plain = Checkpoint(SAMPLES / sample, "cpu").weight
        both, biases = decoded[f"{PREFIX}.gate_up_proj"], plain(f"{PREFIX}.gate_up_proj_bias")
        parts |= {
            "gate": both[:, 0::2],
            "up": both[:, 1::2],
            "down": decoded[f"{PREFIX}.down_proj"],
        }
        parts |= {"gate_bias": biases[:, 0::2], "up_bias": biases[:, 1::2]}
        parts["down_bias"], activation = plain(f"{PREFIX}.down_proj_bias"), clamped_swiglu
    else:
        for role in ("gate", "up", "down"):
            parts[role] = np.stack([decoded[f"{PREFIX}.{one}.{role}_proj"] for one in range(3)])
    inputs = random_inputs(7, experts=3, hidden=64)
    checkpoint = opened(backend, SAMPLES / sample)
    whole, *shares = (
        backend.run(checkpoint.moe(0, experts), *inputs, out_dtype=mg.f32)
        for experts in (None, range(1), range(1, 3))
    )
    assert_close(whole, exact_layer(*inputs, parts, activation))
    # On a GPU, the expert count picks the schedule, and so the order of each sum.
    assert_close(sum(shares), whole, 1e-3 if backend.name == "cupy" else 1e-6)


@both_devices
def test_a_plain_weight_in_a_quantized_checkpoint(backend, tmp_path):
    head = normal(7, 96)
    write_checkpoint(tmp_path, config_of(NVFP4, **MODELOPT), {"lm_head.weight": head})
    for name in ("lm_head", "lm_head.weight"):
        assert_same(backend.get(opened(backend, tmp_path).weight(name)), head)


@pytest.mark.parametrize(
    ("sample", "stored", "factor"),
    [
        ("modelopt-nvfp4", "input_scale", 4),
        ("compressed-tensors-nvfp4", "input_global_scale", 0.25),
    ],
)
def test_input_scales_multiply(tmp_path, sample, stored, factor):
    config = json.loads((SAMPLES / sample / "config.json").read_text())
    write_checkpoint(tmp_path, MODELOPT | config, {f"q_proj.{stored}": np.array(4, f32)})
    assert Checkpoint(tmp_path, "cpu").input_scale("q_proj") == factor


def test_compressed_tensors_mxfp8(tmp_path):
    scheme = {"weights": {"type": "float", "num_bits": 8, "group_size": 32}}
    stated = {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}
    weight = random_weight("mxfp8", 5, 64)
    tensors = {"q_proj.weight": weight.data.view(e4m3), "q_proj.weight_scale": weight.scales}
    write_checkpoint(tmp_path, {"hidden_size": 64, "quantization_config": stated}, tensors)
    assert_same(Checkpoint(tmp_path, "cpu").weight("q_proj"), weight)


def test_only_the_shards_of_a_range_are_needed(tmp_path):
    write_checkpoint(tmp_path, config_of(NVFP4, **MODELOPT), *expert_shards(NVFP4))
    (tmp_path / "model-1.safetensors").unlink()
    assert_holds(tmp_path, NVFP4)
    with pytest.raises(mg.MirgenError, match=r"model-1\.safetensors: No such file"):
        Checkpoint(tmp_path, "cpu").moe(0)


def test_shards_with_no_index_under_mixtral_names(tmp_path):
    parts = random_experts("bf16", biased=True)
    shards = expert_shards(parts, "model.layers.0.block_sparse_moe.experts", ("w1", "w3", "w2"))
    write_checkpoint(tmp_path, config_of(parts), *shards, *expert_shards(parts, f"mtp.{PREFIX}"))
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_holds(tmp_path, parts)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_fused_halves(tmp_path, axes):
    parts = random_experts("bf16")
    both = np.concatenate([parts["gate"], parts["up"]], axis=1)
    tensors = {f"{PREFIX}.gate_up_proj": both, f"{PREFIX}.down_proj": parts["down"]}
    tensors = {name: array.transpose(axes) for name, array in tensors.items()}
    assert_holds(write_checkpoint(tmp_path, config_of(parts), tensors), parts)


def test_the_stacked_experts_of_mlx(tmp_path):
    parts, tensors = random_experts("mxfp4"), {}
    for role, bank in parts.items():
        name = f"model.layers.0.mlp.switch_mlp.{role}_proj"
        tensors |= {f"{name}.weight": bank.data.view(np.uint32), f"{name}.scales": bank.scales}
    config = config_of(parts, quantization={"group_size": 32, "bits": 4, "mode": "mxfp4"})
    assert_holds(write_checkpoint(tmp_path, config, tensors), parts)


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        ("weight", None, f"has no tensor {GATE}.weight$"),
        ("weight_scale", None, f"has no {GATE}.weight_scale$"),
        ("weight_scale_2", None, f"has no tensor {GATE}.weight_scale_2"),
        ("weight_scale_2", np.array(np.nan, f32), f"{GATE}.weight_scale_2 is nan"),
        ("weight_scale_2", np.array(0, f32), f"{GATE}.weight_scale_2 is 0"),
        ("weight_scale", np.zeros((160, 5), e4m3), f"{GATE} is not valid nvfp4.*scales has shape"),
        ("weight_scale", np.zeros(3), f"{GATE}.weight_scale is F64"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, suffix, value, message):
    shards = expert_shards(NVFP4)
    del shards[1][f"{GATE}.{suffix}"]
    shards[1] |= {} if value is None else {f"{GATE}.{suffix}": value}
    write_checkpoint(tmp_path, config_of(NVFP4, **MODELOPT), *shards)
    with pytest.raises(mg.MirgenError, match=message):
        Checkpoint(tmp_path, "cpu").moe(0)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_cut_file_is_named(tmp_path, length):
    write_checkpoint(tmp_path, config_of(NVFP4, **MODELOPT), *expert_shards(NVFP4))
    file = tmp_path / "model-2.safetensors"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(mg.MirgenError, match=r"model-2\.safetensors is cut short"):
        Checkpoint(tmp_path, "cpu").moe(0)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, [1], "layer 1 has no experts"),
        ({}, [0, range(4, 6)], r"within range\(5\)"),
        ({}, [0, range(3, 0, -1)], r"within range\(5\)"),
        ({}, [0, range(2, 2)], "non-empty"),
        ({"num_experts": 4}, [0], "more than the config's 4 experts"),
        ({"num_experts": 6}, [0], f"no tensor {PREFIX}.5.gate_proj"),
        ({"hidden_act": "relu2"}, [0], "'relu2' is not supported"),
        ({"quantization_config": None}, [0], "has no quantization method"),
    ],
)
def test_a_layer_that_cannot_be_built(tmp_path, settings, arguments, message):
    write_checkpoint(tmp_path, config_of(NVFP4, **MODELOPT | settings), *expert_shards(NVFP4))
    with pytest.raises(mg.MirgenError, match=message):
        Checkpoint(tmp_path, "cpu").moe(*arguments)


def test_bad_folders_and_devices(tmp_path):
    write_checkpoint(tmp_path, config_of(NVFP4))
    for folder, device, message in [
        (tmp_path / "absent", "cpu", "absent is not a folder"),
        (tmp_path, "cpu", "has no model.safetensors"),
        (SAMPLES / "mlx-mxfp8", "tpu", "device must be"),
        (SAMPLES / "mlx-mxfp8", f"cuda:{gpu_count()}", "there is no GPU"),
    ]:
        with pytest.raises(mg.MirgenError, match=message):
            Checkpoint(folder, device)


@pytest.mark.parametrize("kind", ["bf16", "nvfp4"])
def test_host_memory_stays_near_one_layer(tmp_path, kind):
    bank = random_weight(kind, 32, 256, 512)
    parts = {"gate": bank, "up": bank, "down": random_weight(kind, 32, 512, 256)}
    layers = [expert_shards(parts, f"model.layers.{layer}.mlp.experts") for layer in range(3)]
    tensors = {name: array for shards in layers for one in shards for name, array in one.items()}
    write_checkpoint(tmp_path, config_of(parts, **MODELOPT), tensors)
    layer_bytes = (tmp_path / "model.safetensors").stat().st_size / len(layers)
    # The first call traces the packing kernels.
    Checkpoint(tmp_path, "cpu").moe(0, range(1))
    tracemalloc.start()
    try:
        layer = Checkpoint(tmp_path, "cpu").moe(1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # On the CPU, the layer is held both as stored and as packed.
    assert layer_bytes * 0.9 < peak < layer_bytes * 3
    inputs = random_inputs(2, experts=32, hidden=512)
    assert_close(layer(*inputs), exact_layer(*inputs, parts))


def test_reading_imports_neither_torch_nor_cupy():
    script = (
        "import sys; from mirgen.layers import Checkpoint;"
        "Checkpoint(sys.argv[1], 'cpu').moe(0); print({'torch', 'cupy'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, SAMPLES / "modelopt-nvfp4"]
    assert subprocess.check_output(command, text=True) == "set()\n"
