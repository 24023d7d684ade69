"""Layers that hold their weights, arranged once for speed."""

from mirgen.layers.activations import GeGLU, SwiGLU
from mirgen.layers.checkpoints.checkpoint import Checkpoint
from mirgen.layers.linear import Linear
from mirgen.layers.moe import MoE

__all__ = ["Checkpoint", "GeGLU", "Linear", "MoE", "SwiGLU"]
