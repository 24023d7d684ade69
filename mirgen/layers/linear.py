"""A dense layer."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from mirgen import ops
from mirgen.errors import MirgenError
from mirgen.ir.formats import Format
from mirgen.ir.types import bf16, f16
from mirgen.layers.checks import check_bias, check_columns, check_input_format, check_weight
from mirgen.layers.packing import pack
from mirgen.layers.stacking import stack
from mirgen.runtime.arrays import adopt, library_of
from mirgen.api.launcher import SIZE_QUERY


class Linear:
    """`x @ weight.T + bias`, with the weight packed once.

    A list of weights, such as q, k and v, runs as one product, with their results side by side.
    Each keeps its own scales, and `bias` may be a list too. With `columns`, each call first takes
    `x[:, columns]`, and with `input_format` it then quantizes x to that format.
    """

    def __init__(
        self,
        weight: Any,
        bias: Any = None,
        *,
        input_format: Format | None = None,
        columns: Any = None,
    ) -> None:
        self._scales = None
        try:
            if isinstance(weight, list | tuple):
                joined = stack(weight, bias)
                weight, bias, self._scales = joined.weight, joined.bias, joined.scales
            facts = check_weight("weight", weight, ("N", "K"))
            check_bias("bias", bias, facts.shape[:1], facts)
            check_columns("columns", columns, facts)
            check_input_format(input_format, facts)
        except MirgenError as error:
            raise MirgenError(f"Linear: {error}") from None
        self.weight = pack(weight, input_format)
        self.bias = bias
        self.input_format = input_format
        self.columns = columns

    def __call__(
        self, x: Any, *, out: Any = None, workspace: Any = None, stream: Any = None
    ) -> Any:
        if self._scales is None and self.input_format is None and self.columns is None:
            return ops.linear(
                x, self.weight, self.bias, out=out, stream=stream, workspace=workspace
            )
        return ops.scaled_linear(
            x, self.weight, self._scales, self.bias, input_format=self.input_format,
            columns=self.columns, out=out, stream=stream, workspace=workspace,
        )  # fmt: skip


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
        if out is None:
            out = self._new_result(adopt(x), stream)
        elif out.shape[-1] != self._edges[-1]:
            raise MirgenError(f"out has {out.shape[-1]} columns, but needs {self._edges[-1]}")
        for layer, (start, stop) in zip(self.layers, pairwise(self._edges), strict=True):
            layer(x, out=out[..., start:stop], workspace=workspace, stream=stream)
        return out

    def _new_result(self, x: Any, stream: Any) -> Any:
        library = library_of(type(x))
        if library is None:
            raise MirgenError(f"x must be an array, not {type(x).__name__}")
        view = library.view(x)
        with library.allocating(view.device, stream):
            dtype = f16 if view.dtype == "f16" else bf16
            return library.empty((*view.shape[:-1], self._edges[-1]), dtype, view.device)
