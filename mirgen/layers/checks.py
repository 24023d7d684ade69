"""Refuses weights that do not fit together when a layer is built, and not at its first call."""

from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.formats import Format
from mirgen.ir.layouts import GROUPED
from mirgen.runtime.arrays import adopt, device_name, library_of
from mirgen.runtime.quantized import QuantizedTensor


@attrs.frozen
class Facts:
    name: str
    shape: tuple[int, ...]
    # The name of its type or format.
    type: str
    device: int


def _facts(name: str, value: Any) -> Facts:
    if isinstance(value, QuantizedTensor):
        type_name = f"{value.layout} {value.format}"
        return attrs.evolve(_facts(name, value.data), shape=value.shape, type=type_name)
    value = adopt(value)
    library = library_of(type(value))
    if library is None:
        raise MirgenError(f"{name} must be an array, not {type(value).__name__}")
    view = library.view(value)
    return Facts(name, view.shape, view.dtype, view.device)


def check_weight(name: str, weight: Any, axes: tuple[str, ...]) -> Facts:
    facts = _facts(name, weight)
    is_quantized = isinstance(weight, QuantizedTensor) and weight._layout is not GROUPED
    if not is_quantized and facts.type not in ("bf16", "f16"):
        raise MirgenError(f"{name} is {facts.type}, but must be bf16, f16 or a quantized weight")
    if len(facts.shape) != len(axes) or 0 in facts.shape:
        raise MirgenError(f"{name} has shape {facts.shape}, but must be [{', '.join(axes)}]")
    return facts


def check_fit(facts: Facts, shape: tuple[int, ...], first: Facts) -> None:
    if facts.shape != shape:
        raise MirgenError(
            f"{facts.name} has shape {facts.shape}, but {first.name} of {first.shape} needs {shape}"
        )
    if facts.device != first.device:
        here, there = device_name(facts.device), device_name(first.device)
        raise MirgenError(f"{facts.name} is on {here}, but {first.name} is on {there}")


def check_input_format(format: object, *weights: Facts) -> None:
    if format is None:
        return
    if not isinstance(format, Format) or format._arrangement:
        raise MirgenError(f"input_format must be a format such as mg.fp8_row, not {format!r}")
    for weight in weights:
        if weight.type == "f16":
            raise MirgenError(f"{weight.name} is f16, but quantized rows need bf16 or a format")
        if not format.fits(weight.shape[-1]):
            raise MirgenError(
                f"input_format {format} needs rows of a multiple of {format.row_multiple}, "
                f"but {weight.name} takes rows of {weight.shape[-1]}"
            )


def check_columns(name: str, columns: Any, weight: Facts) -> None:
    if columns is not None:
        facts = _facts(name, columns)
        if facts.type not in ("i32", "u32", "i64"):
            raise MirgenError(f"{name} is {facts.type}, but must be i32, u32 or i64")
        check_fit(facts, (*weight.shape[:-2], weight.shape[-1]), weight)


def check_bias(name: str, bias: Any, shape: tuple[int, ...], weight: Facts) -> None:
    if bias is not None:
        facts = _facts(name, bias)
        if facts.type not in ("bf16", "f16", "f32"):
            raise MirgenError(f"{name} is {facts.type}, but must be bf16, f16 or f32")
        check_fit(facts, shape, weight)
