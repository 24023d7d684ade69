"""The quantized formats in plain PyTorch, arranged so that torch.compile fuses them well."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import attrs
import torch

import mirgen as mg

# Data, then scales.
Quantized: TypeAlias = tuple[torch.Tensor, torch.Tensor]


def _blocks(x: torch.Tensor, length: int) -> torch.Tensor:
    return x.float().unflatten(-1, (-1, length))


def _e2m1_codes(x: torch.Tensor) -> torch.Tensor:
    size = x.abs()
    # Codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
    code = torch.minimum(torch.minimum(2 * size, size + 2), 0.5 * size + 4).clamp(max=7).round()
    return code.to(torch.int32) + torch.where(x < 0, 8, 0).to(torch.int32)


def _to_fp4(
    x: torch.Tensor, block: int, scale_for: Callable[[torch.Tensor], Quantized]
) -> Quantized:
    """`scale_for` turns a block's largest magnitude into its stored scale and its multiplier."""
    # The maximum runs over bytes rather than values, so that the packing joins its kernel.
    even, odd = _blocks(x[..., 0::2], block // 2), _blocks(x[..., 1::2], block // 2)
    scales, factor = scale_for(torch.maximum(even.abs(), odd.abs()).amax(-1, keepdim=True))
    data = _e2m1_codes(even * factor) + 16 * _e2m1_codes(odd * factor)
    return data.to(torch.uint8).flatten(-2), scales.squeeze(-1)


def _power_of_two(biased_exponent: torch.Tensor) -> torch.Tensor:
    return (biased_exponent << 23).view(torch.float32)


def _e8m0_scale(amax: torch.Tensor, top: float) -> Quantized:
    rounded_up = ((amax * (1 / top)).view(torch.int32) + (2**23 - 1)) >> 23
    return rounded_up.to(torch.uint8), _power_of_two(254 - rounded_up)


def to_nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> Quantized:
    def scale_for(amax: torch.Tensor) -> Quantized:
        scale = (amax / (6 * global_scale)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        return scale, 1 / (scale.float() * global_scale)

    return _to_fp4(x, 16, scale_for)


def to_mxfp4(x: torch.Tensor) -> Quantized:
    return _to_fp4(x, 32, lambda amax: _e8m0_scale(amax, 6))


def to_mxfp8(x: torch.Tensor) -> Quantized:
    blocks = _blocks(x, 32)
    scales, factor = _e8m0_scale(blocks.abs().amax(-1, keepdim=True), 448)
    return (blocks * factor).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


def to_fp8_group128(x: torch.Tensor) -> Quantized:
    blocks = _blocks(x, 128)
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    return (blocks / scales).to(torch.float8_e4m3fn).flatten(-2), scales.squeeze(-1)


def _from_e2m1(data: torch.Tensor) -> torch.Tensor:
    shifts = torch.arange(0, 8, 4, dtype=torch.int32, device=data.device)
    codes = (data[..., None].to(torch.int32) >> shifts).flatten(-2)
    size = codes & 7
    value = torch.where(size < 2, 0.5 * size, ((size + 252) << 22).view(torch.float32))
    return torch.where((codes & 8) == 0, value, -value)


def decode(format: str, data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """The f32 values of bytes with linear scales, before any global scale."""
    codes = _from_e2m1(data) if format.endswith("fp4") else data.view(torch.float8_e4m3fn)
    if format == "nvfp4":
        scales = scales.view(torch.float8_e4m3fn).float()
    elif format.startswith("mx"):
        scales = _power_of_two(scales.to(torch.int32))
    return (_blocks(codes, codes.shape[-1] // scales.shape[-1]) * scales[..., None]).flatten(-2)


def _from_integers(data: torch.Tensor, bits: int, signed: bool) -> torch.Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.int16, device=data.device)
    codes = (data[..., None].to(torch.int16) >> shifts).flatten(-2) % 2**bits
    return torch.where(codes >= 2 ** (bits - 1), codes - 2**bits, codes) if signed else codes


def decode_as(
    format: mg.Format, data: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None
) -> torch.Tensor:
    """`decode` by a format's fields, for checks. Each row has its own scales and zero points."""
    if format.element is mg.e2m1:
        codes = _from_e2m1(data)
    elif format.element is mg.e4m3:
        codes = data.view(torch.float8_e4m3fn)
    else:
        codes = _from_integers(data, format.element.bits, format.element in (mg.i4, mg.i8))
    if format.scale is mg.e4m3:
        scales = scales.view(torch.float8_e4m3fn)
    elif format.scale is mg.e8m0:
        scales = _power_of_two(scales.to(torch.int32))
    blocks = _blocks(codes, codes.shape[-1] // scales.shape[-1])
    if zeros is not None:
        blocks = blocks - zeros[..., None].float()
    return (blocks * scales[..., None].float()).flatten(-2)


def pad_rows(matrix: torch.Tensor) -> torch.Tensor:
    """To a multiple of 4, so that each column of f32 scales can start on 16 bytes."""
    return torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % 4))


def by_column(scales: torch.Tensor) -> torch.Tensor:
    """[columns, padded rows], contiguous."""
    return pad_rows(scales).T.contiguous()


def tile(scales: torch.Tensor) -> torch.Tensor:
    scales = scales.view(torch.uint8).flatten(0, -2)
    rows, columns = scales.shape
    if rows % 128 or columns % 4:
        scales = torch.nn.functional.pad(scales, (0, -columns % 4, 0, -rows % 128))
    return scales.reshape(-1, 4, 32, scales.shape[1] // 4, 4).transpose(1, 3).flatten()


def untile(tiled: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    across = -(-shape[-1] // 4)
    padded = tiled.reshape(-1, across, 32, 4, 4).transpose(1, 3).reshape(-1, 4 * across)
    return padded[: torch.Size(shape[:-1]).numel(), : shape[-1]].reshape(shape)


@attrs.frozen
class Quantizers:
    """One formulation of the formats."""

    nvfp4: Callable[[torch.Tensor, torch.Tensor], Quantized]
    mxfp4: Callable[[torch.Tensor], Quantized]
    mxfp8: Callable[[torch.Tensor], Quantized]


def plain() -> Quantizers:
    return Quantizers(to_nvfp4, to_mxfp4, to_mxfp8)


@cache
def torchao() -> Quantizers:
    package = "torchao.prototype.mx_formats"
    nvfp4_quantize = importlib.import_module(f"{package}.nvfp4_tensor").nvfp4_quantize
    to_mx = importlib.import_module(f"{package}.mx_tensor").to_mx
    rceil = importlib.import_module(package).ScaleCalculationMode.RCEIL

    def nvfp4(x: torch.Tensor, global_scale: torch.Tensor) -> Quantized:
        scales, data = nvfp4_quantize(x.flatten(0, -2), 16, global_scale)
        return data, scales

    def mx(x: torch.Tensor, element: torch.dtype) -> Quantized:
        scales, data = to_mx(x, element, 32, rceil)
        return data, scales

    return Quantizers(
        nvfp4, lambda x: mx(x, torch.float4_e2m1fn_x2), lambda x: mx(x, torch.float8_e4m3fn)
    )
