"""Compares an operator's kernels with its reference, on arguments made up for it."""
