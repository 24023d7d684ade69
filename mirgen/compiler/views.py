"""Finds the copies that only give an array another shape."""

from mirgen.ir.graph import Buffer, Program, RowLaunch, Store
from mirgen.ir.layouts import LINEAR
from mirgen.ir.ops import Op


def viewed_by(store: Store, program: Program) -> Buffer | None:
    """The array whose memory could serve as what `store` fills."""
    if store.value.op is not Op.RESHAPE or store.value.inputs[0].op is not Op.LOAD:
        return None
    source, target = store.value.inputs[0].buffer, store.buffer
    if target.role != "temporary" or source.role == "mutable" or store.at or store.mask:
        return None
    changed = [
        buffer
        for launch in program.launches
        if not isinstance(launch, RowLaunch)
        for name, buffer in launch.inputs.items()
        if launch.declaration.tensors[name.partition(".")[0]].mutable
    ]
    is_plain = source.layout is target.layout is LINEAR and source.dtype is target.dtype
    return source if is_plain and not {source, target} & {*changed} else None
