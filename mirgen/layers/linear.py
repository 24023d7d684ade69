"""A dense layer."""

from typing import Any

from mirgen import ops
from mirgen.errors import MirgenError
from mirgen.layers.checks import check_bias, check_weight
from mirgen.layers.packing import pack


class Linear:
    """`x @ weight.T + bias`, with the weight packed once."""

    def __init__(self, weight: Any, bias: Any = None) -> None:
        try:
            facts = check_weight("weight", weight, ("N", "K"))
            check_bias("bias", bias, facts.shape[:1], facts)
        except MirgenError as error:
            raise MirgenError(f"Linear: {error}") from None
        self.weight = pack(weight)
        self.bias = bias

    def __call__(
        self, x: Any, *, out: Any = None, workspace: Any = None, stream: Any = None
    ) -> Any:
        return ops.linear(x, self.weight, self.bias, out=out, stream=stream, workspace=workspace)
