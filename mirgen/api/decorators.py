"""The three ways to declare an operator."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from mirgen.api.launcher import Launcher
from mirgen.api.pytorch import is_compiling, run_while_compiling
from mirgen.errors import MirgenError
from mirgen.ir.declaration import Declaration, Template
from mirgen.ir.dims import Extent, Size
from mirgen.ir.locations import location_of, mistake, spec_frame
from mirgen.ir.names import check_name
from mirgen.ir.parameters import Parameter, Tensor
from mirgen.ir.requests import MAX_THREADS, Schedule
from mirgen.ir.types import DType
from mirgen.runtime.calls import picker

Variants: TypeAlias = Sequence[Mapping[str, Any]]
Decorator: TypeAlias = Callable[[Callable[..., Any]], "Operator"]
InputMaker = TypeVar("InputMaker", bound=Callable[[dict[str, Any], Any], Mapping[str, Any]])

_OPTIONS = ("out", "stream", "workspace")


class Operator:
    """A declared operator. Call it on arrays, or on values inside another operator's body."""

    def __init__(self, declaration: Declaration) -> None:
        functools.update_wrapper(self, declaration.function, updated=())
        self._launcher = Launcher(declaration)
        self._signature = declaration.signature
        parameters = list(self._signature.parameters.values())
        self._defaults = tuple(one.default for one in parameters)
        # Signature.bind costs about as much as a launch, so it runs once per way of calling.
        self._orders: dict[Hashable, Callable[[Sequence[Any]], tuple[Any, ...]]] = {}
        options = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in _OPTIONS
        ]
        self.__signature__ = inspect.Signature([*parameters, *options])

    def __repr__(self) -> str:
        declaration = self._launcher.declaration
        return f"<mirgen {declaration.kind} {declaration.name}{self._signature}>"

    def _repr_html_(self) -> str:
        return self._launcher.html()

    def check_inputs(self, function: InputMaker) -> InputMaker:
        """Decorates `function(arguments, rng)`, which gives `mirgen check` inputs of your own.

        It gets the NumPy arguments that were made up, by name, and returns those to replace.
        """
        if not callable(function):
            raise mistake(f"check_inputs decorates a function, not {function!r}")
        self._launcher.declaration.input_makers.append(function)
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        """By name where a module holds it, as a function is, and else as its declaration."""
        module = sys.modules.get(self.__module__)
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is self:
                return _imported, (self.__module__, name)
        return Operator, (self._launcher.declaration,)

    def __copy__(self) -> Operator:
        return self

    def __deepcopy__(self, _: object) -> Operator:
        return self

    def __call__(
        self,
        /,
        *args: Any,
        out: Any = None,
        stream: Any = None,
        workspace: Any = None,
        **kwargs: Any,
    ) -> Any:
        values = (*args, *kwargs.values(), *self._defaults)
        if is_compiling():
            arguments = tuple([values[place] for place in self._places(len(args), *kwargs)])
            return self._launcher(arguments, out, stream, workspace)
        way = (len(args), *kwargs)
        order = self._orders.get(way)
        if order is None:
            order = self._orders[way] = picker(self._places(len(args), *kwargs))
        return self._launcher(order(values), out, stream, workspace)

    @run_while_compiling
    def _places(self, positional: int, *keywords: str) -> tuple[int, ...]:
        """Where each parameter's value is among the positional, keyword and default ones."""
        named = {name: place for place, name in enumerate(keywords, positional)}
        try:
            given = self._signature.bind(*range(positional), **named).arguments
        except TypeError as error:
            raise MirgenError(f"{self._launcher.declaration.name}: {error}") from None
        defaults = enumerate(self._signature.parameters, positional + len(keywords))
        return tuple(given.get(name, place) for place, name in defaults)


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _declare(
    kind: Literal["operator", "kernel", "pipeline"],
    misplaced: tuple[object, ...],
    parameters: Mapping[str, Parameter],
    variants: Variants,
    schedule: Schedule | None = None,
    template: Template | None = None,
) -> Decorator:
    if misplaced:
        raise mistake(f"declare each parameter by name, as in @mg.{kind}(x=mg.Tensor(...))")
    location = location_of(spec_frame())
    return lambda function: Operator(
        Declaration(kind, function, parameters, variants, location, schedule, template)
    )


def operator(
    *misplaced: object,
    variants: Variants = (),
    schedule: Schedule | None = None,
    **parameters: Parameter,
) -> Decorator:
    """Declares an operator whose body is traced into one fused kernel.

    `variants` lists the static sizes and choices that `generate` writes out and `warm` compiles.
    """
    return _declare("operator", misplaced, parameters, variants, schedule)


def pipeline(*misplaced: object, variants: Variants = (), **parameters: Parameter) -> Decorator:
    """Declares a sequence of operators. Their intermediate results form its workspace."""
    return _declare("pipeline", misplaced, parameters, variants)


def kernel(
    *misplaced: object,
    template: str,
    grid: Size,
    block: int,
    returns: Tensor | Mapping[str, Tensor] | None = None,
    zeroed: bool = False,
    shared_bytes: Size = 0,
    tolerance: float = 0.0,
    variants: Variants = (),
    **parameters: Parameter,
) -> Decorator:
    """Declares an operator whose CUDA is the Jinja `template`, and whose body is its reference.

    `grid` and `shared_bytes` are formulas over dims. With `zeroed`, the outputs start as zeros.
    `mirgen check` lets a float be off by `tolerance` times the largest magnitude in its row.
    """
    if not isinstance(template, str):
        raise mistake(f"template must be a file name, not {template!r}")
    for name, size in (("grid", grid), ("shared_bytes", shared_bytes)):
        if not isinstance(size, Extent) and (type(size) is not int or size < 0):
            raise mistake(f"{name} must be an int or a formula over dims, not {size!r}")
    if type(block) is not int or not 1 <= block <= MAX_THREADS:
        raise mistake(f"block must be an int from 1 to {MAX_THREADS}, not {block!r}")
    if not isinstance(returns, Tensor | Mapping | None):
        raise mistake(f"returns must be an mg.Tensor or a dict of them, not {returns!r}")
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        raise mistake(f"tolerance must be a number from 0 to 1, not {tolerance!r}")
    own = Template(template, grid, block, shared_bytes, returns, zeroed, tolerance)
    for key, output in own.outputs.items():
        if isinstance(returns, Mapping):
            check_name(key, "result")
        if not isinstance(output, Tensor) or not all(
            isinstance(one, DType) for one in output.types.values
        ):
            raise mistake(f"a kernel returns plain mg.Tensor arrays, not {output!r}")
    return _declare("kernel", misplaced, parameters, variants, template=own)
