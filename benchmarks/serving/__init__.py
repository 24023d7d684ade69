"""Whole models in vLLM, on its own kernels and on mirgen's."""
