"""Runs generated CUDA on the CPU, built by the host's C++ compiler."""
