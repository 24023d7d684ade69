"""Between a tensor's elements and its format's blocks. Each row has an entry for each block."""

from __future__ import annotations

from collections.abc import Sequence

from mirgen.ir.dims import Shape, Size
from mirgen.ir.formats import ALL_ROWS, MAX_BLOCK_ROWS, Format
from mirgen.language import builder, indexing, reductions
from mirgen.language import functions as fn
from mirgen.language.values import Value, named


def against(leading: Value, shape: Shape) -> Value:
    """Lines a value up with the first axes of `shape`."""
    return leading.reshape(*leading.shape, *[1] * (len(shape) - len(leading.shape)))


def per_element(per_block: Value, format: Format, shape: Shape) -> Value:
    """Repeats each block's value over the block."""
    length = int(shape[-1])
    block = min(format.block_columns or length, length)
    repeated = builder.broadcast(per_block[..., None]._node, (*per_block.shape, block))
    whole = Value(builder.reshape(repeated, (*shape[:-1], per_block.shape[-1] * block)))
    return whole[..., :length]


def per_row(per_block: Value, format: Format, rows: Size) -> Value:
    """From one row for each block of rows."""
    return per_block[..., fn.arange(rows) // format.block_rows, :]


def block_maxima(values: Sequence[Value], format: Format, name: str = "largest") -> list[Value]:
    """The largest in each block. Blocks of several rows take launches of their own."""
    maxima = [_along_rows(value, format, name) for value in values]
    if format.block_rows == 1:
        return maxima
    rows = maxima[0].shape[-2]
    steps = [format.block_rows]
    if format.block_rows == ALL_ROWS:
        steps = [MAX_BLOCK_ROWS] * (1 if isinstance(rows, int) and rows <= MAX_BLOCK_ROWS else 2)
        most = MAX_BLOCK_ROWS**2
        builder.current().require(most - rows, f"{format} is found over at most {most} rows")
    for step in steps:
        maxima = [_down_columns(_kept(one, name), step) for one in maxima]
    return [named(per_row(_kept(one, name), format, rows), name) for one in maxima]


def _along_rows(value: Value, format: Format, name: str) -> Value:
    length = int(value.shape[-1])
    block = min(format.block_columns or length, length)
    edge = length - length % block
    whole = indexing.regroup(value[..., :edge]._node, (*value.shape[:-1], edge // block, block))
    maxima = named(reductions.max(Value(whole)), name)[..., 0]
    return maxima if edge == length else fn.concat([maxima, reductions.max(value[..., edge:])])


def _down_columns(value: Value, step: int) -> Value:
    """The largest of each `step` rows."""
    rows = value.shape[-2]
    step = min(step, rows) if isinstance(rows, int) else step
    first = fn.arange((rows + (step - 1)) // step)[:, None] * step
    ids = fn.minimum(first + fn.arange(step), rows - 1)
    return reductions.max(value[..., ids, :], axis=-2)[..., 0, :]


def _kept(value: Value, name: str) -> Value:
    return Value(builder.keep_early(value._node, name, is_read_whole=True))
