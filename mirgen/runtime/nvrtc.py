"""Compiles CUDA source to a cubin with NVRTC, which needs no GPU, driver or toolkit.

NVRTC is loaded at the first compile. It releases the GIL, so threads compile in parallel.
"""

import importlib
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.runtime.targets import Target

# NVRTC's defaults already leave fast math off and keep subnormals.
FIXED_OPTIONS = ("--std=c++17", "--fmad=false")

_FIRST_WITH_OWN_CACHE = (12, 9)
_DIAGNOSTICS_SHOWN = 3
_DIAGNOSTIC = re.compile(r"^\S.*\b(?:error|fatal) *(?:#\S+)?:.*", re.MULTILINE)


@attrs.frozen
class Resources:
    """What ptxas gave one kernel: shared memory per block, the rest per thread."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    shared_bytes: int


@attrs.frozen
class Cubin:
    """Machine code for one target, with the resources of each entry point by its name."""

    image: bytes = attrs.field(repr=False)
    nvrtc_version: tuple[int, int]
    resources: Mapping[str, Resources] = attrs.field(hash=False)


def nvrtc_version() -> tuple[int, int]:
    """The installed NVRTC's major and minor version."""
    major, minor = _checked(*_load().nvrtcVersion())
    return major, minor


def compile_cubin(source: str, target: Target, options: tuple[str, ...] = ()) -> Cubin:
    """Compile self-contained `source`; `options` follow the fixed ones."""
    nvrtc = _load()
    version = nvrtc_version()
    _require_support(nvrtc, version, target)
    flags = [f"--gpu-architecture={target.name}", "--ptxas-options=-v", *FIXED_OPTIONS, *options]
    if version >= _FIRST_WITH_OWN_CACHE:
        flags.append("--no-cache")  # A hit in NVRTC's cache skips ptxas, and so its report.

    [program] = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        raw_log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise MirgenError(f"does not compile for {target}:\n{_summary(log) or status.name}")
        image = _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Cubin(image, version, _parse_resources(log))


def _load() -> ModuleType:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # The bindings open the library at their first call.
    except (ImportError, OSError, RuntimeError) as error:
        raise MirgenError(
            "cannot load NVRTC, the CUDA compiler library; install it with "
            "`pip install 'cuda-bindings[all]'`, or use a cache that `mirgen warm` filled elsewhere"
        ) from error
    return nvrtc


def _require_support(nvrtc: ModuleType, version: tuple[int, int], target: Target) -> None:
    [capabilities] = _checked(*nvrtc.nvrtcGetSupportedArchs())
    if target.capability not in capabilities:
        major, minor = version
        raise MirgenError(
            f"NVRTC {major}.{minor} does not know {target}; check the name, or install a newer "
            "NVRTC with `pip install --upgrade --upgrade-strategy eager 'cuda-bindings[all]'`"
        )


def _checked(status: Any, *results: Any) -> tuple[Any, ...]:
    if status:
        raise MirgenError(f"NVRTC failed with {status.name}; try reinstalling cuda-bindings[all]")
    return results


def _read(get_size: Any, get_contents: Any, program: Any) -> bytes:
    [size] = _checked(*get_size(program))
    contents = bytearray(size)
    _checked(*get_contents(program, contents))
    return bytes(contents)


def _summary(log: str) -> str:
    """The first few errors of a log, without its warnings and quoted source lines."""
    errors = _DIAGNOSTIC.findall(log) or log.strip().splitlines()
    shown = errors[:_DIAGNOSTICS_SHOWN]
    if len(errors) > len(shown):
        shown.append(f"and {len(errors) - len(shown)} more")
    return "\n".join(f"  {line}" for line in shown)


def _parse_resources(log: str) -> dict[str, Resources]:
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    return {
        name: Resources(
            registers=sum(_counts("registers", report)),
            # The functions that a kernel calls without inlining are reported after it.
            spill_bytes=sum(_counts("bytes spill stores", report)),
            stack_bytes=max(_counts("bytes (?:cumulative )?stack", report), default=0),
            shared_bytes=sum(_counts("bytes smem", report)),
        )
        for name, report in zip(parts[::2], parts[1::2], strict=True)
    }


def _counts(unit: str, report: str) -> list[int]:
    return [int(count) for count in re.findall(rf"(\d+) {unit}", report)]
