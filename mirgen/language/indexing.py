"""Slices, new axes and gathers, as NumPy writes them."""

import operator
from typing import Any

from mirgen.ir.dims import Extent, Shape, Size, resolve, show_shape, static_size
from mirgen.ir.graph import Node
from mirgen.ir.locations import mistake
from mirgen.ir.ops import Op
from mirgen.ir.parameters import is_int
from mirgen.language import builder
from mirgen.language.elementwise import constant


def subscript(node: Node, keys: tuple[Any, ...]) -> Node:
    """`node[keys]`, where a key that is a Node holds ids."""
    axes = iter(node.shape)
    keys = tuple(_plain(key) for key in _fill_ellipsis(keys, node.shape))
    keys = tuple(constant(key) if isinstance(key, Extent) else key for key in keys)
    window: list[Size] = []
    walks: list[tuple[int, int]] = []
    kept: list[Size] = []
    gathers: list[tuple[int, Node]] = []
    for key in keys:
        if key is None:
            kept.append(1)
            continue
        size = next(axes)
        ids = _ids(key, size)
        if ids is not None:
            gathers.append((len(kept), ids))
        length, walk = _walk(key if ids is None else slice(None), size)
        window.append(length)
        walks.append(walk)
        kept += [length] if ids is not None or isinstance(key, slice) else []
    indexed = [place for place, key in enumerate(keys) if isinstance(key, Node) or is_int(key)]
    arrays = [ids for _, ids in gathers if ids.shape]
    if len(arrays) > 1 or (arrays and indexed[-1] - indexed[0] >= len(indexed)):
        raise mistake("index one axis at a time with ids, as in table[ids][:, 0]")
    node = builder.reshape(builder.view(node, tuple(window), walks), tuple(kept))
    for axis, ids in reversed(gathers):
        node = gather(node, ids, axis)
    return node


def _ids(key: Any, size: Size) -> Node | None:
    """The ids of a key that gathers, as an int does along a run-time axis."""
    if isinstance(key, Node):
        return key
    if not is_int(key) or not isinstance(size, Extent):
        return None
    if key < 0:
        raise mistake(f"cannot count from the end of {size}, which is not static")
    return constant(key)


def gather(table: Node, ids: Node, axis: int = 0) -> Node:
    check_ids(ids)
    shape = builder.replace_axis(table.shape, axis, *ids.shape)
    return builder.add(Op.GATHER, [table, ids], shape, table.dtype, axis)


def check_ids(ids: Node) -> None:
    if ids.dtype.kind != "int":
        raise mistake(f"ids must be integers, not {ids.dtype}; to mask, use mg.where")


def regroup(node: Node, sizes: tuple[Any, ...]) -> Node:
    """`reshape`, where one size may be -1."""
    shape = [_plain(size) for size in sizes]
    if not all(
        isinstance(size, Extent) or (is_int(size) and (size > 0 or size == -1)) for size in shape
    ):
        raise mistake(f"cannot reshape {show_shape(node.shape)} to {list(sizes)}")
    if shape.count(-1) > 1:
        raise mistake("reshape takes at most one -1")
    if -1 in shape:
        missing = [size for size in node.shape if isinstance(size, Extent) and size not in shape]
        rest = static_size(node.shape) // -static_size(tuple(shape))
        shape[shape.index(-1)] = missing[0] if missing else rest
    return builder.reshape(node, tuple(shape))


def _plain(key: Any) -> Any:
    if isinstance(key, Extent):
        return resolve(key)
    return key if isinstance(key, int) or not is_int(key) else int(key)


def _fill_ellipsis(keys: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    places = [place for place, key in enumerate(keys) if key is ...]
    spare = len(shape) - sum(key is not None and key is not ... for key in keys)
    if len(places) > 1 or spare < 0:
        raise mistake(f"too many indices for shape {show_shape(shape)}")
    place = places[0] if places else len(keys)
    return (*keys[:place], *[slice(None)] * spare, *keys[place + 1 :])


def _walk(key: Any, size: Size) -> tuple[Size, tuple[int, int]]:
    """The length, start and step of one key along one axis."""
    if not isinstance(key, slice) and not is_int(key):
        raise mistake(f"cannot index with {type(key).__name__}; use ints, slices, None or ids")
    if isinstance(key, slice) and key.start is key.stop is key.step is None:
        return size, (0, 1)
    if isinstance(size, Extent):
        raise mistake(f"cannot slice {size}, which is not static; slice the array in the call")
    if not isinstance(key, slice):
        if not -size <= key < size:
            raise mistake(f"index {key} is outside an axis of {size}")
        return 1, (operator.index(key) % size, 1)
    picked = range(size)[key]
    if not picked:
        raise mistake(f"this slice of an axis of {size} is empty")
    return len(picked), (picked.start, picked.step)
