"""What to call a value in generated code, where the spec has no variable for it."""

from __future__ import annotations

from collections.abc import Mapping

from mirgen.ir.graph import Node
from mirgen.ir.ops import COMPARISONS, MOVES, UNIFORM, Op

_NOUNS = dict.fromkeys(COMPARISONS, "test") | {
    Op.ADD: "total",
    Op.SUBTRACT: "difference",
    Op.MULTIPLY: "product",
    Op.DIVIDE: "quotient",
    Op.FLOOR_DIVIDE: "quotient",
    Op.NEGATE: "negated",
    Op.WHERE: "choice",
    Op.CAST: "converted",
    Op.GATHER: "entry",
    Op.TAKE: "entry",
    Op.BITCAST: "bits",
    Op.CONCAT: "joined",
    Op.DECODE: "decoded",
    Op.ENCODE: "codes",
}
# From further back, a name would say little about the value.
_FURTHEST_SUBJECT = 4


class Hints:
    def __init__(self, names: Mapping[Node, str]) -> None:
        self.names = names
        self._suggested: dict[Node, str] = {}

    def suggest(self, node: Node, hint: str) -> None:
        """For `node`, and for what it only moves or converts, since that may be the variable."""
        while node not in self._suggested:
            self._suggested[node] = f"{hint}_rounded" if node.op is Op.CAST else hint
            if node.op not in MOVES | {Op.CAST} or (node := node.inputs[0]) in self.names:
                break

    def of(self, node: Node) -> str:
        if name := self.names.get(node):
            self.suggest(node, f"{name}_exact" if node.op is Op.CAST else name)
        if known := self._known(node) or self._suggested.get(node):
            return known
        noun = _NOUNS.get(node.op, node.op.value)
        if node.op is Op.DIVIDE and _is_one(node.inputs[0]):
            noun = "inverse"
        for _ in range(_FURTHEST_SUBJECT):
            varying = (one for one in node.inputs if _source(one).op not in UNIFORM)
            if (operand := next(varying, None)) is None:
                break
            if subject := self._known(node := operand):
                return f"{subject}_{noun}"
        return noun

    def _known(self, node: Node) -> str | None:
        return self.names.get(node) or (node.buffer.name if node.op is Op.LOAD else None)


def _source(node: Node) -> Node:
    while node.op in MOVES:
        node = node.inputs[0]
    return node


def _is_one(node: Node) -> bool:
    return (source := _source(node)).op is Op.CONSTANT and source.value == 1
