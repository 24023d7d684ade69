"""The device helpers, of which a kernel holds only those that it calls."""

import re
from functools import cache, cached_property, lru_cache

import attrs

from mirgen.files import TEMPLATES

# A file may use what the files before it define.
_FILES = (
    "instructions",
    "mma_instructions",
    "hopper_instructions",
    "numbers",
    "memory",
    "layouts",
    "functions",
    "reductions",
    "einsums",
    "quantize",
    "weights",
    "scales",
    "composed_weights",
    "byte_weights",
    "tiles",
    "lockers",
)

_EMULATED = "#else\nusing namespace mirgen_emulator::instructions;\n#endif"

_COMMENT = re.compile(r"//.*")
_WORD = re.compile(r"[A-Za-z_]\w*")
# Definitions start in the first column after an empty line.
_BOUNDARY = re.compile(r"\n\n(?=\S)")
_NOT_NAMING = re.compile(r"//.*|^(?:template|#if).*", re.MULTILINE)
_NAME = re.compile(r"^(?:struct (?:alignas\(.*\) )?|using |#define )(\w+)|(\w+)\(", re.MULTILINE)


@attrs.frozen(slots=False)
class _Helper:
    name: str
    text: str
    is_instruction: bool

    @cached_property
    def words(self) -> frozenset[str]:
        return words_of(self.text)


def words_of(code: str) -> frozenset[str]:
    return frozenset(_WORD.findall(_COMMENT.sub("", code)))


@cache
def _definitions(file: str) -> list[str]:
    """Without the file's opening comment."""
    text = (TEMPLATES / "device" / f"{file}.cuh").read_text(encoding="utf-8")
    return _BOUNDARY.split(text.strip())[1:]


@cache
def _helpers() -> list[_Helper]:
    helpers = []
    for file in _FILES:
        for text in _definitions(file):
            match = _NAME.search(_NOT_NAMING.sub("", text))
            assert match is not None, text
            helpers.append(_Helper(match[1] or match[2], text, file.endswith("instructions")))
    return helpers


@cache
def helper_names() -> frozenset[str]:
    return frozenset(helper.name for helper in _helpers())


def helpers_for(code: str) -> str:
    """The definitions that `code` needs, directly or not, each before its uses."""
    return _definitions_of(frozenset().union(*map(_names_in, code.split("\n\n"))))


@cache
def _features() -> list[tuple[str, str]]:
    """The name and text of each."""
    return [(_NAME.findall(text)[-1][0], text) for text in _definitions("features")]


@cache
def _defined_names() -> frozenset[str]:
    return helper_names() | {name for name, _ in _features()}


# Kernels of one template have most of their paragraphs in common.
@lru_cache(maxsize=1024)
def _names_in(paragraph: str) -> frozenset[str]:
    return words_of(paragraph) & _defined_names()


@lru_cache(maxsize=128)
def _definitions_of(names: frozenset[str]) -> str:
    wanted = set(names)
    used = []
    for helper in reversed(_helpers()):
        if helper.name in wanted:
            wanted |= helper.words
            used.append(helper)
    used.reverse()
    parts = [text for name, text in _features() if name in wanted]
    if instructions := [helper.text for helper in used if helper.is_instruction]:
        parts += ["#ifdef __CUDACC__", *instructions, _EMULATED]
    return "\n\n".join([*parts, *(helper.text for helper in used if not helper.is_instruction)])
