"""Python literals, spelled as formatters leave them."""

import numpy as np

from mirgen.ir.formats import Format
from mirgen.ir.identity import STOCK_VALUES
from mirgen.ir.types import DType


def literal(value: object) -> str | None:
    """None for a value that only its spec can name."""
    if isinstance(value, np.integer | np.floating):
        value = value.item()
    if type(value) is str:
        return string(value)
    if type(value) in (int, float, bool, type(None)):
        return repr(value).replace("e+", "e")
    if isinstance(value, DType | Format) and STOCK_VALUES.get(value.name) == value:
        return f"mg.{value.name}"
    return None


def string(text: str) -> str:
    quote = "'" if text.count('"') > text.count("'") else '"'
    return quote + _escaped(text).replace(quote, f"\\{quote}") + quote


def docstring_line(text: str) -> str:
    line = _escaped(text.rstrip()).replace('"""', r"\"\"\"")
    return f"\\{line}" if line.startswith('"') else line


def _escaped(text: str) -> str:
    return "".join(
        char if char.isprintable() and char != "\\" else repr(char)[1:-1] for char in text
    )
