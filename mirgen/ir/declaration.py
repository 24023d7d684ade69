"""An operator as its decorator and its function declare it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

import attrs

from mirgen.errors import MirgenError, either
from mirgen.ir.dims import Dim, Extent, Shape, Size, dims_of, run_time_axes, term_of
from mirgen.ir.formats import Format
from mirgen.ir.identity import Identity
from mirgen.ir.locations import Location
from mirgen.ir.names import check_name
from mirgen.ir.parameters import NUMBER, Choice, Parameter, Scalar, Tensor, is_int, is_number
from mirgen.ir.requests import Schedule
from mirgen.ir.shapes import DimRule, ShapeRules, solving_order
from mirgen.ir.types import DType, f32, i64

# What makes a variant: each static dim's size, each choice's value, and for each tensor its type
# (or the None or keyword that stands in for it).
Settings: TypeAlias = dict[str, Any]

_REQUIRED = inspect.Parameter.empty


@attrs.frozen
class Template:
    """The hand-written side of an `@mg.kernel`."""

    file: str
    grid: Size
    block: int
    shared_bytes: Size
    returns: Tensor | Mapping[str, Tensor] | None
    zeroed: bool
    # The error that `mirgen check` allows in a float, relative to the largest of its row.
    tolerance: float

    @property
    def outputs(self) -> Mapping[str, Tensor]:
        return {"": self.returns} if isinstance(self.returns, Tensor) else self.returns or {}


@attrs.frozen(eq=False, slots=False)
class Declaration:
    kind: Literal["operator", "kernel", "pipeline"]
    function: Callable[..., Any]
    declared: Mapping[str, Parameter]
    listed: Sequence[Mapping[str, Any]]
    location: Location
    schedule: Schedule | None = None
    template: Template | None = None
    # The author's functions that change the arguments that `mirgen check` makes up.
    input_makers: list[Callable[..., Any]] = attrs.field(factory=list)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def doc(self) -> str:
        return inspect.getdoc(self.function) or ""

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """In the function's order."""
        return {name: self.declared[name] for name in inspect.signature(self.function).parameters}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {name: own for name, own in self.parameters.items() if isinstance(own, Tensor)}

    @cached_property
    def _shapes(self) -> list[Shape]:
        outputs = self.template.outputs.values() if self.template else ()
        return [tensor.dims for tensor in (*self.tensors.values(), *outputs)]

    @cached_property
    def _mentions(self) -> tuple[Dim, ...]:
        sizes = [size for shape in self._shapes for size in shape]
        return dims_of([*sizes, *self.parameters.values()])

    @cached_property
    def dims(self) -> dict[str, Dim]:
        return {dim.name: dim for dim in self._mentions}

    @cached_property
    def keyword_dims(self) -> tuple[str, ...]:
        """Dims that the inputs' shapes do not settle, which launchers take as keywords."""
        axes = [term_of(axis) for tensor in self.tensors.values() for axis in tensor.dims]
        settled = {*self.parameters, *(name for _, name in solving_order(axes, self.parameters))}
        return tuple(name for name in self.dims if name not in settled)

    @cached_property
    def _dim_rules(self) -> dict[str, DimRule]:
        taken = self.signature.parameters
        return {
            name: DimRule(
                bool(dim.static),
                dim.multiple_of,
                dim.max,
                is_given=name in self.keyword_dims,
                may_be_none=name in self.parameters and taken[name].default is None,
            )
            for name, dim in self.dims.items()
        }

    def scalars(self, settings: Settings) -> dict[str, Scalar]:
        """With the tensors that are numbers in this variant."""
        found = {}
        for name, own in self.parameters.items():
            if isinstance(own, Scalar):
                found[name] = own
            elif isinstance(own, Tensor) and own.or_number and settings[name] == NUMBER:
                found[name] = own.or_number
        return found

    def shape_rules(self, settings: Settings) -> ShapeRules:
        axes = {
            name: tuple(map(term_of, tensor.axes(settings)))
            for name, tensor in self.tensors.items()
            if is_present(settings[name])
        }
        return ShapeRules(self._dim_rules, axes, self.spanning_dims(settings))

    def named_sizes(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The dims that a call passes by name."""
        sizes = {}
        for name, rule in self._dim_rules.items():
            size = arguments.get(name)
            if size is not None or (name in self.parameters and not rule.may_be_none):
                sizes[name] = size if isinstance(size, Extent) else _as_size(name, size)
        return sizes

    @cached_property
    def signature(self) -> inspect.Signature:
        """The launcher's, without `out`, `stream` and `workspace`."""
        own = inspect.signature(self.function).parameters.values()
        keywords = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in self.keyword_dims
        ]
        return inspect.Signature([*(one.replace(annotation=_REQUIRED) for one in own), *keywords])

    @cached_property
    def variants(self) -> list[Settings]:
        """The listed variants. With no list and no static dim, the default one."""
        needs_sizes = any(dim.static for dim in self.dims.values())
        try:
            return [self.complete(one) for one in self.listed or ([] if needs_sizes else [{}])]
        except MirgenError as error:
            raise self.location.error(f"in the variants of {self.name}: {error}") from None

    def spanning_dims(self, settings: Settings) -> frozenset[str]:
        """Run-time dims that always come first and alone, and so may span several axes."""
        lone: set[str] = set()
        other = set(self.parameters)
        for tensor in self.tensors.values():
            axes = tensor.axes(settings)
            moving = [
                axis for axis in run_time_axes(axes) if not all(dim.static for dim in axis.dims)
            ]
            if len(moving) == 1 and moving[0] is axes[0] and isinstance(moving[0], Dim):
                lone.add(moving[0].name)
            else:
                other.update(dim.name for dim in dims_of(moving))
        return frozenset(lone - other)

    def complete(self, partial: Mapping[str, Any]) -> Settings:
        """A whole variant from the settings that someone named, with defaults for the rest."""
        static = [name for name, dim in self.dims.items() if dim.static]
        chosen = [name for name, own in self.parameters.items() if isinstance(own, Choice | Tensor)]
        for name in partial:
            if not isinstance(name, str):
                raise MirgenError(f'the keys are strings, so write "{name}"')
            if name not in static and name not in chosen:
                known = ", ".join([*static, *chosen])
                raise MirgenError(f"{name!r} is not a static dim, choice or tensor ({known})")
        settings = self.choose(partial)
        present = [own for name, own in self.tensors.items() if is_present(settings[name])]
        absent = [own for own in self.tensors.values() if own not in present]
        unused = {dim.name for own in absent for dim in dims_of(own.dims)}
        unused -= {dim.name for own in present for dim in dims_of(own.axes(settings))}
        unused -= {*self.parameters, *self.keyword_dims}
        for name in static:
            dim = self.dims[name]
            if name in unused or (dim.only_if and not settings[dim.only_if]):
                continue
            size = partial.get(name, self._default(name))
            if size is _REQUIRED or size is None:
                raise MirgenError(f"the static dim {name} needs a size")
            settings[name] = _as_size(name, size)
            self._dim_rules[name].check(name, settings[name])
        return settings

    def choose(self, partial: Mapping[str, Any]) -> Settings:
        """The choices and tensor types of a variant."""
        settings: Settings = {}
        picks: dict[Choice, tuple[str, Any]] = {}
        options = {
            name: own if isinstance(own, Choice) else own.types
            for name, own in self.parameters.items()
            if isinstance(own, Choice | Tensor)
        }
        # Named settings go first, so that a tied default follows them.
        for name in sorted(options, key=lambda name: name not in partial):
            own, choice = self.parameters[name], options[name]
            value = partial.get(name, self._default(name))
            if isinstance(own, Tensor):
                if own.or_number and name not in partial and is_number(value):
                    value = NUMBER
                if isinstance(value, str | None) and value in own.stand_ins:
                    settings[name] = value
                    continue
                if own.holds_ids and (value in (_REQUIRED, i64) or choice.allows(value)):
                    settings[name] = i64
                    continue
            if name not in partial and (choice in picks or not choice.allows(value)):
                value = picks[choice][1] if choice in picks else choice.values[0]
            if not choice.allows(value):
                others = " or ".join(map(str, own.stand_ins)) if isinstance(own, Tensor) else ""
                hint = _hint(choice, value) + (f"; it may also be {others}" if others else "")
                raise MirgenError(f"{name} must be {choice}, not {value!r}{hint}")
            first, picked = picks.setdefault(choice, (name, value))
            if picked != value:
                raise MirgenError(
                    f"{name} is {value!r}, but must match {first}, which is {picked!r}"
                )
            settings[name] = value
        return {name: settings[name] for name in options}

    def identity(self, settings: Settings) -> Identity:
        """From the settings that tell this variant from others, static dims first."""
        varying = {name: settings[name] for name in self.dims if name in settings}
        for name, own in self.parameters.items():
            if isinstance(own, Choice) or (
                isinstance(own, Tensor)
                and (own.stand_ins or isinstance(own.type, Choice))
                and not (own.holds_ids and is_present(settings[name]) and not own.optional)
            ):
                varying[name] = settings[name]
        arranged = {
            name: settings[name]
            for name in self.tensors
            if name not in varying and getattr(settings[name], "_arrangement", None)
        }
        return Identity.of(self.name, varying | arranged, [*arranged])

    def label(self, settings: Settings) -> str:
        return self.identity(settings).label

    def output_type(self, output: Tensor, settings: Settings) -> Any:
        """The type of a kernel's output. A Choice follows the parameter that shares it."""
        if not isinstance(output.type, Choice):
            return output.type
        for name, own in self.parameters.items():
            if output.type is (own.type if isinstance(own, Tensor) else own):
                return settings[name]
        raise self.location.error("an output's Choice of types must be shared with a parameter")

    def run(self, arguments: Mapping[str, Any]) -> Any:
        """Calls the function with an argument for each parameter."""
        bound = inspect.signature(self.function).bind_partial()
        bound.arguments.update(arguments)
        return self.function(*bound.args, **bound.kwargs)

    def _default(self, name: str) -> Any:
        parameter = self.signature.parameters.get(name)
        return _REQUIRED if parameter is None else parameter.default

    def __attrs_post_init__(self) -> None:
        if not inspect.isfunction(self.function):
            raise self.location.error(f"@mg.{self.kind}(...) must decorate a function")
        # A leading underscore keeps an operator out of the generated package.
        check_name(self.name.lstrip("_") or self.name, self.kind)
        self._check_parameters()
        self._check_dims()
        if not isinstance(self.schedule, Schedule | None):
            raise self.location.error(f"schedule must be an mg.Schedule, not {self.schedule!r}")
        if not isinstance(self.listed, list | tuple) or not all(
            isinstance(one, Mapping) for one in self.listed
        ):
            raise self.location.error('variants must be a list of dicts, like [{"hidden": 4096}]')
        _ = self.variants

    def _check_parameters(self) -> None:
        taken = inspect.signature(self.function).parameters
        for name, own in self.declared.items():
            check_name(name, "parameter")
            if name not in taken:
                raise self.location.error(f"{self.name} declares {name}, but does not take it")
            if not isinstance(own, Tensor | Scalar | Choice | Dim):
                raise self.location.error(
                    f"{name} must be an mg.Tensor, mg.Scalar, mg.Choice or mg.Dim, not {own!r}"
                )
            if self.template and isinstance(own, Tensor) and own.or_number:
                raise self.location.error(f"a kernel's {name} must be a tensor or an mg.Scalar")
            if isinstance(own, Dim) and own.name != name:
                raise self.location.error(f"the parameter for the dim {own} must be named {own}")
        for name, parameter in taken.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise self.location.error(f"{self.name} cannot take {parameter}")
            if name not in self.declared:
                raise self.location.error(f"{self.name} takes {name}, but does not declare it")
            if parameter.default is not _REQUIRED:
                problem = _default_problem(self.declared[name], parameter.default)
                if problem:
                    raise self.location.error(f"the default of {name} {problem}")

    def _check_dims(self) -> None:
        for dim in self._mentions:
            if vars(dim) | {"dims": ()} != vars(self.dims[dim.name]) | {"dims": ()}:
                raise self.location.error(f"two different dims are named {dim}")
            if not isinstance(self.parameters.get(dim.name, dim), Dim):
                raise self.location.error(f"{dim} names both a dim and a parameter")
            if dim.only_if and not isinstance(self.parameters.get(dim.only_if), Choice):
                raise self.location.error(f"{dim} depends on {dim.only_if!r}, which is no Choice")
        sizes: list[object] = (
            [self.template.grid, self.template.shared_bytes] if self.template else []
        )
        for own in self.parameters.values():
            sizes += [own.min, own.max] if isinstance(own, Scalar) else []
            sizes += (own.check_range or ()) if isinstance(own, Tensor) else []
        for dim in dims_of(sizes):
            if dim.name not in self.dims:
                raise self.location.error(f"unknown dim {dim}: it is in no shape of {self.name}")


def _hint(choice: Choice, value: object) -> str:
    """For a type given as a string or as another library's, which may look just like ours."""
    takes_types = any(isinstance(one, DType | Format) for one in choice.values)
    if not takes_types or isinstance(value, DType | Format | None):
        return ""
    return "; pass mirgen's own object, as in mg.bf16 or mg.nvfp4"


def is_present(setting: object) -> bool:
    """Whether a tensor's setting is a type, and not None or a keyword."""
    return not isinstance(setting, str | None)


def _as_size(name: str, size: Any) -> int:
    if not is_int(size):
        raise MirgenError(f"{name} must be an int, not {size!r}")
    return int(size)


def _default_problem(own: Parameter, default: Any) -> str | None:
    if isinstance(own, Scalar):
        return own.problem(default, *own.fixed_bounds)
    if isinstance(own, Choice):
        listed = Choice(*own.values).allows(default)
        return None if listed else f"must be {own}, not {default!r}"
    if isinstance(own, Dim):
        allowed = type(default) is int or (default is None and not own.static)
        return None if allowed else f"must be an int, not {default!r}"
    is_one_float = not own.dims and not own.mutable and own.types.values == (f32,)
    if is_number(default) and (scalar := own.or_number or (is_one_float and Scalar(f32))):
        return scalar.problem(default, *scalar.fixed_bounds)
    words = [*([None] if own.optional else []), *own.keywords]
    if isinstance(default, str | None) and default in words:
        return None
    return f"must be {either([*map(repr, words)])}" if words else "needs optional=True"
