"""A kernel compiler for quantized LLM inference."""

from mirgen.errors import MirgenError

__all__ = ["MirgenError"]
