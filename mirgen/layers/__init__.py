"""Layers that hold their weights, arranged once for speed."""

from mirgen.layers.linear import Linear

__all__ = ["Linear"]
