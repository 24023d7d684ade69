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
from mirgen.ir.formats import PARTS
from mirgen.plan.signature import Array, QuantizedResult, Result
from mirgen.runtime.arrays import NEEDS_GRADIENT
from mirgen.runtime.outputs import check_out, results_type
from mirgen.runtime.quantized import QuantizedTensor, Traits

if TYPE_CHECKING:
    from mirgen.api.launcher import Launcher

# Where a result is among an operator's values and, after them, its returns. For a quantized one:
# the place of each part, and whether its global scale is one of the inputs.
Source: TypeAlias = int | tuple[tuple[int | None, ...], bool]

# By name, as attributes: Dynamo reads a dict once, and would miss an operator that came later.
registered = SimpleNamespace()

_LIBRARY = torch.library.Library("mirgen", "FRAGMENT")
_operators: dict[Hashable, TorchOperator] = {}


class TorchOperator:
    """Takes the values that `take_apart` found. Returns only the tensors that it allocates."""

    def __init__(
        self, launcher: Launcher, variant: Variant, form: Form, kinds: Sequence[str]
    ) -> None:
        self._launcher, self._variant = launcher, variant
        self._build, self._kinds = builder_of(form), kinds
        # With each value's place in its stead.
        arguments, out, workspace = self._build(itertools.count())
        self._places = self._by_name(arguments)
        # Per returned tensor: its array, which result it is of, and which part of that.
        self._fresh: list[tuple[Array, int, str]] = []
        results = dict(variant.signature.results)
        outs = out if isinstance(out, tuple) else [out] * len(results)
        self.sources = tuple(map(self._source, itertools.count(), results.values(), outs))
        self.traits = tuple(
            Traits(one.format, one.layout, one.bank) if isinstance(one, QuantizedResult) else None
            for one in results.values()
        )
        is_named = bool(results) and "" not in results
        self.results_type = results_type(tuple(results), launcher.results) if is_named else None
        self.name = self._register(self._schema({*self._written(outs, workspace)}))

    def _by_name(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._variant.declaration.signature.parameters, arguments, strict=True))

    def _source(self, index: int, result: Result, out: Any) -> Source:
        def place(array: Array, part: str = "") -> int:
            given: int | None = getattr(out, part) if part and out is not None else out
            if given is not None:
                return given
            if array.role != "output":
                return self._place_of(array)
            self._fresh.append((array, index, part))
            return len(self._kinds) + len(self._fresh) - 1

        signature = self._variant.signature
        if isinstance(result, str):
            return place(signature.array(result))
        arrays = {part: signature.array(name) for part, name in result.parts.items()}
        places = tuple(place(arrays[part], part) if part in arrays else None for part in PARTS)
        factor = arrays.get("global_scale")
        is_input = factor is not None and factor.role != "output"
        return places, is_input and (out is None or out.global_scale is None)

    def _place_of(self, array: Array) -> int:
        parameter, _, part = array.name.partition(".")
        place: int = getattr(self._places[parameter], part) if part else self._places[parameter]
        return place

    def _written(self, outs: Sequence[Any], workspace: Any) -> Iterator[int | None]:
        yield workspace
        arrays = self._variant.signature.arrays
        yield from (self._place_of(one) for one in arrays if one.role == "mutable")
        for out in outs:
            yield from out._parts if isinstance(out, QuantizedTensor) else (out,)

    def _schema(self, written: set[int | None]) -> str:
        parameters = [
            f"{kind}(a{place}!) v{place}" if place in written else f"{kind} v{place}"
            for place, kind in enumerate(self._kinds)
        ]
        return f"({', '.join(parameters)}) -> ({', '.join(['Tensor'] * len(self._fresh))})"

    def _register(self, schema: str) -> str:
        # PyTorch's caches on disk know an operator by its name, so other results need another.
        fresh = [(one.dtype, one.shape, one.layout, one.bank) for one, _, _ in self._fresh]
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
        sizing = symbolic_sizing(self._variant.signature, given)
        device = next((one.device for one in values if isinstance(one, torch.Tensor)), "cpu")
        return _returns([empty_result(array, sizing, device) for array, _, _ in self._fresh])


def _returns(tensors: list[Any]) -> Any:
    return tensors[0] if len(tensors) == 1 else tuple(tensors) or None


def operator_for(
    launcher: Launcher, form: Form, samples: Sequence[Any], has_stream: bool
) -> TorchOperator:
    """`samples` has a number, or a tensor's type, shape and need of a gradient, for each value."""
    if has_stream:
        raise MirgenError("under torch.compile it runs on the current stream, and takes no stream")
    arguments, out, _ = builder_of(form)(map(_stand_in, samples))
    if any(isinstance(one, tuple) and one[2] for one in samples):
        raise MirgenError(f"an argument {NEEDS_GRADIENT}")
    variant = launcher.variant_for(arguments)
    check_out(variant.signature.keys, out)
    kinds = tuple({tuple: "Tensor", int: "SymInt", float: "float"}[type(one)] for one in samples)
    key = (variant, form, kinds)
    if key not in _operators:
        _operators[key] = TorchOperator(launcher, variant, form, kinds)
    return _operators[key]


def _stand_in(sample: Any) -> Any:
    """An array of that type and shape that takes no memory."""
    if not isinstance(sample, tuple):
        return sample
    name = str(sample[0]).removeprefix("torch.")
    return np.broadcast_to(np.zeros((), getattr(ml_dtypes, name, name)), sample[1])
