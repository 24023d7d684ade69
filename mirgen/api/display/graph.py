"""A traced program as text: a line for each value, and for each store."""

from collections.abc import Iterator

from mirgen.ir.dims import show_shape, spell
from mirgen.ir.graph import Buffer, Node, Product, Program, RowLaunch, TemplateLaunch, reachable
from mirgen.ir.ops import LOOKUPS, REDUCTIONS, Op


def graph_lines(program: Program) -> Iterator[str]:
    for launch in program.launches:
        yield f"{launch.declaration.name}:"
        lines = _stores(program, launch) if isinstance(launch, RowLaunch) else _template(launch)
        yield from (f"  {line}" for line in lines)


def _stores(program: Program, launch: RowLaunch) -> Iterator[str]:
    # A spec may bind one name many times, so every value has a number too.
    names: dict[Node, str] = {}
    for node in reachable(launch.roots):
        names[node] = f"{program.names.get(node, '')}%{len(names)}"
        arguments = ", ".join([*(names[one] for one in node.inputs), *_detail(node)])
        yield f"{names[node]} = {node.op}({arguments}): {node.dtype}{show_shape(node.shape)}"
    for store in launch.stores:
        at = f" at {names[store.at]}" if store.at else ""
        mask = f" where {names[store.mask]}" if store.mask else ""
        yield f"store {names[store.value]} in {_buffer(store.buffer)}{at}{mask}"


def _detail(node: Node) -> list[str]:
    detail = node.detail
    if isinstance(detail, Buffer):
        return [detail.name]
    if isinstance(detail, Product):
        return [str(one) for one in (detail.format, detail.grouping and "grouped") if one]
    if node.op is Op.SIZE:
        return [spell(node.term)]
    if node.op is Op.VIEW:
        return [f"starts and steps {node.walks}"]
    if node.op in LOOKUPS | REDUCTIONS | {Op.CONCAT}:
        return [f"axis {node.axis}"]
    return [] if detail is None else [str(detail)]


def _template(launch: TemplateLaunch) -> Iterator[str]:
    assert launch.declaration.template is not None
    yield f"written by hand in {launch.declaration.template.file}"
    for buffer in launch.inputs.values():
        yield f"{'update' if buffer.role == 'mutable' else 'load'} {_buffer(buffer)}"
    yield from (f"store in {_buffer(buffer)}" for buffer in launch.outputs.values())


def _buffer(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.dtype}{show_shape(buffer.shape)}"
