"""Humming's FP4 products, under its own tuning."""

import importlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

import mirgen as mg
from benchmarks.peers import installed

_WEIGHT_CONFIGS = {
    mg.nvfp4: {"group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    mg.mxfp4: {"group_size": 32, "scale_dtype": "float8e8m0"},
}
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

    def __str__(self) -> str:
        return self.gemm_type + " padded" * self.padded + " PDL" * self.dependent_launch


def settings_to_try(rows: int, n: int, k: int, *gemm_types: str) -> Iterator[Settings]:
    """The choices that Humming leaves to its caller. There are none if it is not installed."""
    if installed("humming"):
        paddings = (False, True) if n % _WHOLE_N or k % _WHOLE_K else (False,)
        launches = (False, True) if rows <= _FEW_ROWS else (False,)
        yield from itertools.starmap(Settings, itertools.product(gemm_types, paddings, launches))


class Product:
    """A matrix or a bank in Humming's own layout, tuned for `rows` rows of output."""

    def __init__(
        self,
        weight: mg.QuantizedTensor[Any],
        rows: int,
        settings: Settings,
        bias: torch.Tensor | None = None,
    ) -> None:
        self._layer = _load(weight, bias, settings.padded)
        tuning = importlib.import_module("humming.tune").get_heuristics_config(
            self._layer.humming_config, rows, gemm_type=settings.gemm_type
        )
        if settings.dependent_launch:
            tuning = tuning | {"use_pdl": True}
        self._tile_rows = tuning["block_shape"][0]
        self._configs = {
            "compute_config": json.dumps({"gemm_type": settings.gemm_type}),
            "tuning_config": json.dumps(tuning),
        }

    def __call__(self, x: torch.Tensor, **routing: Any) -> torch.Tensor:
        return self._layer(x, **routing, **self._configs)

    def indexed(self, ids: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """Multiplies row t of x by each expert in `ids[t]`. Its tables are made here, untimed."""
        generate = importlib.import_module("humming.testing.data").generate_moe_tensors
        tables = generate(ids, self._layer.num_experts, "indexed", self._tile_rows)[2:]
        routing = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))
        return lambda x: self(x, top_k=ids.shape[1], **routing)


def _load(weight: mg.QuantizedTensor[Any], bias: torch.Tensor | None, padded: bool) -> Any:
    *experts, n, k = weight.shape
    layer_type = importlib.import_module("humming.layer").HummingLayer
    with torch.device(weight.data.device):
        layer = layer_type(
            shape_n=n,
            shape_k=k,
            weight_config={"dtype": "float4e2m1", **_WEIGHT_CONFIGS[weight.format]},
            pad_n_to_multiple=_WHOLE_N if padded else _NARROWEST_N,
            pad_k_to_multiple=_WHOLE_K if padded else 1,
            num_experts=experts[0] if experts else None,
            has_bias=bias is not None,
            torch_dtype=torch.bfloat16,
        )
    tensors = {
        "weight": weight.data.view(torch.int32),
        "weight_scale": weight.scales.view(layer.weight_scale.dtype),
        "weight_scale_2": weight.global_scale,
        "bias": bias,
    }
    layer.load_from_tensors({name: one for name, one in tensors.items() if one is not None})
    layer.transform()
    return layer
