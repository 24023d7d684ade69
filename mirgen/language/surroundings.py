"""Notices that a global or an enclosing variable changed between the traces of one operator."""

from __future__ import annotations

import dis
import inspect
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.formats import Format
from mirgen.ir.types import DType

# How far into containers and objects, and how many of their entries, a change is looked for.
_DEPTH, _ENTRIES = 3, 256

_seen: WeakKeyDictionary[Declaration, dict[tuple[FunctionType, str], object]] = WeakKeyDictionary()


@contextmanager
def watching(declaration: Declaration, settings: Settings) -> Iterator[None]:
    """Around a trace. What the body itself changes, such as a counter, does not count."""
    roots = [declaration.function, *settings.values()]
    before = _seen.setdefault(declaration, {})
    for key, now in _readings(roots).items() if before else ():
        if before.get(key, now) != now:
            warnings.warn(
                f"{declaration.location}: {key[1]} has changed since {declaration.name} first ran. "
                "Variants that have run keep the old value, and new ones take the new; "
                "make it an mg.Scalar or an mg.Choice",
                RuntimeWarning,
                stacklevel=1,
            )
    try:
        yield
    finally:
        before.update(_readings(roots))


def _readings(roots: list[Any]) -> dict[tuple[FunctionType, str], object]:
    """What the user's functions among `roots`, and those that they name, read from outside."""
    readings: dict[tuple[FunctionType, str], object] = {}
    pending, visited = list(roots), set()
    while pending:
        function = _code_behind(pending.pop())
        if function is None or function in visited:
            continue
        visited.add(function)
        for name, value in _named_values(function):
            readings[function, name] = _contents(value, _DEPTH)
            pending.append(value)
    return readings


def _code_behind(value: Any) -> FunctionType | None:
    """Of a function, an operator or a callable object."""
    function = inspect.getattr_static(value, "__wrapped__", value)
    if callable(function) and not isinstance(function, FunctionType):
        function = getattr(function, "__func__", None) or type(function).__call__
    is_users = isinstance(function, FunctionType) and not _is_library(function.__module__)
    return function if is_users else None


def _is_library(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("mirgen", "numpy", "torch")


def _named_values(function: FunctionType) -> Iterator[tuple[str, Any]]:
    enclosing = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            enclosing[name] = cell.cell_contents
    for is_global, (name, *attributes) in _paths(function.__code__):
        scope = function.__globals__ if is_global else enclosing
        if name not in scope:
            continue
        path, value = name, scope[name]
        for attribute in attributes:
            if attribute not in getattr(value, "__dict__", ()):
                break
            path, value = f"{path}.{attribute}", vars(value)[attribute]
        yield path, value


@lru_cache(maxsize=1024)
def _paths(code: CodeType) -> list[tuple[bool, list[str]]]:
    """Each outer name that the code loads: whether it is a global, and the attributes after it."""
    paths: list[tuple[bool, list[str]]] = []
    path: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            paths.append((step.opname == "LOAD_GLOBAL", path := [step.argval]))
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(step.argval)
        else:
            path = []
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return [*paths, *(found for one in inner for found in _paths(one))]


def _contents(value: Any, depth: int) -> object:
    """Equal for as long as a body would read the same from it."""
    if isinstance(value, Number | np.generic | str | DType | Format | None):
        return repr(value)
    if isinstance(value, np.ndarray):
        return value.flat[:_ENTRIES].tobytes()
    if isinstance(value, FunctionType):
        return value.__code__
    if not depth or isinstance(value, ModuleType | type) or _is_library(type(value).__module__):
        return None
    parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    entries = parts.items() if isinstance(parts, dict) else enumerate(parts)
    return [(key, _contents(one, depth - 1)) for key, one in itertools.islice(entries, _ENTRIES)]
