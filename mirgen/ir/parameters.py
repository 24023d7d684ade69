"""What an operator's parameters are declared as."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import numpy as np

from mirgen.errors import either
from mirgen.ir.dims import Dim, Extent, Shape, Size
from mirgen.ir.formats import Format
from mirgen.ir.locations import mistake
from mirgen.ir.types import ID_TYPES, TENSOR_TYPES, DType, f32, i32, i64, u32

# The setting of a tensor for which a number was given.
NUMBER = "number"


class Choice:
    """A compile-time option. The body gets the plain Python value and may branch on it.

    `accepts` names a class whose every instance may be chosen, besides the listed values.
    """

    def __init__(self, *values: object, accepts: type | None = None) -> None:
        if not values:
            raise mistake("a Choice needs at least one value")
        for value in values:
            plain = value is None or isinstance(value, int | float | str | DType | Format)
            if not plain or (isinstance(value, float) and not math.isfinite(value)):
                raise mistake(
                    "a Choice holds finite numbers, strings, None, types and formats, "
                    f"not {value!r}"
                )
        self.values = values
        self.accepts = accepts

    def allows(self, value: object) -> bool:
        value = _plain(value)
        if self.accepts is not None and isinstance(value, self.accepts):
            return True
        if isinstance(value, Format):
            return any(value._is_like(_plain(own)) for own in self.values)
        # True equals 1, but would be another variant.
        return any(type(value) is type(own) and value == _plain(own) for own in self.values)

    def __str__(self) -> str:
        if self.accepts is not Format:
            return either([*map(repr, self.values)])
        others = [repr(one) for one in self.values if not isinstance(one, Format)]
        return either([*others, "a format"])


def _plain(value: object) -> object:
    return value._plain if isinstance(value, Format) else value


class Tensor:
    """An array or a quantized tensor.

    An `optional` one may be None, and a string among `keywords` may stand in for it: the body
    then gets that None or string. With `or_number`, so may a number that the body gets as that
    Scalar. A `mutable` one has `.store`. `check_range` has the least and the most of the values
    that `mirgen check`, `bench` and `tune` make up for it.
    """

    def __init__(
        self,
        type: DType | Format | Choice,
        *dims: Size,
        optional: bool = False,
        mutable: bool = False,
        keywords: tuple[str, ...] = (),
        check_range: tuple[float | Extent, float | Extent] | None = None,
        or_number: Scalar | None = None,
    ) -> None:
        self.type = type
        self.or_number = or_number
        self.dims: Shape = dims
        self.optional = optional
        self.mutable = mutable
        self.keywords = keywords
        self.check_range = check_range
        for option in type.values if isinstance(type, Choice) else [type]:
            if not any(option is one for one in TENSOR_TYPES) and not isinstance(option, Format):
                raise mistake(
                    f"a Tensor's type is {either([*map(repr, TENSOR_TYPES)])}, a format, "
                    f"or a Choice of them, not {option!r}"
                )
        for dim in dims:
            if not isinstance(dim, Extent) and not (is_int(dim) and dim > 0):
                raise mistake(f"a Tensor's axes are mg.Dim or positive ints, not {dim!r}")
        if not isinstance(keywords, tuple) or not all(isinstance(word, str) for word in keywords):
            raise mistake(f"keywords must be a tuple of strings, not {keywords!r}")
        if check_range is not None and not (
            isinstance(check_range, tuple)
            and len(check_range) == 2
            and all(isinstance(one, Extent) or _is_finite(one) for one in check_range)
        ):
            raise mistake(f"check_range is (low, high), numbers or dims, not {check_range!r}")
        if not isinstance(or_number, Scalar | None) or (or_number and mutable):
            raise mistake(
                f"or_number is an mg.Scalar, for a tensor that is only read: {or_number!r}"
            )
        if check_range and not any(isinstance(one, DType) for one in self.types.values):
            raise mistake("a quantized tensor takes no check_range; use @operator.check_inputs")

    @property
    def types(self) -> Choice:
        return self.type if isinstance(self.type, Choice) else Choice(self.type)

    @property
    def holds_ids(self) -> bool:
        """Whether one kernel serves every type, reading the width of the integers at run time."""
        values = self.types.values
        return len(values) > 1 and not self.mutable and all(value in ID_TYPES for value in values)

    @property
    def stand_ins(self) -> tuple[str | None, ...]:
        """The settings that it may have in place of a type."""
        return (*[None] * self.optional, *self.keywords, *[NUMBER] * bool(self.or_number))

    def is_factor(self, settings: dict[str, Any], dtype: object) -> bool:
        """Whether it could be a global scale: one f32, or one for each of some matrices."""
        axes = self.axes(settings)
        counts = len(axes) == 1 and isinstance(axes[0], Dim) and not axes[0].static
        return dtype is f32 and not self.mutable and (not axes or counts)

    def axes(self, settings: dict[str, Any]) -> Shape:
        """The axes that exist under these choices."""
        return tuple(
            dim
            for dim in self.dims
            if not isinstance(dim, Dim) or dim.only_if is None or settings[dim.only_if]
        )


class Scalar:
    """A number that may change per call. It is checked finite and within `min` and `max`."""

    def __init__(
        self, type: DType, *, min: float | Extent | None = None, max: float | Extent | None = None
    ) -> None:
        if type not in (f32, i32, u32, i64):
            raise mistake(f"a Scalar's type is f32, i32, u32 or i64, not {type!r}")
        for bound in (min, max):
            if not isinstance(bound, int | float | Extent | None):
                raise mistake(f"a Scalar's bounds are numbers or dims, not {bound!r}")
        self.type = type
        self.min = min
        self.max = max

    @property
    def limits(self) -> tuple[float, float]:
        """The range of its type."""
        if self.type is f32:
            return -f32.largest, f32.largest
        limits = np.iinfo(self.type.numpy)
        return limits.min, limits.max

    @property
    def fixed_bounds(self) -> list[float | None]:
        """The bounds that hold whatever the sizes are."""
        return [None if isinstance(bound, Extent) else bound for bound in (self.min, self.max)]

    def problem(self, value: Any, low: float | None, high: float | None) -> str | None:
        """What is wrong with `value`, given the values of the bounds."""
        if self.type is f32:
            if not is_number(value):
                return f"must be a number, not {type(value).__name__}"
            if not abs(value if is_int(value) else float(value)) <= f32.largest:
                return f"must be finite in f32, not {value}"
        elif not is_int(value):
            return f"must be an int, not {type(value).__name__}"
        elif not self.limits[0] <= value <= self.limits[1]:
            return f"must fit in {self.type}, not {value}"
        if low is not None and value < low:
            return f"must be at least {low}, not {value}"
        if high is not None and value > high:
            return f"must be at most {high}, not {value}"
        return None


Parameter: TypeAlias = Tensor | Scalar | Choice | Dim


def is_int(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_number(value: object) -> bool:
    return is_int(value) or isinstance(value, float | np.floating)


def _is_finite(value: Any) -> bool:
    return is_int(value) or (is_number(value) and math.isfinite(value))
