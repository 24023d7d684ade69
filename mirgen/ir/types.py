"""Element types and quantization formats."""

import math
from typing import Any, Literal

import attrs
import ml_dtypes
import numpy as np

from mirgen.ir.locations import mistake

Kind = Literal["float", "int", "bool"]


@attrs.frozen(eq=False, repr=False)
class DType:
    """The type of a stored element."""

    name: str
    bits: int
    kind: Kind
    numpy: np.dtype[Any] = attrs.field(converter=np.dtype)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        # Types compare by identity, so a copy must be the module's own object.
        return type_named, (self.name,)

    @property
    def largest(self) -> float:
        finfo: Any = ml_dtypes.finfo  # Only some releases annotate it.
        return float(finfo(self.numpy).max)


bf16 = DType("bf16", 16, "float", ml_dtypes.bfloat16)
f16 = DType("f16", 16, "float", np.float16)
f32 = DType("f32", 32, "float", np.float32)
e4m3 = DType("e4m3", 8, "float", ml_dtypes.float8_e4m3fn)
e2m1 = DType("e2m1", 4, "float", ml_dtypes.float4_e2m1fn)
e8m0 = DType("e8m0", 8, "float", ml_dtypes.float8_e8m0fnu)
i32 = DType("i32", 32, "int", np.int32)
u32 = DType("u32", 32, "int", np.uint32)
i64 = DType("i64", 64, "int", np.int64)
u8 = DType("u8", 8, "int", np.uint8)
boolean = DType("bool", 8, "bool", np.bool_)
# Truth values that no `mg.bool` went into. They differ only in being returned as u8.
comparison = DType("comparison", 8, "bool", np.bool_)

TENSOR_TYPES = (bf16, f16, f32, e4m3, i32, u32, i64, u8, boolean)
ID_TYPES = (i32, u32, i64)


def type_named(name: str) -> DType:
    return next(one for one in (*TENSOR_TYPES, e2m1, e8m0, comparison) if one.name == name)


_RULES = {e4m3: ("nearest",), f32: ("nearest",), e8m0: ("rceil", "floor")}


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
    _arrangement: str | None = attrs.field(default=None, kw_only=True)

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
        return attrs.evolve(self, arrangement="packed")

    @property
    def grouped(self) -> "Format":
        """In `variants`: rows of this format, with their scales in the grouped layout."""
        return attrs.evolve(self, arrangement="grouped")

    @property
    def _plain(self) -> "Format":
        return attrs.evolve(self, arrangement=None) if self._arrangement else self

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
        return ("linear", "column") if self.scale is f32 else ("linear", "tiled", "grouped")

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
