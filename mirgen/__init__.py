"""A kernel compiler for quantized LLM inference.

The names here and in `mirgen.ops` are the public interface. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mirgen.decorators import Operator, kernel, operator, pipeline
from mirgen.errors import MirgenError
from mirgen.language.dims import Dim
from mirgen.language.functions import (
    abs,
    arange,
    clip,
    concat,
    exp,
    gelu_erf,
    gelu_tanh,
    log,
    max,
    maximum,
    mean,
    minimum,
    rsqrt,
    sigmoid,
    silu,
    sqrt,
    stack,
    sum,
    tanh,
    where,
)
from mirgen.language.parameters import Choice, Scalar, Tensor
from mirgen.language.quantization import assemble, quantize
from mirgen.language.requests import Schedule
from mirgen.language.types import (
    DType,
    Format,
    bf16,
    e2m1,
    e4m3,
    e8m0,
    f16,
    f32,
    fp8_group128,
    fp8_row,
    i32,
    i64,
    mxfp4,
    mxfp8,
    nvfp4,
    u8,
    u32,
)
from mirgen.language.values import Value
from mirgen.runtime.launcher import workspace_bytes
from mirgen.runtime.quantized import QuantizedTensor

__all__ = [
    "Choice",
    "DType",
    "Dim",
    "Format",
    "MirgenError",
    "Operator",
    "QuantizedTensor",
    "Scalar",
    "Schedule",
    "Tensor",
    "Value",
    "abs",
    "arange",
    "assemble",
    "bf16",
    "clip",
    "concat",
    "e2m1",
    "e4m3",
    "e8m0",
    "exp",
    "f16",
    "f32",
    "fp8_group128",
    "fp8_row",
    "gelu_erf",
    "gelu_tanh",
    "i32",
    "i64",
    "kernel",
    "log",
    "max",
    "maximum",
    "mean",
    "minimum",
    "mxfp4",
    "mxfp8",
    "nvfp4",
    "operator",
    "pipeline",
    "quantize",
    "rsqrt",
    "sigmoid",
    "silu",
    "sqrt",
    "stack",
    "sum",
    "tanh",
    "u8",
    "u32",
    "where",
    "workspace_bytes",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Loaded on first use, since the stock specs import this package.
        if name == "ops":
            return importlib.import_module(f"mirgen.{name}")
        raise AttributeError(f"module 'mirgen' has no attribute {name!r}")
