"""The quickest tests that arrays have the types, shapes, strides and devices of earlier ones."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mirgen.runtime.arrays import library_of


def matchers(arrays: Mapping[str, Any]) -> dict[tuple[str, ...], Callable[..., bool]]:
    """Each test, by the names of the arrays that it takes."""
    torch = sys.modules.get("torch")
    # PyTorch's guard takes each tensor only once.
    tensors = {
        id(array): name
        for name, array in arrays.items()
        if torch and isinstance(array, torch.Tensor)
    }
    names = tuple(tensors.values())
    joint = _torch_guard(torch, [arrays[name] for name in names]) if names else None
    tests = {names: joint} if joint else {}
    for name, array in arrays.items():
        if not (joint and name in names) and (library := library_of(type(array))):
            tests[name,] = library.matcher(array)
    return tests


def _torch_guard(torch: Any, tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """The guard of torch.compile, which is five times as fast as reading the attributes."""
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        guard = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError):
        # It is private, so a later release may lack it.
        return None
    matches: Callable[..., bool] = guard.check
    if any(tensor.requires_grad for tensor in tensors):
        grad_enabled = torch.is_grad_enabled
        return lambda *others: matches(*others) and not grad_enabled()
    return matches
