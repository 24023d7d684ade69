"""`mg.pack`."""

import math
from typing import Any, TypeVar

import numpy as np

from mirgen import ops
from mirgen.errors import MirgenError
from mirgen.language.types import mxfp4, nvfp4
from mirgen.runtime.arrays import adopt, library_of
from mirgen.runtime.quantized import QuantizedTensor

WeightT = TypeVar("WeightT")

_ALIGNMENT = 16
_BATCH_BYTES = 2**16


def pack(weight: WeightT) -> WeightT:
    """A weight `[N, K]`, or a bank `[matrices, N, K]`, arranged for the fastest products.

    FP4 weights are copied into the packed layout, which only matrix products read and which is
    not meant to be saved. Other weights are copied only if their rows are not aligned. So is an
    MXFP4 weight with a NaN, or a value beyond 2^15 or under 2^-110; finding that out waits for the
    GPU.
    """
    given: Any = weight
    if not isinstance(given, QuantizedTensor):
        return _aligned(given)  # type: ignore[no-any-return]
    _check_shape(given.shape)
    if given.layout == "packed":
        return weight
    format, scales, factor = given.format, given.scales, given.global_scale
    given = QuantizedTensor(format, _aligned(given.data), scales, factor, given.layout)
    if format not in (nvfp4, mxfp4) or given.layout == "grouped":
        return given  # type: ignore[no-any-return]
    is_bank = len(given.shape) == 3
    bank = (
        given
        if is_bank
        else QuantizedTensor(format, given.data[None], scales[None], None, given.layout)
    )
    data, scales, *inexact = _pack_bank(bank)
    if format == mxfp4 and _any(*inexact):
        return given  # type: ignore[no-any-return]
    data, scales = (part if is_bank else part[0] for part in (data, scales))
    return given._packed(data, scales, factor)  # type: ignore[no-any-return]


def _pack_bank(bank: QuantizedTensor[Any]) -> list[Any]:
    """The reference takes fifty times its input in memory, so NumPy banks go in batches."""
    step = max(1, _BATCH_BYTES // max(1, math.prod(bank.data.shape[1:])))
    if not isinstance(bank.data, np.ndarray) or bank.layout != "linear" or len(bank) <= step:
        return list(ops.pack_fp4(bank))
    batches = [ops.pack_fp4(bank[start : start + step]) for start in range(0, len(bank), step)]
    return [np.concat(parts) for parts in zip(*batches, strict=True)]


def _any(flags: Any) -> bool:
    # CuPy would compile a kernel for this.
    return bool((flags.get() if hasattr(flags, "get") else flags).any())


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) not in (2, 3):
        raise MirgenError(
            f"pack: the weight has shape {shape}, but must be [N, K] or [matrices, N, K]"
        )


def _aligned(array: Any) -> Any:
    array = adopt(array)
    library = library_of(type(array))
    if library is None:
        raise MirgenError(
            f"pack: the weight must be an array or an mg.QuantizedTensor, "
            f"not {type(array).__name__}"
        )
    view = library.view(array)
    _check_shape(view.shape)
    offsets = [library.address(array), *(stride * view.itemsize for stride in view.strides[:-1])]
    if view.strides[-1] in (0, 1) and all(one >= 0 and one % _ALIGNMENT == 0 for one in offsets):
        return array
    return library.contiguous_copy(array)
