"""The variants and calls that `mirgen check` tries."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from mirgen.checking import hardships
from mirgen.checking.comparison import MismatchError, compare
from mirgen.checking.devices import Device
from mirgen.checking.guarded import Arrangement
from mirgen.checking.samples import sample_arguments
from mirgen.errors import MirgenError
from mirgen.language.dims import dims_of, static_size
from mirgen.language.types import ID_TYPES
from mirgen.runtime.launcher import Launcher
from mirgen.runtime.variant import Variant

# Past one tile of 128 rows, unless that would be more elements than this.
_MANY_ROWS = 131
_MAX_ELEMENTS = 2**19
# For each schedule of a product: more than one batch of its epilogue.
_SCHEDULE_ROWS = 37
# For an operator that lists no variant: sizes for the last axes, and for the other static ones.
_GUESSES = ((384, 3), (256, 4), (128, 128), (32, 32), (4, 4), (1, 1))


@attrs.frozen
class Case:
    name: str
    arguments: dict[str, Any]
    arrangement: Arrangement = "dense"
    schedule: str | None = None


def variants_to_check(launcher: Launcher) -> list[Variant]:
    """Those that are listed, or else one with the first sizes that the body accepts."""
    if launcher.listed_variants:
        return launcher.listed_variants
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
            return [variant]
    raise MirgenError(f"{refusals[0]} (with guessed sizes; list variants=[...] to choose them)")


def cases(variant: Variant, capability: int, rng: np.random.Generator) -> Iterator[Case]:
    def sample(rows: int) -> dict[str, Any]:
        return sample_arguments(variant, rows, rng)

    widest = max(static_size(buffer.shape) for buffer in variant.program.buffers)
    many = min(_MANY_ROWS, max(3, _MAX_ELEMENTS // widest | 1))
    for rows in (0, 1, many):
        yield Case(f"{rows} row{'s' * (rows != 1)}", sample(rows))
    kernels = [one for one in variant.plan.kernels if one.schedule and one.runs_on(capability)]
    for schedule in dict.fromkeys(one.schedule for one in kernels):
        yield Case(f"schedule {schedule}", sample(_SCHEDULE_ROWS), schedule=schedule)
    yield Case("row strides", sample(min(5, many)), "strided")
    yield Case("unaligned views", hardships.with_other_layouts(sample(3)), "unaligned")
    yield Case("extreme values", hardships.with_extreme_values(variant, sample(13), rng))
    for turn in range(len(ID_TYPES) if hardships.id_tensors(variant) else 0):
        yield Case("bad ids", hardships.with_bad_ids(variant, sample(9), turn, rng))


def check_variant(launcher: Launcher, variant: Variant, device: Device, seed: int = 0) -> int:
    """Returns how many calls agreed, or raises a MismatchError for the first that does not."""
    _ = variant.plan
    count = 0
    for case in cases(variant, device.capability, np.random.default_rng(seed)):
        try:
            with launcher.forcing(case.schedule):
                compare(launcher, variant, case.arguments, device, case.arrangement)
        except MirgenError as error:
            raise MismatchError(f"with {case.name}: {error}") from None
        count += 1
    return count
