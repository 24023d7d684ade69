"""torch.compile, set up alike for every peer."""

from collections.abc import Callable
from typing import Any

import torch


def compiled(function: Callable[..., Any]) -> Any:
    """One graph, specialized to the sizes of each call."""
    # Every size is a recompile of the same function, and the default allows eight.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(function, fullgraph=True, dynamic=False)
