"""The values in a model's JSON files, checked as they are read."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

from mirgen.errors import MirgenError
from mirgen.layers.checkpoints.model_paths import unreadable

Settings = dict[str, Any]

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
