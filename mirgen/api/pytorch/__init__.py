"""Launchers under torch.compile. Only a function that is being compiled imports the modules here.

Dynamo reads `tracing` in place of the launcher. That splits the arguments into values for the
graph and a constant form (`forms`), and calls a custom operator for that form (`operators`),
whose fake kernel has its sizes from the spec (`sizes`).
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def run_while_compiling(function: FunctionT) -> FunctionT:
    """`torch.compiler.assume_constant_result`, without importing PyTorch."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# Dynamo would go through all of sys.modules, and fail if that imported anything.
@run_while_compiling
def _has_dynamo() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiling() -> bool:
    """Whether Dynamo is reading the caller."""
    if not _has_dynamo():
        return False
    import torch

    return bool(torch.compiler.is_dynamo_compiling())
