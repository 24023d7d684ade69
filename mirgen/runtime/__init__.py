"""Checks a call's arguments, and runs its variant on the GPU, the emulator or the reference."""
