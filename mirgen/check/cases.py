"""The variants and calls that `mirgen check` tries."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np

from mirgen.api.guessing import guessed_variant
from mirgen.api.launcher import Launcher
from mirgen.api.variant import Variant
from mirgen.backends.emulator import compiler
from mirgen.check import hardships, magnitudes
from mirgen.check.authored import with_authors_inputs
from mirgen.check.comparison import MismatchError, RefusedError, compare
from mirgen.check.devices import Device, Host
from mirgen.check.guarded import Arrangement
from mirgen.check.samples import plausible_arguments, sample_sizes
from mirgen.errors import MirgenError
from mirgen.ir.dims import concrete, evaluate, static_size
from mirgen.ir.types import ID_TYPES

# Past one tile of 128 rows, unless that would be more elements than this.
_MANY_ROWS = 131
_MAX_ELEMENTS = 2**19
# For each schedule of a product: more than one batch of its epilogue.
_SCHEDULE_ROWS = 37
# For the dims that count no rows, such as a table's pages, while integers are large.
_ROOMY_SIZES = (67, 19, 8)
# A reference that has grown this slow loops over the integers that it is given.
_SLOW_SECONDS = 0.25


@attrs.frozen
class Case:
    name: str
    sizes: dict[str, int]
    # What makes plausible arguments awkward.
    change: Callable[[dict[str, Any]], dict[str, Any]] = dict
    arrangement: Arrangement = "dense"
    schedule: str | None = None


def variants_to_check(launcher: Launcher) -> list[Variant]:
    """Those that are listed, or else one with the first sizes that the body accepts."""
    return launcher.listed_variants or [guessed_variant(launcher)]


@attrs.define
class _Check:
    launcher: Launcher
    variant: Variant
    device: Device
    rng: np.random.Generator
    note: Callable[[str], None]
    calls: int = 0

    def run(self, case: Case, device: Device | None = None) -> float:
        arguments = plausible_arguments(self.variant, case.sizes, self.rng)
        arguments = with_authors_inputs(self.variant, case.change(arguments), case.sizes, self.rng)
        if case.arrangement == "unaligned":
            arguments = hardships.with_other_layouts(arguments)
        try:
            with self.launcher.forcing(case.schedule):
                seconds = compare(
                    self.launcher, self.variant, arguments, device or self.device, case.arrangement
                )
        except MirgenError as error:
            kind = RefusedError if isinstance(error, RefusedError) else MismatchError
            raise kind(f"with {case.name}: {error}") from None
        self.calls += 1
        return seconds

    def sizes(self, rows: int) -> dict[str, int]:
        return sample_sizes(self.variant, rows)

    def row_counts(self) -> None:
        program, kernels = self.variant.program, self.variant.plan.kernels
        most = _MAX_ELEMENTS // max(static_size(buffer.shape) for buffer in program.buffers)
        counts = [0, 1, min(_MANY_ROWS, max(3, most | 1))]

        def idle_steps(rows: int) -> set[int]:
            sizes = self.sizes(rows)
            return {one.step for one in kernels if evaluate(one.grid, sizes) <= 0}

        # Some steps of a pipeline are only for many rows.
        idle = idle_steps(counts[-1])
        larger = (2**bits + 1 for bits in range(8, most.bit_length()))
        if idle and (rows := next((one for one in larger if not idle & idle_steps(one)), None)):
            counts.append(rows)
        elif idle:
            self.note(f"no call was large enough to launch kernel {min(idle) + 1}")
        for rows in counts:
            self.run(Case(f"{rows} row{'s' * (rows != 1)}", self.sizes(rows)))

    def schedules(self, for_any_gpu: bool) -> None:
        own, seen = self.device.capability, set()
        for kernel in self.variant.plan.kernels:
            is_skipped = not (kernel.runs_on(own) or for_any_gpu)
            key = (kernel.schedule, kernel.tuned_for)
            if is_skipped or key in seen or (kernel.runs_on(own) and not kernel.schedule):
                continue
            seen.add(key)
            device = self.device
            if not kernel.runs_on(own):
                other = next(
                    one for one in (kernel.tuned_for, 80, 90, 89) if one and kernel.runs_on(one)
                )
                device = Host("emulator", other)
                if not compiler.available():
                    self.note(f"{kernel.schedule} is for another GPU, and the emulator cannot run")
                    continue
            name = f"schedule {kernel.schedule or 'default'}"
            self.run(
                Case(name, self.sizes(_SCHEDULE_ROWS), schedule=kernel.schedule or None), device
            )

    def awkward_inputs(self) -> None:
        variant, rng = self.variant, self.rng
        self.run(Case("row strides", self.sizes(5), arrangement="strided"))
        self.run(Case("unaligned views", self.sizes(3), arrangement="unaligned"))
        extreme = partial(hardships.with_extreme_values, variant, rng=rng)
        self.run(Case("extreme values", self.sizes(13), extreme))
        for turn in range(len(ID_TYPES) if hardships.id_tensors(variant) else 0):
            bad = partial(hardships.with_bad_ids, variant, turn=turn, rng=rng)
            self.run(Case("bad ids", self.sizes(9), bad))

    def large_integers(self) -> None:
        """One parameter at a time, so that the small ids of the others still find their rows."""
        variant = self.variant
        roomy = (sample_sizes(variant, 13, others=size) for size in _ROOMY_SIZES)
        sizes = next((one for one in roomy if _is_affordable(variant, one)), self.sizes(13))
        for name in magnitudes.free_integers(variant):
            times: list[float] = []
            for ceiling in magnitudes.ceilings(variant, name):
                bound = f"2^{ceiling.bit_length() - 1}"
                advice = "check_range= or @check_inputs says what it may hold"
                if times and times[-1] > max(_SLOW_SECONDS, 4 * times[0]):
                    self.note(
                        f"the reference would take too long with {name} up to {bound}; {advice}"
                    )
                    break
                change = partial(
                    magnitudes.with_integers_below,
                    variant,
                    sizes=sizes,
                    name=name,
                    ceiling=ceiling,
                    rng=self.rng,
                )
                try:
                    times.append(self.run(Case(f"{name} up to {bound}", sizes, change)))
                except RefusedError:
                    self.note(f"the reference refuses {name} up to {bound}; {advice}")
                    break


def _is_affordable(variant: Variant, sizes: dict[str, int]) -> bool:
    buffers = variant.program.buffers
    return all(math.prod(concrete(one.shape, sizes)) <= 8 * _MAX_ELEMENTS for one in buffers)


def check_variant(
    launcher: Launcher,
    variant: Variant,
    device: Device,
    seed: int = 0,
    *,
    for_any_gpu: bool = False,
    note: Callable[[str], None] = lambda _: None,
) -> int:
    """Returns how many calls agreed, or raises a MismatchError for the first that does not.

    With `for_any_gpu`, the emulator runs the kernels that `device` would not. `note` is told of
    what stays unchecked, and of what is slow.
    """
    for slow in dict.fromkeys(one for kernel in variant.plan.kernels for one in kernel.notes):
        note(f"slow: {slow}")
    check = _Check(launcher, variant, device, np.random.default_rng(seed), note)
    try:
        check.row_counts()
        check.schedules(for_any_gpu)
        check.awkward_inputs()
    except RefusedError as error:
        raise MismatchError(str(error)) from None
    check.large_integers()
    return check.calls
