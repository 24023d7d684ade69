"""The types and descriptions that a launcher shows in an editor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import attrs

from mirgen.errors import MirgenError, either
from mirgen.ir.declaration import Declaration
from mirgen.ir.formats import Format
from mirgen.ir.graph import Program, QuantizedBuffers
from mirgen.ir.parameters import Choice, Parameter, Scalar, Tensor
from mirgen.ir.types import DType, f32
from mirgen.language.tracing import trace
from mirgen.packages.literals import literal

_ARRAY = "Array"
_QUANTIZED = "mg.QuantizedTensor[Array]"
_CLASSES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    DType: "mg.DType",
    Format: "mg.Format",
}
# Stands in for a static dim when no variant is listed: whole blocks of every format.
_ANY_SIZE = 256


@attrs.frozen
class Annotation:
    """A union of classes and literals."""

    classes: tuple[str, ...] = ()
    literals: tuple[str, ...] = ()
    optional: bool = False

    @property
    def members(self) -> list[str]:
        literals = [f"Literal[{', '.join(self.literals)}]"] if self.literals else []
        return [*self.classes, *literals, *(["None"] if self.optional else [])]

    def __str__(self) -> str:
        return " | ".join(self.members)


def annotation_of(parameter: Parameter | None) -> Annotation:
    """None stands for a dim that launchers take as a keyword."""
    if isinstance(parameter, Tensor):
        options = parameter.types
        quantized = [isinstance(one, Format) for one in options.values]
        quantized += [True] if options.accepts is Format else []
        classes = _array_classes(quantized)
        if options.allows(f32) and parameter.is_factor(defaultdict(bool), f32):
            classes += ("float",)
        if parameter.or_number:
            classes = tuple(dict.fromkeys(classes + annotation_of(parameter.or_number).classes))
        return Annotation(classes, _literals(parameter.keywords), parameter.optional)
    if isinstance(parameter, Choice):
        values = [one for one in parameter.values if one is not None]
        optional = len(values) < len(parameter.values)
        if parameter.accepts is None and all(type(one) in (int, str) for one in values):
            return Annotation((), _literals(values), optional)
        kinds = [*map(type, values), *filter(None, [parameter.accepts])]
        return Annotation(tuple(dict.fromkeys(map(_class_name, kinds))), (), optional)
    if isinstance(parameter, Scalar) and parameter.type is f32:
        return Annotation(("float",))
    return Annotation(("int",), optional=parameter is None)


def description_of(parameter: Parameter | None) -> str:
    if isinstance(parameter, Tensor):
        text = f"[{', '.join(map(str, parameter.dims))}] of " if parameter.dims else "one "
        text += str(parameter.types) + (", changed in place" if parameter.mutable else "")
        others = [f"one {description_of(parameter.or_number)}"] if parameter.or_number else []
        others += [*map(repr, parameter.keywords), *(["None"] if parameter.optional else [])]
        return f"{text}; or {either(others)}" if others else text
    if isinstance(parameter, Scalar):
        bounds = {"at least": parameter.min, "at most": parameter.max}
        limits = [f"{word} {bound}" for word, bound in bounds.items() if bound is not None]
        return ", ".join([str(parameter.type), *limits])
    if isinstance(parameter, Choice):
        return f"{parameter}; compiled in"
    return "a size"


def results_of(declaration: Declaration, listed: list[Program]) -> dict[str, Annotation] | None:
    """By key, as in a Program. None if the keys are unknown, or depend on the variant."""
    results = [program.results for program in (*listed, *_other_programs(declaration))]
    if len({tuple(one) for one in results}) != 1:
        return None
    return {
        key: Annotation(_array_classes(isinstance(one[key], QuantizedBuffers) for one in results))
        for key in results[0]
    }


def _other_programs(declaration: Declaration) -> Iterator[Program]:
    """Each option in turn, since one that no listed variant takes may return something else."""
    sizes = {
        name: dim.multiple_of * min(_ANY_SIZE, dim.max // dim.multiple_of if dim.max else _ANY_SIZE)
        for name, dim in declaration.dims.items()
        if dim.static
    }
    base = sizes | dict(declaration.listed[0] if declaration.listed else {})
    changes: list[dict[str, Any]] = [{}]
    for name, parameter in declaration.parameters.items():
        if isinstance(parameter, Choice):
            changes += [{name: value} for value in parameter.values]
        elif isinstance(parameter, Tensor) and parameter.optional:
            changes += [{name: None}, {name: parameter.types.values[0]}]
    for change in changes:
        with suppress(MirgenError):
            yield trace(declaration, declaration.complete(base | change))


def _array_classes(quantized: Iterable[bool]) -> tuple[str, ...]:
    return tuple(_QUANTIZED if one else _ARRAY for one in sorted(set(quantized)))


def _literals(values: Iterable[object]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(literal(value)) for value in values))


def _class_name(kind: type) -> str:
    return next((name for known, name in _CLASSES.items() if issubclass(kind, known)), "Any")
