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
from mirgen.layers.moe import MoE


class Checkpoint:
    """A folder of safetensors files and their config. Only what is asked for is read.

    `device` is "cuda" or "cuda:N" for CuPy arrays, or "cpu" for NumPy arrays.
    """

    def __init__(self, folder: str | os.PathLike[str], device: str = "cuda") -> None:
        path = model_path(folder)
        if not path.is_dir():
            raise mg.MirgenError(f"Checkpoint: {path} is not a folder")
        self.config = read_config(path)
        tensors = TensorFiles(path)
        self._stored = StoredWeights(tensors, self.config)
        self._experts = StoredExperts(tensors, self.config)
        self._upload = np.asarray if device == "cpu" else _uploader(device)

    def weight(self, name: str) -> Any:
        """A module's weight: a `QuantizedTensor`, or an array where it is not quantized."""
        return self._place(self._stored.weight(name.removesuffix(".weight")))

    def input_scale(self, name: str) -> Any:
        """The global scale that was calibrated for a module's input, as `ops.quantize` takes it."""
        return self._place(self._stored.input_scale(name))

    def moe(self, layer: int, experts: range | None = None) -> MoE:
        """That layer's routed experts, or one rank's range of them."""
        count, arithmetic = self.config.experts, self.config.arithmetic
        if count is None and not arithmetic.experts_refusal:
            raise mg.MirgenError("Checkpoint: the config has no experts")
        activation = arithmetic.expert_activation()
        assert count is not None
        if not is_int(layer):
            raise mg.MirgenError(f"Checkpoint: layer must be an int, not {layer!r}")
        part = range(count) if experts is None else experts
        if not (
            isinstance(part, range) and part.step == 1 and 0 <= part.start < part.stop <= count
        ):
            raise mg.MirgenError(
                f"Checkpoint: experts must be a non-empty range within range({count}), not {part!r}"
            )
        parts = {name: self._place(one) for name, one in self._experts.read(layer, part).items()}
        if "gate" not in parts:
            # Packed here, so that both names share one copy.
            parts["gate"] = parts["up"] = mg.pack(parts["up"])
        return MoE(**parts, activation=activation, first_expert=part.start)

    def _place(self, value: Any) -> Any:
        if isinstance(value, mg.QuantizedTensor):
            arrays = value.data, value.scales, value.global_scale
            return mg.QuantizedTensor(value.format, *map(self._place, arrays))
        return None if value is None else self._upload(value)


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
