"""Writes the quickest test that a call is of a known family, which then runs it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from mirgen.runtime.arrays import Library, library_of
from mirgen.runtime.code import Code, tuple_of
from mirgen.runtime.operands import Argument
from mirgen.runtime.quantized import QuantizedTensor

# Takes a launcher's arguments, out, stream and workspace. It gives MISS for any other family.
Recognizer: TypeAlias = Callable[[tuple[Any, ...], Any, Any, Any], Any]


class _Array(NamedTuple):
    name: str
    library: Library
    value: Any
    # With None for each that varies.
    shape: list[int | None]
    strides: list[int | None]


class RecognizerWriter:
    """It is told of a call's parts in the order of their geometry, and keeps none of its arrays."""

    def __init__(self, varying: Collection[int]) -> None:
        self._code = Code("recognize", ["arguments", "out", "stream", "workspace"])
        self._varying, self._position, self._slots = varying, 0, 0
        # The code that reads each varying size.
        self._sizes: list[str] = []
        self._arrays: list[_Array] = []

    def constant(self, source: str, value: Any) -> None:
        code = self._code
        if value is None:
            code.add_if([f"{source} is not None"])
            return
        same, kind = code.name(value), code.name(type(value))
        differs = f"type(given) is not {kind} or given != {same}"
        code.add(f"given = {source}")
        code.add_if([differs if type(value) is int else f"given is not {same} and ({differs})"])

    def dim(self, source: str, value: int) -> None:
        [fixed] = self._masked([value], lambda _: source)
        self._code.add_if(
            [f"type({source}) is not int", *[f"{source} != {fixed}"] * (fixed is not None)]
        )

    def tuple_length(self, source: str, value: tuple[Any, ...]) -> None:
        kind = self._code.name(type(value))
        self._code.add_if([f"type({source}) is not {kind}", f"len({source}) != {len(value)}"])

    def argument(self, source: str, argument: Argument) -> None:
        code, value = self._code, argument.value
        names = [f"v{self._slots + place}" for place in range(len(argument.leaves))]
        self._slots += len(names)
        if isinstance(value, QuantizedTensor):
            code.add(f"given = {source}")
            kind, traits = code.name(type(value)), code.name(value._traits)
            code.add_if([f"type(given) is not {kind}", f"given._traits != {traits}"])
            code.add(f"{tuple_of(names)} = given.{'_targets' if argument.is_out else '_parts'}")
        else:
            code.add(f"{names[0]} = {source}")
        for name, leaf in zip(names, argument.leaves, strict=True):
            self._leaf(name, leaf)

    def _leaf(self, name: str, value: Any) -> None:
        if library := library_of(type(value)):
            _, shape, strides = library.read(value)
            sizes = self._masked(shape, lambda axis: f"{name}.shape[{axis}]")
            steps = self._masked(
                strides, lambda axis: f"{name}.{library.strides_attribute}[{axis}]"
            )
            self._arrays.append(_Array(name, library, value, sizes, steps))
        elif isinstance(value, str | None):
            self.constant(name, value)
        else:
            self._code.add_if([f"type({name}) is not {self._code.name(type(value))}"])

    def _masked(self, sizes: Sequence[int], read: Callable[[int], str]) -> list[int | None]:
        varies = [self._position + axis in self._varying for axis in range(len(sizes))]
        self._position += len(sizes)
        self._sizes += [read(axis) for axis in range(len(sizes)) if varies[axis]]
        return [None if varies[axis] else size for axis, size in enumerate(sizes)]

    def finish(self, family: Any) -> Recognizer:
        code = self._code
        for array in self._untested_by_torch():
            self._test(array)
        own, slots = code.name(family, "family"), [f"v{slot}" for slot in range(self._slots)]
        code.add(f"values = {tuple_of(self._sizes)}", f"sized, run = {own}.latest")
        with code.block("if values == sized[0]"):
            code.add(f"result = run({', '.join(['sized', *slots, 'out', 'stream'])})")
            code.add_if(["result is not MISS"], "return result")
        code.add(f"return {own}.run(values, {tuple_of(slots)}, out, stream)")
        return code.function()

    def _test(self, array: _Array) -> None:
        code, name = self._code, array.name
        tests = [f"type({name}) is not {code.name(type(array.value))}"]
        tests += array.library.kind_tests(code, name, array.value)
        tests += self._differences(f"{name}.shape", array.shape)
        # CuPy's flag takes a quarter of the time of its strides. A later release may lack it.
        # Where no stride has varied, the flag and the sizes after the first tell them all.
        is_dense = getattr(array.value, "_c_contiguous", False)
        if is_dense and None not in (*array.shape[1:], *array.strides):
            tests.append(f"not {name}._c_contiguous")
        else:
            tests += self._differences(f"{name}.{array.library.strides_attribute}", array.strides)
        code.add_if(tests)

    def _differences(self, source: str, sizes: list[int | None]) -> list[str]:
        if None not in sizes:
            return [f"{source} != {self._code.name(tuple(sizes))}"]
        fixed = [f"own[{axis}] != {size}" for axis, size in enumerate(sizes) if size is not None]
        return [f"len(own := {source}) != {len(sizes)}", *fixed]

    def _untested_by_torch(self) -> list[_Array]:
        """Adds the guard of torch.compile, which is five times as fast as reading attributes."""
        torch, code = sys.modules.get("torch"), self._code
        # It takes each tensor only once.
        once = {
            id(one.value): one
            for one in self._arrays
            if torch and isinstance(one.value, torch.Tensor)
        }
        if torch is None or not (tensors := [*once.values()]):
            return self._arrays
        try:
            guard = torch._C._dynamo.guards.TensorGuards(
                *(one.value for one in tensors),
                dynamic_dims_sizes=[one.shape for one in tensors],
                dynamic_dims_strides=[one.strides for one in tensors],
            )
        except (AttributeError, TypeError):
            # It is private, so a later release may lack it.
            return self._arrays
        names = [one.name for one in tensors]
        code.add_if([f"not {code.name(guard.check, 'matches')}({', '.join(names)})"])
        if any(one.value.requires_grad for one in tensors):
            code.add_if([f"{code.name(torch.is_grad_enabled)}()"])
        return [one for one in self._arrays if one.name not in names]
