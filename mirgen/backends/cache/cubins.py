"""The cubin cache: a folder that many processes share, and that may be copied or read-only."""

import os
import warnings
from pathlib import Path

from mirgen.backends.cache.entry import decode_entry, encode_entry, entry_key
from mirgen.backends.cuda.libnvrtc import REQUIREMENTS, requested_major
from mirgen.backends.cuda.nvrtc import Cubin, compile_cubin, nvrtc_version
from mirgen.errors import MirgenError
from mirgen.files import best_effort_lock, write_atomically
from mirgen.plan.targets import Target

_Version = tuple[int, int]

_WRITE_ATTEMPTS = 100

_first_to_warn: dict[Path, object] = {}


class UnwritableCacheError(MirgenError):
    pass


def cache_folder() -> Path:
    """`MIRGEN_CACHE_DIR`, or else `mirgen` in the XDG cache folder. It may not exist yet."""
    xdg_folder = Path(os.environ.get("XDG_CACHE_HOME", ""))
    default = (xdg_folder if xdg_folder.is_absolute() else Path("~/.cache")) / "mirgen"
    folder = Path(os.environ.get("MIRGEN_CACHE_DIR") or default)
    try:
        return folder.expanduser().absolute()
    except RuntimeError:
        raise MirgenError(
            f"there is no home folder for the cache {folder}; set MIRGEN_CACHE_DIR to a full path"
        ) from None


def may_compile() -> bool:
    return os.environ.get("MIRGEN_NO_COMPILE", "").lower() in {"", "0", "false", "no", "off"}


def is_cached(
    source: str,
    target: Target,
    options: tuple[str, ...] = (),
    driver_version: _Version | None = None,
) -> bool:
    """Whether the cache holds an undamaged cubin of `source`, which such a driver can load."""
    cubin = _read(_entry_path(source, target, options))
    return cubin is not None and _can_load(driver_version, cubin.nvrtc_version)


def fetch_cubin(
    source: str,
    target: Target,
    *,
    label: str,
    options: tuple[str, ...] = (),
    force: bool = False,
    driver_version: _Version | None = None,
    must_store: bool = False,
) -> Cubin:
    """The cubin of `source`, from the cache if it is there, or else compiled and stored.

    `label` names the variant in errors, and `force` compiles even on a hit. Given a
    `driver_version`, the result is a cubin that such a driver can load. A cache that cannot be
    written gives a warning, or with `must_store` an `UnwritableCacheError`.
    """
    path = _entry_path(source, target, options)

    def usable_entry() -> Cubin | None:
        cubin = None if force else _read(path)
        return cubin if cubin and _can_load(driver_version, cubin.nvrtc_version) else None

    if cubin := usable_entry():
        return cubin
    try:
        _require_compiling_allowed(path, target, driver_version)
        if driver_version:
            require_loadable(driver_version, nvrtc_version(target))
        with best_effort_lock(path.with_suffix(".lock")):
            if cubin := usable_entry():  # The lock's last holder compiled it.
                return cubin
            cubin = compile_cubin(source, target, options)
            failure = _publish(path, cubin)
    except MirgenError as error:
        raise MirgenError(f"{label}: {error}") from error.__cause__
    if failure and must_store:
        raise UnwritableCacheError(
            f"cannot write to the cache {cache_folder()} ({failure.strerror}); "
            "set MIRGEN_CACHE_DIR to a writable folder"
        )
    if failure:
        _warn_unwritable(cache_folder(), failure.strerror)
    return cubin


def _entry_path(source: str, target: Target, options: tuple[str, ...]) -> Path:
    return cache_folder() / target.name / f"{entry_key(source, target, options)}.entry"


def _read(path: Path) -> Cubin | None:
    try:
        return decode_entry(path.stem, path.read_bytes())
    except OSError:
        return None


def _publish(path: Path, cubin: Cubin) -> OSError | None:
    for attempt in range(_WRITE_ATTEMPTS):
        try:
            write_atomically(path, encode_entry(path.stem, cubin))
            break
        except OSError as error:
            # `mirgen cache clear` may take the draft or its folder away, even as that is made.
            is_race = isinstance(error, FileNotFoundError | FileExistsError)
            if not is_race or attempt == _WRITE_ATTEMPTS - 1:
                return error
    return None


def _warn_unwritable(folder: Path, reason: str | None) -> None:
    caller = object()
    if _first_to_warn.setdefault(folder, caller) is caller:  # Atomic, and safe across a fork.
        warnings.warn(
            f"mirgen cannot write to its cache {folder} ({reason}), so every run will compile "
            "again; set MIRGEN_CACHE_DIR to a writable folder",
            RuntimeWarning,
            stacklevel=1,
        )


def _can_load(driver_version: _Version | None, built_by: _Version) -> bool:
    return driver_version is None or built_by[0] <= driver_version[0]


def _require_compiling_allowed(path: Path, target: Target, driver_version: _Version | None) -> None:
    if may_compile():
        return
    cubin = _read(path)
    if cubin is None:
        problem = (
            f"it is missing or damaged in the cache {cache_folder()}; "
            f"add it with `mirgen warm --arch {target}` and its model, spec or MIRGEN_RECORD file"
        )
    elif driver_version and not _can_load(driver_version, cubin.nvrtc_version):
        problem = _rebuild_advice(driver_version, cubin.nvrtc_version, target)
    else:
        problem = "a rebuild was asked for; unset the variable first"
    raise MirgenError(f"MIRGEN_NO_COMPILE forbids compiling for {target}, but {problem}")


def require_loadable(driver_version: _Version, built_by: _Version) -> None:
    """Refuse an NVRTC whose cubins the driver could not load."""
    if _can_load(driver_version, built_by):
        return
    advice = "update the driver"
    if requirement := REQUIREMENTS.get(driver_version[0]):
        install = f"install NVRTC {driver_version[0]} with `pip install --upgrade {requirement}`"
        advice += f", or {'unset MIRGEN_NVRTC' if requested_major() else install}"
    raise MirgenError(f"{_mismatch(driver_version, built_by)}; {advice}")


def require_loadable_entries(driver_version: _Version, built_by: _Version, target: Target) -> None:
    """Refuse cached cubins that the driver cannot load."""
    if not _can_load(driver_version, built_by):
        raise MirgenError(_rebuild_advice(driver_version, built_by, target))


def _rebuild_advice(driver_version: _Version, built_by: _Version, target: Target) -> str:
    advice = "update the driver"
    if driver_version[0] in REQUIREMENTS:
        advice += (
            f", or rebuild the cache with `MIRGEN_NO_COMPILE=0 MIRGEN_NVRTC={driver_version[0]} "
            f"mirgen warm --force --arch {target}` and its model, spec or MIRGEN_RECORD file"
        )
    return f"{_mismatch(driver_version, built_by)}; {advice}"


def _mismatch(driver_version: _Version, built_by: _Version) -> str:
    driver, nvrtc = (f"{major}.{minor}" for major, minor in (driver_version, built_by))
    return f"the driver supports CUDA {driver} and cannot load code from NVRTC {nvrtc}"
