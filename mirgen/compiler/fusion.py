"""Decides what the kernel of a matrix product can take on, and moves the rest to other kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import attrs

from mirgen.ir.dims import Shape, spans_in, static_size
from mirgen.ir.graph import Buffer, Grouping, Node, Product, RowLaunch, Store, reachable
from mirgen.ir.layouts import LINEAR
from mirgen.ir.ops import ELEMENTWISE, REDUCING, REDUCTIONS, SCANS, Op

MAX_PRODUCTS = 2
# The neighbouring columns that a thread of an epilogue takes, and the most that it can reduce.
EPILOGUE_WIDTH, MAX_SPAN = 8, 128
# A light epilogue is written out for each of a thread's sums.
_LIGHT_OPERATIONS = 24
_SHARED_WORK = REDUCING | SCANS | {Op.FIND_GROUP}

# Of a product's result.
Axis: TypeAlias = Literal["rows", "columns"]


@attrs.frozen
class Job:
    """Stores, and the products that one tile computes for them."""

    stores: tuple[Store, ...]
    products: tuple[Node, ...]


def products_in(roots: Sequence[Node]) -> list[Node]:
    return [node for node in reachable(roots) if node.op is Op.PRODUCT]


def jobs_of(launch: RowLaunch) -> list[Job]:
    """Products that meet in no store and share no x take tiles of their own."""
    products = products_in(launch.roots)
    uses = [products_in([store.value]) for store in launch.stores]
    apart = all(len(used) == 1 for used in uses)
    if not apart or same_rows(products[0], products[-1]):
        return [Job(launch.stores, tuple(products))]
    return [
        Job(
            tuple(
                store for store, used in zip(launch.stores, uses, strict=True) if used == [product]
            ),
            (product,),
        )
        for product in products
    ]


def light_axes(job: Job) -> frozenset[Axis]:
    """Those of which a thread may hold many, and yet work out the results where its sums lie."""
    store, first = job.stores[0], job.products[0]
    grouping = first.product.grouping
    own = {grouping.group, grouping.member, grouping.matrix} if grouping else set()
    nodes = reachable([store.value], own | {*job.products})
    by_group = {one.inputs[0] for one in nodes if one.op is Op.GATHER and one.inputs[1] in own}
    is_short = (
        len(job.stores) == 1
        and store.value.shape == first.shape
        and (store.buffer.dtype.kind, store.buffer.dtype.bits) == ("float", 16)
        and sum(one.op in ELEMENTWISE for one in nodes) <= _LIGHT_OPERATIONS
        and not any(one.op in REDUCTIONS for one in nodes)
    )
    # A load for each of a thread's sums would take longer than the tile's products.
    sizes = {
        size
        for one in nodes
        if one.op is Op.LOAD
        for size in one.shape[one in by_group :]
        if size != 1
    }
    rows, columns = first.shape
    axes: dict[Axis, bool] = {
        "rows": sizes <= {columns} - {rows},
        "columns": sizes <= {rows} - {columns},
    }
    return frozenset(axis for axis, is_light in axes.items() if is_short and is_light)


def row_operands(product: Node) -> list[Node]:
    named = product.product.named(product.inputs)
    return [named[name] for name in ("x", "x_scales") if name in named]


def same_rows(product: Node, other: Node) -> bool:
    own, others = row_operands(product), row_operands(other)
    return len(own) == len(others) and all(map(_is_same, own, others))


def _is_same(x: Node, other: Node) -> bool:
    if x.op is other.op is Op.GATHER:
        return x.inputs[1] is other.inputs[1] and _is_same(x.inputs[0], other.inputs[0])
    return x.op is other.op is Op.LOAD and x.buffer is other.buffer


def obstacles(launch: RowLaunch) -> list[Node]:
    """Values that must be in memory before the launch is one product kernel, or has no product."""
    products = products_in(launch.roots)
    if not products:
        return []
    grouping = products[0].product.grouping
    own = {grouping.group, grouping.member, grouping.matrix} if grouping else set()
    # One thread would have to do these alone, for every few values of the result.
    side_roots = [*launch.roots, *(one for product in products for one in row_operands(product))]
    side_roots += [grouping.rows, grouping.offsets, grouping.indices] if grouping else []
    local = _local_values(launch, products)
    if local is None or not _is_one_kernel(launch, products, local):
        return products
    return [
        node
        for node in reachable(side_roots, own | set(products))
        if node not in own and node not in local and node.op in _SHARED_WORK
        if not spans_in(node.shape)
    ]


def reduced_spans(launch: RowLaunch) -> frozenset[int]:
    """The runs of neighbouring columns that a product's own kernel reduces to one value."""
    local = _local_values(launch, products_in(launch.roots)) or ()
    return frozenset(int(one.inputs[0].shape[-1]) for one in local if one.op in REDUCTIONS)


def _local_values(launch: RowLaunch, products: Sequence[Node]) -> set[Node] | None:
    """What a thread has only at its own position: the sums, and memory that others overwrite.

    None if some thread would need such a value at another's position.
    """
    written = {store.buffer for store in launch.stores}
    scattered = {store.buffer for store in launch.stores if store.at is not None}
    local: set[Node] = set()
    for node in reachable(launch.roots):
        if node.op is Op.LOAD and node.buffer in written:
            if node.buffer in scattered or node.shape != products[0].shape:
                return None
            local.add(node)
        elif not local.isdisjoint(node.inputs):
            if node.op not in ELEMENTWISE and not _stays_in_place(node, products[0].shape):
                return None
            local.add(node)
        elif node.op is Op.PRODUCT:
            local.add(node)
    return local


def _stays_in_place(node: Node, shape: Shape) -> bool:
    """Whether each element stands for a run of the product's columns, as in quantizing it."""
    run, source = _run_of(node, shape), node.inputs[0]
    if run is None:
        return False
    if node.op in REDUCTIONS:
        is_last = node.axis == len(node.shape) - 1 > 0
        return is_last and not node.bounds and _run_of(source, shape) == 1 and run >= EPILOGUE_WIDTH
    if node.op is Op.VIEW:
        is_kept = all(walk == (0, 1) for walk in node.walks[:-1])
        return is_kept and source.shape == (*node.shape[:-1], 1)
    if node.op is Op.ENCODE:
        # A thread's values must share one divisor.
        return (node.format.block_columns or 0) % EPILOGUE_WIDTH == 0
    return node.op in (Op.RESHAPE, Op.PACK, Op.DECODE)


def _run_of(node: Node, shape: Shape) -> int | None:
    """The columns of a product for each element of `node`, if a tile holds whole runs of them."""
    rows, columns = shape
    is_static = all(isinstance(size, int) for size in (columns, *node.shape[1:]))
    if not is_static or node.shape[:1] != (rows,) or columns % EPILOGUE_WIDTH:
        return None
    run, rest = divmod(int(columns), static_size(node.shape[1:]))
    return None if rest or MAX_SPAN % run else run


def _is_one_kernel(launch: RowLaunch, products: Sequence[Node], local: set[Node]) -> bool:
    first = products[0]
    kind = (first.shape, first.product.grouping, first.activation)
    if len(products) > MAX_PRODUCTS or any(
        (one.shape, one.product.grouping, one.activation) != kind for one in products
    ):
        return False
    member = first.product.grouping.member if first.product.grouping else None
    return all(
        _suits_epilogue(store, first.shape)
        and products_in([store.value])
        and store.mask is member
        and (store.at is None or (store.at not in local and store.at.shape == first.shape[:1]))
        for store in launch.stores
    )


def _suits_epilogue(store: Store, shape: Shape) -> bool:
    run = 1 if store.value.shape == shape else _run_of(store.value, shape)
    if run is None or len(store.value.shape) != 2:
        return False
    # Other layouts are stored an element at a time.
    layout = store.buffer.layout
    return layout is LINEAR or (run >= EPILOGUE_WIDTH and not layout.is_for_products)


def set_apart(launch: RowLaunch) -> tuple[RowLaunch, RowLaunch] | None:
    """The stores of products, and then the others, if those alone keep it from being one kernel."""
    own = tuple(store for store in launch.stores if products_in(store.roots))
    others = tuple(store for store in launch.stores if store not in own)
    if not own or not others or any(store.buffer.role == "mutable" for store in launch.stores):
        return None
    first = RowLaunch(launch.declaration, own)
    return None if obstacles(first) else (first, RowLaunch(launch.declaration, others))


def park(
    launch: RowLaunch, node: Node, buffers: list[Buffer], names: dict[Node, str]
) -> tuple[RowLaunch, RowLaunch]:
    """A launch that leaves `node` in the workspace, and one that reads it from there."""
    grouping = node.product.grouping if node.op is Op.PRODUCT else None
    buffer = Buffer(f"{node.op}.{len(buffers)}", node.dtype, node.shape, "temporary")
    buffer.partial = buffer.zeroed = grouping is not None
    buffers.append(buffer)
    rebuilt = {node: attrs.evolve(node, op=Op.LOAD, inputs=(), detail=buffer)}
    for user in reachable(launch.roots):
        if user not in rebuilt and any(source in rebuilt for source in user.inputs):
            inputs = tuple(rebuilt.get(source, source) for source in user.inputs)
            rebuilt[user] = attrs.evolve(
                user, inputs=inputs, detail=_replaced(user.detail, rebuilt)
            )
    names |= {new: names[old] for old, new in rebuilt.items() if old in names}
    first = Store(buffer, node, mask=grouping.member if grouping else None)
    rest = tuple(_replaced(store, rebuilt) for store in launch.stores)
    return RowLaunch(launch.declaration, (first,)), RowLaunch(launch.declaration, rest)


def _replaced(holder: Any, rebuilt: Mapping[Node, Node]) -> Any:
    """A Store, Product or Grouping with its nodes replaced. Anything else is left as it is."""
    if isinstance(holder, Node):
        return rebuilt.get(holder, holder)
    if not isinstance(holder, Store | Product | Grouping):
        return holder
    own = attrs.asdict(holder, recurse=False)
    return attrs.evolve(holder, **{name: _replaced(one, rebuilt) for name, one in own.items()})
