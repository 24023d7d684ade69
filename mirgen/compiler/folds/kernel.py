"""Writes the kernel of a launch's first fold, and the launch that is left."""

from __future__ import annotations

import attrs

from mirgen.compiler.callbacks import Callbacks, UnfitError
from mirgen.compiler.cuda.text import Namer, wide_type
from mirgen.compiler.folds.grouping import Fold, second_passes
from mirgen.compiler.folds.lanes import lanes_layout
from mirgen.compiler.folds.layout import THREADS, Layout
from mirgen.compiler.folds.pieces import Cut, Partials
from mirgen.compiler.folds.tensor_cores import einsums_of, tensor_core_layout
from mirgen.compiler.rewriting import Scratch
from mirgen.ir.dims import Extent, join, product, run_time_axes, static_size
from mirgen.ir.graph import Node, Program, RowLaunch
from mirgen.ir.ops import REDUCING, Op
from mirgen.plan.kernels import Kernel


def needed_first(fold: Fold) -> list[Node]:
    """Reductions that are the same at every entry, and would be repeated for each."""
    fixed = [
        one
        for one in fold.nodes()
        if one.op in REDUCING and set(fold.rows).issuperset(run_time_axes(one.shape))
    ]
    return [one for one in fold.nodes(fixed) if one in fixed]


def write_fold(
    program: Program, launch: RowLaunch, fold: Fold, scratch: Scratch
) -> tuple[Kernel, RowLaunch]:
    notes = [*second_passes(launch, fold), *_strided(fold)]
    callbacks, layout = _layout(program, launch, fold, notes)
    cut = Cut.of(fold, layout.shortest_piece, layout.enough_blocks, layout.tiles * fold.spans)
    partials, fields, namer = Partials(fold, cut, scratch), callbacks.fields, Namer(["peak"])
    members = [
        {
            "name": namer.take(
                program.names.get(node, "largest" if node.op is Op.MAX else "total")
            ),
            "type": wide_type(node.dtype),
            "op": "Max" if node.op is Op.MAX else "Sum",
            "start": f"lowest<{wide_type(node.dtype)}>()" if node.op is Op.MAX else "0",
            "is_wide": static_size(node.shape) > layout.heads,
            "is_weighted": node in fold.weightings,
            "terms": layout.terms.get(node),
            "parts": fields.address(buffer, writes=True),
        }
        for node, buffer in partials.members.items()
    ]
    basis = "its own length and the row count" if cut.doublings else "its own length"
    reason = f"each row is cut by {basis} into at most {cut.most} pieces; {layout.reason}"
    if fold.scores:
        reason += "; one pass finds the maximum and the sums that it weights"
    kernel = callbacks.kernel(
        layout.template,
        join("*", product(fold.rows), fold.spans * layout.tiles * cut.most),
        THREADS,
        reason,
        rows=fields.size(product(fold.rows), enclosed=True),
        peaks=partials.peaks and fields.address(partials.peaks, writes=True),
        exponential="exp2_approx" if fold.weights and fold.weights.op is Op.EXP2 else "exp_approx",
        spans=fold.spans,
        size=fold.size,
        layout=layout,
        cut=cut,
        members=members,
        **layout.context,
    )
    kernel = attrs.evolve(kernel, blocks_per_sm=layout.blocks_per_sm, notes=tuple(notes))
    return kernel, partials.merged(launch, scratch.names)


def _layout(
    program: Program, launch: RowLaunch, fold: Fold, notes: list[str]
) -> tuple[Callbacks, Layout]:
    if einsums := einsums_of(fold):
        try:
            callbacks = Callbacks(program, launch, ())
            return callbacks, tensor_core_layout(callbacks, fold)
        except UnfitError as error:
            notes.append(f"the einsum at {einsums[0].location} has no tensor cores: {error}")
    callbacks = Callbacks(program, launch, ())
    return callbacks, lanes_layout(callbacks, fold)


def _strided(fold: Fold) -> list[str]:
    node = fold.members[0]
    if node.op is Op.EINSUM or not any(isinstance(one, Extent) for one in node.shape[node.axis :]):
        return []
    return [
        f"the {node.op} at {node.location} keeps a later run-time axis, so a block reads each "
        "column alone; make that axis static"
    ]
