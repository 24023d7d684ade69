"""What tracing makes of a variant: buffers, a graph of values, and the launches that store them."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Generic, Literal, TypeAlias, TypeVar

import attrs

from mirgen.ir.declaration import Declaration, Settings
from mirgen.ir.dims import Shape, Size, Term
from mirgen.ir.elements import Element
from mirgen.ir.formats import Format
from mirgen.ir.layouts import LINEAR, Layout
from mirgen.ir.locations import Location
from mirgen.ir.ops import LOOKUPS, REDUCTIONS, Op
from mirgen.ir.requests import Schedule
from mirgen.ir.types import DType

T = TypeVar("T")
Role: TypeAlias = Literal["input", "mutable", "output", "temporary"]
# Where NumPy would have bools: "truth" for values that are 0 or 1, and "count" for sums of those.
Truth: TypeAlias = Literal["truth", "count"] | None


@attrs.define(eq=False)
class Buffer:
    """An array in memory. Its name is `parameter` or `out.key`, then `.data` and so on."""

    name: str
    dtype: DType
    shape: Shape
    role: Role
    layout: Layout = LINEAR
    # For scales that mirgen lays out: whether the first axis counts matrices.
    bank: bool = False
    # Whether quantizing divides by it, so that a number given for it must be positive.
    is_global_scale: bool = False
    # Whether a launch stores only some of it, and whether mirgen then zeroes what it allocates.
    partial: bool = False
    zeroed: bool = False
    # Whether a later step reduces over its rows, so that none may be left undefined.
    is_read_whole: bool = False
    # For a global scale that the caller must leave out: why.
    refusal: str = ""
    # For a pipeline's intermediate result: that of the value stored.
    truth: Truth = None


class _Detail(Generic[T]):
    def __init__(self, *ops: Op) -> None:
        self._ops = ops

    def __get__(self, node: Node, _: object = None) -> T:
        assert node is None or node.op in self._ops, node.op
        return self if node is None else node.detail  # type: ignore[return-value]


@attrs.frozen(eq=False, repr=False)
class Node:
    """A value. Floats are f32 and integers i64; `dtype` is the type that they are known to fit."""

    number: int
    op: Op
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: DType
    detail: object
    location: Location
    truth: Truth = None

    # The detail, under the name that `Op` gives it. Asking for another operation's is a fault.
    buffer = _Detail[Buffer](Op.LOAD)
    value = _Detail[float](Op.CONSTANT, Op.KERNEL)
    parameter = _Detail[str](Op.SCALAR, Op.GIVEN)
    term = _Detail[Term](Op.SIZE)
    # A start and a step for each axis. A step of 0 broadcasts.
    walks = _Detail[tuple[tuple[int, int], ...]](Op.VIEW)
    # For each axis, the input's.
    order = _Detail[tuple[int, ...]](Op.TRANSPOSE)
    axis = _Detail[int](Op.CONCAT, *LOOKUPS, *REDUCTIONS)
    contraction = _Detail["Contraction"](Op.EINSUM)
    element = _Detail[Element](Op.DECODE, Op.PACK, Op.E8M0_RCEIL, Op.E8M0_FLOOR)
    format = _Detail[Format](Op.ENCODE)
    product = _Detail["Product"](Op.PRODUCT)

    @property
    def activation(self) -> DType:
        """The type that the tensor cores multiply, for a product."""
        format = self.product.x_format
        if format and self.product.takes_codes:
            return format.parts["data"].dtype
        return self.inputs[0].dtype

    @property
    def operands(self) -> tuple[Node, ...]:
        """What a reduction or an einsum takes its terms from."""
        return self.inputs[: 2 if self.op is Op.EINSUM else 1]

    @property
    def bounds(self) -> tuple[Node, ...]:
        """The start and stop of the span that it reduces, or nothing for another axis."""
        return self.inputs[len(self.operands) :]

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """In each operand."""
        if self.op is not Op.EINSUM:
            return (self.axis,)
        return tuple(one.index(self.contraction.summed) for one in self.contraction.operands)

    @property
    def reduced_size(self) -> Size:
        return self.inputs[0].shape[self.reduced_axes[0]]


@attrs.frozen
class Contraction:
    """A letter for each axis. One letter is in both operands and not in the result."""

    operands: tuple[str, str]
    result: str

    @property
    def summed(self) -> str:
        return next(letter for letter in self.operands[0] if letter not in self.result)

    def __str__(self) -> str:
        return f"{','.join(self.operands)}->{self.result}"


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
    """Of the weights' `format`, and of x's if that was quantized."""

    format: Format | None
    grouping: Grouping | None
    # The names of its node's first inputs: "x", the weight's "data", and those of the weight's
    # "scales", its "zeros" and "x_scales" that it applies itself.
    operands: tuple[str, ...]
    x_format: Format | None
    # Whether x is that format's codes, and not their values in bf16.
    takes_codes: bool

    def named(self, inputs: Sequence[T]) -> dict[str, T]:
        return dict(zip(self.operands, inputs, strict=False))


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
    # Whether the caller promises distinct ids.
    unique: bool = False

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
    layout: Layout
    bank: bool
    # By their names in `PARTS`.
    parts: Mapping[str, Buffer]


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


class Numbering:
    """Nodes and buffers are equal only to themselves, so a summary names each by its place here."""

    def __init__(self) -> None:
        # It may grow during a loop over it. Recursion would not do: chains are thousands long.
        self.met: list[Node | Buffer] = []
        self._places: dict[Node | Buffer, int] = {}

    def place(self, one: Node | Buffer) -> int:
        if one not in self._places:
            self._places[one] = len(self.met)
            self.met.append(one)
        return self._places[one]
