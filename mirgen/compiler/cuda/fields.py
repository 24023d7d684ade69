"""A kernel's parameters: their C++ declarations, and what the host passes for each."""

from __future__ import annotations

from collections.abc import Iterable

from mirgen.compiler.cuda.text import Namer, size_code, stored_type
from mirgen.ir.dims import Term, dims_in, term_of
from mirgen.ir.graph import Buffer
from mirgen.ir.layouts import FACTOR, IDS
from mirgen.ir.types import DType
from mirgen.plan.kernels import Field


class Fields:
    """Each method adds a field on first use, and returns the code that reads it."""

    def __init__(self, prefix: str, spanning: frozenset[str], reserved: Iterable[str]) -> None:
        self._prefix = prefix
        self._spanning = spanning
        self._reserved = frozenset(reserved)
        self._namer = Namer(self._reserved)
        self._fields: dict[tuple[Field, str], tuple[str, str]] = {}

    def add(self, field: Field, type: str, hint: str, *, exact: bool = False) -> str:
        """With `exact`, the name is the hint itself, which the caller has checked."""
        key = (field, hint)
        if key not in self._fields:
            self._fields[key] = (type, hint if exact else self._namer.take(hint))
        return self._prefix + self._fields[key][1]

    def blank(self) -> Fields:
        """Fields of the same kernel, with none added yet."""
        return Fields(self._prefix, self._spanning, self._reserved)

    def absorb(self, other: Fields) -> bool:
        """Adds the fields of `other`, and says whether each has the same name here."""
        for (field, hint), (type, _) in other._fields.items():
            self.add(field, type, hint)
        return other._fields.items() <= self._fields.items()

    def address(self, buffer: Buffer, writes: bool) -> str:
        field, type = address_field(buffer, writes)
        return self.add(field, type, buffer.name)

    def spans(self, buffer: Buffer, axis: int) -> bool:
        """Whether the axis may stand for several of the caller's."""
        return axis == 0 and term_of(buffer.shape[0]) in self._spanning

    def stride(self, buffer: Buffer, axis: int) -> str:
        field, type = stride_field(buffer, axis, self.spans(buffer, axis))
        return self.add(field, type, f"{buffer.name}_stride{axis}")

    def layout(self, buffer: Buffer) -> str:
        return self.add(Field("layout", buffer.name), "ScaleLayout", f"{buffer.name}_layout")

    def scalar(self, name: str, dtype: DType) -> str:
        return self.add(Field("scalar", name, type=dtype.name), stored_type(dtype), name)

    def size(self, term: Term, enclosed: bool = False) -> str:
        names = {name: self.add(Field("size", name), "i64", name) for name in dims_in(term)}
        return size_code(term, names, enclosed)

    def declared(self, first: Iterable[str] = ()) -> list[tuple[Field, str]]:
        """Each field with its declaration. Those of the buffers named in `first` lead."""
        ranks = {name: rank for rank, name in enumerate(first)}

        def rank(field: Field) -> tuple[int, bool, int]:
            of_buffer = field.kind not in ("scalar", "size", "constant") and field.source in ranks
            if not ranks or not of_buffer:
                return len(ranks) + (bool(ranks) and field.kind == "scalar"), False, 0
            return ranks[str(field.source)], field.kind in ("stride", "rows", "layout"), field.axis

        ordered = sorted(self._fields.items(), key=lambda item: rank(item[0][0]))
        return [(field, f"{type} {name}") for (field, _), (type, name) in ordered]


def address_field(buffer: Buffer, writes: bool) -> tuple[Field, str]:
    if buffer.layout is IDS:
        return Field("ids", buffer.name), "Ids"
    if buffer.layout is FACTOR:
        return Field("factor", buffer.name), "Factor"
    return Field("pointer", buffer.name), pointer_type(buffer, writes)


def pointer_type(buffer: Buffer, writes: bool) -> str:
    return f"{'' if writes else 'const '}{stored_type(buffer.dtype)}*"


def stride_field(buffer: Buffer, axis: int, spans: bool) -> tuple[Field, str]:
    return Field("rows" if spans else "stride", buffer.name, axis), "RowStride" if spans else "i64"


def strided_axes(buffer: Buffer) -> list[int]:
    """A static last axis is contiguous; every other axis has a stride."""
    last = len(buffer.shape) - 1
    return [
        axis for axis, size in enumerate(buffer.shape) if axis < last or not isinstance(size, int)
    ]
