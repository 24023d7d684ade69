"""The one exception that mirgen raises."""


class MirgenError(Exception):
    """Bad input, a mistake in a spec, or a missing part of the CUDA stack."""

    __module__ = "mirgen"
