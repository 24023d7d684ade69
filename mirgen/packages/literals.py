"""Python literals, spelled as formatters leave them."""

import numpy as np

import mirgen as mg


def literal(value: object) -> str | None:
    """None for a value that only its spec can name."""
    if isinstance(value, np.integer | np.floating):
        value = value.item()
    if type(value) is str:
        return string(value)
    if type(value) in (int, float, bool, type(None)):
        return repr(value).replace("e+", "e")
    if isinstance(value, mg.DType | mg.Format) and vars(mg).get(value.name) == value:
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
