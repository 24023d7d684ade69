"""The simplest Triton launch."""

from typing import Any

import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _add(x, y, out, count, block: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    live = offsets < count
    tl.store(out + offsets, tl.load(x + offsets, live) + tl.load(y + offsets, live), live)


def launcher(x: Any, y: Any, out: Any) -> Any:
    """The grid is worked out beforehand, so that a call costs the launch alone."""
    count = x.numel()
    grid = (triton.cdiv(count, _BLOCK),)
    return lambda: _add[grid](x, y, out, count, _BLOCK)
