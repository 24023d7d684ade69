"""Element types."""

from typing import Any, Literal

import attrs
import ml_dtypes
import numpy as np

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
        return float(self._limits.max)

    @property
    def lowest(self) -> float:
        return float(self._limits.min)

    @property
    def smallest(self) -> float:
        """The least positive value of a float."""
        return float(self._limits.smallest_subnormal)

    @property
    def _limits(self) -> Any:
        # Only some releases annotate them.
        info: Any = ml_dtypes.iinfo if self.kind == "int" else ml_dtypes.finfo
        return info(self.numpy)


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
i8 = DType("i8", 8, "int", np.int8)
i4 = DType("i4", 4, "int", ml_dtypes.int4)
u4 = DType("u4", 4, "int", ml_dtypes.uint4)
boolean = DType("bool", 8, "bool", np.bool_)
# Truth values that no `mg.bool` went into. They differ only in being returned as u8.
comparison = DType("comparison", 8, "bool", np.bool_)

TENSOR_TYPES = (bf16, f16, f32, e4m3, i32, u32, i64, u8, i8, boolean)
ID_TYPES = (i32, u32, i64)
# These occur only inside a format.
PART_TYPES = (e2m1, e8m0, i4, u4)


def type_named(name: str) -> DType:
    return next(one for one in (*TENSOR_TYPES, *PART_TYPES, comparison) if one.name == name)
