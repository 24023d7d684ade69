"""Runs generated CUDA on the CPU, built by the host's C++ compiler."""

from mirgen.backends.emulator.compiler import available
from mirgen.backends.emulator.kernel import EmulatedKernel

__all__ = ["EmulatedKernel", "available"]
