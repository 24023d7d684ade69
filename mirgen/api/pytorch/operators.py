"""Registers a PyTorch operator for each variant and form of arguments that a graph calls."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeAlias

import ml_dtypes
import numpy as np
import torch

from mirgen.api.pytorch.forms import Form, builder_of
from mirgen.api.pytorch.sizes import empty_result, symbolic_sizing
from mirgen.api.variant import Variant
from mirgen.errors import MirgenError
from mirgen.ir.dims import term_of
from mirgen.ir.graph import Buffer, QuantizedBuffers, Result
from mirgen.ir.shapes import Sizing
from mirgen.runtime.arrays import NEEDS_GRADIENT
from mirgen.runtime.binding import read_inputs
from mirgen.runtime.call import results_type
from mirgen.runtime.outputs import describe_outs
from mirgen.runtime.quantized import QuantizedTensor

if TYPE_CHECKING:
    from mirgen.api.launcher import Launcher

# Where a result is among an operator's values and, after them, its returns. For a quantized one:
# the places of its data, scales and global scale, and whether the last is one of the inputs.
Source: TypeAlias = int | tuple[int, int, int | None, bool]

# By name, as attributes: Dynamo reads a dict once, and would miss an operator that came later.
registered = SimpleNamespace()

_LIBRARY = torch.library.Library("mirgen", "FRAGMENT")
_operators: dict[Hashable, TorchOperator] = {}


class TorchOperator:
    """Takes the values that `take_apart` found. Returns only the tensors that it allocates."""

    def __init__(
        self, launcher: Launcher, variant: Variant, sample: Sizing, form: Form, kinds: Sequence[str]
    ) -> None:
        self._launcher, self._variant, self._sample = launcher, variant, sample
        self._build, self._kinds = builder_of(form), kinds
        # With each value's place in its stead.
        arguments, out, workspace = self._build(itertools.count())
        self._places = self._by_name(arguments)
        # Per returned tensor: its buffer, which result it is of, and which part of that.
        self._fresh: list[tuple[Buffer, int, str]] = []
        results = variant.program.results
        outs = out if isinstance(out, tuple) else [out] * len(results)
        self.sources = tuple(map(self._source, itertools.count(), results.values(), outs))
        self.traits = tuple(
            (one.format, one.layout, one.bank) if isinstance(one, QuantizedBuffers) else None
            for one in results.values()
        )
        is_named = bool(results) and "" not in results
        self.results_type = results_type(tuple(results), launcher.results) if is_named else None
        self.name = self._register(self._schema({*self._written(outs, workspace)}))

    def _by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._variant.declaration.signature.parameters, arguments, strict=True))

    def _source(self, index: int, result: Result, out: Any) -> Source:
        def place(buffer: Buffer, part: str = "") -> int:
            given: int | None = getattr(out, part) if part and out is not None else out
            if given is not None:
                return given
            self._fresh.append((buffer, index, part))
            return len(self._kinds) + len(self._fresh) - 1

        if not isinstance(result, QuantizedBuffers):
            return place(result)
        data, scales = place(result.data, "data"), place(result.scales, "scales")
        factor = result.global_scale
        if factor is None:
            return (data, scales, None, False)
        if factor.role == "output" or (out is not None and out.global_scale is not None):
            return (data, scales, place(factor, "global_scale"), False)
        return (data, scales, self._place_of(factor), True)

    def _place_of(self, buffer: Buffer) -> Any:
        parameter, _, part = buffer.name.partition(".")
        return getattr(self._places[parameter], part) if part else self._places[parameter]

    def _written(self, outs: Sequence[Any], workspace: Any) -> Iterator[int | None]:
        yield workspace
        yield from (
            self._place_of(one) for one in self._variant.program.buffers if one.role == "mutable"
        )
        for out in outs:
            is_quantized = isinstance(out, QuantizedTensor)
            yield from (out.data, out.scales, out.global_scale) if is_quantized else (out,)

    def _schema(self, written: set[int | None]) -> str:
        parameters = [
            f"{kind}(a{place}!) v{place}" if place in written else f"{kind} v{place}"
            for place, kind in enumerate(self._kinds)
        ]
        return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(self._fresh))})"

    def _register(self, schema: str) -> str:
        # PyTorch's caches on disk know an operator by its name, so other results need another.
        fresh = [
            (one.dtype, [*map(term_of, one.shape)], one.addressing, one.bank)
            for one, _, _ in self._fresh
        ]
        digest = hashlib.sha256(repr((self._variant.label, schema, fresh)).encode()).hexdigest()
        stem = f"{self._variant.declaration.name.lstrip('_')}_{digest[:8]}"
        names = (f"{stem}_{count}" if count else stem for count in itertools.count())
        name = next(name for name in names if not hasattr(registered, name))
        _LIBRARY.define(name + schema, tags=[torch.Tag.needs_exact_strides])
        _LIBRARY.impl(name, self._run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"mirgen::{name}", self._fake, lib=_LIBRARY)
        setattr(registered, name, self)
        return name

    def _run(self, *values: Any) -> Any:
        arguments, out, workspace = self._build(iter(values))
        result = self._launcher(arguments, out, None, workspace)
        results = result if self.results_type else (result,)
        return _returns(
            [getattr(results[at], part) if part else results[at] for _, at, part in self._fresh]
        )

    def _fake(self, *values: Any) -> Any:
        given = self._by_name(self._build(iter(values))[0])
        sizing = symbolic_sizing(self._variant, self._sample, given)
        device = next((one.device for one in values if isinstance(one, torch.Tensor)), "cpu")
        return _returns([empty_result(buffer, sizing, device) for buffer, _, _ in self._fresh])


def _returns(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def operator_for(
    launcher: Launcher, form: Form, samples: Sequence[Any], has_stream: bool
) -> TorchOperator:
    """`samples` has a number, or a tensor's type, shape and need of a gradient, for each value."""
    if has_stream:
        raise MirgenError("under torch.compile it runs on the current stream, and takes no stream")
    declaration = launcher.declaration
    arguments, out, _ = builder_of(form)(map(_stand_in, samples))
    given = dict(zip(declaration.signature.parameters, arguments, strict=True))
    if any(isinstance(one, tuple) and one[2] for one in samples):
        raise MirgenError(f"an argument {NEEDS_GRADIENT}")
    inputs = read_inputs(declaration, given, itertools.count())
    variant = launcher.variant(inputs.settings)
    describe_outs(tuple(variant.program.results), out, itertools.count())
    kinds = tuple({tuple: "Tensor", int: "SymInt", float: "float"}[type(one)] for one in samples)
    key = (variant, form, kinds)
    if key not in _operators:
        _operators[key] = TorchOperator(launcher, variant, inputs.sizing, form, kinds)
    return _operators[key]


def _stand_in(sample: Any) -> Any:
    """An array of that type and shape that takes no memory."""
    if not isinstance(sample, tuple):
        return sample
    name = str(sample[0]).removeprefix("torch.")
    return np.broadcast_to(np.zeros((), getattr(ml_dtypes, name, name)), sample[1])
