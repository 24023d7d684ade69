"""A mixture-of-experts layer."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import mirgen as mg
from mirgen import ops
from mirgen.ir.parameters import is_int
from mirgen.layers.activations import PLAIN_SWIGLU, for_operators
from mirgen.layers.checks import (
    check_bias,
    check_columns,
    check_fit,
    check_input_format,
    check_weight,
)
from mirgen.layers.packing import pack
from mirgen.runtime.arrays import library_of
from mirgen.specs.dispatch import MAX_EXPERTS, first_id

_PLAIN_TYPES = {"bf16": mg.bf16, "f16": mg.f16}
_MAX_STEP = 2**16


class MoE:
    """E experts, from `first_expert` on and `expert_step` apart, with their weights packed once.

    `gate` and `up` are `[E, I, H]` and `down` is `[E, H, I]`, as any view and in any weight format.
    `activation` is a function of two `mg.Value`s, the gate and up products, and is fused. Where
    `gate` is None, it is a function of up alone.

    With `input_format`, the rows that go into each product are first quantized to that format.
    With `routing_on_input`, the routing weights multiply x, and not the experts' outputs.
    With `columns`, expert e takes `x[:, columns[e]]`; `up_columns` gives up an order of its own.
    """

    def __init__(
        self,
        gate: Any,
        up: Any,
        down: Any,
        gate_bias: Any = None,
        up_bias: Any = None,
        down_bias: Any = None,
        activation: Callable[..., mg.Value] = PLAIN_SWIGLU,
        first_expert: int = 0,
        *,
        input_format: mg.Format | None = None,
        routing_on_input: bool = False,
        expert_step: int = 1,
        columns: Any = None,
        up_columns: Any = None,
    ) -> None:
        biases = gate_bias, up_bias, down_bias
        try:
            self._x_type = _check_weights(
                gate, up, down, *biases, input_format, columns, up_columns
            )
            _check_activation(activation, has_gate=gate is not None)
            _check_options(first_expert, expert_step, routing_on_input)
        except mg.MirgenError as error:
            raise mg.MirgenError(f"MoE: {error}") from None
        self.gate = None if gate is None else pack(gate, input_format)
        self.up, self.down = pack(up, input_format), pack(down, input_format)
        self.gate_bias, self.up_bias, self.down_bias, self.columns, self.up_columns = (
            None if one is None else pack(one) for one in (*biases, columns, up_columns)
        )
        self.activation = activation
        self.first_expert, self.expert_step = first_expert, int(expert_step)
        self.input_format = input_format
        self.routing_on_input = routing_on_input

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
        gate = self.up if self.gate is None else self.gate
        activation = for_operators(self.activation, self.gate is not None)
        has_options = self.input_format or self.routing_on_input or self.expert_step > 1
        if has_options or self.columns is not None:
            return ops.extended_moe(
                x, ids, routing, gate, self.up, self.down,
                self.gate_bias, self.up_bias, self.down_bias, activation=activation,
                first_expert=self.first_expert, out_dtype=out_dtype,
                input_format=self.input_format, routing_on_input=self.routing_on_input,
                expert_step=self.expert_step, columns=self.columns, up_columns=self.up_columns,
                out=out, stream=stream, workspace=workspace,
            )  # fmt: skip
        return ops.moe(
            x, ids, routing, gate, self.up, self.down,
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
            self._repeated_row(max_tokens, self.up.shape[-1], self._x_type),
            self._repeated_row(max_tokens, top_k, mg.i32),
            self._repeated_row(max_tokens, top_k, mg.f32),
        )

    def _repeated_row(self, rows: int, columns: int, dtype: mg.DType) -> Any:
        """A matrix beside the weights that takes the memory of one row."""
        array = self.up.data if isinstance(self.up, mg.QuantizedTensor) else self.up
        library = library_of(type(array))
        assert library is not None
        device = library.view(array).device
        with library.allocating(device, None):
            row = library.empty((columns,), dtype, device)
            return library.restride(row, (rows, columns), (0, 1))


def _check_weights(
    gate: Any, up: Any, down: Any, gate_bias: Any, up_bias: Any, down_bias: Any,
    input_format: object, columns: Any, up_columns: Any,
) -> mg.DType:  # fmt: skip
    """Returns a type that x may have."""
    if gate is None and (gate_bias is not None or up_columns is not None):
        raise mg.MirgenError("experts with no gate take no gate_bias and no up_columns")
    if columns is None and up_columns is not None:
        raise mg.MirgenError("up_columns needs columns, which then serves gate alone")
    first = check_weight(*(("up", up) if gate is None else ("gate", gate)), ("E", "I", "H"))
    second = check_weight("up", up, ("E", "I", "H"))
    third = check_weight("down", down, ("E", "H", "I"))
    count, intermediate, hidden = first.shape
    if count > MAX_EXPERTS:
        raise mg.MirgenError(
            f"{first.name} has {count} experts, but may have at most {MAX_EXPERTS}"
        )
    check_fit(second, first.shape, first)
    check_fit(third, (count, hidden, intermediate), first)
    check_bias("gate_bias", gate_bias, (count, intermediate), first)
    check_bias("up_bias", up_bias, (count, intermediate), second)
    check_bias("down_bias", down_bias, (count, hidden), third)
    check_columns("columns", columns, first)
    check_columns("up_columns", up_columns, second)
    check_input_format(input_format, first, second, third)
    plain = [one for one in (first, second, third) if one.type in _PLAIN_TYPES]
    for one in plain:
        if one.type != plain[0].type:
            raise mg.MirgenError(
                f"{one.name} is {one.type}, but {plain[0].name} is {plain[0].type}"
            )
    return _PLAIN_TYPES[plain[0].type] if plain else mg.bf16


def _check_activation(activation: object, has_gate: bool) -> None:
    if not callable(activation) or isinstance(activation, type):
        raise mg.MirgenError(f"activation must be a function such as SwiGLU(), not {activation!r}")
    if not isinstance(activation, Hashable):
        raise mg.MirgenError("activation must be hashable, since it picks the kernels")
    try:
        inspect.signature(activation).bind(*range(1 + has_gate))
    except TypeError:
        wanted = "two values, gate and up" if has_gate else "one value, since gate is None"
        raise mg.MirgenError(f"activation must take {wanted}, unlike {activation!r}") from None
    except ValueError:
        pass  # A builtin may have no signature, and tracing then judges it.


def _check_options(first_expert: object, step: Any, routing_on_input: object) -> None:
    if problem := first_id.problem(first_expert, *first_id.fixed_bounds):
        raise mg.MirgenError(f"first_expert {problem}")
    if not is_int(step) or not 1 <= step <= _MAX_STEP:
        raise mg.MirgenError(f"expert_step must be an int from 1 to {_MAX_STEP}, not {step!r}")
    if not isinstance(routing_on_input, bool):
        raise mg.MirgenError(f"routing_on_input must be True or False, not {routing_on_input!r}")
