"""`mirgen doctor`."""

import os
import platform
import tempfile
from collections.abc import Callable

import typer

from mirgen.backends.cache.cubins import (
    cache_folder,
    may_compile,
    require_loadable,
    require_loadable_entries,
)
from mirgen.backends.cache.files import own_files
from mirgen.backends.cuda.driver import api, driver_version, gpu, gpu_count
from mirgen.backends.cuda.libnvrtc import REQUIREMENTS, Nvrtc, find_nvrtc, requested_major
from mirgen.backends.cuda.nvrtc import compile_cubin
from mirgen.backends.emulator.compiler import find_compiler
from mirgen.backends.emulator.device import cpu_backend
from mirgen.compiler.tuning.plans import named_tuning
from mirgen.errors import MirgenError
from mirgen.plan.targets import DEFAULT_TARGET, Target

_PACKAGES = ("mirgen", "numpy", "torch", "transformers", "safetensors")
_CUPY_PACKAGES = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
_NVRTC_12, _NVRTC_13 = "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"
_EMPTY_KERNEL = 'extern "C" __global__ void empty() {}'
_COLORS = {"ok": "green", "note": "yellow", "PROBLEM": "red"}


def doctor() -> None:
    """Diagnose the packages, NVRTC, the driver, the GPUs and the cache."""
    # A builder does without a GPU, and a server that never compiles does without NVRTC.
    verdicts = [
        _report("Packages", _packages),
        _report("Variables", _variables),
        _report("GPU", _gpus, needed=gpu_count() > 0),
        _report("NVRTC", _nvrtc, needed=may_compile()),
        _report("CuPy", _cupy, needed=False),
        _report("Cache", _cache),
        _report("Emulator", _emulator, needed=os.environ.get("MIRGEN_BACKEND") == "emulator"),
    ]
    if "PROBLEM" in verdicts:
        raise typer.Exit(1)


def _report(subject: str, examine: Callable[[], str], needed: bool = True) -> str:
    try:
        verdict, text = "ok", examine()
    except (MirgenError, OSError) as error:
        verdict, text = "PROBLEM" if needed else "note", str(error)
    typer.echo(f"{typer.style(verdict.ljust(7), fg=_COLORS[verdict])}  {subject:<9}  {text}")
    return verdict


def _installed(*names: str) -> dict[str, str]:
    """The versions of those packages that are installed."""
    from importlib import metadata  # Slow to import, and few commands need it.

    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _packages() -> str:
    versions = _installed(*_PACKAGES, *_CUPY_PACKAGES)
    cupys = [name for name in _CUPY_PACKAGES if name in versions]
    if len(cupys) > 1:
        raise MirgenError(f"{' and '.join(cupys)} overwrite each other; install only one")
    listed = [f"{name} {version}" for name, version in versions.items()]
    return ", ".join([f"Python {platform.python_version()}", *listed])


def _variables() -> str:
    cpu_backend()
    named_tuning()
    requested_major()
    names = [one for one in os.environ if one.startswith(("MIRGEN_", "CUDA_VISIBLE_DEVICES"))]
    return " ".join(f"{name}={os.environ[name]}" for name in sorted(names)) or "none set"


def _gpus() -> str:
    api()
    names = ", ".join(f"{one.name} ({one.target})" for one in map(gpu, range(gpu_count())))
    return "{}; the driver supports CUDA {}.{}".format(names or "none", *driver_version())


def _local_targets() -> list[Target]:
    return sorted({gpu(ordinal).target for ordinal in range(gpu_count())})


def _nvrtc() -> str:
    served: dict[Nvrtc, list[str]] = {}
    for target in _local_targets() or [DEFAULT_TARGET]:
        nvrtc = find_nvrtc(target)
        if gpu_count():
            require_loadable(driver_version(), nvrtc.version)
        compile_cubin(_EMPTY_KERNEL, target)
        served.setdefault(nvrtc, []).append(target.name)
    return "; ".join(
        "{}.{} compiles for {} ({})".format(*nvrtc.version, ", ".join(names), nvrtc.path)
        for nvrtc, names in served.items()
    )


def _cupy() -> str:
    """CuPy takes the newest NVRTC wheel, whatever its own version and the driver's."""
    found = _installed(*_CUPY_PACKAGES, _NVRTC_12, _NVRTC_13)
    if "cupy-cuda12x" in found and _NVRTC_13 in found:
        raise MirgenError(
            "cupy-cuda12x will compile its own kernels with NVRTC 13, which a CUDA 12 driver "
            f"cannot load; unless PyTorch needs it, run `pip uninstall {_NVRTC_13}`"
        )
    if "cupy-cuda13x" in found and _NVRTC_12 in found and _NVRTC_13 not in found:
        raise MirgenError(
            "cupy-cuda13x will compile its own kernels with NVRTC 12; "
            f"run `pip install {REQUIREMENTS[13]}`"
        )
    return "no other version's NVRTC is in its way" if found.keys() & _CUPY_PACKAGES else "none"


def _cache() -> str:
    folder = cache_folder()
    files = own_files(folder)
    cubins = [(one.path.parent.name, one.nvrtc_version) for one in files if one.nvrtc_version]
    if may_compile():
        nearest = next(one for one in (folder, *folder.parents) if one.exists())
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise MirgenError(
                f"cannot write to {folder} ({error.strerror}); choose another with "
                "MIRGEN_CACHE_DIR, or set MIRGEN_NO_COMPILE=1 if it is complete"
            ) from None
        return f"{folder} is writable; kernels: {len(cubins)}"
    if any(file.state in ("damaged", "unreadable") for file in files):
        raise MirgenError(f"{folder} has entries that cannot be used; see `mirgen cache verify`")
    if not cubins:
        raise MirgenError(f"MIRGEN_NO_COMPILE is set, but {folder} has no kernel")
    for target in _local_targets():
        builders = [version for name, version in cubins if name == target.name]
        if not builders:
            raise MirgenError(f"MIRGEN_NO_COMPILE is set, but {folder} has no kernel for {target}")
        require_loadable_entries(driver_version(), max(builders), target)
    return f"{folder} is only read; kernels: {len(cubins)}"


def _emulator() -> str:
    return find_compiler().version.partition("\n")[0]
