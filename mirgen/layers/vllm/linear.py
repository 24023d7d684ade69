"""vLLM's linear layers and its output head, on `Linear`."""

from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    LinearBase,
    LinearMethodBase,
    register_weight_loader_v2_supported_method,
)

from mirgen.layers.side_by_side import Part, SideBySide, linear_of
from mirgen.layers.vllm.holding import blank, hold, take, unused_parameter
from mirgen.layers.vllm.modules import Stored, UnsupportedError


@register_weight_loader_v2_supported_method
class LinearMethod(LinearMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, stored: Stored) -> None:
        self._stored = stored
        self.summary = "linear", str(stored.scheme.format)
        if not isinstance(layer, LinearBase):
            if any(field.rows > 1 for field in stored.scheme.fields.values()):
                raise UnsupportedError("the rows of the output head share blocks or words")
            return
        if layer.params_dtype not in (torch.bfloat16, torch.float16):
            raise UnsupportedError(f"they compute in {layer.params_dtype}")
        rows = layer.output_partition_sizes
        columns = getattr(layer, "input_size_per_partition", layer.input_size)
        is_whole, has_whole_rows = sum(rows) == layer.output_size, columns == layer.input_size
        stored.check_split(rows[:-1] if is_whole else rows, None if has_whole_rows else columns)
        if stored.scheme.is_scattered and not has_whole_rows:
            raise UnsupportedError("their groups are scattered over several ranks")

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int],
        input_size: int, output_size: int, params_dtype: Any, **extra_weight_attrs: Any,
    ) -> None:  # fmt: skip
        stored, format = self._stored, self._stored.scheme.format
        self._rows, self._columns = [*output_partition_sizes], input_size_per_partition
        self._width = sum(self._rows)
        layer.input_size_per_partition = self._columns
        layer.weight_block_size = format.block if isinstance(format.block, tuple) else None
        for role, (suffix, dtype) in stored.tensors.items():
            own = self._parameter(layer, role, dtype, extra_weight_attrs["weight_loader"])
            layer.register_parameter(suffix[1:], own)
        for suffix in stored.unused:
            layer.register_parameter(suffix[1:], unused_parameter())

    def _parameter(self, layer: Any, role: str, dtype: str, loader: Any) -> Any:
        """Its class tells vLLM how to stack and split it."""
        field = self._stored.field(role)
        each_part = [] if "r" in field.axes else [len(self._rows)]
        data = blank(field, role, dtype, each_part, field.entries(self._width, self._columns))
        if role == "groups":
            groups = torch.nn.Parameter(data, requires_grad=False)
            groups.weight_loader = partial(_load_groups, getattr(layer, "tp_rank", 0))
            return groups
        if not field.axes:
            return parameter.PerTensorScaleParameter(data=data, weight_loader=loader)
        options = {"data": data, "weight_loader": loader, "output_dim": field.axes.index("r")}
        if field.places:
            options |= {"packed_dim": options["output_dim"], "packed_factor": field.rows}
        if "c" not in field.axes:
            kind = "PackedColumnParameter" if field.places else "ChannelQuantScaleParameter"
        else:
            options["input_dim"] = field.axes.index("c")
            kind = "BlockQuantScaleParameter" if field.rows > 1 else "ModelWeightParameter"
            kind = "PackedvLLMParameter" if field.places else kind
        return getattr(parameter, kind)(**options)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "mirgen_layer"):
            return
        stored = self._stored
        tensors = {role: take(layer, suffix[1:]) for role, (suffix, _) in stored.tensors.items()}
        parts = []
        for number, rows in enumerate(pairwise([0, *accumulate(self._rows)])):
            own = {role: self._part(role, one, number, *rows) for role, one in tensors.items()}
            weight, columns = stored.scheme.assemble(own)
            parts.append(Part(weight, None, columns))
        whole = linear_of(parts, stored.scheme.served_input_format(self._columns))
        first = whole.layers[0] if isinstance(whole, SideBySide) else whole
        hold(layer, "weight", whole, first.weight)

    def _part(self, role: str, tensor: Any, number: int, start: int, stop: int) -> Any:
        field = self._stored.field(role)
        if role == "groups":
            # A later rank's columns start with a later group.
            return tensor[number] - tensor[number].min().clamp(min=0)
        if not field.axes:
            return tensor[number]
        first, last = (-(-one // field.rows) for one in (start, stop))
        return tensor.narrow(field.axes.index("r"), first, last - first)

    def apply(self, layer: Any, x: Any, bias: Any = None) -> Any:
        return torch.ops.mirgen_vllm.linear(x, layer.weight, bias, self._width)


def _load_groups(rank: int, groups: Any, loaded: Any, part: Any = None) -> None:
    """Each stacked matrix keeps its own, where vLLM's parameter would keep only the last."""
    length = groups.shape[1]
    own = loaded if len(loaded) == length else loaded[rank * length : (rank + 1) * length]
    if isinstance(part, str):
        part = "qkv".index(part)
    groups.data[slice(None) if part is None else torch.tensor(part)] = own.to(groups.data)
