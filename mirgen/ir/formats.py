"""Quantization formats, and the arrays that hold a tensor in one."""

import math
from typing import Any, Literal, TypeAlias

import attrs

from mirgen.errors import either
from mirgen.ir.elements import ELEMENT_TYPES, Element, Table
from mirgen.ir.layouts import (
    COLUMN,
    GROUPED,
    LINEAR,
    PACKED,
    TILED,
    Layout,
    Sizes,
    blocked,
    layout_named,
)
from mirgen.ir.locations import mistake
from mirgen.ir.packing import Packing
from mirgen.ir.types import DType, bf16, e2m1, e4m3, e8m0, f16, f32, i8, u4, u8

# The arrays of a quantized tensor, in the order in which everything lists them.
PARTS = ("data", "scales", "zeros", "global_scale")

Block: TypeAlias = int | tuple[int, int] | Literal["matrix"] | None

# The rows of a block that is a whole matrix.
ALL_ROWS = 2**62
# Of any other block. Quantizing reduces so many in one step.
MAX_BLOCK_ROWS = 4096

_RULES: dict[DType, tuple[str, ...]] = {
    e4m3: ("nearest",),
    e8m0: ("rceil", "floor"),
    **dict.fromkeys((f32, bf16, f16), ("nearest",)),
}
_ZEROS: tuple[object, ...] = (None, "integer", "offset")


def _as_layout(layout: Layout | str | None) -> Layout | None:
    return layout_named(layout) if isinstance(layout, str) else layout


def _as_block(block: Block | list[int]) -> Any:
    return tuple(block) if isinstance(block, list) else block


@attrs.frozen
class Part:
    """One array of a quantized tensor."""

    # What its elements mean.
    dtype: DType

    @property
    def storage(self) -> DType:
        """The type of the array that holds them."""
        return self.dtype if self.dtype.bits > 8 else u8


@attrs.frozen(repr=False, cache_hash=True)
class Format:
    """Codes of `element`, of which each block shares a scale.

    `block` is a length along a row, None for the row, `(rows, columns)` or "matrix". A code q
    stands for `q * s`; with `zero="integer"` for `(q - z) * s`, and with `zero="offset"` for
    `q * s + b`. A global scale then multiplies that.

    With `top` the largest element, `rule` turns a block's largest magnitude into its scale:
    "nearest" rounds `amax / top`, while "rceil" and "floor" choose the exponent of an e8m0 scale.
    A scale of 16 or 32 bits takes `amax` to be at least `min_amax`.
    """

    name: str
    element: Element
    block: Block = attrs.field(converter=_as_block)
    scale: DType
    rule: str = attrs.field()
    global_scale: bool = False
    min_amax: float = 1e-4
    zero: Literal["integer", "offset"] | None = None
    # A layout that only products read, in which case the format names a variant's argument.
    _arrangement: Layout | None = attrs.field(default=None, kw_only=True, converter=_as_layout)

    @rule.default
    def _first_rule(self) -> str:
        return "rceil" if self.scale is e8m0 else "nearest"

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise mistake(f"a format's name must be a Python identifier, not {self.name!r}")
        if problem := self._field_problem() or self._zero_problem():
            raise mistake(f"{self}: {problem}")

    def _field_problem(self) -> str | None:
        if not isinstance(self.element, Table) and not _is_among(self.element, ELEMENT_TYPES):
            return f"element must be {_shown(*ELEMENT_TYPES, 'Table(...)')}, not {self.element!r}"
        if not _is_among(self.scale, _RULES):
            return f"scale must be {_shown(*_RULES)}, not {self.scale!r}"
        if not _is_block(self.block):
            return (
                'block must be a positive even int, None, "matrix", or (rows, columns) with up to '
                f"{MAX_BLOCK_ROWS} rows and even columns, not {self.block!r}"
            )
        if self.rule not in _RULES[self.scale]:
            rules = either([*map(repr, _RULES[self.scale])])
            return f"rule must be {rules} for {self.scale} scales, not {self.rule!r}"
        if not isinstance(self.min_amax, int | float) or not 0 <= self.min_amax < math.inf:
            return "min_amax must be finite and not negative"
        return None

    def _zero_problem(self) -> str | None:
        if self.zero not in _ZEROS:
            return f'zero must be None, "integer" or "offset", not {self.zero!r}'
        if self.zero == "integer" and self.element not in (u4, u8):
            return 'zero="integer" needs mg.u4 or mg.u8 elements, since the zero point is a code'
        if self.zero == "offset" and self.element.kind != "int":
            return 'zero="offset" needs integer elements, which are evenly spaced'
        if self.zero == "offset" and self.scale is e8m0:
            return 'zero="offset" is stored in the type of the scale, and e8m0 has no sign'
        return None

    def __repr__(self) -> str:
        return f"{self.name}.{self._arrangement}" if self._arrangement else self.name

    def _is_like(self, other: object) -> bool:
        """Whether they differ at most in name."""
        return isinstance(other, Format) and self == attrs.evolve(other, name=self.name)

    @property
    def packed(self) -> "Format":
        """In `variants`: weights of this format, as `mg.pack` returns them."""
        return self._in(PACKED)

    @property
    def grouped(self) -> "Format":
        """In `variants`: rows of this format, with their scales in the grouped layout."""
        return self._in(GROUPED)

    @property
    def _plain(self) -> "Format":
        return self._in(LINEAR)

    def _in(self, layout: Layout) -> "Format":
        """As the type of an argument in that layout."""
        arrangement = layout if layout.is_for_products else None
        is_same = arrangement is self._arrangement
        return self if is_same else attrs.evolve(self, arrangement=arrangement)

    @property
    def block_rows(self) -> int:
        if isinstance(self.block, tuple):
            return self.block[0]
        return ALL_ROWS if self.block == "matrix" else 1

    @property
    def block_columns(self) -> int | None:
        """None where a block spans whole rows."""
        if isinstance(self.block, tuple):
            return self.block[1]
        return self.block if isinstance(self.block, int) else None

    @property
    def parts(self) -> dict[str, Part]:
        """Those of `PARTS` that it has."""
        types = (
            u4 if isinstance(self.element, Table) else self.element,
            self.scale,
            {None: None, "integer": u8, "offset": self.scale}[self.zero],
            f32 if self.global_scale else None,
        )
        return {name: Part(dtype) for name, dtype in zip(PARTS, types, strict=True) if dtype}

    def part_shapes(self, shape: Sizes) -> dict[str, Sizes]:
        """The rows and columns of each part that has them, for a tensor of this shape.

        Each row has scales of its own here. It is their layout that makes several share them.
        """
        *rows, length = shape
        blocks = self.scale_columns(length)
        columns = {"data": length // self.per_byte, "scales": blocks, "zeros": blocks}
        return {name: (*rows, count) for name, count in columns.items() if name in self.parts}

    def part_layout(self, part: str, layout: Layout) -> Layout:
        """That of one part, for a tensor in `layout`."""
        if layout is PACKED and (part == "data" or self.has_staged_scales):
            return PACKED
        if part == "data":
            return LINEAR
        if self.block_rows > 1:
            return blocked(self.block_rows)
        return LINEAR if layout is PACKED else layout

    @property
    def has_staged_scales(self) -> bool:
        """Whether a product copies its scales beside its codes, and `mg.pack` orders them too.

        They are then bytes, a few for each 64 columns, whose product with a code is exact in bf16.
        """
        return (self.scale, self.block) in _STAGED_SCALES.get(self.element, ())

    @property
    def packs(self) -> bool:
        """Whether `mg.pack` rearranges it."""
        return self.element.bits == 4

    @property
    def packing(self) -> Packing:
        """Where `mg.pack` puts each code and scale. A later release may change it."""
        return Packing(self.block_columns if self.has_staged_scales else None)

    @property
    def divides_exactly(self) -> bool:
        """Whether a block's divisor is a power of two, so that multiplying can stand for it."""
        return self.scale is e8m0 and not self.global_scale

    @property
    def per_byte(self) -> int:
        """Elements in one byte of `data`."""
        return 8 // self.element.bits

    @property
    def scale_storage(self) -> DType:
        """The type of the `scales` array."""
        return self.parts["scales"].storage

    @property
    def layouts(self) -> tuple[str, ...]:
        """No other library has another for zeros, for 16-bit scales, or for shared rows."""
        others = {8: (TILED, GROUPED), 16: (), 32: (COLUMN,)}[self.scale.bits]
        is_plain = not self.zero and self.block_rows == 1
        return tuple(layout.name for layout in (LINEAR, *others * is_plain))

    def layout_problem(self, name: Any) -> str | None:
        if isinstance(name, str) and name in self.layouts:
            return None
        return f"the layout of {self} is {either([*map(repr, self.layouts)])}, not {name!r}"

    @property
    def row_multiple(self) -> int:
        """Every row's length is a multiple of it. A block of rows and columns may be partial."""
        return self.block if isinstance(self.block, int) else self.per_byte

    def fits(self, row_length: int) -> bool:
        return row_length % self.row_multiple == 0

    def scale_columns(self, row_length: int) -> int:
        block = self.block_columns
        return (row_length + (block - 1)) // block if block else 1


_STAGED_SCALES: dict[Element, tuple[tuple[DType, int], ...]] = {
    e2m1: ((e4m3, 16), (e8m0, 32)),
    e4m3: ((e8m0, 32),),
}


def _is_among(value: object, types: Any) -> bool:
    return any(value is one for one in types)


def _shown(*names: object) -> str:
    return either([f"mg.{name}" for name in names])


def _is_block(block: Any) -> bool:
    if isinstance(block, str | None):
        return block in (None, "matrix")
    rows, columns = block if isinstance(block, tuple) and len(block) == 2 else (1, block)
    are_ints = type(rows) is type(columns) is int
    return are_ints and 1 <= rows <= MAX_BLOCK_ROWS and columns > 0 and columns % 2 == 0


nvfp4 = Format("nvfp4", e2m1, 16, e4m3, global_scale=True)
mxfp4 = Format("mxfp4", e2m1, 32, e8m0)
mxfp8 = Format("mxfp8", e4m3, 32, e8m0)
fp8_group128 = Format("fp8_group128", e4m3, 128, f32)
fp8_row = Format("fp8_row", e4m3, None, f32)
fp8_block128 = Format("fp8_block128", e4m3, (128, 128), f32)
fp8_tensor = Format("fp8_tensor", e4m3, "matrix", f32)
int8_row = Format("int8_row", i8, None, f32)

FORMATS = (nvfp4, mxfp4, mxfp8, fp8_group128, fp8_row, fp8_block128, fp8_tensor, int8_row)
