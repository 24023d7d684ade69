"""Builds the Python functions that planned calls run as."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from mirgen.ir.dims import Term
from mirgen.runtime.formulas import Assumptions, Formula

# What such a function returns, having done nothing, for a call that it does not serve.
MISS: Any = object()


class Code:
    """One function. Only ints are written into its text; any other value is one of its globals."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self._lines = [f"def {name}({', '.join(parameters)}):"]
        self._indent = "    "
        self._globals: dict[str, Any] = {"__builtins__": __builtins__, "MISS": MISS}

    def add(self, *lines: str) -> None:
        self._lines += [self._indent + line for line in lines]

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.add(f"{opening}:")
        self._indent += "    "
        try:
            yield
        finally:
            if self._lines[-1].endswith(":"):
                self.add("pass")
            self._indent = self._indent[:-4]

    def add_if(self, conditions: Sequence[str], statement: str = "return MISS") -> None:
        if conditions:
            self.add(f"if {' or '.join(conditions)}: {statement}")

    def name(self, value: Any, hint: str = "known") -> str:
        if type(value) is int or value is None:
            return repr(value)
        name = f"{hint}{len(self._globals)}"
        self._globals[name] = value
        return name

    def state(self, *names: str) -> None:
        """Variables that last from call to call."""
        self._globals |= dict.fromkeys(names)
        self.add(f"global {', '.join(names)}")

    def function(self) -> Callable[..., Any]:
        # A copy of the code, in which the interpreter caches the places of one set of globals.
        return FunctionType(_compiled("\n".join(self._lines)).replace(), self._globals)


@lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    module = compile(text, "<mirgen call>", "exec")
    return next(one for one in module.co_consts if isinstance(one, CodeType))


def tuple_of(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class SizedValues:
    """What a call's code needs that varies with its sizes, found again only when they change.

    That code reads them from the tuple `sized`, whose first entry has the variables themselves.
    """

    def __init__(self, code: Code) -> None:
        self._code = code
        self._places: dict[str, int] = {}
        self._definitions: dict[Term, tuple[str, str]] = {}

    def of(self, value: Any) -> str:
        """The code that reads a size, a tuple of them, or a constant."""
        parts = value if isinstance(value, tuple) else (value,)
        if not any(isinstance(one, Formula) for one in parts):
            return self._code.name(value)
        texts = [self._text(one.term) if isinstance(one, Formula) else str(one) for one in parts]
        text = tuple_of(texts) if isinstance(value, tuple) else texts[0]
        return f"sized[{self._places.setdefault(text, len(self._places) + 1)}]"

    def _text(self, term: Term) -> str:
        if not isinstance(term, tuple):
            return str(term)
        if term not in self._definitions:
            symbol, left, right = term[0], self._text(term[1]), self._text(term[2])
            text = f"{left} {symbol} {right}"
            text = f"{left} if {left} < {right} else {right}" if symbol == "min" else text
            self._definitions[term] = (f"t{len(self._definitions)}", text)
        return self._definitions[term][0]

    def finder(self, assumptions: Assumptions) -> Callable[[tuple[int, ...]], Any]:
        """What makes `sized` from the variables, or gives None if they break an assumption."""
        code = Code("resize", ["values"])
        if assumptions.values:
            code.add(f"{tuple_of([*assumptions.values])} = values")
        outside = [
            f"{name} {sign} {bound}"
            for name, bounds in assumptions.intervals.items()
            for sign, bound in zip("<>", bounds, strict=True)
            if math.isfinite(bound)
        ]
        code.add_if(outside, "return None")
        defined: set[Term] = set()

        def define(term: Term) -> None:
            if isinstance(term, tuple) and term not in defined:
                defined.add(term)
                define(term[1])
                define(term[2])
                code.add(" = ".join(self._definitions[term]))

        # In order, since a condition may be what keeps a later divisor from being 0.
        for term, relation in assumptions.open_conditions():
            text = self._text(term)
            define(term)
            code.add(f"if not {text} {relation} 0: return None")
        for term in self._definitions:
            define(term)
        code.add(f"return {tuple_of(['values', *self._places])}")
        return code.function()
