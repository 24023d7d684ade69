"""The state of a trace, and the constructors that keep its graph well formed."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import attrs

from mirgen.ir.declaration import Declaration
from mirgen.ir.dims import Extent, Shape, Size, Term, run_time_axes, show_shape, static_size
from mirgen.ir.formats import Format
from mirgen.ir.graph import (
    Buffer,
    Grouping,
    Node,
    Role,
    RowLaunch,
    Store,
    TemplateLaunch,
    Truth,
    reachable,
)
from mirgen.ir.layouts import LINEAR, Layout
from mirgen.ir.locations import location_of, mistake, spec_frame
from mirgen.ir.ops import BITWISE, LOOKUPS, MOVES, ON_ANY_NUMBER, Op
from mirgen.ir.types import DType
from mirgen.language.spans import Spans

MAX_NODES = 50_000
# Kernels index the static part of a value with 32 bits.
MAX_STATIC_SIZE = 2**30

# The operations that give bools for bools in NumPy, with the inputs that must be such.
_KEEP_TRUTH = (
    {Op.WHERE: slice(1, None)}
    | dict.fromkeys(LOOKUPS | {Op.MAX}, slice(1))
    | dict.fromkeys(
        MOVES | BITWISE | (ON_ANY_NUMBER - {Op.SUBTRACT, Op.NEGATE}) | {Op.CONCAT}, slice(None)
    )
)

active: ContextVar[Builder | None] = ContextVar("builder", default=None)


class Builder:
    def __init__(self, decodes_rows: bool) -> None:
        # Whether every product decodes a quantized x, as the kernels of older packages do.
        self.decodes_rows = decodes_rows
        self.nodes: list[Node] = []
        self.buffers: list[Buffer] = []
        self.launches: list[RowLaunch | TemplateLaunch] = []
        self.stores: list[Store] = []
        self.names: dict[Node, str] = {}
        # Stores that must be in memory before the pending launch starts.
        self.early_stores: list[Store] = []
        # What those stores left for a product, so that the next of the same x finds it there.
        self.kept_rows: dict[object, Any] = {}
        self.requirements: dict[Term, str] = {}
        self.spans = Spans()
        # For each mg.Groups by number: its rows and matrices, or the error if they never show.
        self.groups_made = 0
        self.group_sizes: dict[int, tuple[Size, Size]] = {}
        self.unsized_groups: dict[int, Exception] = {}
        self.groupings: dict[Node, Grouping] = {}
        # The bodies being run, outermost first.
        self.callers: list[Declaration] = []
        # Kept so that values can be named after the spec's variables once the body has returned.
        self.frames: dict[FrameType, None] = {}
        # For each buffer that a launch has changed, how many nodes there were at the time.
        self._changed: dict[Buffer, int] = {}

    @property
    def fusing(self) -> bool:
        """Whether the running code is part of one kernel, and not a pipeline's own."""
        return any(caller.kind == "operator" for caller in self.callers)

    def flush(self, declaration: Declaration) -> None:
        """Closes the pending stores into a launch."""
        self.flush_early(declaration)
        stores, self.stores = self.stores, []
        self._launch_rows(declaration, stores)

    def flush_early(self, declaration: Declaration) -> None:
        stores, self.early_stores = self.early_stores, []
        self._launch_rows(declaration, stores, changes=False)

    def _launch_rows(
        self, declaration: Declaration, stores: list[Store], changes: bool = True
    ) -> None:
        if stores:
            launch = RowLaunch(declaration, tuple(map(self._masked, stores)))
            self.launch(launch, launch.roots, [store.buffer for store in stores if changes])

    def _masked(self, store: Store) -> Store:
        """Leaves out the rows that are in no group, where a value depends on groups."""
        nodes = reachable(store.roots) if self.groupings else []
        used = [self.groupings[node] for node in nodes if node in self.groupings]
        if not used or store.value.shape[:1] != used[0].group.shape:
            return store
        if len(used) > 1:
            raise mistake(f"{store.buffer.name} mixes values of different mg.Groups")
        buffer = store.buffer
        if buffer.role != "mutable":
            is_zeroed = used[0].zero_rest and (buffer.zeroed or not buffer.partial)
            buffer.zeroed = is_zeroed or buffer.is_read_whole
            buffer.partial = True
        return attrs.evolve(store, mask=used[0].member)

    def require(self, margin: Size, problem: str) -> None:
        """Has each call check that `margin` is not negative."""
        if isinstance(margin, Extent):
            self.requirements[margin.term] = problem
        elif margin < 0:
            raise mistake(problem)

    def launch(
        self, launch: RowLaunch | TemplateLaunch, reads: list[Node], writes: list[Buffer]
    ) -> None:
        for node in reads:
            self.spans.refuse_in(node, "returned, stored or passed to another launch")
        for node in reachable(reads):
            if node.op is Op.LOAD and node.number < self._changed.get(node.buffer, 0):
                raise mistake(
                    f"this uses {node.buffer.name} as it was before an earlier step changed it"
                )
        self.launches.append(launch)
        self._changed.update(dict.fromkeys(writes, len(self.nodes)))

    def is_current(self, load: Node) -> bool:
        return load.number >= self._changed.get(load.buffer, 0)


def current() -> Builder:
    builder = active.get()
    if builder is None:
        raise mistake("values exist only inside the body of an @mg.operator or @mg.pipeline")
    return builder


def add(
    op: Op,
    inputs: Sequence[Node],
    shape: Shape,
    dtype: DType,
    detail: Any = None,
    truth: Truth = None,
) -> Node:
    builder = current()
    nodes = builder.nodes
    if len(nodes) >= MAX_NODES:
        raise mistake(f"the graph has more than {MAX_NODES:,} nodes; split the operator")
    # A product finds its weights by itself, so only other uses of a parameter count.
    for used in (shape, *(node.shape for node in inputs if op is not Op.PRODUCT)):
        if op is not Op.LOAD and static_size(used) > MAX_STATIC_SIZE:
            raise mistake(f"the static axes of {show_shape(used)} hold more than 2^30 elements")
    if any(node.number >= len(nodes) or nodes[node.number] is not node for node in inputs):
        raise mistake("this value was kept from another operator or variant")
    frame = spec_frame()
    if frame is not None:
        builder.frames[frame] = None
    truth = "truth" if dtype.kind == "bool" else truth or _inherited_truth(op, inputs)
    node = Node(len(nodes), op, tuple(inputs), shape, dtype, detail, location_of(frame), truth)
    nodes.append(node)
    builder.spans.follow(node)
    return node


def _inherited_truth(op: Op, inputs: Sequence[Node]) -> Truth:
    truths = {node.truth for node in inputs[_KEEP_TRUTH[op]]} if op in _KEEP_TRUTH else {None}
    if None in truths:
        return None
    return "count" if op is Op.ADD or "count" in truths else "truth"


def new_buffer(
    name: str, dtype: DType, shape: Shape, role: Role, layout: Layout = LINEAR
) -> Buffer:
    buffers = current().buffers
    taken = {buffer.name for buffer in buffers}
    names = (name if count == 1 else f"{name}{count}" for count in range(1, len(taken) + 2))
    buffer = Buffer(next(one for one in names if one not in taken), dtype, shape, role, layout)
    buffers.append(buffer)
    return buffer


def load(buffer: Buffer) -> Node:
    return add(Op.LOAD, (), buffer.shape, buffer.dtype, buffer, buffer.truth)


def keep_early(
    node: Node, name: str, is_read_whole: bool = False, quantized: tuple[Format, int] | None = None
) -> Node:
    """Has `node` stored by a launch of its own, ahead of the pending one, and loads it again."""
    state = current()
    state.spans.refuse_in(node, "needed in memory")
    made = {store.buffer for store in state.early_stores}
    if any(one.op is Op.LOAD and one.buffer in made for one in reachable([node])):
        state.flush_early(state.callers[-1])
    buffer = new_buffer(name, node.dtype, node.shape, "temporary")
    # A product never stores what it makes of rows in no group.
    buffer.partial, buffer.is_read_whole = True, is_read_whole
    state.early_stores.append(Store(buffer, node, quantized=quantized))
    return load(buffer)


def reshape(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    if run_time_axes(node.shape) != run_time_axes(shape) or _runs(node.shape) != _runs(shape):
        raise mistake(
            f"cannot reshape {show_shape(node.shape)} to {show_shape(shape)}: "
            "only static axes can be regrouped, into as many elements"
        )
    source = node.inputs[0] if node.op is Op.RESHAPE else node
    return source if source.shape == shape else add(Op.RESHAPE, [source], shape, node.dtype)


def _runs(shape: Shape) -> list[int]:
    """The elements in each stretch of static axes."""
    runs = [1]
    for size in shape:
        if isinstance(size, Extent):
            runs.append(1)
        else:
            runs[-1] *= size
    return runs


def view(node: Node, shape: Shape, walks: Sequence[tuple[int, int]]) -> Node:
    if node.shape == shape and all(walk == (0, 1) for walk in walks):
        return node
    return add(Op.VIEW, [node], shape, node.dtype, tuple(walks))


def transpose(node: Node, order: Sequence[int]) -> Node:
    shape = tuple(node.shape[axis] for axis in order)
    if [*order] == sorted(order):
        return node
    return add(Op.TRANSPOSE, [node], shape, node.dtype, tuple(order))


def lined_up(node: Node, places: Sequence[int | None], rank: int) -> Node:
    """With each axis at its place among `rank`, and a size of 1 elsewhere or for None."""
    kept = [axis for axis, place in enumerate(places) if place is not None]
    sizes = {places[axis]: node.shape[axis] for axis in kept}
    order = sorted(range(len(kept)), key=lambda axis: places[kept[axis]] or 0)
    if order != sorted(order):
        node = transpose(reshape(node, tuple(sizes.values())), order)
    return reshape(node, tuple(sizes.get(place, 1) for place in range(rank)))


def common_shape(shapes: Sequence[Shape], verb: str) -> Shape:
    rank = max(map(len, shapes))
    common: list[Any] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if common[axis] == 1:
                common[axis] = size
            elif size not in (1, common[axis]):
                shown = " and ".join(show_shape(one) for one in shapes if one)
                raise mistake(f"cannot {verb} shapes {shown}")
    return tuple(common)


def broadcast(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    if node.op in (Op.CONSTANT, Op.SCALAR, Op.SIZE):
        return add(node.op, (), shape, node.dtype, node.detail, node.truth)
    padded = (1,) * (len(shape) - len(node.shape)) + node.shape
    if len(padded) > len(shape) or any(
        own not in (1, size) for own, size in zip(padded, shape, strict=True)
    ):
        raise mistake(f"cannot broadcast {show_shape(node.shape)} to {show_shape(shape)}")
    walks = [(0, int(own == size)) for own, size in zip(padded, shape, strict=True)]
    return view(reshape(node, padded), shape, walks)


def any_axis(shape: Shape, axis: object, verb: str) -> int:
    """`axis` counted from the front."""
    if type(axis) is not int or not -len(shape) <= axis < len(shape):
        raise mistake(f"cannot {verb} over axis {axis!r} of {show_shape(shape)}")
    return axis % len(shape)


def static_axis(shape: Shape, axis: object, verb: str) -> int:
    place = any_axis(shape, axis, verb)
    if isinstance(shape[place], Extent):
        raise mistake(f"cannot {verb} over {shape[place]}, which is not static")
    return place


def replace_axis(shape: Shape, axis: int, *sizes: Any) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
