"""Writes a package's `__init__.py`."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Sequence

import attrs

from mirgen.api.launcher import Launcher
from mirgen.compiler.cuda.rendering import render
from mirgen.ir.declaration import Declaration
from mirgen.packages.literals import docstring_line, literal
from mirgen.packages.signatures import Annotation, annotation_of, description_of, results_of

_TYPING_NAMES = ("Any", "Generic", "Literal", "NamedTuple", "TypeVar")
_MODULE_NAMES = frozenset(
    {*_TYPING_NAMES, "Array", "load_package", "bool", "float", "int", "str", "tuple"}
)
_WIDTH = 100


@attrs.frozen
class _Parameter:
    name: str
    annotation: Annotation
    default: str | None
    description: list[str]
    is_positional_only: bool
    is_keyword_only: bool


@attrs.frozen
class _Function:
    name: str
    doc: list[str]
    parameters: list[_Parameter]
    results: dict[str, Annotation] | None
    # The NamedTuple, if the results have keys.
    result_class: str | None


def write_launchers(launchers: Sequence[Launcher]) -> str:
    taken = {launcher.declaration.name for launcher in launchers}
    functions = [_function(launcher, taken) for launcher in launchers]

    def text(typing_names: Sequence[str], uses_mirgen: bool) -> str:
        return render(
            "launchers.py.j2",
            functions=functions,
            exports=sorted(taken, key=_natural_order),
            typing_names=typing_names,
            uses_mirgen=uses_mirgen,
            width=_WIDTH,
        )

    code = re.sub(r'(?s)""".*?"""', "", text((), False))
    return text([name for name in _TYPING_NAMES if re.search(rf"\b{name}\b", code)], "mg." in code)


def _function(launcher: Launcher, taken: set[str]) -> _Function:
    declaration = launcher.declaration
    if declaration.name in _MODULE_NAMES:
        raise declaration.location.error(
            f"operator {declaration.name!r} has a name that a generated package needs; rename it"
        )
    results = results_of(declaration, [variant.program for variant in launcher.listed_variants])
    result_class = None
    if results and "" not in results:
        result_class = declaration.name.title().replace("_", "") + "Result"
        while result_class in taken:
            result_class += "_"
        taken.add(result_class)
    doc = declaration.doc.strip() or f"Runs {declaration.name}."
    return _Function(
        declaration.name,
        [docstring_line(line) for line in doc.split("\n")],
        [_parameter(declaration, one) for one in declaration.signature.parameters.values()],
        results,
        result_class,
    )


def _parameter(declaration: Declaration, parameter: inspect.Parameter) -> _Parameter:
    declared = declaration.parameters.get(parameter.name)
    description = f"{parameter.name}: {description_of(declared)}."
    lines = textwrap.wrap(description, _WIDTH - 8, subsequent_indent="    ")
    has_default = parameter.default is not parameter.empty
    annotation = annotation_of(declared)
    return _Parameter(
        parameter.name,
        attrs.evolve(annotation, optional=True) if parameter.default is None else annotation,
        (literal(parameter.default) or "") if has_default else None,
        [docstring_line(line) for line in lines],
        parameter.kind is parameter.POSITIONAL_ONLY,
        parameter.kind is parameter.KEYWORD_ONLY,
    )


def _natural_order(name: str) -> list[object]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
