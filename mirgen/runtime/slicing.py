"""The keys that slice a quantized tensor."""

from typing import Any

from mirgen.errors import MirgenError
from mirgen.ir.parameters import is_int


def whole_blocks(key: Any, size: int, block: int) -> slice | None:
    """The blocks that a slice covers, if it cuts none. The last may be partial."""
    picked = range(size)[key] if isinstance(key, slice) else None
    if picked is None or picked.step != 1 or picked.start % block:
        return None
    stop = max(picked.start, picked.stop)
    return None if stop % block and stop < size else slice(picked.start // block, -(-stop // block))


def expand_key(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """An int or a slice for each axis."""
    keys = list(key) if isinstance(key, tuple) else [key]
    place = next((place for place, one in enumerate(keys) if one is ...), len(keys))
    del keys[place : place + 1]
    keys[place:place] = [slice(None)] * (len(shape) - len(keys))
    if len(keys) > len(shape):
        raise MirgenError(f"too many indices for shape {shape}")
    for one, size in zip(keys, shape, strict=True):
        if is_int(one):
            if not -size <= one < size:
                raise _OutOfRangeError(f"index {one} is outside an axis of {size}")
        elif not _is_forward_slice(one):
            raise MirgenError(f"a QuantizedTensor takes ints and forward slices, not {one!r}")
    return [int(one) if is_int(one) else one for one in keys]


def _is_forward_slice(key: Any) -> bool:
    return (
        isinstance(key, slice)
        and all(part is None or is_int(part) for part in (key.start, key.stop, key.step))
        and (key.step is None or key.step > 0)
    )


class _OutOfRangeError(MirgenError, IndexError):
    """Also an IndexError, which is how a loop over the matrices of a bank ends."""
