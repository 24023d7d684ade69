"""Finds the operators, variants and targets that a command line names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from mirgen.api.launcher import Launcher
from mirgen.api.variant import Variant
from mirgen.backends.cuda.driver import gpu, gpu_count
from mirgen.check.devices import with_variable
from mirgen.compiler.tuning import TUNING_VARIABLE
from mirgen.compiler.tuning.file import Tuning
from mirgen.compiler.tuning.plans import named_tuning
from mirgen.errors import MirgenError, either
from mirgen.ir.declaration import Declaration
from mirgen.ir.identity import STOCK_VALUES, words_of_label
from mirgen.ir.parameters import Choice, Tensor
from mirgen.packages.contents import exported_launchers
from mirgen.packages.loader import Package
from mirgen.packages.spec_files import load_specs
from mirgen.plan.targets import DEFAULT_TARGET, Target

DEFAULT_GROUPS = 32

ArchOption: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(help="A target such as sm_90a; may be repeated. By default, the GPU's."),
]
GroupsOption: TypeAlias = Annotated[
    int, typer.Option(min=1, help="The groups, and matrices, of a grouped product.")
]
JobsOption: TypeAlias = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, help="Compiles at once. By default, one per core."),
]
TuningOption: TypeAlias = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A file that `mirgen tune` wrote. By default, MIRGEN_TUNING."
    ),
]
VariantWords: TypeAlias = Annotated[
    list[str],
    typer.Argument(
        metavar="[SPEC] OPERATOR [NAME=VALUE]...",
        help="A spec file or package (by default, the stock operators), an operator in it, and "
        "settings such as hidden=4096.",
    ),
]


def launchers_in(path: Path | None) -> list[Launcher]:
    """Those of a spec file or a generated package, or else the stock ones."""
    if path is not None and path.is_dir():
        return Package(path).launchers
    return list(exported_launchers(load_specs([path] if path else [])).values())


def local_targets() -> tuple[list[Target], str]:
    """What to compile for when no --arch is given, and why."""
    if targets := sorted({gpu(ordinal).target for ordinal in range(gpu_count())}):
        return targets, "as the GPU needs"
    return [DEFAULT_TARGET], "the default, as there is no GPU here; choose another with --arch"


@contextmanager
def following(path: Path | None) -> Iterator[Tuning]:
    """Plans follow this tuning file meanwhile, or else the one that MIRGEN_TUNING names."""
    with with_variable(TUNING_VARIABLE, str(path)) if path else nullcontext():
        yield named_tuning()


def tuned_variants(launcher: Launcher, tuning: Tuning) -> list[Variant]:
    """Those that the file names, whether or not the spec lists them."""
    declaration = launcher.declaration
    found = {label: one for one in launcher.listed_variants for label in one.identity.labels}
    for label in tuning:
        name, words = words_of_label(label)
        if name == declaration.name and label not in found:
            # Another spec's operator may have the same name.
            with suppress(MirgenError):
                variant = _nearest_variant(
                    launcher, dict(_setting(declaration, one) for one in words)
                )
                found.setdefault(variant.label, variant)
    return [found[label] for label in tuning if label in found]


def pick_variant(words: Sequence[str]) -> tuple[Launcher, Variant]:
    has_path = not words[0].isidentifier() or (len(words) > 1 and "=" not in words[1])
    launchers = launchers_in(Path(words[0]) if has_path else None)
    by_name = {launcher.declaration.name: launcher for launcher in launchers}
    name, *assignments = words[has_path:] or [""]
    if name not in by_name:
        problem = f"there is no operator {name!r}" if name else "name an operator"
        raise MirgenError(f"{problem}; choose {either(sorted(by_name))}")
    launcher = by_name[name]
    given = dict(_setting(launcher.declaration, word) for word in assignments)
    return launcher, _nearest_variant(launcher, given)


def _setting(declaration: Declaration, word: str) -> tuple[str, Any]:
    """A value that matches no option stays text, for the declaration to refuse."""
    name, equals, text = word.partition("=")
    if not equals:
        raise MirgenError(f"{word!r} is not a setting; write name=value, as in hidden=4096")
    own = declaration.parameters.get(name)
    if not isinstance(own, Choice | Tensor):
        return name, int(text) if text.isdecimal() else text
    choice = own if isinstance(own, Choice) else own.types
    options = [*choice.values, *filter(choice.allows, STOCK_VALUES.values()), None]
    spelled = {str(one).lower(): one for one in options if not isinstance(one, str)}
    return name, text if choice.allows(text) else spelled.get(text.lower(), text)


def _nearest_variant(launcher: Launcher, given: dict[str, Any]) -> Variant:
    """The settings that are not given come from the listed variant that agrees most."""
    declaration = launcher.declaration

    def disagreements(listed: Any) -> int:
        settings = declaration.complete(listed)
        return sum(settings.get(name) != value for name, value in given.items())

    errors = []
    for listed in (*sorted(declaration.listed, key=disagreements), {}):
        try:
            variant = launcher.variant(declaration.complete({**listed, **given}))
            _ = variant.program
            return variant
        except MirgenError as error:
            errors.append(error)
    raise MirgenError(f"{declaration.name}: {errors[0]}")
