"""Finds and opens the NVRTC that suits the driver and the target.

It goes through ctypes, since cuda-bindings and cuda-pathfinder cannot be asked for a major version:
they take the newest, whose cubins a CUDA 12 driver cannot load.
"""

import os
import sys
from collections.abc import Iterator
from ctypes import CDLL, byref, c_char_p, c_int
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mirgen.backends.cuda import libcuda
from mirgen.errors import MirgenError
from mirgen.plan.targets import Target

# What to give pip for each major version.
REQUIREMENTS = {12: "nvidia-cuda-nvrtc-cu12", 13: "'nvidia-cuda-nvrtc==13.*'"}

_DEFAULT_TOOLKIT = "/usr/local/cuda"


class Nvrtc(NamedTuple):
    """One open library. `path` is a bare name if the system's loader found it."""

    api: CDLL
    path: str
    version: tuple[int, int]
    capabilities: frozenset[int]


def find_nvrtc(target: Target | None = None) -> Nvrtc:
    """The first installed NVRTC that knows `target`, in the order of `_preferred_majors`."""
    majors = _preferred_majors()
    too_old, faults = [], []
    for path in (path for major in majors for path in _paths(major)):
        try:
            nvrtc = _open(path)
        except (OSError, AttributeError) as error:
            if Path(path).is_absolute():  # A bare name is only a guess.
                faults.append(str(error))
            continue
        if target is None or target.capability in nvrtc.capabilities:
            return nvrtc
        too_old.append(nvrtc)
    if too_old:
        major, minor = max(nvrtc.version for nvrtc in too_old)
        newest = majors[0] if _driver_major() else max(majors)
        raise MirgenError(
            f"NVRTC {major}.{minor} does not know {target}; check the name, or install a newer "
            f"NVRTC with `pip install --upgrade {REQUIREMENTS[newest]}`"
        )
    name = f"NVRTC {majors[0]}, which MIRGEN_NVRTC names" if requested_major() else "NVRTC"
    cause = f" ({faults[0]})" if faults else ""
    # Unforced, pip does nothing about a package whose files are damaged or gone.
    raise MirgenError(
        f"cannot load {name}{cause}; install it with "
        f"`pip install --force-reinstall {REQUIREMENTS[majors[0]]}`, "
        "or use a cache that `mirgen warm` filled elsewhere"
    )


def requested_major() -> int | None:
    """The major version that `MIRGEN_NVRTC` names."""
    text, choices = os.environ.get("MIRGEN_NVRTC"), list(map(str, REQUIREMENTS))
    if text and text not in choices:
        raise MirgenError(f"MIRGEN_NVRTC must be {' or '.join(choices)}, not {text!r}")
    return int(text) if text else None


def check(api: CDLL, status: int) -> None:
    if status:
        raise MirgenError(f"NVRTC failed with {name_of(api, status)}")


def name_of(api: CDLL, status: int) -> str:
    return str(api.nvrtcGetErrorString(status).decode())


def _preferred_majors() -> list[int]:
    """The newest that the driver can load comes first, or with no driver the one that any can."""
    if requested := requested_major():
        return [requested]
    driver = _driver_major()
    # Those that are too new still build a cache for another machine.
    return sorted(REQUIREMENTS, key=lambda major: -major if major <= driver else major)


def _driver_major() -> int:
    """0 with no driver. It does not start CUDA, so a process may compile and then fork."""
    version = c_int()
    try:
        status = CDLL(libcuda.LIBRARY).cuDriverGetVersion(byref(version))
    except OSError:
        return 0
    return 0 if status else version.value // 1000


def _paths(major: int) -> Iterator[str]:
    """Where NVRTC may be: in wheels, conda, a named toolkit, the loader's path, the usual place."""
    name = f"libnvrtc.so.{major}"
    packages = ("cuda_nvrtc", f"cu{major}")
    wheels = [Path(site, "nvidia", package) for site in sys.path for package in packages]
    named = [os.environ.get(one) for one in ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")]

    def under(*roots: Path | str | None) -> Iterator[str]:
        paths = (Path(root, lib, name) for root in roots if root for lib in ("lib", "lib64"))
        # Not Path.is_file, which raises at a folder that may not be searched.
        return (str(path.absolute()) for path in paths if os.path.isfile(path))  # noqa: PTH113

    yield from under(*wheels, *named)
    yield name
    yield from under(_DEFAULT_TOOLKIT)


@cache
def _open(path: str) -> Nvrtc:
    api = CDLL(path)  # Unlike PyDLL, it releases the GIL for each call.
    api.nvrtcGetErrorString.restype = c_char_p
    major, minor, count = c_int(), c_int(), c_int()
    check(api, api.nvrtcVersion(byref(major), byref(minor)))
    check(api, api.nvrtcGetNumSupportedArchs(byref(count)))
    capabilities = (c_int * count.value)()
    check(api, api.nvrtcGetSupportedArchs(capabilities))
    # NVRTC opens this by name when it compiles, and some releases do not look beside themselves.
    builtins = Path(path).with_name(f"libnvrtc-builtins.so.{major.value}.{minor.value}")
    if builtins.is_absolute() and builtins.is_file():
        CDLL(str(builtins))
    return Nvrtc(api, path, (major.value, minor.value), frozenset(capabilities))
