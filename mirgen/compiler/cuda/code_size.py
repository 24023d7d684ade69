"""Estimates how long NVRTC would take over generated statements."""

import os
import re
from collections.abc import Iterable

from mirgen.ir.declaration import Declaration

# In simple instructions once loops are unrolled. The weights are fitted to timings of NVRTC 12.9,
# which takes about a minute at this size.
LIMIT = 250_000
_STATEMENT, _STATEMENT_IN_LOOP = 40, 120
_CALLS = {
    "gelu_erf": 80,
    "logf": 90,
    "log1pf": 40,
    "sinf": 200,
    "cosf": 200,
    "floor_divide": 80,
    "floor_remainder": 80,
    "sqrtf": 40,
    "tanh_approx": 20,
    "reduce_warps": 200,
    "quantize_by": 600,
}
_DIVISION, _OTHER_CALL = 40, 3
_LOOP = re.compile(r"(UNROLL )?for \(int \w+ = 0; \w+ < (\d+)?.*?; \+\+\w+\) (\{$)?")
_WORK = re.compile(r"(\w+)(?:<[^<>()]*>)?\(| ([-+*/%&|^?<]|[<=!+]=) ")


def require_compilable(lines: Iterable[str], declaration: Declaration) -> None:
    if (size := code_size(lines)) > LIMIT and not os.environ.get("MIRGEN_ANY_SIZE"):
        raise declaration.location.error(
            f"{declaration.name} needs about {round(size, -3):,} instructions in one kernel, and "
            f"the limit is {LIMIT:,}, since compiling them would take minutes; split it into the "
            "steps of an @mg.pipeline, or set MIRGEN_ANY_SIZE=1 to wait"
        )


def code_size(lines: Iterable[str]) -> int:
    # For each open loop: how often it is written out, and whether it stays a loop.
    loops = [(1, False)]
    size = 0
    for line in map(str.strip, lines):
        repeats, is_rolled = loops[-1]
        if line == "}":
            loops.pop()
            continue
        if not line or line.startswith("//"):
            continue
        if loop := _LOOP.search(line):
            repeats *= int(loop[2]) if loop[1] and loop[2] else 1
            loops += [(repeats, is_rolled or not loop[1])] if loop[3] else []
        work = sum(map(_weight, _WORK.findall(_LOOP.sub("", line))))
        size += (_STATEMENT_IN_LOOP if is_rolled else _STATEMENT) + repeats * work
    return size


def _weight(token: tuple[str, str]) -> int:
    call, symbol = token
    if call:
        return _CALLS.get(call, 0 if call in ("i64", "u64", "if") else _OTHER_CALL)
    return _DIVISION if symbol == "/" else 1
