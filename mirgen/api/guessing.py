"""Finds static sizes that suit an operator which lists no variant."""

from mirgen.api.launcher import Launcher
from mirgen.api.variant import Variant
from mirgen.errors import MirgenError
from mirgen.ir.dims import dims_of

# Sizes for the last axes, and for the other static ones.
_GUESSES = ((384, 3), (256, 4), (128, 128), (32, 32), (4, 4), (1, 1))


def guessed_variant(launcher: Launcher) -> Variant:
    """The one with the first sizes that the body accepts."""
    declaration = launcher.declaration
    last = {
        dim.name for tensor in declaration.tensors.values() for dim in dims_of(tensor.dims[-1:])
    }
    refusals = []
    for wide, narrow in _GUESSES:
        sizes = {}
        for name, dim in declaration.dims.items():
            default = getattr(declaration.signature.parameters.get(name), "default", None)
            if dim.static and not isinstance(default, int):
                size = wide if name in last else narrow
                sizes[name] = size + -size % dim.multiple_of
        try:
            variant = launcher.variant(declaration.complete(sizes))
            _ = variant.program
        except MirgenError as error:
            refusals.append(error)
        else:
            return variant
    raise MirgenError(f"{refusals[0]} (with guessed sizes; list variants=[...] to choose them)")
