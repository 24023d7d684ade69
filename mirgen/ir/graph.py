"""What tracing makes of a variant: buffers, a graph of values, and the launches that store them.

Operations, with what `Node.detail` holds:

    load       Buffer                 constant    the number      scalar   the parameter's name
    size       a run-time Term        iota        counts along its one axis
    reshape    the same elements      view        (start, step) per axis; step 0 broadcasts
    concat     axis                   gather      axis; takes the table, then the ids
    sum, max   axis, which is kept    cast        rounds to the node's type
    decode     element type: bytes to values
    encode     Format: values to bytes; takes the values, then per value the block's divisor
               (or its e8m0 byte, see `divides_exactly`) and largest magnitude
    product    Product; takes x, the weight's arrays, and with groups each row's matrix
    find_group each row's group, or -1; takes the groups' rows and offsets

Every other operation is elementwise over inputs of the node's own shape.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.dims import Shape, Size, Term
from mirgen.ir.locations import Location
from mirgen.ir.requests import Schedule
from mirgen.ir.types import DType, Format, e8m0

# How a kernel addresses a buffer:
#   dense    a pointer, and a stride for each axis but the last
#   ids      the same, with the integers' width read at run time
#   factor   an f32 per matrix, which the caller may give as a plain number
#   scales   block scales whose layout is read at run time
#   tiled    block scales known to be tiled
#   packed   part of a packed weight, which only a product reads
Addressing: TypeAlias = Literal["dense", "ids", "factor", "scales", "tiled", "packed"]
Role: TypeAlias = Literal["input", "mutable", "output", "temporary"]
# Where NumPy would have bools: "truth" for values that are 0 or 1, and "count" for sums of those.
Truth: TypeAlias = Literal["truth", "count"] | None

REDUCTIONS = frozenset({"sum", "max"})
MOVES = frozenset({"reshape", "view"})
LEAVES = frozenset({"load", "constant", "scalar", "size", "iota"})
_STRUCTURAL = (
    LEAVES | MOVES | REDUCTIONS | {"concat", "gather", "decode", "encode", "product", "find_group"}
)


@attrs.define(eq=False)
class Buffer:
    """An array in memory. Its name is `parameter` or `out.key`, then `.data` and so on."""

    name: str
    dtype: DType
    shape: Shape
    role: Role
    addressing: Addressing = "dense"
    # For scales that mirgen lays out: whether the first axis counts matrices.
    bank: bool = False
    # Whether quantizing divides by it, so that a number given for it must be positive.
    is_global_scale: bool = False
    # Whether a launch stores only some of it, and whether mirgen then zeroes what it allocates.
    partial: bool = False
    zeroed: bool = False
    # For a global scale that the caller must leave out: why.
    refusal: str = ""
    # For a pipeline's intermediate result: that of the value stored.
    truth: Truth = None


@attrs.frozen(eq=False, repr=False)
class Node:
    """A value. Floats are f32 and integers i64; `dtype` is the type that they are known to fit."""

    number: int
    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    detail: Any
    location: Location
    truth: Truth = None


@attrs.frozen
class GivenGroups:
    """What the groups were made from, so that `mirgen check` can make up arguments for them."""

    rows: Node
    scale_offsets: Node | None
    max_rows: Term
    matrices: Term


@attrs.frozen
class Grouping:
    # For each group. `rows` is already cut to what exists, and 0 for a group that is skipped.
    rows: Node
    offsets: Node
    indices: Node
    # For each row: its group, whether it has one, and its matrix.
    group: Node
    member: Node
    matrix: Node
    zero_rest: bool
    given: GivenGroups


@attrs.frozen
class Product:
    format: Format | None
    grouping: Grouping | None


@attrs.frozen
class Store:
    """Writes `value` to the whole buffer, or to the entries `at` of its first `at_axes` axes."""

    buffer: Buffer
    value: Node
    at: Node | None = None
    # For the data or scales of a quantized tensor: its format and row length.
    quantized: tuple[Format, int] | None = None
    at_axes: int = 1
    # Whether each entry of the value's first axis is stored at all.
    mask: Node | None = None

    @property
    def roots(self) -> list[Node]:
        return [node for node in (self.value, self.at, self.mask) if node]


@attrs.frozen(eq=False)
class RowLaunch:
    """Stores that one generated kernel makes. All of its loads come before all of them."""

    declaration: Declaration
    stores: tuple[Store, ...]

    @property
    def schedule(self) -> Schedule:
        return self.declaration.schedule or Schedule()

    @property
    def roots(self) -> list[Node]:
        return [node for store in self.stores for node in store.roots]


@attrs.frozen(eq=False)
class TemplateLaunch:
    """A call of an `@mg.kernel`."""

    declaration: Declaration
    settings: Settings
    sizes: Mapping[str, Size]
    # Each tensor and scalar parameter that is present, as its reference reads it.
    values: Mapping[str, Node]
    # The buffers behind the tensors, by their names in the template.
    inputs: Mapping[str, Buffer]
    outputs: Mapping[str, Buffer]


@attrs.frozen
class QuantizedBuffers:
    format: Format
    layout: str
    bank: bool
    data: Buffer
    scales: Buffer
    global_scale: Buffer | None


Result: TypeAlias = Buffer | QuantizedBuffers


@attrs.frozen(eq=False)
class Program:
    declaration: Declaration
    settings: Settings
    launches: tuple[RowLaunch | TemplateLaunch, ...]
    buffers: tuple[Buffer, ...]
    # A lone result has the key "".
    results: Mapping[str, Result]
    names: Mapping[Node, str]
    # Terms that must not be negative, each with what to say if it is.
    requirements: Mapping[Term, str]
    groupings: tuple[Grouping, ...]

    @property
    def label(self) -> str:
        return self.declaration.label(self.settings)


def divides_exactly(format: Format) -> bool:
    """Whether a block's divisor is a power of two, so that a multiplication can stand for it."""
    return format.scale is e8m0 and not format.global_scale


def is_elementwise(node: Node) -> bool:
    return node.op not in _STRUCTURAL


def reachable(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes that `roots` need, each after its inputs. A `known` node needs nothing."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        user = pending.pop()
        for node in () if user in known else user.inputs:
            if node not in seen:
                seen.add(node)
                pending.append(node)
    return sorted(seen, key=lambda node: node.number)
