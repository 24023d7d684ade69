"""Compiles CUDA source to a cubin with NVRTC, which needs no GPU, driver or toolkit.

NVRTC is loaded at the first compile. It releases the GIL, so threads compile in parallel.
"""

import re
from collections.abc import Mapping
from ctypes import CDLL, byref, c_char_p, c_size_t, c_void_p, create_string_buffer
from typing import Literal

import attrs

from mirgen.backends.cuda.libnvrtc import check, find_nvrtc, name_of
from mirgen.errors import MirgenError
from mirgen.plan.targets import Target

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


def nvrtc_version(target: Target | None = None) -> tuple[int, int]:
    """The major and minor version of the NVRTC in use, or of the one that compiles for `target`."""
    return find_nvrtc(target).version


def compile_cubin(source: str, target: Target, options: tuple[str, ...] = ()) -> Cubin:
    """Compile self-contained `source`; `options` follow the fixed ones."""
    image, log = run_nvrtc(source, target, options, "CUBIN")
    return Cubin(image, nvrtc_version(target), _parse_resources(log))


def run_nvrtc(
    source: str, target: Target, options: tuple[str, ...], output: Literal["CUBIN", "PTX"]
) -> tuple[bytes, str]:
    """One output of a compile, and its log."""
    nvrtc = find_nvrtc(target)
    flags = [f"--gpu-architecture={target.name}", "--ptxas-options=-v", *FIXED_OPTIONS, *options]
    if nvrtc.version >= _FIRST_WITH_OWN_CACHE:
        flags.append("--no-cache")  # A hit in NVRTC's cache skips ptxas, and so its report.

    api, program = nvrtc.api, c_void_p()
    check(api, api.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None))
    try:
        arguments = (c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = api.nvrtcCompileProgram(program, len(flags), arguments)
        log = _read(api, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            reason = _summary(log) or name_of(api, status)
            raise MirgenError(f"does not compile for {target}:\n{reason}")
        return _read(api, program, output), log
    finally:
        api.nvrtcDestroyProgram(byref(program))


def _read(api: CDLL, program: c_void_p, part: str) -> bytes:
    size = c_size_t()
    check(api, getattr(api, f"nvrtcGet{part}Size")(program, byref(size)))
    contents = create_string_buffer(size.value)
    check(api, getattr(api, f"nvrtcGet{part}")(program, contents))
    return contents.raw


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
