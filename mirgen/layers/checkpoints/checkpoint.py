"""Weights and layers from a model's folder."""

import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

import mirgen as mg
from mirgen.backends.cuda.driver import gpu_count
from mirgen.errors import CUPY_ADVICE
from mirgen.ir.parameters import is_int
from mirgen.layers.checkpoints.configs import read_config
from mirgen.layers.checkpoints.model_paths import model_path
from mirgen.layers.checkpoints.stored_experts import StoredExperts
from mirgen.layers.checkpoints.stored_weights import StoredWeights
from mirgen.layers.checkpoints.tensor_files import TensorFiles
from mirgen.layers.linear import Linear
from mirgen.layers.moe import MoE
from mirgen.layers.side_by_side import Part, SideBySide, linear_of


class Checkpoint:
    """A folder of safetensors files and their config. Only what is asked for is read.

    `device` is "cuda" or "cuda:N" for CuPy arrays, or "cpu" for NumPy arrays.
    """

    def __init__(self, folder: str | os.PathLike[str], device: str = "cuda") -> None:
        path = model_path(folder)
        if not path.is_dir():
            raise mg.MirgenError(f"Checkpoint: {path} is not a folder")
        self.config = read_config(path)
        self._tensors = TensorFiles(path)
        self._stored = StoredWeights(self._tensors, self.config)
        self._experts = StoredExperts(self._tensors, self.config)
        self._upload = np.asarray if device == "cpu" else _uploader(device)

    def weight(self, name: str) -> Any:
        """A module's weight: a `QuantizedTensor`, or an array where it is not quantized."""
        return self._place(self._stored.weight(_module(name)))

    def input_scale(self, name: str) -> Any:
        """The scale that was calibrated for a module's input, as a factor."""
        return self._place(self._stored.input_scale(name))

    def input_format(self, name: str) -> mg.Format | None:
        """What the checkpoint says that a module's input is quantized to, if anything."""
        if not self._stored.has(name := _module(name)):
            raise mg.MirgenError(f"Checkpoint: there is no weight {name}")
        scheme = self._stored.scheme(name)
        return scheme.input_format if scheme else None

    def linear(self, *names: str, input_format: mg.Format | None = None) -> Linear | SideBySide:
        """Those modules with their biases, as one layer that gives their results side by side."""
        if not names:
            raise mg.MirgenError("Checkpoint: linear takes the name of at least one module")
        parts = []
        for name in map(_module, names):
            weight, columns = self._stored.ordered(name)
            bias = self._stored.bias(name)
            parts.append(Part(weight, bias and self._tensors.read(bias), columns))
        return linear_of(parts, input_format, self._place)

    def moe(
        self,
        layer: int,
        experts: range | None = None,
        *,
        activation: Callable[..., mg.Value] | None = None,
        input_format: mg.Format | None = None,
    ) -> MoE:
        """That layer's routed experts, or one rank's range of them, which may have a step.

        `activation` takes the place of the config's, which may be in doubt.
        """
        count, arithmetic = self.config.experts, self.config.arithmetic
        arithmetic.check_experts()
        if count is None:
            raise mg.MirgenError("Checkpoint: the config has no experts")
        if not is_int(layer):
            raise mg.MirgenError(f"Checkpoint: layer must be an int, not {layer!r}")
        if activation is None:
            activation = arithmetic.expert_activation(layer)
        part = range(count) if experts is None else experts
        if not (isinstance(part, range) and part and 0 <= part[0] <= part[-1] < count):
            raise mg.MirgenError(
                f"Checkpoint: experts must be a non-empty range within range({count}), not {part!r}"
            )
        part = part if len(part) > 1 else range(part[0], part[0] + 1)
        stored = {"gate": None} | self._experts.read(self._experts.prefix(layer), part)
        return MoE(
            **{name: self._place(one) for name, one in stored.items()},
            activation=activation,
            first_expert=part.start,
            expert_step=part.step,
            input_format=input_format,
            routing_on_input=arithmetic.family.routing_on_input,
        )

    def _place(self, value: Any) -> Any:
        if isinstance(value, mg.QuantizedTensor):
            return value._with_arrays(*map(self._place, value._parts))
        return None if value is None else self._upload(value)


def _module(name: object) -> str:
    if not isinstance(name, str):
        raise mg.MirgenError(f"Checkpoint: a module's name is a string, not {name!r}")
    return name.removesuffix(".weight")


def _uploader(device: str) -> Callable[[np.ndarray], Any]:
    match = re.fullmatch(r"cuda(?::(\d+))?", str(device))
    if match is None:
        raise mg.MirgenError(
            f'Checkpoint: device must be "cpu", "cuda" or "cuda:N", not {device!r}'
        )
    if int(match[1] or 0) >= gpu_count():
        raise mg.MirgenError(f'Checkpoint: there is no GPU "{device}"; "cpu" gives NumPy arrays')
    try:
        import cupy
    except ImportError:
        raise mg.MirgenError(f"Checkpoint needs CuPy: {CUPY_ADVICE}") from None
    index = int(match[1]) if match[1] else None

    def upload(array: np.ndarray) -> Any:
        # Rearranged on the host, so that CuPy compiles nothing. cupy.asarray would also keep a
        # pinned copy in its pool.
        raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        with cupy.cuda.Device(index):
            copy = cupy.empty(raw.shape, np.uint8)
            copy.set(raw)
            cupy.cuda.get_current_stream().synchronize()
            return cupy.ndarray(array.shape, array.dtype, copy.data)

    return upload
