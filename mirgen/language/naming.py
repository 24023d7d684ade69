"""Names a trace's values after the spec's variables, for generated code to use."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Collection, Sequence

from mirgen.ir.graph import Buffer, Node, RowLaunch, reachable
from mirgen.ir.ops import ELEMENTWISE, MOVES, Op
from mirgen.language.builder import Builder
from mirgen.language.values import Value


def names_of(state: Builder, arguments: Collection[str]) -> dict[Node, str]:
    """`arguments` are those of the operator, which name its tensors already."""
    names = dict(state.names)
    passed: dict[Node, str] = {}
    for frame in state.frames:
        parameters = inspect.getargs(frame.f_code).args
        for name, value in frame.f_locals.items():
            if type(value) is Value and name not in arguments:
                (passed if name in parameters else names)[value._own_node] = name
    # What a function calls its parameter says less than what its caller, or a tensor, is called.
    names = {node: name for node, name in passed.items() if node.op is not Op.LOAD} | names
    # A view of a view replaces it, and would take its name out of the graph.
    for node, name in list(names.items()):
        if node.op in MOVES and node.inputs[0].op in ELEMENTWISE:
            names.setdefault(node.inputs[0], name)
    for launch in state.launches:
        if isinstance(launch, RowLaunch):
            names |= _told_apart(reachable(launch.roots), names, state.buffers)
    return names


def _told_apart(
    nodes: Sequence[Node], names: dict[Node, str], buffers: Sequence[Buffer]
) -> dict[Node, str]:
    """Where calls of one function give several values a name, each takes its own tensor's too."""
    bits = {buffer: 1 << place for place, buffer in enumerate(buffers)}
    reads: dict[Node, int] = {}
    namesakes: dict[str, list[Node]] = {}
    for node in nodes:
        own = bits.get(node.buffer, 0) if node.op is Op.LOAD else 0
        reads[node] = functools.reduce(operator.or_, (reads[one] for one in node.inputs), own)
        if node in names:
            namesakes.setdefault(names[node], []).append(node)
    renamed = {}
    for name, group in namesakes.items():
        common = functools.reduce(operator.and_, (reads[node] for node in group))
        for node in group:
            if own := reads[node] & ~common:
                first = buffers[(own & -own).bit_length() - 1]
                renamed[node] = f"{first.name}_{name}"
    return renamed
