"""A Plan as JSON data, and back.

A tuple is a list, and every object has one key: "set", "map" or the name of a class in
`mirgen.plan.kernels`. A field that has its default is left out. So a new field needs a default
that means what older packages meant, and a default must never change.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from mirgen.errors import MirgenError
from mirgen.plan import kernels as plan


def to_data(value: Any) -> Any:
    if attrs.has(type(value)):
        fields = {
            field.name: to_data(getattr(value, field.name))
            for field in attrs.fields(type(value))
            if getattr(value, field.name) != _default(field)
        }
        return {type(value).__name__: fields}
    if isinstance(value, tuple):
        return [to_data(one) for one in value]
    if isinstance(value, frozenset):
        return {"set": sorted(map(to_data, value), key=repr)}
    if isinstance(value, Mapping):
        return {"map": {key: to_data(value[key]) for key in sorted(value)}}
    return value.item() if isinstance(value, np.generic) else value


def from_data(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(from_data, data))
    if not isinstance(data, dict):
        return data
    [(tag, contents)] = data.items()
    if tag == "set":
        return frozenset(map(from_data, contents))
    values = {key: from_data(one) for key, one in contents.items()}
    if tag == "map":
        return values
    try:
        return getattr(plan, tag)(**values)
    except (AttributeError, TypeError):
        raise MirgenError(
            f"its package has a {tag} that only a later mirgen can read; "
            "upgrade mirgen, or generate the package again"
        ) from None


def _default(field: "attrs.Attribute[Any]") -> Any:
    factory = getattr(field.default, "factory", None)
    return field.default if factory is None else factory()
