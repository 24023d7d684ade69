"""What the codes of a quantized tensor stand for."""

from collections.abc import Iterable
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np

from mirgen.ir.locations import mistake
from mirgen.ir.types import DType, Kind, e2m1, e4m3, i4, i8, u4, u8

# Of a table's largest magnitude. Its values must survive as f16, before any scale.
_TABLE_RANGE = (2.0**-8, 2.0**12)


def _as_floats(values: Iterable[float]) -> tuple[float, ...]:
    given = np.asarray(values, object) if isinstance(values, Iterable) else np.empty(0)
    is_number = [isinstance(one, int | float | np.integer | np.floating) for one in given.flat]
    if given.shape != (16,) or not all(is_number):
        raise mistake(f"a Table takes 16 numbers, one for each 4-bit code, not {values!r}")
    sizes = [abs(one) for one in given]
    if not (all(one <= _TABLE_RANGE[1] for one in sizes) and max(sizes) >= _TABLE_RANGE[0]):
        raise mistake(
            "a Table's values must be finite, and their largest magnitude from 2^-8 to 2^12; "
            "scale them, since each block's own scale makes up for it"
        )
    return tuple(given.astype(np.float32).tolist())


@attrs.frozen
class Table:
    """An element of 4 bits, whose code picks one of 16 values. They are rounded to f32."""

    values: tuple[float, ...] = attrs.field(converter=_as_floats)

    bits: ClassVar[int] = 4
    kind: ClassVar[Kind] = "float"

    @property
    def largest(self) -> float:
        return max(map(abs, self.values))


Element: TypeAlias = DType | Table
ELEMENT_TYPES = (e2m1, e4m3, i4, i8, u4, u8)


def levels(element: Element) -> np.ndarray[Any, Any]:
    """The f32 value of each code."""
    if isinstance(element, Table):
        return np.array(element.values, np.float32)
    return np.arange(2**element.bits, dtype=np.uint8).view(element.numpy).astype(np.float32)
