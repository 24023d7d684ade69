"""The values in a model's JSON files, checked as they are read."""

import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from mirgen.errors import MirgenError, either
from mirgen.layers.checkpoints.model_paths import unreadable

Settings = dict[str, Any]
T = TypeVar("T")

_KINDS = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def read_json(file: Path) -> Settings:
    try:
        # Given bytes, json knows UTF-8, UTF-16 and their byte order marks.
        settings = json.loads(file.read_bytes())
    except OSError as error:
        raise MirgenError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise unreadable(file, f"is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise MirgenError(f"{file} must hold a JSON object")
    return settings


def get(settings: Settings, kind: type, *keys: str) -> Any:
    """The value of the first of `keys` that has one."""
    key = next((key for key in keys if settings.get(key) is not None), None)
    if key is not None and not isinstance(settings[key], kind):
        raise MirgenError(f"{key} must be {_KINDS[kind]}, not {settings[key]!r}")
    return None if key is None else settings[key]


def flag(settings: Settings, *keys: str) -> bool:
    return bool(get(settings, bool, *keys))


def word(settings: Settings, *keys: str) -> str:
    return (get(settings, str, *keys) or "").strip().lower()


def size(settings: Settings, *keys: str) -> int | None:
    for key in keys:
        if value := number(settings, key):
            if value % 1:
                raise MirgenError(f"{key} must be a whole number, not {value}")
            return int(value)
    return None


def number(settings: Settings, key: str) -> float | None:
    """None for 0 too, which some families write for a part that they do not have."""
    value = settings.get(key)
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (parsed := float(str(value))) < math.inf:
            return parsed or None
    raise MirgenError(f"{key} must be a positive number, not {value!r}")


def names(settings: Settings, *keys: str) -> list[str]:
    entries = get(settings, list, *keys) or []
    if not all(isinstance(one, str) for one in entries):
        raise MirgenError(f"{' or '.join(keys)} must list only names")
    return entries


def group_size(settings: Settings, *keys: str) -> int | None:
    """None for -1, which stands for a whole row."""
    if any(str(settings.get(key)) == "-1" for key in keys):
        return None
    if (length := size(settings, *keys)) is None:
        raise MirgenError(f"the quantizer's settings have no {keys[0]}")
    return length


def block_shape(settings: Settings, key: str) -> tuple[int, int] | None:
    """Written as `[128, 128]` or as "128x128"."""
    if (value := settings.get(key)) is None:
        return None
    sides = value.split("x") if isinstance(value, str) else value
    if isinstance(sides, list) and len(sides) == 2:
        rows, columns = (size({key: one}, key) for one in sides)
        if rows and columns:
            return rows, columns
    raise MirgenError(f"{key} must be two sizes, not {value!r}")


def require(what: str, value: object, supported: Sequence[T]) -> T:
    for one in supported:
        if value == one:
            return one
    choices = either([*map(repr, supported)])
    raise MirgenError(f"{what} {value!r} is not supported; it must be {choices}")
