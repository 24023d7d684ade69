"""Runs a variant's body, and the bodies that it calls, to make a Program."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.ir import dims, locations
from mirgen.ir.declaration import Declaration, Settings, is_present
from mirgen.ir.dims import Dim, Extent, Size
from mirgen.ir.graph import Buffer, Node, Program, TemplateLaunch
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import NUMBER, Choice, Scalar, Tensor, is_number
from mirgen.ir.shapes import settle
from mirgen.ir.types import boolean, f32
from mirgen.language import builder, elementwise, storage
from mirgen.language.builder import Builder
from mirgen.language.naming import names_of
from mirgen.language.values import Value, apply, node_of


class Results(dict[str, Value]):
    """An operator's several results inside another body: by key, or as attributes."""

    def __getattr__(self, key: str) -> Value:
        if key not in self:
            raise AttributeError(f"the results are {', '.join(self)}, not {key}")
        return self[key]


def trace(declaration: Declaration, settings: Settings, decodes_rows: bool = False) -> Program:
    first = Builder(decodes_rows)
    program = copy_context().run(_trace, declaration, settings, first)
    if not first.unsized_groups:
        return program
    # Some `groups.index` came before the product that tells how many rows it has.
    for number, error in first.unsized_groups.items():
        if number not in first.group_sizes:
            raise error
    second = Builder(decodes_rows)
    second.group_sizes = first.group_sizes
    return copy_context().run(_trace, declaration, settings, second)


def _trace(declaration: Declaration, settings: Settings, state: Builder) -> Program:
    builder.active.set(state)
    locations.tracer.set((sys._getframe(), declaration.location))
    sizes: dict[str, Size] = {
        name: settings[name] if dim.static else Extent(name)
        for name, dim in declaration.dims.items()
        if (name in settings if dim.static else dim.only_if is None or settings[dim.only_if])
    }
    dims.scope.set(sizes)
    dims.comparing.set(apply)
    arguments = {
        name: _argument(declaration, name, settings, sizes) for name in declaration.parameters
    }
    results = {
        key: storage.keep(value, f"out.{key}".rstrip("."), "output")
        for key, value in _run(declaration, arguments, settings, sizes).items()
    }
    state.flush(declaration)
    if not state.launches:
        raise mistake(f"{declaration.name} returns nothing and stores nothing")
    launches, buffers = tuple(state.launches), tuple(state.buffers)
    groupings = tuple(state.groupings.values())
    return Program(
        declaration,
        settings,
        launches,
        buffers,
        results,
        names_of(state, declaration.parameters),
        state.requirements,
        groupings,
    )


def _argument(
    declaration: Declaration, name: str, settings: Settings, sizes: Mapping[str, Size]
) -> Any:
    parameter = declaration.scalars(settings).get(name) or declaration.parameters[name]
    if isinstance(parameter, Scalar):
        return Value(builder.add(Op.SCALAR, (), (), parameter.type, name))
    if isinstance(parameter, Dim):
        return sizes.get(name)
    if isinstance(parameter, Choice) or not is_present(settings[name]):
        return settings[name]
    return storage.argument(name, parameter, settings, declaration.spanning_dims(settings))


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _run(
    declaration: Declaration, arguments: dict[str, Any], settings: Settings, sizes: dict[str, Size]
) -> dict[str, Value]:
    state = builder.current()
    if declaration in state.callers:
        raise mistake(f"{declaration.name} calls itself")
    state.callers.append(declaration)
    try:
        with _setting(dims.scope, sizes):
            if declaration.template is not None:
                return _launch_template(declaration, arguments, settings, sizes)
            return storage.keyed(declaration.run(arguments))
    except Exception as error:  # noqa: BLE001 (a body may raise anything)
        raise locations.blame(error, declaration.location) from None
    finally:
        state.callers.pop()


def call(declaration: Declaration, given: dict[str, Any]) -> Any:
    """A call from another body: fused into an operator, and a launch of its own in a pipeline."""
    state = builder.current()
    if state.fusing and declaration.kind != "operator":
        raise mistake(f"{declaration.name} is a {declaration.kind}; call it from an @mg.pipeline")
    try:
        arguments, settings, sizes = _bind(declaration, given)
    except locations.SpecError:
        raise
    except MirgenError as error:
        raise mistake(f"{declaration.name}: {error}") from None
    values = _run(declaration, arguments, settings, sizes)
    if not state.fusing:
        kept = {
            key: storage.keep(value, f"{declaration.name}.{key}".rstrip("."), "temporary")
            for key, value in values.items()
        }
        state.flush(declaration)
        values = {key: storage.read(result) for key, result in kept.items()}
    return values[""] if "" in values else Results(values) or None


def _bind(
    declaration: Declaration, given: dict[str, Any]
) -> tuple[dict[str, Any], Settings, dict[str, Size]]:
    arguments = {name: given[name] for name in declaration.parameters}
    chosen = {}
    for name, parameter in declaration.parameters.items():
        value = arguments[name]
        if isinstance(parameter, Scalar):
            arguments[name] = _scalar(name, parameter, value)
        elif isinstance(parameter, Tensor):
            if isinstance(value, str) and not parameter.keywords:
                raise MirgenError(
                    f"{name} must be a value, not {value!r}; in a body, a call's results form a "
                    "dict, so take them by name and do not unpack them"
                )
            is_single = is_number(value) or (isinstance(value, Value) and not value.shape)
            if parameter.or_number and is_single:
                arguments[name], chosen[name] = _scalar(name, parameter.or_number, value), NUMBER
                continue
            if is_number(value):
                value = arguments[name] = Value(elementwise.cast(node_of(value), f32))
            elif type(value) is Value and value._node.truth:
                value = arguments[name] = _as_declared(value, parameter)
            chosen[name] = value.dtype if isinstance(value, Value) else value
        elif isinstance(parameter, Choice):
            chosen[name] = value
    settings = declaration.choose(chosen)
    shapes = {}
    for name, tensor in declaration.tensors.items():
        if is_present(settings[name]):
            if not isinstance(arguments[name], Value):
                raise MirgenError(f"{name} must be a value, not {arguments[name]!r}")
            if not tensor.axes(settings) and storage.holds_one_element(arguments[name].shape):
                arguments[name] = arguments[name].reshape(())
            shapes[name] = arguments[name].shape
    named = {name: dims.resolve(size) for name, size in declaration.named_sizes(given).items()}
    rules = attrs.evolve(declaration.shape_rules(settings), spanning=frozenset())
    # The callee's dims are declared ones, which the caller's scope knows nothing of.
    with _setting(dims.scope, None):
        sizes = settle(rules, shapes, named).sizes
    for name, size in sizes.items():
        if (most := declaration.dims[name].max) is not None:
            builder.current().require(most - size, f"{name} must be at most {most}")
    arguments |= {name: size for name, size in sizes.items() if name in arguments}
    settings |= {name: int(size) for name, size in sizes.items() if declaration.dims[name].static}
    return arguments, settings, sizes


def _as_declared(value: Value, tensor: Tensor) -> Value:
    """Truth values that are held as integers become bools, or else plain integers."""
    takes_bools = value._node.truth == "truth" and tensor.types.allows(boolean)
    return value.to(boolean if takes_bools else value.dtype)


def _scalar(name: str, scalar: Scalar, value: Any) -> Value:
    if isinstance(value, Value | Extent):
        node = node_of(value)
        if node.shape or (node.dtype.kind == "float" and scalar.type is not f32):
            raise MirgenError(f"{name} must be a scalar of type {scalar.type}, not {value!r}")
    elif problem := scalar.problem(value, *scalar.fixed_bounds):
        raise MirgenError(f"{name} {problem}")
    return Value(elementwise.cast(node_of(value), scalar.type))


def _launch_template(
    declaration: Declaration, arguments: dict[str, Any], settings: Settings, sizes: dict[str, Size]
) -> dict[str, Value]:
    assert declaration.template is not None
    state = builder.current()
    values: dict[str, Node] = {}
    inputs: dict[str, Buffer] = {}
    written: list[Buffer] = []
    for name, value in arguments.items():
        parameter = declaration.parameters[name]
        if isinstance(parameter, Scalar):
            values[name] = value._node
            source = value._node.inputs[0] if value._node.op is Op.CAST else value._node
            if source.op not in (Op.CONSTANT, Op.SCALAR, Op.SIZE):
                raise mistake(f"{declaration.name}: {name} must be a number, a dim or a Scalar")
        elif isinstance(parameter, Tensor) and isinstance(value, Value):
            held = storage.buffers_behind(value)
            if parameter.mutable:
                if held is None or "" not in held or held[""].role == "input":
                    raise mistake(f"{declaration.name} changes {name}: pass a plain mutable tensor")
                written.append(held[""])
            if held is None:
                # A computed argument is stored by a launch of the calling pipeline's.
                kept = storage.keep(value, f"{declaration.name}.{name}", "temporary")
                state.flush(state.callers[-2])
                arguments[name] = storage.read(kept)
                held = storage.buffers_behind(arguments[name]) or {}
            values[name] = arguments[name]._node
            inputs |= {name + suffix: buffer for suffix, buffer in held.items()}
    outputs = {}
    for key, tensor in declaration.template.outputs.items():
        name = f"{declaration.name}.{key}".rstrip(".")
        shape = storage.resolve_shape(name, tensor.axes(settings))
        dtype = declaration.output_type(tensor, settings)
        outputs[key] = builder.new_buffer(name, dtype, shape, "temporary")
    launch = TemplateLaunch(declaration, settings, sizes, values, inputs, outputs)
    state.launch(launch, list(values.values()), written)
    return {key: storage.read(buffer) for key, buffer in outputs.items()}
