"""`mirgen generate`."""

from pathlib import Path
from typing import Annotated

import typer

from mirgen.cli.selection import TuningOption, following, tuned_variants
from mirgen.errors import MirgenError
from mirgen.files import STOCK_PACKAGE
from mirgen.packages.contents import exported_launchers, package_contents
from mirgen.packages.folder import find_drift, update_folder
from mirgen.packages.journal import is_half_written
from mirgen.packages.spec_files import load_specs


def generate(
    specs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[SPEC]...", help="Spec files. By default, the stock operators."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The package's folder.")] = Path("generated"),
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and fail if the package is out of date.")
    ] = False,
    tuning: TuningOption = None,
) -> None:
    """Write CUDA sources and typed launchers as a Python package."""
    loaded = load_specs(specs or [])
    is_stock = out.resolve() == STOCK_PACKAGE.resolve()
    if is_stock and any(spec.namespace for spec in loaded):
        raise MirgenError(f"{out} holds the stock operators; name another folder with --out")
    for spec_file in specs or []:
        if spec_file.resolve().with_suffix("") == out.resolve():
            raise MirgenError(f"a package {out} would hide {spec_file} from imports; rename one")
    with following(tuning) as tuned:
        contents = package_contents(loaded, pins_products=is_stock)
        # So that an impossible schedule fails here, even if its variant is not listed.
        launchers = exported_launchers(loaded).values()
        plans = [variant.plan for one in launchers for variant in tuned_variants(one, tuned)]
    if tuned:
        typer.echo(f"{len(plans)} of the {len(tuned)} tuned variants are of these specs")
    drift = find_drift(out, contents) if check else update_folder(out, contents)
    if check and is_half_written(out):
        raise MirgenError(f"generating {out} has not finished; run this command without --check")
    if check and drift:
        files = "".join(f"\n  {state}: {name}" for name, state in drift.items())
        raise MirgenError(f"{out} is out of date; run this command without --check{files}")

    for spec in loaded:
        for name, operator in spec.operators.items():
            if not operator._launcher.listed_variants:
                typer.echo(f"{name} lists no variants, so it gets a launcher but no .cu file")
    removed = list(drift.values()).count("stale")
    changes = f"{len(drift) - removed} written, {removed} removed" if drift else "up to date"
    typer.echo(f"{out}: {len(contents)} files, {changes}")
