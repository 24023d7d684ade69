"""Writes the kernels of a launch with matrix products: one for each schedule."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeAlias

import attrs

from mirgen.compiler.cuda.code_size import require_compilable
from mirgen.compiler.cuda.fields import Fields, pointer_type
from mirgen.compiler.cuda.library import helper_names
from mirgen.compiler.cuda.rendering import entry_of, render_cuda
from mirgen.compiler.fusion import Job, jobs_of, light_axes, products_in, reduced_spans, same_rows
from mirgen.compiler.products.callbacks import Epilogue, HeldEpilogue
from mirgen.compiler.products.choosing import choose_products
from mirgen.compiler.products.decoders import (
    block_sizes,
    byte_type,
    cores_note,
    describe,
    gain,
    stages_scales,
    unit_type,
)
from mirgen.compiler.products.family import Rule
from mirgen.compiler.products.fingerprint import fingerprint
from mirgen.compiler.products.problem import Pass, Problem
from mirgen.compiler.products.shared_callbacks import Lowered, SharedCallbacks
from mirgen.compiler.products.tiling import Tiling
from mirgen.compiler.rows.kernel import RESERVED
from mirgen.ir.dims import Term, ceil_divide, join, spell, term_of
from mirgen.ir.graph import Node, Program, RowLaunch, reachable
from mirgen.ir.layouts import PACKED
from mirgen.ir.ops import Op
from mirgen.ir.packing import PANEL
from mirgen.plan.kernels import Field, Kernel

# What a block knows of its first tile while the kernel before is still running.
_FirstTile: TypeAlias = Literal["settled", "guessed", "late"]


def problem_of(launch: RowLaunch) -> Problem:
    jobs = jobs_of(launch)
    first = jobs[0].products[0]
    grouping = first.product.grouping
    is_one_type = len({one.buffer.dtype for one in launch.stores}) == 1
    return Problem(
        rows=term_of(first.shape[0]),
        columns=term_of(first.shape[1]),
        groups=term_of(grouping.rows.shape[0]) if grouping else None,
        jobs=len(jobs),
        products=len(jobs[0].products),
        passes=tuple(describe(products) for job in jobs for products in _passes(job)),
        spans=reduced_spans(launch),
        light_axes=frozenset.intersection(*map(light_axes, jobs)) if is_one_type else frozenset(),
    )


def write_product_kernels(
    program: Program, launch: RowLaunch, previous: RowLaunch | None, rules: Sequence[Rule] = ()
) -> list[Kernel]:
    """`previous` is the launch just before, if it is a known one."""
    first_tile = _first_tile(launch, previous)
    # Tuned rules are written once, and an operator's own kernels name its variant.
    if rules or launch.declaration is program.declaration:
        return _write(program, launch, first_tile, rules)
    return list(_write_step(_Step(fingerprint(program, launch), program, launch), first_tile))


@attrs.frozen
class _Step:
    fingerprint: Hashable
    program: Program = attrs.field(eq=False)
    launch: RowLaunch = attrs.field(eq=False)


# The variants of a pipeline often differ in only one of its steps.
@lru_cache(maxsize=16)
def _write_step(step: _Step, first_tile: _FirstTile) -> tuple[Kernel, ...]:
    return tuple(_write(step.program, step.launch, first_tile, ()))


def _write(
    program: Program, launch: RowLaunch, first_tile: _FirstTile, rules: Sequence[Rule]
) -> list[Kernel]:
    jobs, problem = jobs_of(launch), problem_of(launch)
    written: dict[Tiling, Kernel] = {}
    lowered: Lowered = {}
    kernels = []
    for rule in rules or choose_products(problem, launch):
        if rule.tiling not in written:
            writer = _Writer(program, launch, jobs, problem, rule.tiling, lowered)
            written[rule.tiling] = writer.kernel(first_tile)
        kernels.append(
            attrs.evolve(
                written[rule.tiling],
                limit=rule.limit,
                reason=rule.reason + cores_note(jobs[0].products[0]),
                needs=rule.tiling.capability,
                replaced_on=rule.replaced_on,
                cards=rule.cards,
            )
        )
    return kernels


def _first_tile(launch: RowLaunch, previous: RowLaunch | None) -> _FirstTile:
    """Every kernel waits for the one before it before it lets the next start.

    So the groups are settled if that kernel does not write them, and cannot have been left out for
    having no work when this has some.
    """
    if (grouping := products_in(launch.roots)[0].product.grouping) is None:
        return "settled"
    own = problem_of(launch)
    read = reachable([grouping.offsets, grouping.rows, grouping.indices])
    written = {store.buffer for store in previous.stores} if previous else set()
    if any(node.op is Op.LOAD and node.buffer in written for node in read):
        return "late"
    if previous and products_in(previous.roots):
        before = problem_of(previous)
        has_columns = isinstance(before.columns, int) and before.columns > 0
        if has_columns and (before.rows, before.groups) == (own.rows, own.groups):
            return "settled"
    # Rows in group order took a kernel to arrange, which came after the one that made the groups.
    # With weights as stored, a guess costs as much as it saves.
    return "guessed" if all(one.packed and not one.gathers for one in own.passes) else "late"


def _passes(job: Job) -> Iterator[Sequence[Node]]:
    """Products that share x and a weight format go through K together."""
    first, last = job.products[0], job.products[-1]
    readings = {
        (describe([one]), unit_type(one, 0, False), block_sizes(one)) for one in (first, last)
    }
    if same_rows(first, last) and len(readings) == 1:
        yield job.products
    else:
        yield from ([product] for product in job.products)


class _Writer:
    def __init__(
        self,
        program: Program,
        launch: RowLaunch,
        jobs: Sequence[Job],
        problem: Problem,
        tiling: Tiling,
        lowered: Lowered,
    ) -> None:
        self._program, self._launch, self._jobs = program, launch, jobs
        self._problem, self._tiling = problem, tiling
        spanning = program.declaration.spanning_dims(program.settings)
        self._fields = Fields("args.", spanning, RESERVED | helper_names() | {"lockers"})
        written = frozenset(store.buffer for store in launch.stores)
        self._callbacks = SharedCallbacks(self._fields, written, program.names, lowered)

    def kernel(self, first_tile: _FirstTile) -> Kernel:
        program, declaration = self._program, self._launch.declaration
        problem, tiling, fields = self._problem, self._tiling, self._fields
        first = self._jobs[0].products[0]
        grouping = first.product.grouping
        context = {
            "jobs": [self._job(number, job) for number, job in enumerate(self._jobs)],
            "group_at": self._callbacks.group_at(grouping) if grouping else None,
            "groups": None if problem.groups is None else fields.size(problem.groups, True),
            "rows": fields.size(problem.rows, enclosed=True),
            "tile_rows": self._tile_rows(),
            "first_tile": first_tile,
            "columns": fields.size(problem.columns),
        }
        if tiling.parts > 1:
            fields.add(Field("lockers", 0), "Lockers", "lockers", exact=True)
        declared = fields.declared(buffer.name for buffer in program.buffers)
        # Tensor maps lead, for their alignment.
        declared.sort(key=lambda item: item[0].kind != "map")
        grid, widths = self._blocks(), tiling.widths(problem)
        source = render_cuda(
            tiling.template,
            declaration,
            needs=tiling.capability,
            label=program.label if declaration is program.declaration else declaration.name,
            schedule=tiling,
            grid=spell(grid),
            shared_bytes=tiling.shared_bytes(problem),
            stage_bytes=tiling.stage_bytes(problem),
            activation=first.activation,
            promotes=problem.promotes,
            crew=tiling.crew(problem),
            products=problem.products,
            passes=len(problem.passes),
            width=tiling.width(problem),
            transposed=tiling.is_transposed(problem),
            # The tiles of a large group share its rows evenly, in whole widths.
            group_step=widths[1] - widths[0] if len(widths) > 1 and tiling.tokens > 96 else 0,
            batch=tiling.batch(problem),
            items=tiling.items(problem),
            copy_threads=tiling.copy_threads(problem),
            fields=[text for _, text in declared],
            maps=[f"args.{text.split()[-1]}" for field, text in declared if field.kind == "map"],
            **context,
            **tiling.own_context(problem),
        )
        return Kernel(
            source,
            entry_of(declaration),
            grid,
            (tiling.threads, 1),
            tiling.shared_bytes(problem),
            tuple(field for field, _ in declared),
            bundled=True,
            alignments=self._callbacks.alignments if tiling.aligned else {},
            # The epilogue does not write the rows that pad a layout's tiles.
            cleared=tuple(
                one.buffer.name
                for one in self._launch.stores
                if one.buffer.layout.is_tiled and one.buffer.role != "mutable"
            ),
            schedule=tiling.name,
            blocks_per_sm=tiling.blocks_per_sm if tiling.is_persistent else 0,
            grid_step=tiling.pair,
        )

    def _tile_rows(self) -> str:
        """The host works it out, since a division would hold up the one thread that copies."""
        rows = self._tiling.tile_rows(self._problem)
        if isinstance(rows, int):
            return str(rows)
        return self._fields.add(Field("size", rows), "i64", "tile_rows")

    def _blocks(self) -> Term:
        """For the most tiles that there can be: each group may end in a tile that is not full."""
        problem, tiling = self._problem, self._tiling
        down = ceil_divide(problem.rows, tiling.fewest_rows(problem))
        if problem.groups is not None:
            ragged = join("+", problem.rows, join("*", problem.groups, tiling.tokens - 1))
            down = join("min", problem.rows, join("//", ragged, tiling.tokens))
        blocks_a_tile = tiling.cluster * tiling.pair * tiling.parts
        return join("*", down, join("*", tiling.across(problem), blocks_a_tile))

    def _job(self, number: int, job: Job) -> dict[str, Any]:
        suffix = str(number) if len(self._jobs) > 1 else ""
        passes = list(_passes(job))
        gains = {one: gain(one) for one in job.products}
        width, items = self._tiling.width(self._problem), self._tiling.items(self._problem)
        epilogue: Epilogue | HeldEpilogue
        if self._tiling.holds:
            epilogue = self._callbacks.held_epilogue(job.stores[0], gains)
        else:
            epilogue = self._callbacks.epilogue(job.stores, gains, width, items)
            require_compilable([*epilogue.for_tile, *epilogue.for_batch], self._launch.declaration)
        return {
            "number": number,
            "name": f"epilogue{suffix}",
            "epilogue": epilogue,
            "passes": [
                self._pass(f"Pass{number + place}", job.products.index(products[0]), products)
                for place, products in enumerate(passes)
            ],
        }

    def _pass(self, name: str, first_product: int, products: Sequence[Node]) -> dict[str, Any]:
        first = products[0]
        own, operands = describe(products), first.product.named(first.inputs)
        x, x_scales = operands["x"], operands.get("x_scales")
        block_rows, block_columns, x_block = block_sizes(first)
        by_map = self._tiling.uses_maps and not own.gathers
        tile_rows = self._tiling.tile_rows(self._problem)
        weights = [self._weights(product, own) for product in products]
        names = " and ".join(
            product.inputs[1].buffer.name.removesuffix(".data") for product in products
        )
        return {
            "name": name,
            "comment": f"Rows of {(x.inputs[0] if own.gathers else x).buffer.name} times {names}",
            "unit": unit_type(first, self._tiling.pitch(own), self._tiling.uses_wgmma),
            "operand": (byte_type(first) if own.x_bits == 8 else first.activation, own.decodes),
            "stored_scales": own.has_stored_scales,
            "streams": first.product.format is not None and not stages_scales(first),
            "block_rows": block_rows,
            "block_columns": block_columns,
            # A thread's two rows are 8 apart.
            "rows_agree": own.rows_per_scale % 16 == 0,
            "x_scales": x_scales and self._x_scales(x_scales, x_block),
            "length": own.length,
            "first_product": first_product,
            "gathers": own.gathers,
            "x_map": self._map(x, tile_rows, 2 * PANEL) if by_map else None,
            "x_row": None if by_map else self._callbacks.x_row(x),
            "products": len(products),
            "parts": {
                part: (type, [one[part][1] for one in weights])
                for part, (type, _) in weights[0].items()
            },
        }

    def _x_scales(self, scales: Node, block: int) -> dict[str, Any]:
        buffer = (scales.inputs[0] if scales.op is Op.GATHER else scales).buffer
        step = f"{self._fields.layout(buffer)}.column_stride" if buffer.layout.is_described else 1
        return {"row": self._callbacks.x_row(scales), "block": block, "step": step}

    def _weights(self, product: Node, own: Pass) -> dict[str, tuple[str, str]]:
        """The C++ type and code of each array of a weight."""
        data = product.inputs[1]
        if self._tiling.uses_maps and not own.packed:
            parts = {"codes": ("const TensorMap&", self._map(data, PANEL, self._tiling.pitch(own)))}
        else:
            parts = {"codes": self._matrices(data)}
        for part, load in product.product.named(product.inputs).items():
            if part not in ("scales", "zeros"):
                continue
            if load.buffer.layout is PACKED:
                parts[part] = self._matrices(load)
                continue
            address = self._fields.address(load.buffer, writes=False)
            parts[part] = (pointer_type(load.buffer, writes=False), address)
            parts[f"{part}_layout"] = ("const ScaleLayout&", self._fields.layout(load.buffer))
        return parts

    def _matrices(self, load: Node) -> tuple[str, str]:
        name = load.buffer.name
        self._callbacks.alignments[name] = 16
        return "const Matrices&", self._fields.add(
            Field("matrices", name), "Matrices", f"{name}_rows"
        )

    def _map(self, load: Node, rows: Term, row_bytes: int) -> str:
        name = load.buffer.name
        self._callbacks.alignments[name] = 16
        return self._fields.add(
            Field("map", name, box=(rows, row_bytes)), "TensorMap", f"{name}_map"
        )
