"""Kernels in which a few threads share each row."""
