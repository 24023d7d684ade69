"""Builds a transformers model from a quantized checkpoint. Importing this imports PyTorch.

transformers loads the plain tensors, and gets a stand-in of one element for each weight that mirgen
will hold. Those are then read and replaced one module at a time.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from rich.console import Console
from rich.progress import track
from safetensors import safe_open
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

import mirgen as mg
from mirgen import ops
from mirgen.layers.checkpoints.checkpoint import Checkpoint
from mirgen.layers.checkpoints.stored_weights import IN_EXPERTS
from mirgen.layers.linear import Linear
from mirgen.layers.pytorch.experts import (
    activation_of,
    experts_problem,
    install_experts,
    is_experts,
)
from mirgen.layers.pytorch.linear import TorchLinear, decoded, is_linear, is_only_a_product


class TorchEmbedding(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, table: mg.QuantizedTensor[Any], dtype: mg.DType) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = table.shape
        self.table, self._dtype = table, dtype

    def forward(self, ids: Any) -> Any:
        return ops.embedding(self.table, ids.contiguous(), dtype=self._dtype)

    @property
    def weight(self) -> Any:
        return ops.dequantize(self.table, self._dtype)


class Loader:
    def __init__(self, folder: str | os.PathLike[str], device: str) -> None:
        self._device = _checked_device(device)
        self._checkpoint = checkpoint = Checkpoint(folder, "cpu")
        checkpoint._upload = partial(_as_tensor, device=self._device)
        self._stored, self._tensors = checkpoint._stored, checkpoint._tensors
        self._dtype = getattr(torch, checkpoint.config.dtype.numpy.name)

    def load(self) -> Any:
        if rotations := self._checkpoint.config.rotations:
            raise rotations[0].refusal("a layer")
        folder = self._tensors.folder
        config = _plain_config(folder)
        model_class, generation = _model_class(config), None
        if (folder / "generation_config.json").exists():
            generation = _read(transformers.GenerationConfig, folder)
        with torch.device("meta"):
            skeleton = model_class._from_config(config, dtype=self._dtype)
        quantized = [name for name in self._stored.modules() if self._is_quantized(name)]
        modules = dict(self._targets(skeleton, quantized))
        experts = {name: one for name, one in skeleton.named_modules() if is_experts(one)}
        held = [f"{name}.weight" for name in modules]
        held += [f"{name}.{key}" for name, one in experts.items() for key in one.state_dict()]
        shapes = skeleton.state_dict()
        stand_ins = {
            key: torch.zeros((), dtype=shapes[key].dtype).expand(shapes[key].shape) for key in held
        }
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=dict(self._plain_tensors(quantized)) | stand_ins,
            dtype=self._dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        for key, stored, wanted in sorted(report["mismatched_keys"]):
            raise mg.MirgenError(f"{key} has shape {tuple(stored)}, but needs {tuple(wanted)}")
        if missing := sorted(report["missing_keys"]):
            raise mg.MirgenError(f"{folder} has nothing that mirgen can read for {missing[0]}")
        model.requires_grad_(False)
        # A head that is tied to a quantized table has the table's stand-in.
        sources = {id(model.get_submodule(name).weight): own for name, own in modules.items()}
        steps: list[Callable[[], None]] = [
            partial(self._replace, model, name, modules.get(name, sources[id(module.weight)]))
            for name, module in model.named_modules()
            if id(getattr(module, "weight", None)) in sources
        ]
        steps += [partial(self._replace_experts, model, name) for name in experts]
        console = Console(stderr=True)
        for step in track(steps, "Packing", console=console, disable=not console.is_terminal):
            step()
        if generation is not None:
            model.generation_config = generation
        return model.to(self._device)

    def _is_quantized(self, name: str) -> bool:
        if self._stored.scheme(name) and self._stored.values(name):
            return True
        # It raises for codes without scales, scales without codes, and an adapter's tensors.
        self._stored.weight(name, range(1))
        return False

    def _targets(self, skeleton: Any, names: list[str]) -> Iterator[tuple[str, str]]:
        """Each module's name in the model and in the files. The model may lack some, as of MTP."""
        steps, shapes = get_model_conversion_mapping(skeleton), skeleton.state_dict()
        renamings = [one for one in steps if isinstance(one, core_model_loading.WeightRenaming)]
        converters = [one for one in steps if isinstance(one, core_model_loading.WeightConverter)]
        for name in names:
            key, converter = core_model_loading.rename_source_key(
                f"{name}.weight", renamings, converters, skeleton.base_model_prefix, shapes
            )
            if key not in shapes and f"{name}.weight" in shapes:
                yield name, name
            elif key in shapes and (converter or not key.endswith(".weight")):
                raise mg.MirgenError(f"transformers rearranges {name}, but it is quantized")
            elif key in shapes:
                yield key.removesuffix(".weight"), name

    def _plain_tensors(self, quantized: list[str]) -> Iterator[tuple[str, Any]]:
        """They are mapped from their files, and so take no memory of the process's own."""
        taken = {
            tensor
            for name in quantized
            for tensor in self._tensors.under(name)
            if not tensor.endswith("bias")
        }
        by_file: dict[Path, list[str]] = {}
        for name, file in self._tensors.files.items():
            is_routed = IN_EXPERTS.match(name) and not name.endswith("correction_bias")
            if name not in taken and not is_routed:
                by_file.setdefault(file, []).append(name)
        for file, names in by_file.items():
            self._tensors.check(names)
            with safe_open(file, framework="pt") as shard:
                yield from ((name, shard.get_tensor(name)) for name in names)

    def _replace(self, model: Any, name: str, source: str) -> None:
        module, scheme = model.get_submodule(name), self._stored.scheme(source)
        assert scheme is not None
        if type(module) is torch.nn.Embedding:
            table = self._checkpoint.weight(source)
            model.set_submodule(name, TorchEmbedding(table, self._checkpoint.config.dtype))
            return
        weight, columns = map(self._checkpoint._place, self._stored.ordered(source))
        if is_linear(module) and module.weight.dtype == self._dtype and is_only_a_product(module):
            bias = None if module.bias is None else module.bias.detach().to(self._device)
            input_format = scheme.served_input_format(weight.shape[-1])
            layer = Linear(weight, bias, input_format=input_format, columns=columns)
            try:
                model.set_submodule(name, TorchLinear(module, layer, self._device))
            except mg.MirgenError as error:
                raise mg.MirgenError(f"{source}: {error}") from None
            return
        # A router, for one, multiplies by its weight in code of its own.
        values = decoded(Linear(weight, columns=columns), self._dtype, self._device)
        if values.shape != module.weight.shape:
            raise mg.MirgenError(f"{source} has shape {weight.shape}, unlike the model's")
        module.weight = torch.nn.Parameter(values.to(module.weight.dtype), requires_grad=False)

    def _replace_experts(self, model: Any, name: str) -> None:
        module, number = model.get_submodule(name), re.search(r"\blayers\.(\d+)\.", name)
        if problem := experts_problem(module) or (not number and "is in no numbered layer"):
            raise mg.MirgenError(f"{name} {problem}")
        assert number is not None
        checkpoint, config = self._checkpoint, self._checkpoint.config
        scheme = checkpoint._experts.scheme(checkpoint._experts.prefix(int(number[1])))
        lengths = config.expert_hidden_size or 0, config.expert_intermediate_size or 0
        layer = checkpoint.moe(
            int(number[1]),
            activation=activation_of(module),
            input_format=scheme.served_input_format(*lengths) if scheme else None,
        )
        install_experts(model, name, layer)
        for key, _ in [*module.named_parameters()]:
            delattr(module, key)


def _checked_device(device: str) -> Any:
    if not re.fullmatch(r"cpu|cuda(:\d+)?", str(device)):
        raise mg.MirgenError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
    place = torch.device(device)
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise mg.MirgenError(f'PyTorch has no GPU "{device}"; "cpu" runs the reference, slowly')
    return torch.empty(0, device=place).device


def _as_tensor(array: np.ndarray, device: Any) -> Any:
    raw = torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))
    return raw.to(device).view(getattr(torch, array.dtype.name)).reshape(array.shape)


def _read(kind: Any, folder: Path, **options: Any) -> Any:
    try:
        return kind.from_pretrained(folder, **options)
    except Exception as error:  # noqa: BLE001 (each family validates in its own way)
        raise mg.MirgenError(f"transformers cannot read its {kind.__name__}: {error}") from None


def _plain_config(folder: Path) -> Any:
    """Without the quantizer's settings, for which transformers would want the quantizer."""
    config = _read(transformers.AutoConfig, folder, trust_remote_code=False)
    for own in (config, config.get_text_config()):
        vars(own).pop("quantization_config", None)
    return config


def _model_class(config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    usual = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if not (found := next((one for one in named if hasattr(one, "_from_config")), usual)):
        raise mg.MirgenError(f"transformers has no language model for {config.model_type!r}")
    return found
