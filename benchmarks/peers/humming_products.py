"""Humming's products, under its own tuning."""

import importlib
import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import attrs
import torch

import mirgen as mg
from benchmarks.peers import installed
from benchmarks.peers.formats import by_column

# Its integer weights are unsigned under either name.
_TYPE_NAMES: dict[object, str] = {
    mg.e2m1: "float4e2m1",
    mg.e4m3: "float8e4m3",
    mg.e8m0: "float8e8m0",
    mg.i4: "int4",
    mg.u4: "int4",
    mg.i8: "int8",
}
_INPUT_TYPES: dict[object, torch.dtype] = {mg.e4m3: torch.float8_e4m3fn, mg.i8: torch.int8}
# Flipping these turns two's complement into the value plus half the range, which it stores.
_SIGN_BITS: dict[object, int] = {mg.i4: 0x88, mg.i8: 0x80}
# N must be a multiple of this, and its widest tiles need N and K to be multiples of the others.
_NARROWEST_N = 128
_WHOLE_N, _WHOLE_K = 256, 128
# Past this many rows, a microsecond of overlap between launches is not worth another compile.
_FEW_ROWS = 256


@attrs.frozen
class Settings:
    gemm_type: str
    padded: bool
    dependent_launch: bool
    # Whether x's scales lie column by column, which lets it load them by TMA.
    column_scales: bool = False

    def __str__(self) -> str:
        options = " padded" * self.padded + " PDL" * self.dependent_launch
        return self.gemm_type + options + " column scales" * self.column_scales


def settings_to_try(
    rows: int, n: int, k: int, *gemm_types: str, input_format: mg.Format | None = None
) -> Iterator[Settings]:
    """The choices that Humming leaves to its caller. There are none if it is not installed."""
    if not installed("humming"):
        return
    paddings = (False, True) if n % _WHOLE_N or k % _WHOLE_K else (False,)
    launches = (False, True) if rows <= _FEW_ROWS else (False,)
    has_columns = input_format is not None and input_format.scale_columns(k) > 1
    for gemm_type in gemm_types:
        layouts = (False, True) if has_columns and gemm_type != "indexed" else (False,)
        for choices in itertools.product(paddings, launches, layouts):
            yield Settings(gemm_type, *choices)


def arguments_for(x: Any, settings: Settings) -> tuple[torch.Tensor, ...]:
    """What a `Product` takes for x."""
    if not isinstance(x, mg.QuantizedTensor):
        return (x,)
    scales = by_column(x.scales) if settings.column_scales else x.scales
    return x.data.view(_INPUT_TYPES[x.format.element]), scales


class Product:
    """A matrix or a bank in Humming's own layout, tuned for `rows` rows of output."""

    def __init__(
        self,
        weight: mg.QuantizedTensor[Any],
        rows: int,
        settings: Settings,
        bias: torch.Tensor | None = None,
        input_format: mg.Format | None = None,
    ) -> None:
        self._layer = _load(weight, bias, input_format, settings.padded)
        compute = {
            "gemm_type": settings.gemm_type,
            "use_m_major_input_scale": settings.column_scales,
        }
        tuning = importlib.import_module("humming.tune").get_heuristics_config(
            self._layer.humming_config, rows, **compute
        )
        if settings.dependent_launch:
            tuning = tuning | {"use_pdl": True}
        self._tile_rows = tuning["block_shape"][0]
        self._configs = {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning)}

    def __call__(
        self, x: torch.Tensor, scales: torch.Tensor | None = None, **routing: Any
    ) -> torch.Tensor:
        return self._layer(x, input_scale=scales, **routing, **self._configs)

    def indexed(self, ids: torch.Tensor) -> Callable[..., torch.Tensor]:
        """Multiplies row t of x by each expert in `ids[t]`. Its tables are made here, untimed."""
        generate = importlib.import_module("humming.testing.data").generate_moe_tensors
        tables = generate(ids, self._layer.num_experts, "indexed", self._tile_rows)[2:]
        routing = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))
        return partial(self, top_k=ids.shape[1], **routing)


def _load(
    weight: mg.QuantizedTensor[Any],
    bias: torch.Tensor | None,
    input_format: mg.Format | None,
    padded: bool,
) -> Any:
    *experts, n, k = weight.shape
    layer_type = importlib.import_module("humming.layer").HummingLayer
    with torch.device(weight.data.device):
        layer = layer_type(
            shape_n=n,
            shape_k=k,
            weight_config=_weight_config(weight.format),
            input_config=_codes_config(input_format) if input_format else None,
            pad_n_to_multiple=_WHOLE_N if padded else _NARROWEST_N,
            pad_k_to_multiple=_WHOLE_K if padded else 1,
            num_experts=experts[0] if experts else None,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
    scales = weight.scales
    tensors = {
        "weight": (weight.data ^ _SIGN_BITS.get(weight.format.element, 0)).view(torch.int32),
        # Loading rounds a whole row's f32 scale to the bf16 that Humming has for it.
        "weight_scale": scales.view(layer.weight_scale.dtype) if scales.itemsize == 1 else scales,
        "zero_point": None if weight.zeros is None else _eight_rows_to_a_word(weight.zeros),
        "weight_scale_2": weight.global_scale,
        "bias": bias,
    }
    layer.load_from_tensors({name: one for name, one in tensors.items() if one is not None})
    layer.transform()
    return layer


def _codes_config(format: mg.Format) -> dict[str, Any]:
    return {"dtype": _TYPE_NAMES[format.element], "group_size": format.block_columns or 0}


def _weight_config(format: mg.Format) -> dict[str, Any]:
    config = _codes_config(format) | {"has_zero_point": format.zero is not None}
    if format.block_rows > 1:
        config["group_size_n"] = format.block_rows
    if format.scale.bits == 8:
        config["scale_dtype"] = _TYPE_NAMES[format.scale]
    if format.global_scale:
        config["scale_2_type"] = "tensor"
    return config


def _eight_rows_to_a_word(zeros: torch.Tensor) -> torch.Tensor:
    """4-bit zero points as [N / 8, blocks], with the first row in a word's lowest bits."""
    pairs = zeros[..., 0::2, :] | (zeros[..., 1::2, :] << 4)
    return pairs.mT.contiguous().view(torch.int32).mT
