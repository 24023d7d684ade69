"""What a variant takes and gives, as formulas over its run-time dims."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeAlias

import attrs

from mirgen.ir.dims import Term
from mirgen.ir.formats import Format
from mirgen.ir.layouts import LINEAR, Layout
from mirgen.ir.shapes import ShapeRules
from mirgen.ir.types import DType


@attrs.frozen
class Array:
    """Its name is a parameter's, or `out` or `out.key`, and then `.data` and so on."""

    name: str
    dtype: DType
    shape: tuple[Term, ...]
    role: Literal["input", "mutable", "output", "temporary"]
    layout: Layout = LINEAR
    # For scales that mirgen lays out: whether the first axis counts matrices.
    bank: bool = False
    # Whether only some of it is stored.
    partial: bool = False
    # For a global scale: whether quantizing divides by it, so that a number must be positive;
    # whether one alone is read, so that a bank's several are an error; and why none may be given.
    divides: bool = False
    is_sole: bool = False
    refusal: str = ""
    # For a temporary: the array whose memory it shares, in calls where that is contiguous.
    view_of: str = ""


@attrs.frozen
class Number:
    """A scalar parameter."""

    name: str
    dtype: DType
    low: Term | float | None = None
    high: Term | float | None = None


@attrs.frozen
class QuantizedResult:
    format: Format
    layout: Layout
    bank: bool
    # The name of each part's array. A global scale may be one of the inputs.
    parts: Mapping[str, str]


# A plain result is the name of its array.
Result: TypeAlias = str | QuantizedResult


@attrs.frozen
class Signature:
    shapes: ShapeRules
    static_sizes: Mapping[str, int]
    # Those of the caller.
    arrays: tuple[Array, ...]
    numbers: tuple[Number, ...]
    # With their keys. A lone result has the key "".
    results: tuple[tuple[str, Result], ...]
    # Terms that must not be negative, each with what to say if it is.
    requirements: tuple[tuple[Term, str], ...] = ()

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(key for key, _ in self.results)

    def array(self, name: str) -> Array:
        return next(one for one in self.arrays if one.name == name)
