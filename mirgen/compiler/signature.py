"""Reads a Plan's signature off a Program. It takes no kernel, so the reference uses it too."""

import attrs

from mirgen.ir.dims import Extent, bounded
from mirgen.ir.graph import Buffer, Program, RowLaunch, reachable
from mirgen.ir.layouts import FACTOR
from mirgen.ir.ops import Op
from mirgen.plan.signature import Array, Number, QuantizedResult, Result, Signature


def signature_of(program: Program) -> Signature:
    declaration, settings = program.declaration, program.settings
    rows = [launch for launch in program.launches if isinstance(launch, RowLaunch)]
    nodes = reachable(root for launch in rows for root in launch.roots)
    read = {node.buffer for node in nodes if node.op is Op.LOAD}
    arrays = [
        attrs.evolve(array_of(one), is_sole=one.layout is FACTOR and not one.shape and one in read)
        for one in program.buffers
        if one.role != "temporary"
    ]
    numbers = [
        Number(
            name,
            own.type,
            *(one.term if isinstance(one, Extent) else one for one in (own.min, own.max)),
        )
        for name, own in declaration.scalars(settings).items()
    ]
    return Signature(
        declaration.shape_rules(settings),
        {name: settings[name] for name in declaration.dims if name in settings},
        tuple(arrays),
        tuple(numbers),
        tuple((key, _result(program, key)) for key in program.results),
        tuple(program.requirements.items()),
    )


def array_of(buffer: Buffer) -> Array:
    return Array(
        buffer.name,
        buffer.dtype,
        bounded(buffer.shape),
        buffer.role,
        buffer.layout,
        buffer.bank,
        buffer.partial,
        divides=buffer.is_global_scale,
        refusal=buffer.refusal,
    )


def _result(program: Program, key: str) -> Result:
    result = program.results[key]
    if isinstance(result, Buffer):
        return result.name
    names = {part: buffer.name for part, buffer in result.parts.items()}
    return QuantizedResult(result.format, result.layout, result.bank, names)
