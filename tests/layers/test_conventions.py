"""Each quantizer's checkpoints give the values that it meant."""

import shutil

import numpy as np
import pytest
from checkpoint_support import MODELOPT, PREFIX, SAMPLES, config_of, write_checkpoint
from format_support import assert_within, values_of
from moe_support import assert_close, exact_layer, random_experts, random_inputs
from quantizer_support import QUANTIZERS, compressed, eight_bits, gptq, mlx, mxfp4, nvfp4, save
from support import f16, f32, normal

import mirgen as mg
from mirgen.layers import Checkpoint, Linear, SwiGLU

pytest.importorskip("safetensors")

both_devices = pytest.mark.backends("reference", "cupy")

ATTENTION = "model.layers.0.self_attn"
# With the format that each states for its inputs.
DENSE_SAMPLES = {
    "awq": None,
    "compressed-tensors-fp8-block": mg.fp8_group128,
    "compressed-tensors-fp8-dynamic": mg.fp8_row,
    "compressed-tensors-w4a16": None,
    "compressed-tensors-w4a16-asym": None,
    "compressed-tensors-w8a8": mg.int8_row,
    "fp8-block": mg.fp8_group128,
    "gptq": None,
    "gptq-desc-act": None,
    "mlx-affine": None,
    "modelopt-fp8": mg.fp8_tensor,
}
SIZES = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 3, "moe_k": 2}
ROLES = ("gate", "up", "down")


def opened(backend, folder):
    return Checkpoint(folder, "cuda" if backend.name == "cupy" else "cpu")


def written(folder, stated, **modules):
    """Each module is what a quantizer's function returns."""
    tensors = {name + key: one for name, (own, _) in modules.items() for key, one in own.items()}
    return save(folder, SIZES | {"quantization_config": stated}, tensors)


def with_experts(folder, quantizer):
    stated, make = QUANTIZERS[quantizer]
    rng = np.random.default_rng(0)
    modules = {f"{PREFIX}.{e}.{role}_proj": make(rng, 128, 128) for role in ROLES for e in range(3)}
    values = np.reshape([one for _, one in modules.values()], (3, 3, 128, 128))
    return written(folder, stated, **modules), dict(zip(ROLES, values, strict=True))


@pytest.mark.parametrize("sample", DENSE_SAMPLES)
def test_each_weight_of_a_sample_is_what_its_library_decodes(sample):
    checkpoint = Checkpoint(SAMPLES / sample, "cpu")
    for name, decoded in np.load(SAMPLES / sample / "decoded.npz").items():
        weight, columns = checkpoint._stored.ordered(name)
        assert (columns is not None) == (sample == "gptq-desc-act")
        wanted = decoded if columns is None else decoded[:, columns]
        # Some libraries round to bf16, MLX both before and after it adds the offset.
        slack = 2**-8 * np.abs(decoded).max() * 2 * (sample == "mlx-affine")
        np.testing.assert_allclose(values_of(weight), wanted, rtol=2**-8, atol=slack)
        assert checkpoint.input_format(name) is DENSE_SAMPLES[sample]


@both_devices
@pytest.mark.parametrize("sample", DENSE_SAMPLES)
def test_a_samples_projections_make_one_layer(backend, sample):
    names, x = [f"{ATTENTION}.q_proj", f"{ATTENTION}.k_proj"], normal(5, 256, dtype=f16)
    decoded = np.load(SAMPLES / sample / "decoded.npz")
    layer = opened(backend, SAMPLES / sample).linear(*names)
    # There, each has its own order of columns.
    assert isinstance(layer, Linear) == (sample != "gptq-desc-act")
    exact = values_of(x) @ np.concat([decoded[name] for name in names]).T
    assert_within(backend.run(layer, x), exact, 1e-2)


@both_devices
@pytest.mark.parametrize("sample", DENSE_SAMPLES)
def test_the_expert_of_a_sample(backend, sample):
    decoded = np.load(SAMPLES / sample / "decoded.npz")
    parts = {role: np.stack([decoded[f"{PREFIX}.1.{role}_proj"]] * 2) for role in ROLES}
    x, ids, routing = random_inputs(7, experts=2, hidden=256)
    y = backend.run(opened(backend, SAMPLES / sample).moe(0, range(1, 2)), x, ids, routing)
    assert_close(y, exact_layer(x, np.where(ids == 1, 1, -1), routing, parts), 1.5e-2)


@pytest.mark.parametrize("quantizer", QUANTIZERS)
def test_experts_that_are_dealt_to_two_ranks(tmp_path, quantizer):
    folder, parts = with_experts(tmp_path, quantizer)
    inputs, checkpoint = random_inputs(7, experts=3, hidden=128), Checkpoint(folder, "cpu")
    y = sum(checkpoint.moe(0, range(rank, 3, 2))(*inputs, out_dtype=mg.f32) for rank in (0, 1))
    assert_close(y, exact_layer(*inputs, parts))


def test_layers_quantize_their_input_when_asked(tmp_path):
    folder, parts = with_experts(tmp_path, "fp8-ue8m0")
    checkpoint, name = Checkpoint(folder, "cpu"), f"{PREFIX}.0.up_proj"
    options = {"input_format": checkpoint.input_format(name)}
    layer, inputs = checkpoint.moe(0, **options), random_inputs(7, experts=3, hidden=128)
    assert layer.input_format is checkpoint.linear(name, **options).input_format is mg.fp8_group128
    assert layer.up.format is checkpoint.config.format is mg.fp8_block128
    assert_close(layer(*inputs), exact_layer(*inputs, parts), 8e-2)


def test_a_bias_and_a_last_group_that_is_cut(tmp_path):
    tensors, values = gptq(np.random.default_rng(0), 16, 160)
    x, bias = normal(3, 160), normal(16, seed=1)
    folder = written(tmp_path, QUANTIZERS["gptq"][0], q=(tensors | {".bias": bias}, None))
    y = Checkpoint(folder, "cpu").linear("q")(x)
    assert_within(y, values_of(x) @ values.T + values_of(bias))


def mixed_settings(method):
    if method == "modelopt":
        layers = {"q": {"quant_algo": "FP8"}, "k": {"quant_algo": "W4A16_NVFP4"}}
        return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if method == "gptq":
        return QUANTIZERS["gptq"][0] | {
            "dynamic": {"+:q": {"bits": 8, "group_size": 32}, "-:v": {}}
        }
    if method == "mlx":
        return {"bits": 4, "group_size": 64, "q": {"bits": 8, "group_size": 64}, "v": False}
    stated = QUANTIZERS["compressed-nvfp4"][0]
    first = {
        "targets": ["re:q$"],
        "weights": {"type": "float", "num_bits": 8, "strategy": "tensor"},
    }
    return stated | {"config_groups": stated["config_groups"] | {"first": first}}


@pytest.mark.parametrize(
    ("method", "first", "second"),
    [
        ("modelopt", QUANTIZERS["modelopt-fp8"][1], nvfp4),
        ("compressed", QUANTIZERS["modelopt-fp8"][1], QUANTIZERS["compressed-nvfp4"][1]),
        ("gptq", lambda *shape: gptq(*shape, bits=8, group=32), gptq),
        ("mlx", QUANTIZERS["mlx-8"][1], mlx),
    ],
    ids=["modelopt", "compressed", "gptq", "mlx"],
)
def test_a_model_that_mixes_formats(tmp_path, method, first, second):
    rng, plain, x = np.random.default_rng(0), normal(8, 128) / 8, normal(3, 128, seed=1)
    modules = {"q": first(rng, 16, 128), "k": second(rng, 24, 128)}
    modules["v"] = {".weight": plain.astype(x.dtype)}, values_of(plain.astype(x.dtype))
    checkpoint = Checkpoint(written(tmp_path, mixed_settings(method), **modules), "cpu")
    exact = values_of(x) @ np.concat([values for _, values in modules.values()]).T
    assert_within(checkpoint.linear("q", "k", "v")(x), exact)
    assert checkpoint.config.format is checkpoint.input_format("v") is None


def test_fp4_experts_in_an_fp8_model(tmp_path):
    data, scales, values = mxfp4(np.random.default_rng(0), 8, 128)
    expert = {".weight": data.view(np.int8), ".scale": scales}, None
    dense = eight_bits(np.random.default_rng(0), 8, 128, block=(128, 128), name=".scale")
    router = {".weight": normal(3, 128), ".scale": normal(128)}, None
    stated, modules = QUANTIZERS["fp8-block"][0], {"experts.0.w1": expert, "wq": dense, "r": router}
    checkpoint = Checkpoint(written(tmp_path, stated | {"expert_dtype": "fp4"}, **modules), "cpu")
    np.testing.assert_array_equal(values_of(checkpoint.weight("experts.0.w1")), values)
    np.testing.assert_allclose(values_of(checkpoint.weight("wq")), dense[1], rtol=1e-6)
    assert checkpoint.weight("r").shape == (3, 128)


@pytest.mark.parametrize(
    ("algorithm", "block", "shape"),
    [("FP8_PER_CHANNEL_PER_TOKEN", (1, None), (-1,)), ("FP8_PB_WO", (128, 128), (2, 1, 3, 1))],
)
def test_the_other_shapes_of_modelopts_scales(tmp_path, algorithm, block, shape):
    tensors, values = eight_bits(np.random.default_rng(0), 256, 384, block=block)
    tensors[".weight_scale"] = tensors[".weight_scale"].reshape(shape)
    folder = written(tmp_path, {"quant_algo": algorithm}, q=(tensors, None))
    np.testing.assert_allclose(values_of(Checkpoint(folder, "cpu").weight("q")), values, rtol=1e-6)


def test_int8_with_zero_points_that_is_not_packed(tmp_path):
    tensors, values = QUANTIZERS["compressed-w8a8"][1](np.random.default_rng(0), 8, 64)
    zeros = np.array([[-128], [-1], [0], [1], [127], [5], [6], [7]], np.int8)
    stated = compressed(
        "int-quantized", type="int", num_bits=8, strategy="channel", symmetric=False
    )
    folder = written(tmp_path, stated, q=(tensors | {".weight_zero_point": zeros}, None))
    exact = values - zeros * tensors[".weight_scale"].astype(f32)
    np.testing.assert_allclose(values_of(Checkpoint(folder, "cpu").weight("q")), exact, atol=1e-6)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_fused_banks_of_modelopt(tmp_path, transposed):
    parts, tensors = random_experts("nvfp4"), {}
    factor = parts["down"].global_scale[: 1 if transposed else None]
    for name, roles in {"gate_up_proj": ROLES[:2], "down_proj": ROLES[2:]}.items():
        for suffix, part in {"": "data", "_weight_scale": "scales"}.items():
            bank = np.concat([getattr(parts[role], part) for role in roles], 1)
            tensors[f"{PREFIX}.{name}{suffix}"] = bank.swapaxes(1, 2) if transposed else bank
        tensors[f"{PREFIX}.{name}_weight_scale_2"] = factor
    parts = {
        role: mg.QuantizedTensor(mg.nvfp4, one.data, one.scales, factor)
        for role, one in parts.items()
    }
    write_checkpoint(tmp_path, config_of(parts, **MODELOPT), tensors)
    x, ids, routing = random_inputs(9)
    y = Checkpoint(tmp_path, "cpu").moe(0, range(1, 5, 2))(x, ids, routing)
    assert_close(y, exact_layer(x, np.where(ids % 2, ids, -1), routing, parts))


def test_an_activation_settles_what_the_config_leaves_in_doubt(tmp_path):
    shutil.copytree(SAMPLES / "awq", tmp_path, dirs_exist_ok=True)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace("{", '{"swiglu_limits": [3],', 1))
    checkpoint = Checkpoint(tmp_path, "cpu")
    with pytest.raises(mg.MirgenError, match="swiglu_limits"):
        checkpoint.moe(0, range(1, 2))
    assert checkpoint.moe(0, range(1, 2), activation=SwiGLU(limit=3)).activation.limit == 3


@pytest.mark.parametrize(
    ("quantizer", "suffix", "change", "message"),
    [
        ("gptq-scattered", ".g_idx", lambda groups: groups // 2, "each group 32 columns"),
        ("gptq", ".g_idx", lambda groups: groups[1:], "g_idx has 255 entries"),
        ("gptq", ".qzeros", lambda zeros: zeros[:1], "zeros has shape"),
        ("awq", ".scales", lambda scales: scales.T, "has shape"),
        ("awq", ".qweight", lambda data: data.view(f32), "q.qweight is F32, but must be I32"),
        ("awq", ".qweight", lambda data: data[0], "no matrix"),
        ("compressed-w4a16", ".weight_shape", lambda shape: shape - 1, "weight_shape is"),
        ("fp8-block", ".weight_scale_inv", lambda scales: scales[:, :1], "scales has shape"),
        ("compressed-w8a8", ".weight", lambda data: data.view(np.uint8), "U8, but must be I8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, quantizer, suffix, change, message):
    stated, make = QUANTIZERS[quantizer]
    tensors, _ = make(np.random.default_rng(0), 16, 256)
    folder = written(tmp_path, stated, q=(tensors | {suffix: change(tensors[suffix])}, None))
    with pytest.raises(mg.MirgenError, match=message):
        Checkpoint(folder, "cpu").linear("q")
