"""The folder of compiled kernels."""
