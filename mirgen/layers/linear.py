"""A dense layer."""

from typing import Any

from mirgen import ops
from mirgen.errors import MirgenError
from mirgen.ir.formats import Format
from mirgen.layers.checks import check_bias, check_columns, check_input_format, check_weight
from mirgen.layers.packing import pack
from mirgen.layers.stacking import stack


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
        return self._with_bias(x, self.bias, out, workspace, stream)

    def _with_bias(
        self, x: Any, bias: Any, out: Any = None, workspace: Any = None, stream: Any = None
    ) -> Any:
        """vLLM keeps the bias itself, and passes it with each call."""
        if self._scales is None and self.input_format is None and self.columns is None:
            return ops.linear(x, self.weight, bias, out=out, stream=stream, workspace=workspace)
        return ops.scaled_linear(
            x, self.weight, self._scales, bias, input_format=self.input_format,
            columns=self.columns, out=out, stream=stream, workspace=workspace,
        )  # fmt: skip
