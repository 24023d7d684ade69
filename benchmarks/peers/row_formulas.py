"""The mathematics of the row operators in PyTorch, under the same parameter names."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.peers.formats import Quantized, Quantizers, decode, tile, to_fp8_group128
from benchmarks.peers.moe_formulas import swiglu, weighted_sum

EPS = 1e-6
SOFT_CAP = 30.0


def _normalize(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + EPS)


def _tiled_nvfp4(to: Quantizers, y: Tensor, global_scale: Tensor) -> Quantized:
    data, scales = to.nvfp4(y.bfloat16(), global_scale)
    return data, tile(scales)


def rms_norm_nvfp4(to: Quantizers, x: Tensor, weight: Tensor, global_scale: Tensor) -> Quantized:
    return _tiled_nvfp4(to, _normalize(x) * weight, global_scale)


def quantize(
    to: Quantizers, x: Tensor, global_scale: Tensor | None = None, *, format: str
) -> Quantized:
    if format == "nvfp4":
        return to.nvfp4(x, global_scale)
    return to.mxfp4(x) if format == "mxfp4" else to.mxfp8(x)


def dequantize(
    data: Tensor, scales: Tensor, global_scale: Tensor | None = None, *, format: str
) -> Tensor:
    values = decode(format, data, scales)
    return (values if global_scale is None else values * global_scale).bfloat16()


def mxfp8_embedding(data: Tensor, scales: Tensor, ids: Tensor) -> Tensor:
    return decode("mxfp8", data[ids], scales[ids]).bfloat16()


def add_rms_norm_nvfp4(
    to: Quantizers, x: Tensor, residual: Tensor, weight: Tensor, global_scale: Tensor
) -> Quantized:
    return rms_norm_nvfp4(to, residual.add_(x), weight, global_scale)


def swiglu_nvfp4(to: Quantizers, x: Tensor, global_scale: Tensor) -> Quantized:
    return _tiled_nvfp4(to, swiglu(x), global_scale)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    # Flipping the halves is one elementwise kernel, where torch.cat may be several.
    halves = x.unflatten(-1, (2, -1))
    cos, sin = angles[:, None, None].chunk(2, -1)
    signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * cos + halves.flip(-2) * sin * signs).flatten(-2)


def qk_norm_rope_cache(
    q: Tensor, k: Tensor, v: Tensor, q_weight: Tensor, k_weight: Tensor, cos_sin: Tensor,
    positions: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, k_scale: Tensor,
    v_scale: Tensor,
) -> Tensor:  # fmt: skip
    angles = cos_sin[positions]
    k_cache[slots] = (_rotate(_normalize(k) * k_weight, angles) * (1 / k_scale)).to(k_cache.dtype)
    v_cache[slots] = (v.float() * (1 / v_scale)).to(v_cache.dtype)
    return _rotate(_normalize(q) * q_weight, angles).bfloat16()


def gated_rms_norm_fp8(x: Tensor, gate: Tensor, weight: Tensor) -> Quantized:
    y = _normalize(x) * weight * functional.silu(gate.float())
    return to_fp8_group128(y.bfloat16().flatten(1))


def hadamard_mxfp4(to: Quantizers, x: Tensor, hadamard: Tensor) -> Quantized:
    return to.mxfp4((x.view(-1, len(hadamard)) @ hadamard).view(x.shape))


def combine_add_rms_norm(
    expert_outputs: Tensor, routing: Tensor, shared: Tensor, shared_gate: Tensor,
    residual: Tensor, weight: Tensor,
) -> Tensor:  # fmt: skip
    update = weighted_sum(expert_outputs, routing) + torch.sigmoid(shared_gate.float()) * shared
    return (_normalize(residual.add_(update)) * weight).bfloat16()


def ada_layer_norm_nvfp4(
    to: Quantizers, x: Tensor, scale: Tensor, shift: Tensor, global_scale: Tensor
) -> Quantized:
    normal = functional.layer_norm(x.float(), x.shape[-1:], eps=EPS)
    return _tiled_nvfp4(to, normal * (1 + scale[:, None].float()) + shift[:, None], global_scale)


def soft_capped_softmax(logits: Tensor) -> Tensor:
    return torch.softmax(SOFT_CAP * torch.tanh(logits.float() * (1 / SOFT_CAP)), -1)
