"""`mirgen doctor`."""

import os
import platform
import tempfile
from collections.abc import Callable

import typer

from mirgen.cli.cache_files import own_files
from mirgen.emulator.compiler import find_compiler
from mirgen.errors import MirgenError
from mirgen.runtime.cache import cache_folder, may_compile, require_loadable
from mirgen.runtime.cpu import cpu_backend
from mirgen.runtime.driver import api, driver_version, gpu, gpu_count
from mirgen.runtime.nvrtc import compile_cubin, nvrtc_version
from mirgen.runtime.targets import DEFAULT_TARGET, Target
from mirgen.tuning.plans import named_tuning

_PACKAGES = ("mirgen", "cuda-bindings", "numpy", "torch", "transformers", "safetensors")
_CUPY_PACKAGES = ("cupy", "cupy-cuda12x", "cupy-cuda13x")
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


def _packages() -> str:
    from importlib import metadata  # Slow to import, and few commands need it.

    versions = {
        name: found.version
        for name in (*_PACKAGES, *_CUPY_PACKAGES)
        for found in metadata.distributions(name=name)
    }
    cupys = [name for name in _CUPY_PACKAGES if name in versions]
    if len(cupys) > 1:
        raise MirgenError(f"{' and '.join(cupys)} overwrite each other; install only one")
    listed = [f"{name} {version}" for name, version in versions.items()]
    return ", ".join([f"Python {platform.python_version()}", *listed])


def _variables() -> str:
    cpu_backend()
    named_tuning()
    names = [one for one in os.environ if one.startswith(("MIRGEN_", "CUDA_VISIBLE_DEVICES"))]
    return " ".join(f"{name}={os.environ[name]}" for name in sorted(names)) or "none set"


def _gpus() -> str:
    api()
    names = ", ".join(f"{one.name} ({one.target})" for one in map(gpu, range(gpu_count())))
    return "{}; the driver supports CUDA {}.{}".format(names or "none", *driver_version())


def _local_targets() -> list[Target]:
    return sorted({gpu(ordinal).target for ordinal in range(gpu_count())})


def _nvrtc() -> str:
    version, targets = nvrtc_version(), _local_targets() or [DEFAULT_TARGET]
    if gpu_count():
        require_loadable(driver_version(), version)
    for target in targets:
        compile_cubin(_EMPTY_KERNEL, target)
    return "{}.{} compiles for {}".format(*version, ", ".join(map(str, targets)))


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
        require_loadable(driver_version(), max(builders))
    return f"{folder} is only read; kernels: {len(cubins)}"


def _emulator() -> str:
    return find_compiler().version.partition("\n")[0]
