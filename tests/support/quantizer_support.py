"""Random weights as each quantizer stores them, with their values. It uses nothing of mirgen."""

import json
from functools import partial

import ml_dtypes
import numpy as np

bf16, e4m3, f32 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float32
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], f32)
SPARED = ["lm_head", "re:.*mlp.gate$", "re:.*shared_expert_gate$"]


def words(codes, bits, axis, order=None):
    """Neighbours along `axis` share a word, from its low bits up."""
    runs = np.moveaxis(codes, axis, -1).astype(np.uint32)
    runs = runs.reshape(*runs.shape[:-1], -1, 32 // bits)[..., order or slice(None)]
    packed = (runs << np.arange(0, 32, bits, np.uint32)).sum(-1, np.uint32)
    return np.ascontiguousarray(np.moveaxis(packed, -1, axis)).view(np.int32)


def scales_for(rng, shape, columns, spread, dtype):
    """For codes of that standard deviation, so that a product keeps the size of its input."""
    return (rng.uniform(0.5, 1.5, shape) / spread / columns**0.5).astype(dtype)


def nvfp4(rng, rows, columns, compressed=False, same_factor=False):
    codes = rng.integers(0, 16, (rows, columns), np.uint8)
    scales = rng.uniform(32, 96, (rows, columns // 16)).astype(e4m3)
    factor = scales_for(np.random.default_rng(0) if same_factor else rng, (), columns, 3 * 64, f32)
    data = codes[:, 0::2] | codes[:, 1::2] << 4
    tensors = {".weight": data, ".weight_scale_2": factor, ".input_scale": f32(1)}
    if compressed:
        tensors = {".weight_packed": data, ".weight_global_scale": 1 / factor[None]}
    values = FP4[codes] * scales.astype(f32).repeat(16, 1) * factor
    return tensors | {".weight_scale": scales}, values


def mxfp4(rng, *shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    middle = 127 - round(np.log2(3 * shape[-1] ** 0.5))
    scales = rng.integers(middle - 1, middle + 2, (*shape[:-1], shape[-1] // 32), np.uint8)
    values = FP4[codes] * np.exp2(scales.astype(f32) - 127).repeat(32, -1)
    return codes[..., 0::2] | codes[..., 1::2] << 4, scales, values


def eight_bits(rng, rows, columns, *, block, name=".weight_scale", scale=f32, element=e4m3):
    """A side of `block` that is None is the matrix's."""
    codes = rng.normal(0, 32, (rows, columns)).clip(-127, 127).astype(element)
    down, across = block[0] or rows, block[1] or columns
    scales = scales_for(rng, (-(-rows // down), -(-columns // across)), columns, 32, scale)
    spread = scales.astype(f32).repeat(down, 0).repeat(across, 1)[:rows, :columns]
    tensors = {".weight": codes, name: scales}
    if block == (None, None):
        tensors |= {name: scales.reshape(()), ".input_scale": f32(1 / 32)}
    return tensors, codes.astype(f32) * spread


def integers(rng, rows, columns, bits, group, scale, symmetric=False, scattered=False):
    """Unsigned codes, zero points and scales, each column's group, and the values."""
    half, group = 2 ** (bits - 1), group or columns
    groups = (np.arange(columns) // group).astype(np.int32)
    groups = rng.permutation(groups) if scattered else groups
    codes = rng.integers(1, 2 * half, (rows, columns))
    zeros = half + rng.integers(-1, 2, (rows, groups.max() + 1)) * (not symmetric)
    scales = scales_for(rng, zeros.shape, columns, half * 0.55, scale)
    values = (codes - zeros[:, groups]).astype(f32) * scales.astype(f32)[:, groups]
    return codes, zeros, scales, groups, values


def awq(rng, rows, columns, group=128):
    codes, zeros, scales, _, values = integers(rng, rows, columns, 4, group, np.float16)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {".qweight": words(codes.T, 4, 1, order), ".qzeros": words(zeros.T, 4, 1, order)}
    return tensors | {".scales": scales.T}, values


def gptq(rng, rows, columns, bits=4, group=128, version=1, **kind):
    codes, zeros, scales, groups, values = integers(
        rng, rows, columns, bits, group, np.float16, **kind
    )
    tensors = {".qweight": words(codes.T, bits, 0), ".scales": scales.T, ".g_idx": groups}
    return tensors | {".qzeros": words(zeros.T - (version == 1), bits, 1)}, values


def packed(rng, rows, columns, bits=4, group=128, symmetric=True, scattered=False):
    codes, zeros, scales, groups, values = integers(
        rng, rows, columns, bits, group, bf16, symmetric, scattered
    )
    tensors = {".weight_packed": words(codes, bits, 1), ".weight_scale": scales}
    tensors[".weight_shape"] = np.array([rows, columns])
    tensors |= {} if symmetric else {".weight_zero_point": words(zeros, bits, 0)}
    return tensors | ({".weight_g_idx": groups} if scattered else {}), values


def mlx(rng, rows, columns, bits=4):
    codes, zeros, scales, groups, _ = integers(rng, rows, columns, bits, 64, bf16)
    offsets = (-zeros * scales.astype(f32)).astype(bf16)
    values = codes * scales.astype(f32)[:, groups] + offsets.astype(f32)[:, groups]
    data = words(codes, bits, 1).view(np.uint32)
    return {".weight": data, ".scales": scales, ".biases": offsets}, values.astype(f32)


def compressed(storage, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights | {"dynamic": False}}
    group["input_activations"] = inputs and inputs | {"dynamic": True, "symmetric": True}
    stated = {"quant_method": "compressed-tensors", "format": storage, "ignore": SPARED}
    return stated | {"config_groups": {"group_0": group}, "quantization_status": "compressed"}


def modelopt(algorithm, **more):
    spared = ["lm_head", "*mlp.gate", "*shared_expert_gate"]
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": spared, **more}


def _packed(bits=4, group=128, **weights):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return compressed("pack-quantized", type="int", num_bits=bits, **strategy, **weights)


def _by_row(storage, kind):
    inputs = {"type": kind, "num_bits": 8, "strategy": "token"}
    return compressed(storage, inputs, type=kind, num_bits=8, strategy="channel", symmetric=True)


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}
_blocks = partial(eight_bits, block=(128, 128), name=".weight_scale_inv")
_rows = partial(eight_bits, block=(1, None), scale=bf16)

# The config's settings, and what makes a matrix.
QUANTIZERS = {
    "modelopt-nvfp4": (modelopt("NVFP4", group_size=16), nvfp4),
    # vLLM's own kernels keep one global scale for stacked matrices.
    "modelopt-nvfp4-tied": (modelopt("NVFP4", group_size=16), partial(nvfp4, same_factor=True)),
    "modelopt-fp8": (modelopt("FP8"), partial(eight_bits, block=(None, None))),
    "fp8-block": (_FP8, _blocks),
    "fp8-ue8m0": (_FP8 | {"scale_fmt": "ue8m0"}, partial(_blocks, scale=ml_dtypes.float8_e8m0fnu)),
    "compressed-nvfp4": (
        compressed(
            "nvfp4-pack-quantized", type="float", num_bits=4, strategy="tensor_group", group_size=16
        ),
        partial(nvfp4, compressed=True),
    ),
    "compressed-fp8": (_by_row("float-quantized", "float"), _rows),
    "compressed-w8a8": (_by_row("int-quantized", "int"), partial(_rows, element=np.int8)),
    "compressed-w4a16": (_packed(symmetric=True), packed),
    "compressed-w8a16": (_packed(8, None, symmetric=True), partial(packed, bits=8, group=None)),
    "compressed-zeros": (_packed(symmetric=False), partial(packed, symmetric=False)),
    "compressed-scattered": (
        _packed(4, 32, actorder="group"),
        partial(packed, group=32, scattered=True),
    ),
    "awq": (
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 128,
            "zero_point": True,
            "version": "gemm",
        },
        awq,
    ),
    "gptq": (_GPTQ, partial(gptq, symmetric=True)),
    "gptq-v2": (_GPTQ | {"checkpoint_format": "gptq_v2", "sym": False}, partial(gptq, version=2)),
    "gptq-8-by-row": (_GPTQ | {"bits": 8, "group_size": -1}, partial(gptq, bits=8, group=None)),
    "gptq-scattered": (
        _GPTQ | {"group_size": 32, "desc_act": True},
        partial(gptq, group=32, symmetric=True, scattered=True),
    ),
    "mlx-4": ({"bits": 4, "group_size": 64}, mlx),
    "mlx-8": ({"bits": 8, "group_size": 64, "mode": "affine"}, partial(mlx, bits=8)),
}


def save(folder, config, tensors):
    from safetensors.numpy import save_file

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    arrays = {name: np.array(one, order="C") for name, one in tensors.items()}
    save_file(arrays, folder / "model.safetensors", {"format": "pt"})
    return folder
