"""Decides what the kernel of a matrix product can take on, and moves the rest to other kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from mirgen.ir.graph import Buffer, Grouping, Node, Product, RowLaunch, Store, reachable
from mirgen.ir.layouts import LINEAR
from mirgen.ir.ops import ELEMENTWISE, REDUCTIONS, Op

MAX_PRODUCTS = 2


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
    if not apart or same_rows(products[0].inputs[0], products[-1].inputs[0]):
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


def same_rows(x: Node, other: Node) -> bool:
    if x.op is other.op is Op.GATHER:
        return x.inputs[1] is other.inputs[1] and same_rows(x.inputs[0], other.inputs[0])
    return x.op is other.op is Op.LOAD and x.buffer is other.buffer


def obstacles(launch: RowLaunch) -> list[Node]:
    """Values that must be in memory before the launch is one product kernel, or has no product."""
    products = products_in(launch.roots)
    if not products:
        return []
    grouping = products[0].product.grouping
    own = {grouping.group, grouping.member, grouping.matrix} if grouping else set()
    # One thread would have to do these alone, for every few values of the result.
    side_roots = [*launch.roots, *(product.inputs[0] for product in products)]
    side_roots += [grouping.rows, grouping.offsets, grouping.indices] if grouping else []
    side = reachable(side_roots, own | set(products))
    slow = [
        node
        for node in side
        if node not in own and (node.op in REDUCTIONS or node.op is Op.FIND_GROUP)
    ]
    if not _is_one_kernel(launch, products):
        return products
    return slow


def _is_one_kernel(launch: RowLaunch, products: Sequence[Node]) -> bool:
    first = products[0]
    kind = (first.shape, first.product.grouping, first.inputs[0].dtype)
    if len(products) > MAX_PRODUCTS or any(
        (one.shape, one.product.grouping, one.inputs[0].dtype) != kind for one in products
    ):
        return False
    written = {store.buffer for store in launch.stores}
    scattered = {store.buffer for store in launch.stores if store.at is not None}
    # What a thread has only at its own position: the sums, and memory that others overwrite.
    local: set[Node] = set()
    for node in reachable(launch.roots):
        uses = not local.isdisjoint(node.inputs)
        if (uses and node.op not in ELEMENTWISE) or (
            node.op is Op.LOAD and node.buffer in scattered
        ):
            return False
        if uses or node.op is Op.PRODUCT or (node.op is Op.LOAD and node.buffer in written):
            local.add(node)
    member = first.product.grouping.member if first.product.grouping else None
    return all(
        store.value.shape == first.shape
        and store.buffer.layout is LINEAR
        and products_in([store.value])
        and store.mask is member
        and (store.at is None or (store.at not in local and store.at.shape == first.shape[:1]))
        for store in launch.stores
    )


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
