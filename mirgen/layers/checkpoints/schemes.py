"""How a quantized weight is stored: its tensors, and the way from them to a `QuantizedTensor`."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import attrs

import mirgen as mg
from mirgen.ir.elements import Element
from mirgen.ir.formats import FORMATS, Block
from mirgen.ir.pairings import byte_obstacle
from mirgen.layers.checkpoints import codes

FLOATS = ("F32", "BF16", "F16")
_FLOAT_TYPES = {"F32": mg.f32, "BF16": mg.bf16, "F16": mg.f16}
_FLOAT_NAMES = {one.numpy.name: name for name, one in _FLOAT_TYPES.items()}
_ROLES = ("data", "scales", "zeros", "global_scale", "groups")


class Header(NamedTuple):
    # As safetensors names it.
    dtype: str
    shape: tuple[int, ...]


class Headers(Protocol):
    def __contains__(self, name: str, /) -> bool: ...

    def __getitem__(self, name: str, /) -> Header: ...


class Ordered(NamedTuple):
    """A weight that multiplies `x[:, columns]`, or x itself where `columns` is None."""

    weight: Any
    columns: Any = None


@attrs.frozen
class Field:
    """One tensor of a stored weight."""

    # What may follow the module's name, and the types that it may have. The usual one is first.
    suffixes: tuple[str, ...]
    dtypes: tuple[str, ...]
    # After any experts: "r" runs along the weight's rows, "c" along its columns, "1" has one entry,
    # and "b" is a further axis of columns.
    axes: str = "rc"
    # How many of each an entry covers.
    rows: int = 1
    columns: int = 1
    # Where an entry is a word that holds the codes of several rows: the place of each in it.
    places: tuple[int, ...] = ()
    # Whether it is stored as a divisor. Ours multiply.
    divides: bool = False

    @property
    def is_transposed(self) -> bool:
        return self.axes in ("cr", "1r")

    def find(self, module: str, headers: Headers) -> str | None:
        return next((module + one for one in self.suffixes if module + one in headers), None)

    def entries(self, rows: int, columns: int) -> tuple[int, int]:
        """Down and across, for a weight of that size."""
        down = -(-rows // self.rows) if "r" in self.axes else 1
        return down, -(-columns // self.columns) if "c" in self.axes else 1

    def as_factor(self, array: Any) -> Any:
        values = codes.as_f32(array).reshape(-1)
        return 1 / values if self.divides else values

    def upright(self, array: Any) -> Any:
        if self.axes == "rcb" and array.ndim > 2:
            return array.reshape(*array.shape[:-2], -1)
        return array.swapaxes(-1, -2) if self.is_transposed and array.ndim > 1 else array


@attrs.frozen(kw_only=True)
class Scheme:
    """A scale of 16 bits in `format` is only the usual one, and gives way to what is stored."""

    format: mg.Format
    data: Field
    scales: Field
    zeros: Field | None = None
    global_scale: Field | None = None
    # The group of each column. A weight may lack it.
    groups: Field | None = None
    # Whether the config says that groups are scattered. It is `groups` that decides.
    is_scattered: bool = False
    input_scale: Field | None = None
    input_format: mg.Format | None = None
    # Whether the codes' top bits must be flipped, between two's complement and offset binary.
    flips: bool = False
    # What is added to each whole word of zero points.
    zero_shift: int = 0

    @property
    def fields(self) -> dict[str, Field]:
        """Those that make up the weight."""
        return {role: field for role in _ROLES if (field := getattr(self, role))}

    def shape(self, data: Header) -> tuple[int, ...]:
        """Of the weight whose codes these are."""
        shape, field = list(data.shape), self.data
        if field.axes == "rcb":
            shape[-2:] = [math.prod(shape[-2:])]
        if len(shape) < 2:
            raise mg.MirgenError(f"its codes have shape {data.shape}, which is no matrix")
        rows, columns = shape[:-3:-1] if field.is_transposed else shape[-2:]
        across = (32 if data.dtype.endswith("32") else 8) // self.format.element.bits
        return (*shape[:-2], rows * field.rows, columns * (1 if field.places else across))

    def marks(self, module: str, headers: Headers) -> bool:
        """Whether the module has this scheme's scales. Plain modules may have a `scale` too."""
        scales = self.scales.find(module, headers)
        return scales is not None and (not scales.endswith(".scale") or self.fits(module, headers))

    def fits(self, module: str, headers: Headers) -> bool:
        """Whether the module's tensors have the names, types and sizes of this scheme."""
        names = {role: field.find(module, headers) for role, field in self.fields.items()}
        if not all(name or role == "groups" for role, name in names.items()):
            return False
        data, scales = (headers[str(names[role])] for role in ("data", "scales"))
        if data.dtype not in self.data.dtypes or len(data.shape) < 2:
            return False
        *matrices, rows, columns = self.shape(data)
        count = math.prod(self.scales.entries(rows, columns))
        return math.prod(scales.shape) in (count, count * math.prod(matrices))

    def format_for(self, columns: int, scale_type: str | None = None) -> mg.Format:
        """That of a weight with such rows, whose scales are stored in that type."""
        own = self.format
        scale = _FLOAT_TYPES.get(scale_type or "", own.scale) if own.scale.bits == 16 else own.scale
        is_cut = isinstance(own.block, int) and columns % own.block and own.scale.bits > 8
        if scale is own.scale and not is_cut:
            return own
        block = (1, own.block) if is_cut and isinstance(own.block, int) else own.block
        return format_of(own.element, block, scale, own.zero)

    def served_input_format(self, *row_lengths: int) -> mg.Format | None:
        """What a model's layers quantize x to. They do so only where it makes them faster.

        A scale for a whole matrix becomes one for each row, so that no token depends on another.
        """
        format = self.input_format
        if format and format.block == "matrix":
            format = format_of(format.element, None, format.scale, format.zero)
        if not format or self.format.per_byte > 1 or byte_obstacle(format, self.format):
            return None
        return format if all(map(format.fits, row_lengths)) else None

    def assemble(self, stored: Mapping[str, Any]) -> Ordered:
        """From the tensors of a matrix or a bank, by role. They stay in their library."""
        fields = self.fields
        arrays = {role: fields[role].upright(array) for role, array in stored.items()}
        data, scales = self._codes(arrays["data"]), arrays["scales"]
        *matrices, rows, row_bytes = data.shape
        columns = row_bytes * self.format.per_byte
        format = self.format_for(columns, _FLOAT_NAMES.get(str(scales.dtype).split(".")[-1]))
        if format.scale is mg.f32:
            scales = codes.as_f32(scales)
        shape = (*matrices, *self.scales.entries(rows, columns))
        zeros = self.zeros and _fitted(self._zeros(arrays["zeros"], rows), shape)
        factor = self.global_scale and self.global_scale.as_factor(arrays["global_scale"])
        weight = mg.QuantizedTensor(format, data, _fitted(scales, shape), factor, zeros=zeros)
        if "groups" in arrays:
            return Ordered(*codes.with_groups_together(weight, arrays["groups"]))
        return Ordered(weight)

    def _codes(self, data: Any) -> Any:
        if data.ndim < 2:
            raise mg.MirgenError(f"its codes have shape {tuple(data.shape)}, which is no matrix")
        if self.data.places:
            return codes.in_pairs(codes.rows_in_words(data, self.data.places))
        data = codes.as_bytes(data)
        return data ^ (0x88 if self.format.per_byte == 2 else 0x80) if self.flips else data

    def _zeros(self, zeros: Any, rows: int) -> Any:
        assert self.zeros is not None
        if self.zeros.places and zeros.ndim > 1:
            return codes.rows_in_words(zeros + self.zero_shift, self.zeros.places)[..., :rows, :]
        return codes.as_bytes(zeros) ^ 0x80 if self.flips else zeros


def _fitted(array: Any, shape: tuple[int, ...]) -> Any:
    """Contiguous and in that shape, if only axes of one entry differ. One entry may serve all."""
    if math.prod(array.shape) == 1 == math.prod(shape[-2:]):
        return codes.namespace_of(array).tile(array.reshape(-1), shape)
    is_same = [one for one in array.shape if one != 1] == [one for one in shape if one != 1]
    return codes.contiguous(array).reshape(shape) if is_same else array


def format_of(element: Element, block: Block, scale: mg.DType, zero: Any = None) -> mg.Format:
    """A stock format if there is such a one, and else one whose name tells its fields."""
    size = "x".join(map(str, block)) if isinstance(block, tuple) else block or "row"
    name = "_".join(map(str, [element, size, scale, *[zero] * bool(zero)]))
    own = mg.Format(name, element, block, scale, zero=zero)
    return next((one for one in FORMATS if one._is_like(own)), own)


def scales_of(format: mg.Format, *suffixes: str, axes: str | None = None) -> Field:
    """An entry for each of the format's blocks."""
    usual = {mg.e4m3: ("F8_E4M3", "U8"), mg.e8m0: ("U8", "F8_E8M0")}.get(format.scale)
    own = _FLOAT_NAMES.get(format.scale.numpy.name, "F32")
    if axes is None:
        axes = "" if format.block == "matrix" else "rc" if format.block else "r1"
    rows = format.block_rows if "r" in axes else 1
    dtypes = usual or (*dict.fromkeys([own, *FLOATS]),)
    return Field(suffixes, dtypes, axes, rows, format.block_columns or 1)


def bytes_of(format: mg.Format, *suffixes: str) -> Field:
    """Codes in the order that mirgen has them."""
    own = {mg.e4m3: ("F8_E4M3", "U8", "U32"), mg.i8: ("I8",)}.get(format.parts["data"].dtype)
    return Field(suffixes, own or ("U8", "U32", "I8"), columns=format.per_byte)


def factor(*suffixes: str, divides: bool = False) -> Field:
    """One number for a matrix."""
    return Field(suffixes, FLOATS, "", divides=divides)
