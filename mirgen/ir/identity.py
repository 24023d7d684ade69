"""What tells one variant of an operator from another, in memory and in every file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from mirgen.ir.formats import FORMATS, Format
from mirgen.ir.types import PART_TYPES, TENSOR_TYPES, DType

# The values that their word alone brings back.
STOCK_VALUES: dict[str, DType | Format] = {
    **{repr(one): one for one in (*TENSOR_TYPES, *PART_TYPES)},
    **{repr(one): one for plain in FORMATS for one in (plain, plain.packed, plain.grouped)},
}


@attrs.frozen
class Setting:
    """With its type and word, so that 1 differs from True, and 0.0 from -0.0."""

    name: str
    value: Any
    kind: type
    word: str


@attrs.frozen
class Identity:
    """Equal for equal variants. Its words, such as `nvfp4.packed`, name the variant in text."""

    operator: str
    settings: tuple[Setting, ...]
    # Tensors of one declared format, which are named only because they are packed or grouped.
    arranged: tuple[str, ...] = ()

    @classmethod
    def of(cls, operator: str, values: Mapping[str, Any], arranged: Sequence[str] = ()) -> Identity:
        settings = (Setting(name, one, type(one), _word(one)) for name, one in values.items())
        return cls(operator, tuple(settings), tuple(arranged))

    @property
    def words(self) -> dict[str, str]:
        return {one.name: one.word for one in self.settings}

    @property
    def label(self) -> str:
        """Messages, kernels, manifests and tuning files all have this."""
        return f"{self.operator}({', '.join(map('='.join, self.words.items()))})"

    @property
    def labels(self) -> list[str]:
        """With the one that older packages and tuning files have, if it differs."""
        older = tuple(one for one in self.settings if one.name not in self.arranged)
        return [*dict.fromkeys([self.label, Identity(self.operator, older).label])]


def words_of_label(label: str) -> tuple[str, list[str]]:
    """The operator, and each setting as a command line spells it."""
    operator, _, settings = label.removesuffix(")").partition("(")
    return operator, [*filter(None, settings.replace("'", "").split(", "))]


def _word(value: object) -> str:
    # A function's repr holds its address, which differs in each process.
    text = repr(value)
    return text if " at 0x" not in text else getattr(value, "__name__", type(value).__name__)
