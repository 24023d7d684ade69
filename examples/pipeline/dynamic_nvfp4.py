"""A pipeline, for work that one kernel cannot do: a scale that depends on every row.

Run this file, or `mirgen check examples/pipeline/dynamic_nvfp4.py`.
"""

from typing import Any

import numpy as np

import mirgen as mg
from mirgen import ops

tokens = mg.Dim("tokens")
hidden = mg.Dim("hidden", static=True, multiple_of=16)


@mg.operator(x=mg.Tensor(mg.f16, tokens, hidden), weight=mg.Tensor(mg.f16, hidden))
def _layer_norm(x: mg.Value, weight: mg.Value) -> mg.Value:
    centred = x - mg.mean(x)
    return (centred * mg.rsqrt(mg.mean(centred * centred) + 1e-5) * weight).to(mg.f16)


@mg.pipeline(
    x=mg.Tensor(mg.f16, tokens, hidden),
    weight=mg.Tensor(mg.f16, hidden),
    variants=[{"hidden": 1024}],
)
def layer_norm_dynamic_nvfp4(x: mg.Value, weight: mg.Value) -> Any:
    """LayerNorm, then NVFP4 with the global scale that fits this very batch."""
    normal = _layer_norm(x, weight)  # One launch. Its result lives in the workspace.
    return ops.quantize(normal, mg.nvfp4, "amax", layout="tiled")  # Two more.


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((8, 1024)).astype(np.float16)
    weight = np.ones(1024, np.float16)
    workspace = np.empty(mg.workspace_bytes(layer_norm_dynamic_nvfp4, x, weight), np.uint8)
    q = layer_norm_dynamic_nvfp4(x, weight, workspace=workspace)
    print(q, "with global scale", q.global_scale, "from a workspace of", workspace.size, "bytes")
