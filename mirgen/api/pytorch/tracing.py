"""What Dynamo reads in place of a launcher, so it keeps to the Python that Dynamo knows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.fx.experimental import symbolic_shapes

from mirgen.api.pytorch.forms import constant_form, take_apart
from mirgen.api.pytorch.operators import Source, registered
from mirgen.runtime.quantized import QuantizedTensor

if TYPE_CHECKING:
    from mirgen.api.launcher import Launcher

# This call's size for a symbolic one, with no guard. PyTorch has renamed it.
_hint = getattr(symbolic_shapes, "size_hint", None) or symbolic_shapes.optimization_hint


def call_in_graph(
    launcher: Launcher, arguments: tuple[Any, ...], out: Any, stream: Any, workspace: Any
) -> Any:
    # Dynamo guards on an id that it is asked for, and so tells two launchers apart.
    id(launcher)
    values: list[Any] = []
    forms = [
        constant_form(value) if is_constant else take_apart(value, values)
        for value, is_constant in zip(arguments, launcher.compiled_in, strict=True)
    ]
    form = (
        "tuple",
        ("tuple", *forms),
        take_apart(out, values, True),
        take_apart(workspace, values),
    )
    samples = tuple([_sample(value) for value in values])
    name, sources = launcher.torch_operator(form, samples, stream is not None)
    operator = getattr(registered, name)

    returned = getattr(torch.ops.mirgen, name).default(*values)
    values += [returned] if isinstance(returned, torch.Tensor) else list(returned or ())
    outs = out if isinstance(out, tuple) else [out] * len(sources)
    results = [_result(*one, values) for one in zip(sources, operator.traits, outs, strict=True)]
    if operator.results_type is None:
        return results[0] if results else None
    return operator.results_type(*results)


def _sample(value: Any) -> Any:
    """Enough of a value to find the variant."""
    if isinstance(value, torch.Tensor):
        shape = tuple([_hint(size) for size in value.shape])
        return value.dtype, shape, value.requires_grad and torch.is_grad_enabled()
    return _hint(value) if isinstance(value, int) else 1.0


def _result(source: Source, traits: Any, out: Any, values: list[Any]) -> Any:
    if isinstance(source, int):
        return values[source]
    places, borrowed = source
    parts = [None if place is None else values[place] for place in places]
    factor = float(parts[-1]) if isinstance(parts[-1], int) else parts[-1]
    if out is None:
        return QuantizedTensor._trusted(traits, (*parts[:-1], factor), borrowed)
    out._hold((*out._parts[:-1], factor), borrowed)
    return out
