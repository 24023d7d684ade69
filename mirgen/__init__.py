"""A kernel compiler for quantized LLM inference.

The public interface is the names here, in `mirgen.ops` and in `mirgen.layers`, and
`mirgen.layers.transformers.convert`. Every other module is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mirgen.api.decorators import Operator, kernel, operator, pipeline
from mirgen.api.launcher import workspace_bytes
from mirgen.errors import MirgenError
from mirgen.ir.dims import Dim
from mirgen.ir.elements import Table
from mirgen.ir.formats import (
    Format,
    fp8_block128,
    fp8_group128,
    fp8_row,
    fp8_tensor,
    int8_row,
    mxfp4,
    mxfp8,
    nvfp4,
)
from mirgen.ir.parameters import Choice, Scalar, Tensor
from mirgen.ir.requests import Schedule
from mirgen.ir.types import (
    DType,
    bf16,
    boolean,
    e2m1,
    e4m3,
    e8m0,
    f16,
    f32,
    i4,
    i8,
    i32,
    i64,
    u4,
    u8,
    u32,
)
from mirgen.language.einsum import einsum
from mirgen.language.functions import (
    abs,
    arange,
    ceil,
    clip,
    concat,
    cos,
    exp,
    exp2,
    floor,
    gelu_erf,
    gelu_tanh,
    log,
    log1p,
    maximum,
    minimum,
    require_at_most,
    rsqrt,
    sigmoid,
    silu,
    sin,
    sqrt,
    stack,
    take_along,
    tanh,
    uniform,
    where,
)
from mirgen.language.functions import round as round
from mirgen.language.groups import Groups
from mirgen.language.products import matmul
from mirgen.language.quantization import assemble, quantize, without_global_scale
from mirgen.language.reductions import argmax, cumsum, max, mean, span, sum, top_k
from mirgen.language.reductions import min as min
from mirgen.language.scattering import scatter
from mirgen.language.values import Value
from mirgen.runtime.quantized import QuantizedTensor

bool = boolean

# Without `bool`, `min` and `round`, with which `from mirgen import *` would hide Python's own.
__all__ = [
    "Choice",
    "DType",
    "Dim",
    "Format",
    "Groups",
    "MirgenError",
    "Operator",
    "QuantizedTensor",
    "Scalar",
    "Schedule",
    "Table",
    "Tensor",
    "Value",
    "abs",
    "arange",
    "argmax",
    "assemble",
    "bf16",
    "ceil",
    "clip",
    "concat",
    "cos",
    "cumsum",
    "e2m1",
    "e4m3",
    "e8m0",
    "einsum",
    "exp",
    "exp2",
    "f16",
    "f32",
    "floor",
    "fp8_block128",
    "fp8_group128",
    "fp8_row",
    "fp8_tensor",
    "gelu_erf",
    "gelu_tanh",
    "i4",
    "i8",
    "i32",
    "i64",
    "int8_row",
    "kernel",
    "log",
    "log1p",
    "matmul",
    "max",
    "maximum",
    "mean",
    "minimum",
    "mxfp4",
    "mxfp8",
    "nvfp4",
    "operator",
    "pack",
    "pipeline",
    "quantize",
    "require_at_most",
    "rsqrt",
    "scatter",
    "sigmoid",
    "silu",
    "sin",
    "span",
    "sqrt",
    "stack",
    "sum",
    "take_along",
    "tanh",
    "top_k",
    "u4",
    "u8",
    "u32",
    "uniform",
    "where",
    "without_global_scale",
    "workspace_bytes",
]

if TYPE_CHECKING:
    from mirgen.layers.packing import pack
else:

    def __getattr__(name: str) -> Any:
        # Loaded on first use, since the stock specs import this package.
        if name in ("ops", "layers"):
            return importlib.import_module(f"mirgen.{name}")
        if name == "pack":
            return importlib.import_module("mirgen.layers.packing").pack
        raise AttributeError(f"module 'mirgen' has no attribute {name!r}")
