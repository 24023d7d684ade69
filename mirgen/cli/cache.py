"""`mirgen cache`."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated

import typer
from rich.filesize import decimal

from mirgen.backends.cache.cubins import cache_folder
from mirgen.backends.cache.files import CacheFile, own_files, own_folders
from mirgen.errors import MirgenError

# Far longer than any process holds a lock or a draft, even with clocks that disagree a little.
_STALE_SECONDS = 600
_DAY_SECONDS = 86_400

app = typer.Typer(help="Look after the cache.", no_args_is_help=True)


@app.command()
def info() -> None:
    """Say where the cache is, and what it holds."""
    files = own_files(cache_folder())
    typer.echo(f"{cache_folder()}: {_amount(files)}")
    for name, group in groupby(files, lambda file: file.path.parent.name):
        own = list(group)
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(map(_kind, own)).items())
        typer.echo(f"  {name:<9} {_amount(own)} ({kinds})")


@app.command()
def verify() -> None:
    """Check every entry's checksum, and change nothing."""
    if not cache_folder().exists():
        raise MirgenError(f"there is no cache at {cache_folder()}; check MIRGEN_CACHE_DIR")
    files = own_files(cache_folder())
    bad = [f"{one.state}: {one.path}" for one in files if one.state in ("damaged", "unreadable")]
    if bad:
        raise MirgenError("\n".join([*bad, "`mirgen cache prune` removes damaged entries"]))
    sound = [file for file in files if file.state == "sound"]
    typer.echo(f"{cache_folder()}: {_amount(sound)}, all sound")


@app.command()
def prune(
    older_than: Annotated[
        float | None,
        typer.Option(min=0, metavar="DAYS", help="Also remove entries compiled so long ago."),
    ] = None,
) -> None:
    """Remove damaged entries, and the temporary files that killed processes left."""
    lifetime = math.inf if older_than is None else older_than * _DAY_SECONDS

    def is_useless(file: CacheFile) -> bool:
        limit = _STALE_SECONDS if file.state == "temporary" else lifetime
        return file.state == "damaged" or file.age_seconds > limit

    _remove([file for file in own_files(cache_folder()) if is_useless(file)])


@app.command()
def clear() -> None:
    """Remove everything that mirgen wrote, and nothing else."""
    _remove(own_files(cache_folder()))
    for folder in own_folders(cache_folder()):
        with suppress(OSError):  # It holds someone else's files.
            folder.rmdir()


def _remove(files: Sequence[CacheFile]) -> None:
    for file in files:
        try:
            file.path.unlink(missing_ok=True)
        except OSError as error:
            raise MirgenError(f"cannot remove {file.path} ({error.strerror})") from None
    typer.echo(f"{cache_folder()}: removed {_amount(files)}")


def _amount(files: Sequence[CacheFile]) -> str:
    size = decimal(sum(file.size for file in files))
    return f"{len(files)} file{'' if len(files) == 1 else 's'}, {size}"


def _kind(file: CacheFile) -> str:
    return "from NVRTC {}.{}".format(*file.nvrtc_version) if file.nvrtc_version else file.state
