"""Takes arguments apart into the values of a graph and a constant form, and back.

A form is nested tuples of what Dynamo takes for constants. It guards on each thing that it reads,
so layers with equal settings share a graph.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import attrs
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from mirgen.api.pytorch import run_while_compiling
from mirgen.ir import types
from mirgen.ir.layouts import Layout, layout_named
from mirgen.runtime.quantized import QuantizedTensor, Traits

Form: TypeAlias = tuple[Any, ...]
Builder: TypeAlias = Callable[[Iterator[Any]], Any]


def take_apart(value: Any, values: list[Any], is_out: bool = False) -> Form:
    """Appends the tensors and numbers within `value` to `values`."""
    if isinstance(value, (torch.Tensor, int, float)) and not isinstance(value, bool):
        values.append(value)
        return ("value",)
    if isinstance(value, QuantizedTensor):
        parts = [take_apart(one, values) for one in (value._targets if is_out else value._parts)]
        return ("quantized", constant_form(value._traits), *parts)
    if isinstance(value, tuple):
        return ("tuple", *[take_apart(one, values, is_out) for one in value])
    return constant_form(value)


def constant_form(value: Any) -> Form:
    if isinstance(value, types.DType):
        return ("type", value.name)
    if isinstance(value, Layout):
        return ("layout", value.name)
    if isinstance(value, tuple):
        return ("tuple", *[constant_form(one) for one in value])
    if isinstance(value, (int, float)):
        return ("constant", guard_scalar(value))
    if callable(value) and not isinstance(value, type) and hasattr(value, "__code__"):
        return ("constant", value)
    fields = _fields(type(value))
    if fields is None:
        return ("constant", value)
    named = [(keyword, constant_form(getattr(value, name))) for keyword, name in fields]
    return ("object", type(value), *named)


@run_while_compiling
def _fields(kind: type) -> tuple[tuple[str, str], ...] | None:
    """The constructor's keyword and the attribute for each field, if the class declares them."""
    if attrs.has(kind):
        return tuple((one.alias, one.name) for one in attrs.fields(kind) if one.init)
    if dataclasses.is_dataclass(kind):
        return tuple((one.name, one.name) for one in dataclasses.fields(kind) if one.init)
    return None


def builder_of(form: Form) -> Builder:
    """What puts the value together again, from the graph's values in turn."""
    match form:
        case ("value",):
            return next
        case ("tuple", *members):
            builders = [builder_of(one) for one in members]
            return lambda values: tuple([build(values) for build in builders])
        case ("quantized", traits, *parts):
            known, arrays = Traits(*_constant(traits)), builder_of(("tuple", *parts))
            return lambda values: QuantizedTensor._trusted(known, arrays(values), False)
    constant = _constant(form)
    return lambda _: constant


def _constant(form: Form) -> Any:
    match form:
        case ("type", name):
            return types.type_named(name)
        case ("layout", name):
            return layout_named(name)
        case ("tuple", *members):
            return tuple(map(_constant, members))
        case ("object", kind, *fields):
            return kind(**{keyword: _constant(one) for keyword, one in fields})
    return form[1]
