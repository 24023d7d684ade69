"""A mixture-of-experts layer."""

from collections.abc import Hashable
from typing import Any

import mirgen as mg
from mirgen import ops
from mirgen.ir.parameters import is_int
from mirgen.layers.activations import SwiGLU
from mirgen.layers.checks import check_bias, check_fit, check_input_format, check_weight
from mirgen.layers.packing import pack
from mirgen.runtime.arrays import library_of
from mirgen.specs.dispatch import experts, first_id
from mirgen.specs.moe import Activation

_PLAIN_SWIGLU = SwiGLU()
_PLAIN_TYPES = {"bf16": mg.bf16, "f16": mg.f16}


class MoE:
    """Experts `first_expert` to `first_expert + E`, with their weights packed once.

    `gate` and `up` are `[E, I, H]` and `down` is `[E, H, I]`, as any view and in any weight format.
    `activation` is a function of two `mg.Value`s, the gate and up products, and is fused.
    With `input_format`, the rows that go into each product are first quantized to that format.
    """

    def __init__(
        self,
        gate: Any,
        up: Any,
        down: Any,
        gate_bias: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        activation: Activation = _PLAIN_SWIGLU,
        first_expert: int = 0,
        *,
        input_format: mg.Format | None = None,
    ) -> None:
        try:
            biases = gate_bias, up_bias, down_bias
            self._x_type = _check_weights(gate, up, down, *biases, input_format)
            _check_options(activation, first_expert)
        except mg.MirgenError as error:
            raise mg.MirgenError(f"MoE: {error}") from None
        self.gate, self.up, self.down = (pack(one, input_format) for one in (gate, up, down))
        self.gate_bias, self.up_bias, self.down_bias = (
            None if bias is None else pack(bias) for bias in biases
        )
        self.activation = activation
        self.first_expert = first_expert
        self.input_format = input_format

    def __call__(
        self,
        x: Any,
        ids: Any,
        routing: Any,
        out: Any = None,
        out_dtype: mg.DType | None = None,
        workspace: Any = None,
        stream: Any = None,
    ) -> Any:
        """Each token's sum of its experts' outputs times `routing`. Other ids add nothing."""
        # The operators' default is the same function, and is what `mirgen warm` compiles.
        activation = None if self.activation == _PLAIN_SWIGLU else self.activation
        if self.input_format is not None:
            return ops.quantized_moe(
                x, ids, routing, self.gate, self.up, self.down,
                self.gate_bias, self.up_bias, self.down_bias, activation=activation,
                input_format=self.input_format, first_expert=self.first_expert, out_dtype=out_dtype,
                out=out, stream=stream, workspace=workspace,
            )  # fmt: skip
        return ops.moe(
            x, ids, routing, self.gate, self.up, self.down,
            self.gate_bias, self.up_bias, self.down_bias, activation=activation,
            first_expert=self.first_expert, out_dtype=out_dtype,
            out=out, stream=stream, workspace=workspace,
        )  # fmt: skip

    def workspace_bytes(self, max_tokens: int, top_k: int) -> int:
        """The size of a `workspace=` that serves every call of up to `max_tokens` tokens."""
        for name, size, least in (("max_tokens", max_tokens, 0), ("top_k", top_k, 1)):
            if not is_int(size) or size < least:
                raise mg.MirgenError(f"MoE: {name} must be an int from {least} up, not {size!r}")
        return mg.workspace_bytes(
            self,
            self._repeated_row(max_tokens, self.gate.shape[-1], self._x_type),
            self._repeated_row(max_tokens, top_k, mg.i32),
            self._repeated_row(max_tokens, top_k, mg.f32),
        )

    def _repeated_row(self, rows: int, columns: int, dtype: mg.DType) -> Any:
        """A matrix beside the weights that takes the memory of one row."""
        array = self.gate.data if isinstance(self.gate, mg.QuantizedTensor) else self.gate
        library = library_of(type(array))
        assert library is not None
        device = library.view(array).device
        with library.allocating(device, None):
            row = library.empty((columns,), dtype, device)
            return library.restride(row, (rows, columns), (0, 1))


def _check_weights(
    gate: Any,
    up: Any,
    down: Any,
    gate_bias: Any,
    up_bias: Any,
    down_bias: Any,
    input_format: object,
) -> mg.DType:
    """Returns a type that x may have."""
    first = check_weight("gate", gate, ("E", "I", "H"))
    second = check_weight("up", up, ("E", "I", "H"))
    third = check_weight("down", down, ("E", "H", "I"))
    count, intermediate, hidden = first.shape
    if experts.max is not None and count > experts.max:
        raise mg.MirgenError(f"gate has {count} experts, but may have at most {experts.max}")
    check_fit(second, first.shape, first)
    check_fit(third, (count, hidden, intermediate), first)
    check_bias("gate_bias", gate_bias, (count, intermediate), first)
    check_bias("up_bias", up_bias, (count, intermediate), second)
    check_bias("down_bias", down_bias, (count, hidden), third)
    check_input_format(input_format, first, second, third)
    plain = [one for one in (first, second, third) if one.type in _PLAIN_TYPES]
    for one in plain:
        if one.type != plain[0].type:
            raise mg.MirgenError(
                f"{one.name} is {one.type}, but {plain[0].name} is {plain[0].type}"
            )
    return _PLAIN_TYPES[plain[0].type] if plain else mg.bf16


def _check_options(activation: object, first_expert: object) -> None:
    if not callable(activation) or isinstance(activation, type):
        raise mg.MirgenError(f"activation must be a function such as SwiGLU(), not {activation!r}")
    if not isinstance(activation, Hashable):
        raise mg.MirgenError("activation must be hashable, since it picks the kernels")
    if problem := first_id.problem(first_expert, *first_id.fixed_bounds):
        raise mg.MirgenError(f"first_expert {problem}")
