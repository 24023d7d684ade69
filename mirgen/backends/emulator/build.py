"""The recipes of the emulator's two kinds of library: its runtime, and a kernel's."""

import ctypes
import functools
import re

import jinja2

from mirgen.backends.emulator.cache import load_library
from mirgen.backends.emulator.compiler import find_compiler
from mirgen.files import TEMPLATES

SOURCES = TEMPLATES / "emulator"

COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions")

# A fortified _longjmp refuses to change stacks, and so would a hardware shadow stack.
RUNTIME_FLAGS = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none", "-pthread")

KERNEL_FLAGS = (
    "-O1",
    "-pipe",
    "-nostdinc",
    "-nostdlib",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-threadsafe-statics",
    "-fno-stack-protector",
    "-fstack-clash-protection",  # a large frame must not step over its fiber's guard page
    "-Werror=return-type",
    "-Wl,--wrap=memcpy,--wrap=memmove,--wrap=memset",
)

# Each check becomes a call into memory.cpp. The two compilers spell that differently.
GCC_CHECKS = (
    "-fsanitize=kernel-address,alignment,bounds-strict",
    "-fno-sanitize-recover=alignment,bounds-strict",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)
# Clang misses a misaligned vector that is copied whole, which is why GCC is tried first.
CLANG_CHECKS = (
    "-fsanitize=kernel-address,alignment,array-bounds",
    "-fno-sanitize-recover=alignment,array-bounds",
    "-fno-sanitize-link-runtime",
    *("-mllvm", "-asan-instrumentation-with-call-threshold=0"),
    *("-mllvm", "-asan-stack=0"),
    *("-mllvm", "-asan-globals=0"),
)

COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
NAMESPACE = re.compile(r"^namespace (mirgen::\w+) {$", re.MULTILINE)
# Matches once strings are gone, the "C" of `extern "C"` among them.
ENTRY = re.compile(
    r"\bextern\s+__global__\b[^;{]*?\bvoid\s+(?:__\w+__\s*\([^;{]*?\)\s*)*(\w+)\s*\("
)


@functools.cache
def load_runtime() -> ctypes.CDLL:
    """The scheduler and the checks, in the global scope, where every kernel finds them."""
    units = _read("*.cpp")
    arguments = [*COMMON_FLAGS, *RUNTIME_FLAGS, *units, "-Wl,--no-as-needed", "-lm"]
    return load_library(find_compiler(), arguments, _read("*.h") | units, ctypes.RTLD_GLOBAL)


@functools.cache
def load_kernels(source: str, arch: int) -> ctypes.CDLL:
    """A library with a `mirgen_entry_<name>` for each kernel of `source`. Needs the runtime."""
    entries = sorted(set(ENTRY.findall(COMMENT_OR_STRING.sub(" ", source))))
    namespace = next(iter(NAMESPACE.findall(source)), None)
    files = {
        **_read("*.h"),
        "kernel.cu": source,
        "library.cpp": _library_template().render(arch=arch, entries=entries, namespace=namespace),
    }
    compiler = find_compiler()
    checks = CLANG_CHECKS if compiler.is_clang else GCC_CHECKS
    return load_library(
        compiler, [*COMMON_FLAGS, *KERNEL_FLAGS, *checks, "library.cpp", "-lgcc"], files
    )


@functools.cache
def _read(pattern: str) -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(SOURCES.glob(pattern))}


@functools.cache
def _library_template() -> jinja2.Template:
    return jinja2.Environment().from_string((SOURCES / "library.cpp.j2").read_text("utf-8"))
