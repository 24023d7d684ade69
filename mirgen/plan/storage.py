"""A Plan as JSON data, and back.

A tuple is a list, and every object has one key: "set", "map", "type", "layout" or the name of a
class below. A field that has its default is left out. So a new field needs a default that means
what older packages meant, and a default must never change.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from mirgen.errors import MirgenError
from mirgen.ir.elements import Table
from mirgen.ir.formats import Format
from mirgen.ir.layouts import COLUMN, LINEAR, TILED, Layout, layout_named
from mirgen.ir.shapes import DimRule, ShapeRules
from mirgen.ir.types import DType, type_named
from mirgen.plan.kernels import Field, Kernel, Plan
from mirgen.plan.signature import Array, Number, QuantizedResult, Signature

_CLASSES = (
    Plan,
    Kernel,
    Field,
    Signature,
    ShapeRules,
    DimRule,
    Array,
    Number,
    QuantizedResult,
    Format,
    Table,
)


def to_data(value: Any) -> Any:
    if isinstance(value, DType | Layout):
        return {"type" if isinstance(value, DType) else "layout": value.name}
    if attrs.has(type(value)):
        fields = {
            field.alias: to_data(getattr(value, field.name))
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
    try:
        if tag in _NAMED:
            return _NAMED[tag](contents)
        if tag == "set":
            return frozenset(map(from_data, contents))
        return _MAKERS[tag](**{key: from_data(one) for key, one in contents.items()})
    except (KeyError, StopIteration, TypeError):
        raise MirgenError(
            f"its package has a {tag} that only a later mirgen can read; "
            "upgrade mirgen, or generate the package again"
        ) from None


def plan_from_data(data: Any, signature: Signature | None = None) -> Plan:
    """`signature` takes the place of the stored one, which format 1 does not have."""
    plan: Plan = from_data({"Plan": data["Plan"] | ({"signature": signature} if signature else {})})
    return plan


def _default(field: "attrs.Attribute[Any]") -> Any:
    factory: Any = field.default
    is_plain = not hasattr(factory, "factory") or factory.takes_self
    return field.default if is_plain else factory.factory()


def _kernel(hopper: bool | None = None, **fields: Any) -> Kernel:
    """Format 1 says `hopper` of a kernel that is only for sm_90a, or only for the others."""
    kernel = Kernel(**fields)
    if hopper is None:
        return kernel
    if hopper:
        return attrs.evolve(kernel, needs=90)
    return attrs.evolve(kernel, replaced_on=(*kernel.replaced_on, 90))


def _temporary(dtype: str, addressing: str = "dense", **fields: Any) -> Array:
    """As format 1 has it."""
    layout = {"dense": LINEAR, "scales": COLUMN, "tiled": TILED}[addressing]
    return Array(dtype=type_named(dtype), role="temporary", layout=layout, **fields)


_NAMED = {"type": type_named, "layout": layout_named}
_MAKERS: dict[str, Any] = {kind.__name__: kind for kind in _CLASSES} | {
    "map": dict,
    "Kernel": _kernel,
    "Temporary": _temporary,
}
