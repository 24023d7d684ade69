"""One layer from several matrices that take the same x, in as few launches as they allow."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from mirgen.api.launcher import SIZE_QUERY
from mirgen.errors import MirgenError
from mirgen.ir.formats import Format
from mirgen.ir.types import bf16, f16
from mirgen.layers.linear import Linear
from mirgen.runtime.arrays import adopt, library_of


class Part(NamedTuple):
    """The arguments of one matrix's `Linear`."""

    weight: Any
    bias: Any = None
    columns: Any = None


class SideBySide:
    """Layers that cannot share a launch, called as one `Linear` of their stacked rows is."""

    def __init__(self, layers: Sequence[Linear]) -> None:
        self.layers = tuple(layers)
        self._edges = [0, *accumulate(one.weight.shape[0] for one in layers)]

    def __call__(
        self, x: Any, *, out: Any = None, workspace: Any = None, stream: Any = None
    ) -> Any:
        if workspace is SIZE_QUERY:
            return max(layer(x, workspace=workspace) for layer in self.layers)
        return self._with_bias(x, None, out, workspace, stream)

    def _with_bias(
        self, x: Any, bias: Any, out: Any = None, workspace: Any = None, stream: Any = None
    ) -> Any:
        if out is None:
            out = self._new_result(adopt(x), stream)
        elif out.shape[-1] != self._edges[-1]:
            raise MirgenError(f"out has {out.shape[-1]} columns, but needs {self._edges[-1]}")
        for layer, (start, stop) in zip(self.layers, pairwise(self._edges), strict=True):
            own = layer.bias if bias is None else bias[start:stop]
            layer._with_bias(x, own, out[..., start:stop], workspace, stream)
        return out

    def _new_result(self, x: Any, stream: Any) -> Any:
        library = library_of(type(x))
        if library is None:
            raise MirgenError(f"x must be an array, not {type(x).__name__}")
        view = library.view(x)
        with library.allocating(view.device, stream):
            dtype = f16 if view.dtype == "f16" else bf16
            return library.empty((*view.shape[:-1], self._edges[-1]), dtype, view.device)


def linear_of(
    parts: Sequence[Part],
    input_format: Format | None,
    place: Callable[[Any], Any] = lambda array: array,
) -> Linear | SideBySide:
    """`place` moves each array to its device, once they have been compared."""
    if len({one.weight.shape[-1] for one in parts}) > 1:
        shapes = " and ".join(str(tuple(one.weight.shape)) for one in parts)
        raise MirgenError(f"weights of shapes {shapes} cannot take the same x")
    runs: list[list[Part]] = []
    for part in parts:
        if runs and _share_a_launch(runs[-1][-1], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    layers = []
    for run in runs:
        weights, biases = [place(one.weight) for one in run], [place(one.bias) for one in run]
        arrays = (weights, biases) if len(run) > 1 else (weights[0], biases[0])
        layers.append(Linear(*arrays, input_format=input_format, columns=place(run[0].columns)))
    return layers[0] if len(layers) == 1 else SideBySide(layers)


def _share_a_launch(one: Part, other: Part) -> bool:
    kinds = {getattr(part.weight, "format", None) or part.weight.dtype for part in (one, other)}
    if one.columns is None or other.columns is None:
        return len(kinds) == 1 and one.columns is other.columns
    return len(kinds) == 1 and bool((one.columns == other.columns).all())
