"""Slices, new axes and gathers, as NumPy writes them."""

import operator
from typing import Any

from mirgen.ir.dims import Extent, Shape, Size, SpanAxis, resolve, show_shape, static_size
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
            _refuse_span(size)
            gathers.append((len(kept), ids))
        length, walk = _walk(key if ids is None else slice(None), size)
        window.append(length)
        walks.append(walk)
        kept += [length] if ids is not None or isinstance(key, slice) else []
    indexed = [place for place, key in enumerate(keys) if isinstance(key, Node) or is_int(key)]
    arrays = [ids for _, ids in gathers if ids.shape]
    if arrays and indexed[-1] - indexed[0] >= len(indexed):
        raise mistake("ids and ints must index neighbouring axes; go in turn, as in x[ids][:, 0]")
    node = builder.reshape(builder.view(node, tuple(window), walks), tuple(kept))
    if len(arrays) > 1:
        return _gather_together(node, [ids for _, ids in gathers], gathers[0][0])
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


def _gather_together(table: Node, ids: list[Node], axis: int) -> Node:
    common = builder.common_shape([one.shape for one in ids], "index with")
    shape = (*table.shape[:axis], *common, *table.shape[axis + len(ids) :])
    end = axis + len(common)
    lined = [builder.lined_up(one, range(end - len(one.shape), end), len(shape)) for one in ids]
    return _take(table, lined, axis, shape)


def take_along(table: Node, ids: Node, axis: object) -> Node:
    place = builder.any_axis(table.shape, axis, "take")
    _refuse_span(table.shape[place])
    if len(ids.shape) != len(table.shape):
        raise mistake(
            f"take_along needs as many axes in its ids, {show_shape(ids.shape)}, as in "
            f"{show_shape(table.shape)}; add some with None"
        )
    others = [builder.replace_axis(one.shape, place, 1) for one in (table, ids)]
    common = builder.common_shape(others, "take along")
    table = builder.broadcast(table, builder.replace_axis(common, place, table.shape[place]))
    return _take(table, [ids], place, builder.replace_axis(common, place, ids.shape[place]))


def _take(table: Node, ids: list[Node], axis: int, shape: Shape) -> Node:
    for one in ids:
        check_ids(one)
    return builder.add(Op.TAKE, [table, *ids], shape, table.dtype, axis)


def _refuse_span(size: Size) -> None:
    if isinstance(size, SpanAxis):
        raise mistake("cannot index a span, whose length differs by row; index the array instead")


def transpose(node: Node, axes: tuple[Any, ...]) -> Node:
    rank = len(node.shape)
    order = [builder.any_axis(node.shape, _plain(axis), "transpose") for axis in axes]
    if axes and sorted(order) != [*range(rank)]:
        raise mistake(
            f"transpose takes each axis of {show_shape(node.shape)} once, as in NumPy, "
            f"not {list(axes)}"
        )
    return builder.transpose(node, order or range(rank)[::-1])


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
    _refuse_span(size)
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
