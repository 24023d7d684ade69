"""Makes every file of a package, in memory."""

from __future__ import annotations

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
from mirgen.packages.carrying import carried_files
from mirgen.packages.launchers import write_launchers
from mirgen.packages.manifest import MANIFEST, TUNING, Manifest, plain_settings
from mirgen.packages.meaning import meaning_of
from mirgen.packages.spec_files import Spec
from mirgen.plan.storage import to_data

_LONGEST_STEM = 100


def package_contents(specs: Sequence[Spec]) -> dict[str, bytes]:
    """Each file by its name within the package. The manifest comes last."""
    launchers = exported_launchers(specs)
    files = {"__init__.py": write_launchers(list(launchers.values())).encode()}
    kernels: dict[str, str] = {}
    operators: dict[str, dict[str, Any]] = {}
    folders: set[str] = set()
    for spec in (spec for spec in specs if spec.operators):
        variants = {name: _variant_entries(launchers[name], kernels) for name in spec.operators}
        origin = {"module": spec.module.__name__}
        if spec.namespace is not None:
            folders.add(folder := _free_name(f"specs/{_slug(spec.path.stem)}", "", folders))
            own_name, carried = carried_files(spec)
            files |= {f"{folder}/{name}": contents for name, contents in carried.items()}
            origin = {"file": f"{folder}/{own_name}"}
        operators |= {name: {**origin, "variants": own} for name, own in variants.items()}
    files |= {name: source.encode() for source, name in kernels.items()}
    # For the variants that are not listed, and so are rendered when first called.
    if tuning := {
        label: own for label, own in named_tuning().items() if label.partition("(")[0] in launchers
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


def _variant_entries(launcher: Launcher, kernels: dict[str, str]) -> list[dict[str, Any]]:
    """Adds to `kernels` the name of each new source's file, which stands for it in the plan."""
    entries = []
    for settings in launcher.declaration.variants:
        variant = launcher.variant(settings)
        plan, stored = variant.plan, []
        for kernel in plan.kernels:
            if kernel.source not in kernels:
                stem = _stem(variant) + (f".{kernel.step + 1}" if plan.kernels[-1].step else "")
                stem += f".{kernel.schedule}" if kernel.schedule else ""
                kernels[kernel.source] = _free_name(f"kernels/{stem}", ".cu", kernels.values())
            stored.append(attrs.evolve(kernel, source=kernels[kernel.source]))
        data = to_data(attrs.evolve(plan, kernels=tuple(stored)))
        meaning = meaning_of(variant.program)
        entries.append({"settings": plain_settings(settings), "meaning": meaning, "plan": data})
    return entries


def _stem(variant: Variant) -> str:
    """Such as `quantize-hidden4096-bf16-nvfp4-tiled`."""
    words = [variant.declaration.name]
    for name, value in plain_settings(variant.declaration.describe(variant.settings)).items():
        if isinstance(value, str):
            words.append(value)
        elif value is not None and value is not False:
            words.append(name if value is True else f"{name}{value}")
    return "-".join(dict.fromkeys(map(_slug, words)))[:_LONGEST_STEM]


def _slug(text: str) -> str:
    """Lower-case ASCII, which every file system keeps as it is."""
    letters = unicodedata.normalize("NFKD", text.casefold()).encode("ascii", "ignore").decode()
    return re.sub(r"\W+", "_", letters).strip("_") or "_"


def _free_name(stem: str, suffix: str, taken: Container[str]) -> str:
    numbered = (f"{stem}-{number}{suffix}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem + suffix], numbered) if name not in taken)
