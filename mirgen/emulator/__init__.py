"""Runs generated CUDA on the CPU, built by the host's C++ compiler."""

from mirgen.emulator.compiler import available
from mirgen.emulator.kernel import EmulatedKernel

__all__ = ["EmulatedKernel", "available"]
