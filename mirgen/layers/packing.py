"""`mg.pack`."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from mirgen import ops
from mirgen.backends.cuda.driver import gpu
from mirgen.errors import MirgenError
from mirgen.ir.formats import Format
from mirgen.ir.layouts import COLUMN, GROUPED, LINEAR, PACKED
from mirgen.ir.pairings import byte_obstacle
from mirgen.runtime.arrays import Library, adopt, library_of
from mirgen.runtime.quantized import QuantizedTensor
from mirgen.runtime.views import CPU

WeightT = TypeVar("WeightT")

_ALIGNMENT = 16
_BATCH_BYTES = 2**16


def pack(weight: WeightT, input_format: Format | None = None) -> WeightT:
    """A weight `[N, K]`, or a bank `[matrices, N, K]`, arranged for the fastest products.

    Weights of 4 bits are copied into the packed layout, which only matrix products read and which
    is not meant to be saved. That is not done for one that meets rows of `input_format` on the
    8-bit tensor cores, nor for an MXFP4 weight with a NaN, or a value beyond 2^15 or under 2^-110.
    Other weights are copied only if their rows are not aligned. A copy shares nothing with
    `weight`, and is ready for any stream, since this waits for it.
    """
    if not isinstance(input_format, Format | None):
        raise MirgenError(f"pack: input_format must be a format, not {input_format!r}")
    packed: Any = _pack(weight, input_format)
    array = packed.data if isinstance(packed, QuantizedTensor) else packed
    if packed is not weight or _library(array).borrows:
        wait_for(array)
    return packed  # type: ignore[no-any-return]


def as_packed(format: Format, input_format: Format | None) -> Format:
    """The type, in a variant, of what `pack` usually returns."""
    # The 8-bit tensor cores take codes in the order in which they are stored.
    takes_codes = input_format is not None and not byte_obstacle(input_format, format)
    return format.packed if format.packs and not takes_codes else format


def wait_for(array: Any) -> None:
    """Until the copies that make it have ended."""
    library = _library(array)
    if (device := library.view(array).device) != CPU:
        gpu(device).finish(library.current_stream(device))


def _pack(weight: Any, input_format: Format | None) -> Any:
    if not isinstance(weight, QuantizedTensor):
        array = adopt(weight)
        return array if _is_aligned(array) else _copy(array)
    _check_shape(weight.shape)
    if weight._layout is PACKED:
        return weight
    format = weight.format
    keeps_tiles = weight._layout.is_tiled and not format.has_staged_scales
    if as_packed(format, input_format) is format or keeps_tiles or weight._layout is GROUPED:
        return weight if _is_aligned(weight.data) else _copy_whole(weight)
    data = weight.data if _is_aligned(weight.data) else _copy(weight.data)
    is_bank = len(weight.shape) == 3
    if not format.has_staged_scales:
        [data] = _in_batches(lambda bank: [ops.pack_nibbles(bank)], data if is_bank else data[None])
        return weight._packed(data if is_bank else data[0], *map(_copy, weight._parts[1:]))
    parts = (data, weight.scales) if is_bank else (data[None], weight.scales[None])
    bank = QuantizedTensor(format, *parts, None, weight.layout)
    data, scales, *inexact = _in_batches(ops.pack_fp4, bank)
    if inexact and _any(*inexact):
        return _copy_whole(weight)
    data, scales = (part if is_bank else part[0] for part in (data, scales))
    return weight._packed(data, scales, None, _copy(weight.global_scale))


def _copy_whole(weight: QuantizedTensor[Any]) -> QuantizedTensor[Any]:
    # A copy of column scales has its rows in order.
    layout = LINEAR.name if weight._layout is COLUMN else weight.layout
    data, scales, zeros, factor = map(_copy, weight._parts)
    return QuantizedTensor(weight.format, data, scales, factor, layout, zeros=zeros)


def _copy(array: Any) -> Any:
    return array if isinstance(array, float | None) else _library(array).contiguous_copy(array)


def _in_batches(arrange: Callable[[Any], Iterable[Any]], bank: Any) -> list[Any]:
    """The reference takes fifty times its input in memory, so NumPy banks go in batches."""
    is_quantized = isinstance(bank, QuantizedTensor)
    data = bank.data if is_quantized else bank
    step = max(1, _BATCH_BYTES // max(1, math.prod(data.shape[1:])))
    slices = not is_quantized or bank._layout is LINEAR
    if not isinstance(data, np.ndarray) or not slices or len(bank) <= step:
        return list(arrange(bank))
    batches = [arrange(bank[start : start + step]) for start in range(0, len(bank), step)]
    return [np.concat(parts) for parts in zip(*batches, strict=True)]


def _any(flags: Any) -> bool:
    # CuPy would compile a kernel for this.
    return bool((flags.get() if hasattr(flags, "get") else flags).any())


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        raise MirgenError(
            f"pack: the weight has shape {shape}, but must be [N, K] or [matrices, N, K]"
        )


def _library(array: Any) -> Library:
    library = library_of(type(array))
    if library is None:
        raise MirgenError(
            f"pack: the weight must be an array or an mg.QuantizedTensor, "
            f"not {type(array).__name__}"
        )
    return library


def _is_aligned(array: Any) -> bool:
    library = _library(array)
    view = library.view(array)
    _check_shape(view.shape)
    offsets = [library.address(array), *(stride * view.itemsize for stride in view.strides[:-1])]
    return view.strides[-1] in (0, 1) and all(one >= 0 and one % _ALIGNMENT == 0 for one in offsets)
