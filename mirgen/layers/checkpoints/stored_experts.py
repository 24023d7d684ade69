"""The ways in which checkpoints lay out a layer's experts."""

import re
from typing import Any

import numpy as np

import mirgen as mg
from mirgen.layers.activations import SwiGLU
from mirgen.layers.checkpoints.codes import with_rows
from mirgen.layers.checkpoints.configs import ModelConfig
from mirgen.layers.checkpoints.schemes import Ordered, Scheme
from mirgen.layers.checkpoints.stored_weights import (
    HOLDER,
    StoredWeights,
    module_of,
    unknown_tensor,
)
from mirgen.layers.checkpoints.tensor_files import TensorFiles

_PROJECTIONS = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_PROJECTIONS = {"gate": "w1", "up": "w3", "down": "w2"}
# The usual names, Granite's and Aria's.
_FUSED_PROJECTIONS = [
    {"both": both, "down": down}
    for both, down in [
        ("gate_up_proj", "down_proj"),
        ("input_linear", "output_linear"),
        ("fc1", "fc2"),
    ]
]
_ROUTERS_TENSOR = re.compile(r"\.(e_score_correction_bias|router_bias|(router|gate)\..*)")


class StoredExperts:
    """Reads experts into NumPy arrays."""

    def __init__(self, tensors: TensorFiles, config: ModelConfig) -> None:
        self._tensors, self._config = tensors, config
        self._stored = StoredWeights(tensors, config)
        self._family = config.arithmetic.family

    def read(self, prefix: str, part: range) -> dict[str, Any]:
        """The arrays that `MoE` takes, by their names there. There may be no gate."""
        # A rotation's targets are named as in the model, whatever the files call them.
        for expert in part:
            for projection in _PROJECTIONS.values():
                self._stored.check_rotations(f"{prefix}.{expert}.{projection}")
        for projections in _FUSED_PROJECTIONS * self._family.has_gate:
            if self._stored.has(f"{prefix}.{projections['both']}"):
                return self._fused(prefix, projections, part)
        if self._stored.has(f"{prefix}.up_proj"):
            return self._stacked(prefix, part)
        return self._separate(prefix, part)

    def scheme(self, prefix: str) -> Scheme | None:
        """That of the first of them that is quantized."""
        modules = map(module_of, self._tensors.under(prefix))
        return next(filter(None, map(self._stored.scheme, modules)), None)

    def prefix(self, layer: int) -> str:
        """The name of the module that holds that layer's experts."""
        # A speculative head, "mtp", counts its own layers from 0.
        in_layer = re.compile(rf"(?!.*\bmtp\.).*\blayers\.{layer}\.")
        experts = re.compile(rf"({in_layer.pattern}(\w+\.)?{HOLDER})\.")
        names = sorted(filter(in_layer.match, self._tensors.files))
        found = sorted({match[1] for name in names if (match := experts.match(name))})
        if len(found) > 1:
            raise mg.MirgenError(f"layer {layer} has several sets of experts: {found}")
        if not found:
            others = [name for name in names if re.search(r"(moe|experts)\.", name)]
            hint = f" in a layout that mirgen reads; it has {others[0]}" if others else ""
            raise mg.MirgenError(f"layer {layer} has no experts{hint}")
        return found[0]

    def _separate(self, prefix: str, part: range) -> dict[str, Any]:
        is_mixtral = self._stored.has(f"{prefix}.{part[0]}.w1")
        projections = self._roles(_MIXTRAL_PROJECTIONS if is_mixtral else _PROJECTIONS)
        if self._stored.has(f"{prefix}.{self._config.experts}.{projections['up']}"):
            raise self._too_many_experts(prefix)
        experts = {
            f"{prefix}.{number}": self._expert(f"{prefix}.{number}", projections) for number in part
        }
        self._check_understood(prefix, projections, part)
        parts = {}
        for role, projection in projections.items():
            # Each bank takes the place of its matrices, so that only one is held twice.
            each = {f"{name}.{projection}": own.pop(role) for name, own in experts.items()}
            parts[role] = _stack({name: one.weight for name, one in each.items()})
            if any(one.columns is not None for one in each.values()):
                parts[f"{role}_columns"] = _stack_orders([*each.values()])
            biases = {
                f"{name}.bias": own[f"{role}_bias"]
                for name, own in zip(each, experts.values(), strict=True)
            }
            if any(one is not None for one in biases.values()):
                parts[f"{role}_bias"] = _stack(biases)
        return _with_layers_orders(parts)

    def _expert(self, name: str, projections: dict[str, str]) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for role, projection in projections.items():
            own[role] = self._stored.ordered(f"{name}.{projection}")
            bias = self._stored.bias(f"{name}.{projection}")
            own[f"{role}_bias"] = bias and self._tensors.read(bias)
        down, order = own["down"]
        if order is not None:
            # The rows of gate and up then give their results in the order that down takes.
            own["down"] = Ordered(down)
            for role in projections.keys() - {"down"}:
                weight, bias = own[role].weight, own[f"{role}_bias"]
                if weight.shape[0] != len(order):
                    raise mg.MirgenError(f"{name} has projections that do not fit each other")
                own[role] = own[role]._replace(weight=with_rows(weight, order))
                own[f"{role}_bias"] = None if bias is None else bias[order]
        return own

    def _stacked(self, prefix: str, part: range) -> dict[str, Any]:
        parts, projections = {}, self._roles(_PROJECTIONS)
        self._check_understood(prefix, projections)
        for role, projection in projections.items():
            parts[role], parts[f"{role}_bias"] = self._bank(f"{prefix}.{projection}", part)
        return parts

    def _fused(self, prefix: str, projections: dict[str, str], part: range) -> dict[str, Any]:
        self._check_understood(prefix, projections)
        names = [f"{prefix}.{projections[role]}" for role in ("both", "down")]
        interleaved, transposed = self._is_interleaved(names[0]), self._are_transposed(*names)
        (both, both_biases), (down, down_bias) = (
            self._bank(one, part, transposed) for one in names
        )
        parts = {"down": down, "down_bias": down_bias}
        parts["gate"], parts["up"] = gate_and_up(both, interleaved)
        if both_biases is not None:
            parts["gate_bias"], parts["up_bias"] = gate_and_up(both_biases, interleaved)
        return parts

    def _are_transposed(self, *names: str) -> bool:
        """Some families store both banks as [K, N]. No sizes let the pair fit both ways."""
        shapes = [
            self._tensors[tensor].shape for one in names for tensor in self._stored.values(one)
        ]
        if [*map(len, shapes)] != [3, 3]:
            return False
        (_, *both), (_, *down) = shapes
        scheme = self._stored.scheme(names[0])
        per_byte = scheme.format.per_byte if scheme else 1
        return both[0] * per_byte == down[1] and both[1] == 2 * down[0] * per_byte

    def _is_interleaved(self, name: str) -> bool:
        if self._family.interleaved is not None:
            return self._family.interleaved
        # Halves are the rule, but a model that is derived from gpt-oss may keep its order.
        activation = self._config.activation
        is_clamped = isinstance(activation, SwiGLU) and activation.limit is not None
        if f"{name}_blocks" in self._tensors or (is_clamped and f"{name}_bias" in self._tensors):
            raise mg.MirgenError(
                f"{name} is stored as in gpt-oss, but model_type is {self._config.model_type!r}, "
                "so it is not known whether gate and up are interleaved"
            )
        return False

    def _roles(self, projections: dict[str, str]) -> dict[str, str]:
        has_gate = self._family.has_gate
        return {role: name for role, name in projections.items() if has_gate or role != "gate"}

    def _check_understood(
        self, prefix: str, projections: dict[str, str], part: range | None = None
    ) -> None:
        """Refuses any tensor that is not of these projections: banks, or the experts in `part`."""
        expert = "" if part is None else r"(?P<expert>\d+)\."
        names = "|".join(projections.values())
        projection = re.compile(rf"{re.escape(prefix)}\.{expert}({names})(?=[._]|$)")
        for tensor in self._tensors.under(prefix):
            if match := projection.match(tensor):
                if part is None or int(match["expert"]) in part:
                    self._stored.check_understood(match[0], [tensor])
            elif not _ROUTERS_TENSOR.fullmatch(tensor.removeprefix(prefix)):
                raise unknown_tensor(prefix, tensor)

    def _bank(
        self, name: str, part: range, transposed: bool = False
    ) -> tuple[Any, np.ndarray | None]:
        weight = self._stored.weight(name, part, transposed)
        if len(weight.shape) != 3:
            raise mg.MirgenError(f"{name} must have the axes [experts, N, K]")
        if self._tensors[self._stored.values(name)[0]].shape[0] > (self._config.experts or 0):
            raise self._too_many_experts(name)
        bias = self._stored.bias(name)
        if bias is None and not self._config.expert_bias:
            return weight, None
        return weight, self._tensors.read(bias or f"{name}_bias", part)

    def _too_many_experts(self, name: str) -> mg.MirgenError:
        return mg.MirgenError(f"{name} has more than the config's {self._config.experts} experts")


def gate_and_up(both: Any, interleaved: bool) -> tuple[Any, Any]:
    """The two halves of a fused bank's second axis, as views."""
    half = both.shape[1] // 2
    return (both[:, 0::2], both[:, 1::2]) if interleaved else (both[:, :half], both[:, half:])


def _stack(weights: dict[str, Any]) -> Any:
    kinds = {name: _kind(weight) for name, weight in weights.items()}
    first = next(iter(kinds))
    for name, kind in kinds.items():
        if kind != kinds[first]:
            raise mg.MirgenError(f"{name} is {kind}, but {first} is {kinds[first]}")
    sample, each = weights[first], weights.values()
    if not isinstance(sample, mg.QuantizedTensor):
        return np.stack(list(each))
    *arrays, factors = zip(*(one._parts for one in each), strict=True)
    return sample._with_arrays(
        *(None if part[0] is None else np.stack(part) for part in arrays),
        None if factors[0] is None else np.concat(factors),
    )


def _stack_orders(each: list[Ordered]) -> np.ndarray:
    natural = np.arange(each[0].weight.shape[-1], dtype=np.int32)
    return np.stack([natural if one.columns is None else one.columns for one in each])


def _with_layers_orders(parts: dict[str, Any]) -> dict[str, Any]:
    """`MoE` takes one order of columns, and another for up only if that differs."""
    gate, up = parts.pop("gate_columns", None), parts.pop("up_columns", None)
    if "gate" not in parts or np.array_equal(gate, up):
        return parts | {"columns": up}
    natural = np.sort(up if gate is None else gate)
    gate, up = (natural if one is None else one for one in (gate, up))
    return parts | {"columns": gate, "up_columns": up}


def _kind(weight: Any) -> str:
    if weight is None:
        return "missing"
    quantized = isinstance(weight, mg.QuantizedTensor)
    return f"{weight.format if quantized else weight.dtype} {weight.shape}"
