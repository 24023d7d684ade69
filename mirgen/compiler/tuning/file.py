"""Reads and writes tuning files. Every later release must open those of every version."""

from __future__ import annotations

import functools
import json
import os
import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import attrs

from mirgen.compiler.products.hopper import HOPPER
from mirgen.compiler.products.portable import PORTABLE
from mirgen.compiler.products.tiling import Shape
from mirgen.compiler.tuning.choices import Choice, Span
from mirgen.compiler.tuning.search import Request
from mirgen.errors import MirgenError
from mirgen.files import best_effort_lock, write_atomically
from mirgen.ir.dims import UNLIMITED
from mirgen.ir.locations import SpecError
from mirgen.ir.requests import Schedule
from mirgen.plan.targets import Target, parse_target

VERSION_KEY, VERSION = "mirgen_tuning", 3
# The version that adds each optional field of a span. A file gets the first that it needs.
_ADDED_IN = {"cluster": 2, "parts": 3}

# By the name of each launch.
Choices: TypeAlias = Mapping[str, Choice]
# By the label of each variant.
Tuning: TypeAlias = Mapping[str, Mapping[Target, Choices]]

_ROW_FIELDS = ("threads_per_row", "rows_per_block", "vector")
_SHAPE_FIELDS = ("tokens", "teams", "slots", "split", "units", "blocks")
# Far more than any tuning file, so that weights named by mistake are not read whole.
_MAX_BYTES = 16 << 20

_Parsed = TypeVar("_Parsed")


def read_tuning(path: Path) -> Tuning:
    try:
        with path.open("rb") as file:
            contents = file.read(_MAX_BYTES)
    except OSError as error:
        raise MirgenError(f"cannot read the tuning file {path} ({error.strerror})") from None
    with within(str(path)):
        return _parse(contents)


def require_updatable(path: Path) -> None:
    """Fails now if `update_tuning` is sure to."""
    if path.exists():
        read_tuning(path)
    folder = next(one for one in path.resolve().parents if one.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise MirgenError(f"cannot write the tuning file {path}; choose another with --out")


def update_tuning(path: Path, label: str, target: Target, choices: Choices) -> None:
    """Replaces what the file says of one variant on one target, and keeps the rest."""
    real = path.resolve()
    with best_effort_lock(real.with_name(f".{real.name}.lock")):
        tuning = read_tuning(path) if path.exists() else {}
        changed = {**tuning, label: {**tuning.get(label, {}), target: choices}}
        try:
            write_atomically(real, tuning_text(changed).encode())
        except OSError as error:
            raise MirgenError(f"cannot write the tuning file {path} ({error.strerror})") from None


def tuning_text(tuning: Tuning) -> str:
    variants = {
        label: {
            target.name: {name: _choice_data(choice) for name, choice in choices.items()}
            for target, choices in sorted(tuning[label].items())
            if choices
        }
        for label in sorted(tuning)
        if any(tuning[label].values())
    }
    launches = [one for own in tuning.values() for each in own.values() for one in each.values()]
    spans = [span for one in launches if isinstance(one, tuple) for span in one]
    version = max((_ADDED_IN.get(key, 1) for one in spans for key in _span_data(one)), default=1)
    return _layout({VERSION_KEY: version, "variants": variants}) + "\n"


@contextmanager
def within(place: str) -> Iterator[None]:
    """Says where in a file an error lies. Text from the file cannot steer a terminal."""
    try:
        yield
    except MirgenError as error:
        # A spec's line is not to blame.
        cause = str(error).partition(": ")[2] if isinstance(error, SpecError) else error
        raise MirgenError(f"{place if place.isprintable() else ascii(place)}: {cause}") from None


@functools.lru_cache(maxsize=4)
def _parse(contents: bytes) -> Tuning:
    text = contents.decode(json.detect_encoding(contents), errors="replace").rstrip("\x1a")
    foreign = MirgenError("this is not a tuning file; name one that `mirgen tune` wrote")
    if VERSION_KEY not in text:
        raise foreign
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except (RecursionError, ValueError) as error:
        raise MirgenError(f"the JSON is damaged ({error}); mend it, or tune again") from None
    if not isinstance(data, dict) or VERSION_KEY not in data:
        raise foreign
    if _count(data[VERSION_KEY], VERSION_KEY) > VERSION:
        raise MirgenError(
            f"it has version {data[VERSION_KEY]}, but this mirgen reads up to {VERSION}; "
            "upgrade mirgen, or tune into a new file"
        )
    _check_keys(data, (VERSION_KEY, "variants"))
    return _each(data["variants"], "variants", _targets)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data:
            raise MirgenError(f"{key!r} is given twice; keep one")
        data[key] = value
    return data


def _each(data: Any, what: str, parse: Callable[[Any], _Parsed]) -> dict[str, _Parsed]:
    if not isinstance(data, dict):
        raise MirgenError(f"expected an object of {what}, not {reprlib.repr(data)}")
    parsed = {}
    for key, value in data.items():
        with within(key):
            parsed[key] = parse(value)
    return parsed


def _targets(data: Any) -> dict[Target, Choices]:
    by_name = _each(data, "targets", lambda launches: _each(launches, "launches", _choice))
    targets: dict[Target, Choices] = {parse_target(name): own for name, own in by_name.items()}
    if len(targets) < len(by_name):
        raise MirgenError("two names are of the same target; keep one")
    return targets


def _choice(data: Any) -> Choice:
    if isinstance(data, list):
        return tuple(map(_span, data))
    _check_keys(data, (), _ROW_FIELDS)
    for name, value in data.items():
        _count(value, name)
    return Schedule(**data)


def _span(data: Any) -> Span:
    _check_keys(data, ("rows", "hopper", *_SHAPE_FIELDS), ("groups", *_ADDED_IN))
    if not isinstance(data["rows"], list) or len(data["rows"]) != 2:
        raise MirgenError(f"rows must be [first, last], not {reprlib.repr(data['rows'])}")
    first, last = (_count(one, "each end of rows") for one in data["rows"])
    if first > last:
        raise MirgenError(f"rows must be [first, last], not {data['rows']}")
    groups = _count(data["groups"], "groups") if "groups" in data else None
    with within(f"rows {first} to {last}"):
        if type(data["hopper"]) is not bool:
            raise MirgenError("hopper must be true or false")
        shape = Shape(**{name: data[name] for name in attrs.fields_dict(Shape) if name in data})
        return Span(first, last, groups, Request(HOPPER if data["hopper"] else PORTABLE, shape))


def _check_keys(data: Any, needed: Collection[str], optional: Collection[str] = ()) -> None:
    known = ", ".join([*needed, *optional])
    if not isinstance(data, dict):
        raise MirgenError(f"expected an object with {known}, not {reprlib.repr(data)}")
    if unknown := set(data) - {*needed, *optional}:
        raise MirgenError(f"{reprlib.repr(min(unknown))} is not one of {known}")
    if missing := set(needed) - set(data):
        raise MirgenError(f"{min(missing)} is missing")


def _count(value: Any, name: str) -> int:
    if type(value) is not int or not 0 < value <= UNLIMITED:
        raise MirgenError(
            f"{name} must be an integer from 1 to 2^31 - 1, not {reprlib.repr(value)}"
        )
    return value


def _choice_data(choice: Choice) -> Any:
    if isinstance(choice, Schedule):
        return {name: value for name in _ROW_FIELDS if (value := getattr(choice, name))}
    return [*map(_span_data, choice)]


def _span_data(span: Span) -> dict[str, Any]:
    shape = span.request.shape
    return (
        {"rows": (span.first, span.last)}
        | ({"groups": span.groups} if span.groups else {})
        | {"hopper": span.request.family is HOPPER}
        | {name: getattr(shape, name) for name in _SHAPE_FIELDS}
        | {name: count for name in _ADDED_IN if (count := getattr(shape, name)) > 1}
    )


def _layout(data: Any, indent: str = "") -> str:
    """JSON with a line for each schedule."""
    inner = indent + "  "
    if isinstance(data, list):
        return "[\n" + ",\n".join(inner + json.dumps(one) for one in data) + f"\n{indent}]"
    if isinstance(data, dict) and any(isinstance(one, dict | list) for one in data.values()):
        lines = [f"{inner}{json.dumps(key)}: {_layout(one, inner)}" for key, one in data.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    return json.dumps(data)
