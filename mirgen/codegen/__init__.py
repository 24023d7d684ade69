"""Turns a Program into CUDA, and operators into a package of launchers."""
