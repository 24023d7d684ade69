"""Makes the spec's names, comments and numbers safe to write into C++."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

from mirgen.ir.dims import Term
from mirgen.ir.elements import Element, Table
from mirgen.ir.types import DType

# With the macros and variables that every CUDA file has.
_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
    char32_t class co_await co_return co_yield compl concept const const_cast consteval
    constexpr constinit continue decltype default delete do double dynamic_cast else enum
    explicit export extern false float for friend goto if inline int long mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires return short signed sizeof static static_assert static_cast struct
    switch template this thread_local throw true try typedef typeid typename typeof union
    unsigned using virtual void volatile wchar_t while xor xor_eq assert offsetof va_arg va_copy
    va_end va_start threadIdx blockIdx blockDim gridDim warpSize
"""
CPP_KEYWORDS = frozenset(_KEYWORDS.split())
_STORED_TYPES = {
    "f32": "float",
    "i32": "int",
    "i8": "signed char",
    "bool": "u8",
    "comparison": "u8",
}
_WIDE_TYPES = {"float": "float", "int": "i64", "bool": "bool"}


class Namer:
    """Hands out distinct identifiers that are as close to their hints as C++ allows."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*CPP_KEYWORDS, *reserved}
        self._counts: Counter[str] = Counter()

    def take(self, hint: str) -> str:
        name = base = identifier(hint)
        while name in self._taken:
            self._counts[base] += 1
            name = f"{base}_{self._counts[base] + 1}"
        self._taken.add(name)
        return name


def identifier(hint: str) -> str:
    """Lower-case ASCII, since macros are upper case and names with `__` are reserved."""
    letters = unicodedata.normalize("NFKD", hint.casefold()).encode("ascii", "ignore").decode()
    name = re.sub(r"[^a-z0-9]+", "_", letters).strip("_")
    return name if name[:1].isalpha() else f"value_{name}".rstrip("_")


def comment(text: str) -> str:
    """`text` as the rest of a `//` line. A final backslash would swallow the next line."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else " " for letter in text)
    line = text.rstrip()
    return f"{line}." if line.endswith(("\\", "??/")) else line


def stored_type(dtype: DType) -> str:
    return _STORED_TYPES.get(dtype.name, dtype.name)


def element_type(element: Element) -> str:
    """The struct of templates/device/numbers.cuh that decodes it."""
    if isinstance(element, Table):
        bits = np.array(element.values, np.float32).view(np.uint32)
        return f"Table<{', '.join(f'0x{one:08X}' for one in bits.tolist())}>"
    if element.kind == "int":
        return f"Integer<{element.bits}, {str(element.lowest < 0).lower()}>"
    return element.name


def wide_type(dtype: DType) -> str:
    return _WIDE_TYPES[dtype.kind]


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "bool":
        return "true" if value else "false"
    if dtype.kind == "int":
        return "lowest<i64>()" if value == -(2**63) else f"{int(value)}LL"
    if math.isnan(value):
        return "not_a_number()"
    if math.isinf(value):
        return "infinity()" if value > 0 else "-infinity()"
    # The shortest digits that read back as the same f32, in the same form on every NumPy.
    plain = value == 0 or 1e-4 <= abs(value) < 1e9
    digits = np.format_float_positional if plain else np.format_float_scientific
    return digits(np.float32(value), trim="0") + "f"


def size_code(term: Term, names: dict[str, str], enclosed: bool = False) -> str:
    """A run-time size in C++, given the code of each dim."""
    if isinstance(term, int):
        return str(term)
    if isinstance(term, str):
        return names[term]
    symbol, left, right = term
    if symbol == "min":
        return f"min(i64({size_code(left, names)}), i64({size_code(right, names)}))"
    code = (
        f"{size_code(left, names, symbol not in '+-')} {symbol[0]} "
        f"{size_code(right, names, symbol != '+')}"
    )
    return f"({code})" if enclosed else code
