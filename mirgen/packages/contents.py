"""Makes every file of a package, in memory."""

from __future__ import annotations

import hashlib
import itertools
import re
import unicodedata
from collections.abc import Container, Sequence
from typing import Any

import attrs

from mirgen.api.launcher import Launcher
from mirgen.api.variant import Variant
from mirgen.compiler.tuning.file import tuning_text
from mirgen.compiler.tuning.plans import named_tuning
from mirgen.errors import MirgenError
from mirgen.ir.identity import words_of_label
from mirgen.packages.carrying import carried_files
from mirgen.packages.launchers import write_launchers
from mirgen.packages.manifest import MANIFEST, TUNING, Manifest
from mirgen.packages.meaning import meaning_of
from mirgen.packages.spec_files import Spec
from mirgen.plan.kernels import Kernel
from mirgen.plan.storage import to_data

_LONGEST_STEM = 100


def package_contents(specs: Sequence[Spec], pins_products: bool = False) -> dict[str, bytes]:
    """Each file by its name within the package. The manifest comes last.

    With `pins_products`, a variant with products has only its kernels' digests, and is rendered
    when first called. Of its products' kernels, the first of each kind stays as an example.
    """
    launchers = exported_launchers(specs)
    files = {"__init__.py": write_launchers(list(launchers.values())).encode()}
    kernels = _Kernels(pins_products)
    operators: dict[str, dict[str, Any]] = {}
    folders: set[str] = set()
    for spec in (spec for spec in specs if spec.operators):
        variants = {name: _entries(launchers[name], kernels) for name in spec.operators}
        origin = {"module": spec.module.__name__}
        if spec.namespace is not None:
            folders.add(folder := _free_name(f"specs/{_slug(spec.path.stem)}", "", folders))
            own_name, carried = carried_files(spec)
            files |= {f"{folder}/{name}": contents for name, contents in carried.items()}
            origin = {"file": f"{folder}/{own_name}"}
        operators |= {name: {**origin, "variants": own} for name, own in variants.items()}
    files |= kernels.files
    # For the variants that are not listed, and so are rendered when first called.
    if tuning := {
        label: own for label, own in named_tuning().items() if words_of_label(label)[0] in launchers
    }:
        files[TUNING] = tuning_text(tuning).encode()
    return files | {MANIFEST: Manifest(sorted(files), operators).text().encode()}


def exported_launchers(specs: Sequence[Spec]) -> dict[str, Launcher]:
    launchers: dict[str, Launcher] = {}
    for spec in specs:
        for name, operator in spec.operators.items():
            first = launchers.setdefault(name, operator._launcher)
            if first is not operator._launcher:
                raise operator._launcher.declaration.location.error(
                    f"{name} is also declared at {first.declaration.location}; rename one"
                )
    if not launchers:
        names = ", ".join(spec.path.name for spec in specs)
        raise MirgenError(f"no operator is exported by {names}; declare one with @mg.operator")
    return launchers


class _Kernels:
    """The files in `kernels/`. Equal text has one."""

    def __init__(self, pins_products: bool) -> None:
        self.pins_products = pins_products
        self.files: dict[str, bytes] = {}
        self._names: dict[str, str] = {}
        self._kinds_shown: set[tuple[str, bool]] = set()

    def name_of(self, kernel: Kernel, variant: Variant) -> str:
        if kernel.source not in self._names:
            has_steps = variant.plan.kernels[-1].step > 0
            stem = _stem(variant) + (f".{kernel.step + 1}" if has_steps else "")
            stem += f".{kernel.schedule}" if kernel.schedule else ""
            name = _free_name(f"kernels/{stem}", ".cu", self._names.values())
            self._names[kernel.source] = name
            kind = (kernel.schedule.partition("_")[0], has_steps)
            is_example = kind not in self._kinds_shown and kernel.alignments
            if not (self.pins_products and kernel.schedule) or is_example:
                self.files[name] = kernel.source.encode()
                self._kinds_shown.add(kind)
        return self._names[kernel.source]


def _entries(launcher: Launcher, kernels: _Kernels) -> list[dict[str, Any]]:
    """In a stored plan, the name of a kernel's file stands for its source."""
    entries = []
    for variant in map(launcher.variant, launcher.declaration.variants):
        plan = variant.plan
        named = [(kernels.name_of(one, variant), one) for one in plan.kernels]
        entry: dict[str, Any] = {"settings": variant.identity.words}
        if kernels.pins_products and any(one.schedule for one in plan.kernels):
            entry["digests"] = {
                name: hashlib.sha256(one.source.encode()).hexdigest()[:16] for name, one in named
            }
        else:
            stored = tuple(attrs.evolve(one, source=name) for name, one in named)
            entry["meaning"] = meaning_of(variant.program)
            entry["plan"] = to_data(attrs.evolve(plan, kernels=stored))
        entries.append(entry)
    return entries


def _stem(variant: Variant) -> str:
    """Such as `quantize-hidden4096-bf16-nvfp4-tiled`."""
    words = [variant.declaration.name]
    for one in variant.identity.settings:
        if one.value is not None and one.value is not False:
            is_number = isinstance(one.value, int | float)
            words.append(one.name if one.value is True else one.name * is_number + one.word)
    return "-".join(dict.fromkeys(map(_slug, words)))[:_LONGEST_STEM]


def _slug(text: str) -> str:
    """Lower-case ASCII, which every file system keeps as it is."""
    letters = unicodedata.normalize("NFKD", text.casefold()).encode("ascii", "ignore").decode()
    return re.sub(r"\W+", "_", letters).strip("_") or "_"


def _free_name(stem: str, suffix: str, taken: Container[str]) -> str:
    numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem + suffix], numbered) if name not in taken)
