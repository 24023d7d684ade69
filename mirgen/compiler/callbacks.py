"""Device functions, written from the graph, that the template of a fold or a scan calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mirgen.compiler.cuda.code_size import require_compilable
from mirgen.compiler.cuda.fields import Fields
from mirgen.compiler.cuda.library import helper_names
from mirgen.compiler.cuda.rendering import entry_of, render_cuda
from mirgen.compiler.cuda.text import Namer
from mirgen.compiler.lowering.addressing import Addresses
from mirgen.compiler.lowering.emit import Emitter
from mirgen.compiler.lowering.fragments import Lowering
from mirgen.compiler.lowering.locals import Formula, Local, Locals, Routine
from mirgen.compiler.lowering.positions import Position
from mirgen.compiler.rows.cooperation import Cooperation
from mirgen.compiler.rows.kernel import RESERVED, label_of, refusing_too_much_code
from mirgen.compiler.rows.schedule import RowSchedule
from mirgen.compiler.rows.threads import Threads
from mirgen.ir.dims import Extent, Term, spell
from mirgen.ir.graph import Buffer, Node, Program, RowLaunch, reachable
from mirgen.ir.ops import Op
from mirgen.ir.types import DType
from mirgen.plan.kernels import Kernel

# A callback has no barrier, so only the lanes that its caller names can share a reduction.
_ALONE = RowSchedule(1, 1, 8, 1, resident=True, loads_early=False, reason="")


class UnfitError(Exception):
    """The graph asks for something that this template does not have. The message says what."""


class Callbacks:
    """Those of one kernel, and the parameters that they read."""

    def __init__(self, program: Program, launch: RowLaunch, written: Iterable[Buffer]) -> None:
        self.program, self.launch, self.written = program, launch, frozenset(written)
        spanning = program.declaration.spanning_dims(program.settings)
        self.fields = Fields("args.", spanning, RESERVED | helper_names())
        self.alignments: dict[str, int] = {}
        self.names = dict(program.names)

    def kernel(
        self, template: str, grid: Term, threads: int, reason: str, /, **context: Any
    ) -> Kernel:
        declaration = self.launch.declaration
        declared = self.fields.declared(buffer.name for buffer in self.program.buffers)
        source = render_cuda(
            template,
            declaration,
            label=label_of(self.program, self.launch),
            grid=spell(grid),
            threads=threads,
            reason=reason,
            fields=[text for _, text in declared],
            **context,
        )
        entry = entry_of(declaration)
        return Kernel(
            source,
            entry,
            grid,
            (threads, 1),
            0,
            tuple(field for field, _ in declared),
            bundled=True,
            general_entry=f"{entry}_unaligned",
            alignments=self.alignments,
            reason=reason,
        )


class Callback:
    """It takes `row`, which counts over all of `axes`."""

    def __init__(self, kernel: Callbacks, axes: Sequence[Extent]) -> None:
        self._kernel = kernel
        self.locals = Locals()
        self._addresses = Addresses(self.locals, kernel.fields, kernel.written)
        self._addresses.alignments = kernel.alignments
        self.lowering = Lowering(self.locals, kernel.fields, self._addresses, kernel.names)
        self.lowering.rules[Op.GIVEN] = self._given
        self.lowering.is_in_loop = True
        self.parameters: dict[str, Local] = {}
        rest, rows = self.parameter("row", "i64"), []
        for axis in reversed(axes[1:]):
            size = kernel.fields.size(axis.term, enclosed=True)
            rows.append(self.locals.scalar(f"{axis}_index", "i64", f"{rest} % {size}"))
            rest = self.locals.scalar(f"{axes[0]}_index", "i64", f"{rest} / {size}")
        self.rows = (rest, *reversed(rows)) if axes else ()
        # Gives the code of a value that the template supplies, or raises an UnfitError.
        self.supply: Callable[[Node, Position, Local], str] = lambda node, *_: node.parameter

    def parameter(self, name: str, type: str = "int", size: int = 0) -> Local:
        local = self.parameters[name] = self.locals.new(name, type)
        local.size = size
        return local

    def _given(self, node: Node, position: Position, local: Local) -> None:
        local.definition = Formula(self.supply(node, position, local))

    def lower(self, roots: Iterable[Node]) -> None:
        """Defines the fragments that have been asked of `roots`."""
        nodes = reachable(roots)
        Cooperation(self.lowering, Threads(self.locals, _ALONE), nodes)
        with refusing_too_much_code(self._kernel.launch.declaration):
            for node in reversed(nodes):
                self.lowering.define(node, self.lowering.take(node))
        self.lowering.finish()

    def lines(self, *statements: str) -> list[str]:
        result = self.locals.routine(Routine(body=statements))
        namer, declaration = (
            Namer({*RESERVED, *helper_names(), *self.parameters, "products", "weight"}),
            self._kernel.launch.declaration,
        )
        with refusing_too_much_code(declaration):
            lines = Emitter(self.locals, [result], namer).lines([result])
        require_compilable(lines, declaration)
        return lines

    def lowered(
        self, node: Node, position: Position, width: int, dtype: DType | None = None
    ) -> Local:
        """A Vector of `dtype`, or with none the fragment as it is."""
        value = self.lowering.fragment(node, position, width)
        result = value if dtype is None else self.lowering.packed(value, dtype)
        self.lower([node])
        return result

    def returning(
        self, node: Node, position: Position, width: int, dtype: DType | None = None
    ) -> list[str]:
        return self.lines(f"return {self.lowered(node, position, width, dtype)};")
