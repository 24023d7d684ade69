"""Puts mirgen's layers into a transformers model. Importing this imports PyTorch."""

import os
import warnings
from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

import mirgen as mg
from mirgen.layers.linear import Linear
from mirgen.layers.pytorch.leftovers import Leftovers, own_matrices

try:
    import torch

    from mirgen.layers.pytorch.experts import (
        Layout,
        experts_problem,
        install_experts,
        is_experts,
        layer_of,
    )
    from mirgen.layers.pytorch.linear import (
        TorchLinear,
        is_linear,
        is_only_a_product,
        matrix_of,
        quantized,
    )
    from mirgen.layers.pytorch.loading import Loader
except ImportError as error:
    raise mg.MirgenError(f"{error}: `pip install torch 'transformers>=5.17'`") from None

__all__ = ["convert", "load"]

ModelT = TypeVar("ModelT")

# The output head and the routers, which quantizers leave alone: a rounding there changes a choice.
_SENSITIVE = ("lm_head", "gate", "router", "shared_expert_gate")
_NOT_PRODUCTS = (torch.nn.Embedding, torch.nn.modules.conv._ConvNd)


def load(folder: str | os.PathLike[str], device: str = "cuda") -> Any:
    """A checkpoint as a transformers model, whose quantized layers and experts run on mirgen.

    The weights stay in their format, and go to `device` one module at a time.
    """
    try:
        model = Loader(folder, device).load()
    except mg.MirgenError as error:
        raise mg.MirgenError(f"load: {error}") from None
    model.register_state_dict_pre_hook(_refuse_saving)
    return model


def convert(
    model: ModelT, format: mg.Format | None = None, *, skip: Collection[str] = _SENSITIVE
) -> ModelT:
    """Runs a bf16 or f16 model's linear and expert layers on mirgen, in place, and returns it.

    `format` quantizes each weight whose rows are whole blocks. `skip` names modules to leave,
    with all that they hold. One warning names any other matrices that are left. The old weights
    are freed, so move the model to its device first.
    """
    root: Any = model
    if not isinstance(root, torch.nn.Module):
        raise mg.MirgenError(f"convert takes a transformers model, not {type(model).__name__}")
    if format is not None and (not isinstance(format, mg.Format) or format._arrangement):
        raise mg.MirgenError(f"convert: format must be a format such as mg.nvfp4, not {format!r}")
    left = Leftovers(root)
    chosen = _choose(root, [skip] if isinstance(skip, str) else skip, left)
    root.requires_grad_(False)
    root.register_state_dict_pre_hook(_refuse_saving)
    # By name, so that nothing keeps one module's old weights alive while the next is converted.
    # Each step leaves a model that runs, should memory run out.
    for names in chosen:
        _convert_module(root, names, format, left)
    if report := left.report():
        warnings.warn(report, RuntimeWarning, stacklevel=2)
    return model


def _choose(root: Any, skip: Collection[str], left: Leftovers) -> list[list[str]]:
    """The names of each module to convert. Every refusal comes from here, before any change."""
    chosen: dict[int, list[str]] = {}
    problems = []
    for name, module in root.named_modules(remove_duplicate=False):
        if isinstance(module, _NOT_PRODUCTS) or any(f".{part}." in f".{name}." for part in skip):
            continue
        if not name or not (
            is_experts(module) or (is_linear(module) and is_only_a_product(module))
        ):
            left.add_module(f"mirgen has no layer for {type(module).__name__}", name, module)
        elif problem := _reason_to_leave(name, module):
            problems.append(f"{name} {problem}")
            left.add_module(f"it {problem}", name, module)
        elif is_experts(module) and (problem := experts_problem(module)):
            raise mg.MirgenError(f"convert: {name} {problem}; name it in skip=")
        else:
            chosen.setdefault(id(module), []).append(name)
    if not chosen:
        nothing = "the model has no linear or expert layers left to convert"
        raise mg.MirgenError(f"convert: {next(iter(problems), nothing)}")
    return list(chosen.values())


def _reason_to_leave(name: str, module: Any) -> str | None:
    weight = module.down_proj if is_experts(module) else module.weight
    if weight.device.type not in ("cpu", "cuda"):
        raise mg.MirgenError(
            f"convert: {name} is on {weight.device}, but must be on the CPU or a CUDA device"
        )
    if weight.dtype not in (torch.bfloat16, torch.float16):
        return f"is {weight.dtype}, and mirgen takes dtype=torch.bfloat16 or torch.float16"
    if type(weight) not in (torch.Tensor, torch.nn.Parameter):
        return f"holds a {type(weight).__name__}"
    if not is_experts(module) and (module._forward_hooks or module._forward_pre_hooks):
        return "has hooks, which a new module would lose"
    return None


def _convert_module(root: Any, names: list[str], format: mg.Format | None, left: Leftovers) -> None:
    module = root.get_submodule(names[0])
    matrices = list(own_matrices(names[0], module))
    try:
        if is_experts(module):
            columns = [
                one.shape[-2 if Layout.of(module).is_transposed else -1] for _, one in matrices
            ]
            install_experts(root, names[0], layer_of(module, format))
        else:
            columns = [matrix_of(module).shape[1]] * len(matrices)
            layer = Linear(quantized(matrix_of(module), format), module.bias)
            linear = TorchLinear(module, layer, module.weight.device)
            for name in names:
                root.set_submodule(name, linear)
    except mg.MirgenError as error:
        left.add_module(str(error), names[0], module)
        return
    for (name, matrix), length in zip(matrices, columns, strict=True):
        if format and not format.fits(length):
            left.add(
                f"it runs unquantized, as its rows are not whole {format} blocks", name, matrix
            )


def _refuse_saving(*_: Any) -> NoReturn:
    raise mg.MirgenError(
        "a model on mirgen's layers has no state_dict, since its weights are packed"
    )
