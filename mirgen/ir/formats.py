"""Quantization formats, and the arrays that hold a tensor in one."""

import math
from typing import Any

import attrs

from mirgen.errors import either
from mirgen.ir.layouts import COLUMN, GROUPED, LINEAR, PACKED, TILED, Layout, Sizes, layout_named
from mirgen.ir.locations import mistake
from mirgen.ir.packing import Packing
from mirgen.ir.types import DType, e2m1, e4m3, e8m0, f32, u8

# The arrays of a quantized tensor, in the order in which everything lists them.
PARTS = ("data", "scales", "global_scale")

_RULES = {e4m3: ("nearest",), f32: ("nearest",), e8m0: ("rceil", "floor")}


def _as_layout(layout: Layout | str | None) -> Layout | None:
    return layout_named(layout) if isinstance(layout, str) else layout


@attrs.frozen
class Part:
    """One array of a quantized tensor."""

    # What its elements mean, and the type of the array that holds them.
    dtype: DType
    storage: DType


@attrs.frozen(repr=False, cache_hash=True)
class Format:
    """A block-scaled format: each `block` elements along a row share one scale.

    A value is `(element * scale) * global scale`. `block=None` gives one scale per row.
    With `top` the largest element, `rule` turns a block's largest magnitude into its scale:
    "nearest" rounds `amax / top` to an e4m3 or f32 scale, while "rceil" and "floor" choose the
    exponent of an e8m0 one. An f32 scale takes `amax` to be at least `min_amax`.
    """

    name: str
    element: DType
    block: int | None
    scale: DType
    rule: str = attrs.field()
    global_scale: bool = False
    min_amax: float = 1e-4
    # A layout that only products read, in which case the format names a variant's argument.
    _arrangement: Layout | None = attrs.field(default=None, kw_only=True, converter=_as_layout)

    @rule.default
    def _first_rule(self) -> str:
        return "rceil" if self.scale is e8m0 else "nearest"

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise mistake(f"a format's name must be a Python identifier, not {self.name!r}")
        if self.element not in (e2m1, e4m3):
            raise mistake(f"{self}: element must be mg.e2m1 or mg.e4m3, not {self.element!r}")
        if self.scale not in (e4m3, e8m0, f32):
            raise mistake(f"{self}: scale must be mg.e4m3, mg.e8m0 or mg.f32, not {self.scale!r}")
        if self.block is not None and (
            type(self.block) is not int or self.block < 2 or self.block % 2
        ):
            raise mistake(f"{self}: block must be a positive even int or None, not {self.block!r}")
        if self.rule not in _RULES[self.scale]:
            rules = " or ".join(map(repr, _RULES[self.scale]))
            raise mistake(
                f"{self}: rule must be {rules} for {self.scale} scales, not {self.rule!r}"
            )
        if not isinstance(self.min_amax, int | float) or not 0 <= self.min_amax < math.inf:
            raise mistake(f"{self}: min_amax must be finite and not negative")

    def __repr__(self) -> str:
        return f"{self.name}.{self._arrangement}" if self._arrangement else self.name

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
    def parts(self) -> dict[str, Part]:
        """Those of `PARTS` that it has."""
        parts = {"data": Part(self.element, u8), "scales": Part(self.scale, self.scale_storage)}
        return parts | ({"global_scale": Part(f32, f32)} if self.global_scale else {})

    def part_shapes(self, shape: Sizes) -> dict[str, Sizes]:
        """The rows and columns of each part that has them, for a tensor of this shape."""
        *rows, length = shape
        columns = {"data": length // self.per_byte, "scales": self.scale_columns(length)}
        return {name: (*rows, count) for name, count in columns.items()}

    @property
    def is_for_weights(self) -> bool:
        """Whether a product can decode it."""
        own = (self.element, self.block, self.scale)
        return any(own == (one.element, one.block, one.scale) for one in WEIGHT_FORMATS)

    @property
    def packs(self) -> bool:
        """Whether `mg.pack` rearranges it."""
        return self in WEIGHT_FORMATS and self.element is e2m1

    @property
    def packing(self) -> Packing:
        """Where `mg.pack` puts each code and scale. A later release may change it."""
        assert self.block is not None
        return Packing(self.block)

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
        return f32 if self.scale is f32 else u8

    @property
    def layouts(self) -> tuple[str, ...]:
        own = (LINEAR, COLUMN) if self.scale is f32 else (LINEAR, TILED, GROUPED)
        return tuple(layout.name for layout in own)

    def layout_problem(self, name: Any) -> str | None:
        if isinstance(name, str) and name in self.layouts:
            return None
        return f"the layout of {self} is {either([*map(repr, self.layouts)])}, not {name!r}"

    def fits(self, row_length: int) -> bool:
        return row_length % (self.block or self.per_byte) == 0

    def scale_columns(self, row_length: int) -> int:
        return row_length // self.block if self.block else 1


nvfp4 = Format("nvfp4", e2m1, 16, e4m3, global_scale=True)
mxfp4 = Format("mxfp4", e2m1, 32, e8m0)
mxfp8 = Format("mxfp8", e4m3, 32, e8m0)
fp8_group128 = Format("fp8_group128", e4m3, 128, f32)
fp8_row = Format("fp8_row", e4m3, None, f32)

FORMATS = (nvfp4, mxfp4, mxfp8, fp8_group128, fp8_row)
WEIGHT_FORMATS = (nvfp4, mxfp4, mxfp8)
