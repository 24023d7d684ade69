"""A quantized tensor's arrays, held together and checked against each other."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from mirgen.errors import MirgenError, either
from mirgen.ir.formats import PARTS, Format
from mirgen.ir.layouts import COLUMN, GROUPED, LINEAR, PACKED, TILED, Layout, layout_named
from mirgen.ir.parameters import is_int, is_number
from mirgen.ir.types import DType, e2m1, f32, i4, u4
from mirgen.runtime.arrays import Library, adopt, device_name, library_of
from mirgen.runtime.slicing import expand_key, whole_blocks
from mirgen.runtime.views import View

ArrayT = TypeVar("ArrayT")

# The smallest number that rounds to a positive f32.
SMALLEST_SCALE = 2.0**-149


class Traits(NamedTuple):
    """All that a plan depends on besides a tensor's arrays, to be compared in one step."""

    format: Format
    layout: Layout
    # Whether the first axis counts matrices that each have their own layout of scales.
    bank: bool = False
    # The rows and columns of a packed matrix, which its arrays do not tell.
    matrix: tuple[int, ...] | None = None

    def shape(self, of_data: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.matrix is not None:
            return (*of_data[:-2], *self.matrix)
        return (*of_data[:-1], of_data[-1] * self.format.per_byte)


class QuantizedTensor(Generic[ArrayT]):
    """Codes, block scales, and perhaps zeros and a global scale. Nothing is copied.

    `data` is `[..., rows, bytes]`. Linear and column scales have an entry for each block, and so
    have `zeros`. Tiled scales are flat, or `[matrices, bytes]` for a bank. `global_scale` is None
    (which means 1), a float, or an f32 array with one element or one for each matrix.
    """

    # `_parts` has an entry for each of `PARTS`, and `_targets` those that `out=` may write.
    __slots__ = ("_parts", "_targets", "_traits")
    _parts: tuple[Any, ...]
    _targets: tuple[Any, ...]

    def __init__(
        self,
        format: Format,
        data: ArrayT,
        scales: ArrayT,
        global_scale: ArrayT | float | None = None,
        layout: str = "linear",
        *,
        zeros: ArrayT | None = None,
    ) -> None:
        try:
            if not isinstance(format, Format):
                raise MirgenError(f"format must be a format such as mg.nvfp4, not {format!r}")
            if problem := format.layout_problem(layout):
                raise MirgenError(problem)
            if (zeros is None) != (format.zero is None):
                raise MirgenError(f"{format} {'needs' if format.zero else 'takes no'} zeros")
            data = _as_stored("data", data, format.parts["data"].dtype)
            scales = _as_stored("scales", scales, format.scale)
            if format.zero:
                zeros = _as_stored("zeros", zeros, format.parts["zeros"].dtype)
            factor = _checked_global_scale(format, global_scale)
            self._traits = Traits(format, layout_named(layout))
            self._parts = (data, scales, zeros, factor)
            scales, bank = self._checked_scales()
            self._traits = self._traits._replace(bank=bank)
            self._hold((data, scales, zeros, factor), borrows_scale=False)
        except MirgenError as error:
            raise MirgenError(f"QuantizedTensor: {error}") from None

    @classmethod
    def _trusted(
        cls, traits: Traits, parts: tuple[Any, ...], borrows_scale: bool
    ) -> QuantizedTensor[Any]:
        """For arrays that a launcher has made, where the checks would only cost time."""
        tensor = cls.__new__(cls)
        tensor._traits = traits
        tensor._hold(parts, borrows_scale)
        return tensor

    def _hold(self, parts: tuple[Any, ...], borrows_scale: bool) -> None:
        """A borrowed global scale was a launcher's input, which `out=` must not overwrite."""
        self._parts = parts
        self._targets = (*parts[:-1], None) if borrows_scale or type(parts[-1]) is float else parts

    def _take_global_scale(self, value: Any, borrowed: bool) -> QuantizedTensor[Any]:
        if value is not self._parts[-1] or borrowed is (self._targets is self._parts):
            self._hold((*self._parts[:-1], value), borrowed)
        return self

    def _packed(self, *parts: Any) -> QuantizedTensor[Any]:
        """Matrices of this one's rows and columns, in the arrays of the packed layout."""
        traits = Traits(self.format, PACKED, parts[0].ndim == 3, self.shape[-2:])
        return self._trusted(traits, parts, borrows_scale=True)

    def _with_arrays(self, *parts: Any) -> QuantizedTensor[Any]:
        """The same tensor, in copies of its arrays."""
        if self._layout is PACKED:
            return self._packed(*parts)
        data, scales, zeros, global_scale = parts
        return QuantizedTensor(self.format, data, scales, global_scale, self.layout, zeros=zeros)

    @property
    def _layout(self) -> Layout:
        return self._traits.layout

    @property
    def format(self) -> Format:
        return self._traits.format

    @property
    def data(self) -> ArrayT:
        return self._parts[0]  # type: ignore[no-any-return]

    @property
    def scales(self) -> ArrayT:
        return self._parts[1]  # type: ignore[no-any-return]

    @property
    def zeros(self) -> ArrayT | None:
        return self._parts[2]  # type: ignore[no-any-return]

    @property
    def global_scale(self) -> ArrayT | float | None:
        return self._parts[-1]  # type: ignore[no-any-return]

    @property
    def layout(self) -> str:
        return self._layout.name

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrix that it stands for."""
        return self._traits.shape(self._parts[0].shape)

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, shape={self.shape}, layout={self.layout!r})"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise MirgenError(f"{self} is no array; ops.dequantize gives its values")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> QuantizedTensor[ArrayT]:
        """Slices without copying, into whole blocks."""
        *rows, columns = expand_key(key, self.shape)
        format, length = self.format, self.shape[-1]
        blocks = whole_blocks(columns, length, format.block_columns or length)
        if blocks is None or blocks.start == blocks.stop:
            block = format.block_columns or length
            raise MirgenError(f"the last axis of {self} slices only into whole blocks of {block}")
        *arrays, factor = self._parts
        if _count(factor) > 1:
            factor = factor.reshape(-1)
            factor = factor[rows[0]] if isinstance(rows[0], slice) else factor[rows[0], None]
        keys: list[Any]
        if self._layout is LINEAR:
            start, stop = (one // format.per_byte for one in columns.indices(length)[:2])
            keys = [(*rows, slice(start, stop)), *[(*self._scale_rows(rows), blocks)] * 2]
        else:
            inner = zip([*rows[1:], columns], self.shape[1:], strict=True)
            is_bank = self._traits.bank and arrays[1].ndim == arrays[0].ndim
            is_bank |= self._traits.bank and self._layout is TILED
            if not is_bank or any(range(size)[one] != range(size) for one, size in inner):
                raise MirgenError(f"{self} slices only into whole matrices of a bank")
            keys = rows[:1] * 3
        sliced = [None if one is None else one[own] for one, own in zip(arrays, keys, strict=True)]
        part = self._with_arrays(*sliced, factor)
        if self._layout is PACKED:
            return part
        return part._take_global_scale(factor, borrowed=self._targets[-1] is None)

    def _scale_rows(self, rows: list[Any]) -> list[Any]:
        """The keys that pick the scales of these rows."""
        shared, first = self.format.block_rows, int(self._parts[1].ndim > 2)
        if shared == 1:
            return rows
        sizes = self.shape[first:-1]
        picked = [range(size)[one] for one, size in zip(rows[first:], sizes, strict=True)]
        kept = [len(one) for one in picked if isinstance(one, range)]
        blocks = None
        if picked == [*map(range, sizes)]:
            blocks = slice(None)
        elif self.format.block == "matrix":
            # One row from each matrix of a bank would need a scale for each row.
            if kept or not (first and isinstance(rows[0], slice)):
                blocks = slice(min(math.prod(kept), 1))
        elif len(picked) == 1:
            blocks = whole_blocks(rows[-1], sizes[0], shared)
        if blocks is None:
            raise MirgenError(f"the rows of {self} slice only into whole blocks of a matrix")
        return [*rows[:first], blocks]

    def _checked_scales(self) -> tuple[Any, bool]:
        """The scales in their layout's own shape, and whether they are a bank's."""
        parts = zip(PARTS, self._parts, strict=True)
        views = {
            name: _describe(name, one)[1]
            for name, one in parts
            if not isinstance(one, float | None)
        }
        for name, view in views.items():
            if view.device != views["data"].device:
                here, there = device_name(view.device), device_name(views["data"].device)
                raise MirgenError(f"{name} is on {here}, but data is on {there}")
        shape, scales = self.shape, views["scales"]
        if not shape[-1] or not self.format.fits(shape[-1]):
            raise MirgenError(f"rows of {shape[-1]} are not whole blocks of {self.format}")
        count = _count(self.global_scale)
        if count != 1 and (len(shape) < 3 or count != shape[0]):
            allowed = f"one or {shape[0]}" if len(shape) > 2 else "one"
            raise MirgenError(
                f"global_scale has {count} elements, but shape {shape} takes {allowed}"
            )
        if "zeros" in views and views["zeros"].shape != scales.shape:
            raise MirgenError(f"zeros has shape {views['zeros'].shape}, not {scales.shape}")
        wanted, array = self.format.part_shapes(shape)["scales"], self._parts[1]
        if self.format.block_rows > 1:
            shared = self.format.part_layout("scales", LINEAR)
            return array, _is_blocked_bank(shared, wanted, scales, count > 1)
        if self._layout is GROUPED:
            _check_grouped(wanted, scales)
            return array.reshape(-1), False
        if self._layout is TILED:
            bank = _is_tiled_bank(wanted, scales, count > 1, shape)
            stored = TILED.stored_shape(wanted, bank)
            return (array if scales.shape == stored and bank else array.reshape(stored)), bank
        if scales.shape != wanted:
            raise MirgenError(f"scales has shape {scales.shape}, but data needs {wanted}")
        if self._layout is LINEAR or COLUMN.holds(wanted, scales.strides, False):
            return array, False
        if len(shape) < 3 or not COLUMN.holds(wanted, scales.strides, True):
            raise MirgenError(
                f"scales has strides {scales.strides}, but column scales have rows side by side "
                "and columns a multiple of 4 apart"
            )
        return array, True


def _check_grouped(logical: tuple[int, ...], scales: View) -> None:
    row_of_tiles = GROUPED.elements((1, logical[-1]), False)
    if len(logical) != 2 or scales.size % row_of_tiles or not scales.is_contiguous:
        raise MirgenError(
            f"scales has shape {scales.shape}, but the grouped layout is for rows and columns, "
            f"with contiguous scales of a multiple of {row_of_tiles} bytes"
        )


def _is_blocked_bank(layout: Layout, logical: tuple[int, ...], scales: View, several: bool) -> bool:
    banks = [False] * (not several) + [True] * (len(logical) > 2)
    options = {layout.stored_shape(logical, bank): bank for bank in banks}
    if scales.shape not in options:
        wanted = either([*map(str, options)])
        raise MirgenError(f"scales has shape {scales.shape}, but data needs {wanted}")
    return options[scales.shape]


def _is_tiled_bank(
    logical: tuple[int, ...], scales: View, several: bool, shape: tuple[int, ...]
) -> bool:
    single = TILED.stored_shape(logical, bank=False)
    banked = TILED.stored_shape(logical, bank=True) if len(logical) > 2 else None
    if scales.shape == banked:
        return True
    bank = banked is not None and (several or scales.size != single[0])
    wanted = banked if banked and bank else single
    if scales.size != math.prod(wanted) or not scales.is_contiguous:
        options = f"{single} or {banked}" if banked and not several else str(wanted)
        raise MirgenError(
            f"scales has shape {scales.shape}, but tiled scales of {shape} "
            f"are contiguous, of shape {options}"
        )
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
    """The array in its own type, or as bytes if that is no wider."""
    array = adopt(array)
    library, view = _describe(name, array)
    native = {e2m1: "float4_e2m1fn_x2", i4: "i8", u4: "u8"}.get(dtype, dtype.name)
    accepted = [native] if dtype.bits > 8 else [*dict.fromkeys(["u8", native, "u32"])]
    if view.dtype not in accepted:
        raise MirgenError(f"{name} is {view.dtype}, but must be {either(accepted)}")
    if not view.shape:
        raise MirgenError(f"{name} has no axes")
    if dtype.bits > 8 or view.dtype == "u8":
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
