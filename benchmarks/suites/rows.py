"""The stock row operators."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import torch

import mirgen as mg
from benchmarks.cases import Case, Table
from benchmarks.inputs import GLOBAL_SCALE, integers, normal, scalar, stored_bytes
from benchmarks.peers import row_formulas
from benchmarks.row_cases import COMPILED, Arguments, RowOperator
from mirgen import ops

MANY_ROWS = 16_384
SHAPES = ((MANY_ROWS, 4096), (MANY_ROWS, 7168), (128, 4096), (1, 4096))
VOCABULARY = 151_936


def tables() -> list[Table]:
    by_operator = zip(*(cases(rows, hidden) for rows, hidden in SHAPES), strict=True)
    return [Table("Row operators", [case for group in by_operator for case in group], COMPILED)]


def cases(rows: int, hidden: int) -> Iterator[Case]:
    def case(name: str, operator: RowOperator, format: mg.Format) -> Case:
        traffic = stored_bytes(rows * hidden) + stored_bytes(rows * hidden, format)
        return operator.case(f"{name} {rows}x{hidden}", traffic)

    yield case("rms_norm_nvfp4", _rms_norm_nvfp4(rows, hidden), mg.nvfp4)
    for format in (mg.nvfp4, mg.mxfp4, mg.mxfp8):
        yield case(f"quantize {format}", _quantize(rows, hidden, format), format)
    for format in (mg.nvfp4, mg.mxfp8):
        yield case(f"dequantize {format}", _dequantize(rows, hidden, format), format)
    yield case("embedding mxfp8", _embedding(rows, hidden), mg.mxfp8)


def _global_scale(format: mg.Format) -> Arguments:
    return {"global_scale": scalar(GLOBAL_SCALE)} if format.global_scale else {}


def _rms_norm_nvfp4(rows: int, hidden: int) -> RowOperator:
    return RowOperator(
        ops.rms_norm_nvfp4,
        row_formulas.rms_norm_nvfp4,
        lambda: {"x": normal(rows, hidden), "weight": normal(hidden), **_global_scale(mg.nvfp4)},
        quantizes=True,
    )


def _quantize(rows: int, hidden: int, format: mg.Format) -> RowOperator:
    return RowOperator(
        partial(ops.quantize, format=format),
        partial(row_formulas.quantize, format=format.name),
        lambda: {"x": normal(rows, hidden), **_global_scale(format)},
        tolerance=0,
        quantizes=True,
    )


def _quantized(rows: int, hidden: int, format: mg.Format) -> Arguments:
    global_scale = _global_scale(format)
    q = ops.quantize(normal(rows, hidden), format, global_scale.get("global_scale"))
    return {"data": q.data, "scales": q.scales, **global_scale}


def _dequantize(rows: int, hidden: int, format: mg.Format) -> RowOperator:
    return RowOperator(
        lambda **parts: ops.dequantize(mg.QuantizedTensor(format, **parts)),
        partial(row_formulas.dequantize, format=format.name),
        partial(_quantized, rows, hidden, format),
        per_row=("data", "scales"),
        tolerance=0,
    )


@lru_cache(maxsize=1)
def _embedding_table(hidden: int) -> Arguments:
    """Many times the size of L2, so the turns can share it."""
    return _quantized(VOCABULARY, hidden, mg.mxfp8)


def _embedding(rows: int, hidden: int) -> RowOperator:
    def embedding(data: torch.Tensor, scales: torch.Tensor, ids: torch.Tensor) -> Any:
        return ops.embedding(mg.QuantizedTensor(mg.mxfp8, data, scales), ids)

    return RowOperator(
        embedding,
        row_formulas.mxfp8_embedding,
        lambda: {**_embedding_table(hidden), "ids": integers(rows, VOCABULARY)},
        per_row=("ids",),
        tolerance=0,
        gathered={"data": "ids", "scales": "ids"},
    )
