"""A quantized tensor's arrays, held together and checked against each other."""

from __future__ import annotations

import math
from typing import Any, Generic, NoReturn, TypeVar

from mirgen.errors import MirgenError
from mirgen.ir.parameters import either, is_int, is_number
from mirgen.ir.types import DType, Format, e2m1, f32
from mirgen.runtime import scale_layouts
from mirgen.runtime.arrays import Library, adopt, device_name, library_of
from mirgen.runtime.views import View

ArrayT = TypeVar("ArrayT")

# The smallest number that rounds to a positive f32.
SMALLEST_SCALE = 2.0**-149


class QuantizedTensor(Generic[ArrayT]):
    """Codes, block scales and perhaps a global scale. Nothing is copied.

    `data` is `[..., rows, bytes]`. Linear and column scales have a column for each block. Tiled
    scales are flat, or `[matrices, bytes]` for a bank. `global_scale` is None (which means 1), a
    float, or an f32 array with one element or one for each entry of the first axis.
    """

    __slots__ = (
        "_bank",
        "_data",
        "_format",
        "_global_scale",
        "_layout",
        "_packed_shape",
        "_scale_target",
        "_scales",
        "_traits",
    )

    def __init__(
        self,
        format: Format,
        data: ArrayT,
        scales: ArrayT,
        global_scale: ArrayT | float | None = None,
        layout: str = "linear",
    ) -> None:
        try:
            if not isinstance(format, Format):
                raise MirgenError(f"format must be a format such as mg.nvfp4, not {format!r}")
            if not isinstance(layout, str) or layout not in format.layouts:
                layouts = either([*map(repr, format.layouts)])
                raise MirgenError(f"the layout of {format} is {layouts}, not {layout!r}")
            self._format, self._layout = format, layout
            self._packed_shape: tuple[int, int] | None = None
            self._data: Any = _as_stored("data", data, format.element)
            self._scales: Any = _as_stored("scales", scales, format.scale)
            self._take_global_scale(_checked_global_scale(format, global_scale), borrowed=False)
            self._bank = self._check_shapes()
            # All that a plan depends on besides the arrays, to be compared in one step.
            self._traits: tuple[Any, ...] = (format, layout, self._bank, None)
        except MirgenError as error:
            raise MirgenError(f"QuantizedTensor: {error}") from None

    @classmethod
    def _trusted(
        cls,
        format: Format,
        data: Any,
        scales: Any,
        layout: str,
        bank: bool,
        packed_shape: tuple[int, int] | None = None,
    ) -> QuantizedTensor[Any]:
        """For arrays that a launcher has made, where the checks would only cost time."""
        tensor = cls.__new__(cls)
        tensor._format, tensor._layout, tensor._bank = format, layout, bank
        tensor._data, tensor._scales, tensor._packed_shape = data, scales, packed_shape
        tensor._traits = (format, layout, bank, packed_shape)
        return tensor

    def _packed(self, data: Any, scales: Any, global_scale: Any) -> QuantizedTensor[Any]:
        """Matrices of this one's rows and columns, in the arrays of the packed layout."""
        matrix = (self.shape[-2], self.shape[-1])
        tensor = self._trusted(self._format, data, scales, "packed", data.ndim == 3, matrix)
        tensor._take_global_scale(global_scale, borrowed=True)
        return tensor

    def _with_arrays(self, data: Any, scales: Any, global_scale: Any) -> QuantizedTensor[Any]:
        """The same tensor, in copies of its arrays."""
        if self._layout == "packed":
            return self._packed(data, scales, global_scale)
        return QuantizedTensor(self._format, data, scales, global_scale, self._layout)

    def _take_global_scale(self, value: Any, borrowed: bool) -> None:
        """A borrowed one was a launcher's input, which a later `out=` must not overwrite."""
        self._global_scale: Any = value
        self._scale_target: Any = None if borrowed or type(value) is float else value

    @property
    def format(self) -> Format:
        return self._format

    @property
    def data(self) -> ArrayT:
        return self._data  # type: ignore[no-any-return]

    @property
    def scales(self) -> ArrayT:
        return self._scales  # type: ignore[no-any-return]

    @property
    def global_scale(self) -> ArrayT | float | None:
        return self._global_scale  # type: ignore[no-any-return]

    @property
    def layout(self) -> str:
        return self._layout

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrix that it stands for."""
        if self._packed_shape is not None:
            return (*self._data.shape[:-2], *self._packed_shape)
        return (*self._data.shape[:-1], self._data.shape[-1] * self._format.per_byte)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self._format}, shape={self.shape}, layout={self._layout!r})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise MirgenError(f"{self} is no array; ops.dequantize gives its values")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> QuantizedTensor[ArrayT]:
        """Slices without copying. The last axis takes only runs of whole blocks."""
        *rows, columns = _expand(key, self.shape)
        picked = range(self.shape[-1])[columns] if isinstance(columns, slice) else range(0)
        block = self._format.block or self.shape[-1]
        if not picked or picked.step != 1 or picked.start % block or picked.stop % block:
            raise MirgenError(f"the last axis of {self} slices only into whole blocks of {block}")
        factor = self._global_scale
        if _count(factor) > 1:
            factor = factor.reshape(-1)
            factor = factor[rows[0]] if isinstance(rows[0], slice) else factor[rows[0], None]
        if self._layout != "linear":
            inner = zip([*rows[1:], columns], self.shape[1:], strict=True)
            if not self._bank or any(range(size)[one] != range(size) for one, size in inner):
                raise MirgenError(f"{self} slices only into whole matrices of a bank")
            data, scales = self._data[rows[0]], self._scales[rows[0]]
            if self._layout == "packed":
                return self._packed(data, scales, factor)
        else:
            per_byte = self._format.per_byte
            data = self._data[(*rows, slice(picked.start // per_byte, picked.stop // per_byte))]
            scales = self._scales[(*rows, slice(picked.start // block, picked.stop // block))]
        part = QuantizedTensor(self._format, data, scales, factor, self._layout)
        part._take_global_scale(factor, borrowed=self._scale_target is None)
        return part

    def _check_shapes(self) -> bool:
        """Returns whether the first axis counts matrices that each have their own scale layout."""
        parts = {"data": self._data, "scales": self._scales}
        if not isinstance(self._global_scale, float | None):
            parts["global_scale"] = self._global_scale
        views = {name: _describe(name, array)[1] for name, array in parts.items()}
        for name, view in views.items():
            if view.device != views["data"].device:
                here, there = device_name(view.device), device_name(views["data"].device)
                raise MirgenError(f"{name} is on {here}, but data is on {there}")
        shape, scales = self.shape, views["scales"]
        if not shape[-1] or not self._format.fits(shape[-1]):
            raise MirgenError(f"rows of {shape[-1]} are not whole blocks of {self._format}")
        count = _count(self._global_scale)
        if count != 1 and (len(shape) < 3 or count != shape[0]):
            allowed = f"one or {shape[0]}" if len(shape) > 2 else "one"
            raise MirgenError(
                f"global_scale has {count} elements, but shape {shape} takes {allowed}"
            )
        wanted = (*shape[:-1], self._format.scale_columns(shape[-1]))
        if self._layout == "grouped":
            return self._check_grouped(wanted, scales)
        if self._layout == "tiled":
            return self._check_tiled(wanted, scales, several=count > 1)
        if scales.shape != wanted:
            raise MirgenError(f"scales has shape {scales.shape}, but data needs {wanted}")
        if self._layout == "linear" or scale_layouts.is_column_major(wanted, scales.strides, False):
            return False
        if len(shape) < 3 or not scale_layouts.is_column_major(wanted, scales.strides, True):
            raise MirgenError(
                f"scales has strides {scales.strides}, but column scales have rows side by side "
                "and columns a multiple of 4 apart"
            )
        return True

    def _check_grouped(self, logical: tuple[int, ...], scales: View) -> bool:
        row_of_tiles = scale_layouts.tiled_bytes(1, logical[-1])
        if len(logical) != 2 or scales.size % row_of_tiles or not scales.is_contiguous:
            raise MirgenError(
                f"scales has shape {scales.shape}, but the grouped layout is for rows and columns, "
                f"with contiguous scales of a multiple of {row_of_tiles} bytes"
            )
        self._scales = self._scales.reshape(-1)
        return False

    def _check_tiled(self, logical: tuple[int, ...], scales: View, several: bool) -> bool:
        single = scale_layouts.tiled_shape(logical, bank=False)
        banked = scale_layouts.tiled_shape(logical, bank=True) if len(logical) > 2 else None
        if scales.shape == banked:
            return True
        bank = banked is not None and (several or scales.size != single[0])
        wanted = banked if banked and bank else single
        if scales.size != math.prod(wanted) or not scales.is_contiguous:
            options = f"{single} or {banked}" if banked and not several else str(wanted)
            raise MirgenError(
                f"scales has shape {scales.shape}, but tiled scales of {self.shape} "
                f"are contiguous, of shape {options}"
            )
        self._scales = self._scales.reshape(wanted)
        return bank


def _describe(name: str, array: Any) -> tuple[Library, View]:
    library = library_of(type(array))
    if library is None:
        raise MirgenError(f"{name} must be an array, not {type(array).__name__}")
    try:
        return library, library.view(array)
    except MirgenError as error:
        raise MirgenError(f"{name} {error}") from None


def _as_stored(name: str, array: Any, dtype: DType) -> Any:
    """The array as f32 or bytes."""
    array = adopt(array)
    library, view = _describe(name, array)
    native = "float4_e2m1fn_x2" if dtype is e2m1 else dtype.name
    accepted = ["f32"] if dtype is f32 else ["u8", native, "u32"]
    if view.dtype not in accepted:
        raise MirgenError(f"{name} is {view.dtype}, but must be {either(accepted)}")
    if not view.shape:
        raise MirgenError(f"{name} has no axes")
    if view.dtype in ("f32", "u8"):
        return array
    if view.itemsize > 1 and view.strides[-1] not in (0, 1):
        raise MirgenError(f"{name} holds words, so its last axis must be contiguous")
    return library.as_bytes(array)


def _checked_global_scale(format: Format, value: Any) -> Any:
    if value is None:
        return None
    if not format.global_scale:
        raise MirgenError(f"{format} takes no global_scale")
    if is_number(value):
        number = value if is_int(value) else float(value)
        if not SMALLEST_SCALE <= number <= f32.largest:
            raise MirgenError(f"global_scale must be finite and positive, not {value}")
        return float(number)
    value = adopt(value)
    view = _describe("global_scale", value)[1]
    if view.dtype != "f32" or sum(size != 1 for size in view.shape) > 1:
        raise MirgenError(f"global_scale is {view.dtype} {view.shape}, but must be a vector of f32")
    return value


def _count(global_scale: Any) -> int:
    return 1 if isinstance(global_scale, float | None) else math.prod(global_scale.shape)


def _expand(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """An int or a slice for each axis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    place = next((place for place, one in enumerate(keys) if one is ...), len(keys))
    del keys[place : place + 1]
    keys[place:place] = [slice(None)] * (len(shape) - len(keys))
    if len(keys) > len(shape):
        raise MirgenError(f"too many indices for shape {shape}")
    for one, size in zip(keys, shape, strict=True):
        if is_int(one):
            if not -size <= one < size:
                raise _OutOfRangeError(f"index {one} is outside an axis of {size}")
        elif not _is_forward_slice(one):
            raise MirgenError(f"a QuantizedTensor takes ints and forward slices, not {one!r}")
    return [int(one) if is_int(one) else one for one in keys]


def _is_forward_slice(key: Any) -> bool:
    return (
        isinstance(key, slice)
        and all(part is None or is_int(part) for part in (key.start, key.stop, key.step))
        and (key.step is None or key.step > 0)
    )


class _OutOfRangeError(MirgenError, IndexError):
    """Also an IndexError, which is how a loop over the matrices of a bank ends."""
