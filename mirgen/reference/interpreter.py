"""Evaluates a Program's graph node by node."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from mirgen.errors import MirgenError
from mirgen.ir import locations
from mirgen.ir.dims import concrete, evaluate, term_of
from mirgen.ir.graph import Buffer, Node, Program, RowLaunch, TemplateLaunch, reachable
from mirgen.ir.ops import Op
from mirgen.ir.types import f32
from mirgen.reference import numerics, products, reductions
from mirgen.reference.numerics import Array

# Sees each computed node with its widened inputs and its result, and returns the result to use.
Observer: TypeAlias = Callable[[Node, list[Array], Array], Array]


@attrs.frozen
class Interpreter:
    """`arrays` holds each buffer in its declared shape, with scales as rows and columns."""

    arrays: Mapping[Buffer, Array]
    scalars: Mapping[str, Any]
    sizes: Mapping[str, int]
    observer: Observer | None = None

    def run(self, program: Program) -> None:
        with np.errstate(all="ignore"):
            for launch in program.launches:
                if isinstance(launch, RowLaunch):
                    self._run_rows(launch)
                else:
                    self._run_template(launch)

    def _run_rows(self, launch: RowLaunch) -> None:
        values = self._evaluate(launch.roots)
        # Copies, so that no store shows through a value that is still a view of its buffer.
        values = {node: np.array(value) for node, value in values.items()}
        for store in launch.stores:
            target, value = self.arrays[store.buffer], values[store.value]
            if value.dtype != target.dtype:
                value = numerics.convert(
                    numerics.widen(value, store.value.dtype), store.buffer.dtype
                )
            rows = ... if store.mask is None else values[store.mask]
            if store.at is None:
                target[rows] = value[rows]
                continue
            ids, leading = values[store.at].astype(np.int64)[rows], target.shape[: store.at_axes]
            live = (ids >= 0) & (ids < math.prod(leading))
            if live.any():
                target[np.unravel_index(ids[live], leading)] = value[rows][live]

    def _run_template(self, launch: TemplateLaunch) -> None:
        declaration = launch.declaration
        values = self._evaluate(list(launch.values.values()))
        arguments = {**launch.settings}
        arguments |= {
            name: evaluate(term_of(size), self.sizes) for name, size in launch.sizes.items()
        }
        for name, node in launch.values.items():
            value = values[node]
            if name not in declaration.tensors:
                value = value.item()
            elif not declaration.tensors[name].mutable:
                value = value.view()
                value.flags.writeable = False
            arguments[name] = value
        try:
            returned = declaration.run({name: arguments[name] for name in declaration.parameters})
            for key, buffer in launch.outputs.items():
                target, value = self.arrays[buffer], np.asarray(returned[key] if key else returned)
                if value.shape != target.shape:
                    raise MirgenError(
                        f"{declaration.name} returned shape {value.shape}, "
                        f"but declares {target.shape}"
                    )
                self._keep(launch, buffer, value)
            for name, buffer in launch.inputs.items():
                if name in declaration.tensors and declaration.tensors[name].mutable:
                    self._keep(launch, buffer, self.arrays[buffer])
        except Exception as error:  # noqa: BLE001 (a body may raise anything)
            raise locations.blame(error, declaration.location) from None

    def _keep(self, launch: TemplateLaunch, buffer: Buffer, value: Array) -> None:
        """Stores what a kernel's body made. An observer sees it as a KERNEL node."""
        template, target = launch.declaration.template, self.arrays[buffer]
        if self.observer and template and template.tolerance and buffer.dtype.kind == "float":
            location = launch.declaration.location
            node = Node(0, Op.KERNEL, (), buffer.shape, f32, template.tolerance, location)
            value = self.observer(node, [], value.astype(np.float32))
        exact = value.dtype == target.dtype
        target[...] = value if exact else numerics.convert(value, buffer.dtype)

    def _evaluate(self, roots: list[Node]) -> dict[Node, Array]:
        nodes = reachable(roots)
        last_use = {source: node for node in nodes for source in node.inputs}
        values: dict[Node, Array] = {}
        sizes = dict(self.sizes)
        for node in nodes:
            inputs = [values[one] for one in node.inputs]
            if node.op is Op.SPAN:
                # It counts from 0 to the furthest stop, and a reduction leaves out the rest.
                sizes[str(node.shape[-1])] = int(inputs[1].max(initial=0))
            values[node] = np.asarray(self._node(node, inputs, concrete(node.shape, sizes)))
            for source in node.inputs:
                if last_use[source] is node and source not in roots:
                    values.pop(source, None)
        return {node: values[node] for node in roots}

    def _node(self, node: Node, inputs: list[Array], shape: tuple[int, ...]) -> Any:
        """Moves leave elements in their stored type, so that they keep every bit."""
        match node.op:
            case Op.LOAD:
                return self.arrays[node.buffer]
            case Op.CONSTANT:
                return np.broadcast_to(np.array(node.value, node.dtype.numpy), shape)
            case Op.SCALAR:
                return np.broadcast_to(
                    np.array(self.scalars[node.parameter], node.dtype.numpy), shape
                )
            case Op.SIZE:
                return np.broadcast_to(np.int64(evaluate(node.term, self.sizes)), shape)
            case Op.IOTA | Op.SPAN:
                return np.broadcast_to(np.arange(shape[-1]), shape)
            case Op.TRANSPOSE:
                return inputs[0].transpose(node.order)
            case Op.BITCAST:
                return _stored(inputs[0], node.inputs[0]).view(node.dtype.numpy)
            case Op.TAKE:
                return _take(inputs[0], inputs[1:], node.axis, shape)
            case Op.RESHAPE:
                return inputs[0].reshape(shape)
            case Op.VIEW:
                window = tuple(slice(start, None, step or None) for start, step in node.walks)
                return np.broadcast_to(inputs[0][window][tuple(map(slice, shape))], shape)
            case Op.GATHER:
                return _gather(inputs[0], inputs[1].astype(np.int64), node.axis, shape)
            case Op.FIND_GROUP:
                return products.find_groups(inputs[0], inputs[1], shape[0])
            case Op.PRODUCT:
                return self._rounded(node, inputs, products.multiply(node, inputs))
            case Op.EINSUM:
                return self._rounded(node, inputs, reductions.contract(node, inputs))
            case Op.CONCAT if len({array.dtype for array in inputs}) == 1:
                return np.concatenate(inputs, node.axis)
        wide = [
            numerics.widen(one, source.dtype)
            for one, source in zip(inputs, node.inputs, strict=True)
        ]
        result = np.asarray(_compute(node, wide))
        if result.dtype == np.float32:
            result = numerics.convert(result, f32)
        return result if self.observer is None else self.observer(node, wide, result)

    def _rounded(self, node: Node, inputs: list[Array], exact: Array) -> Array:
        result = numerics.convert(exact, f32)
        return result if self.observer is None else self.observer(node, inputs, result)


def _compute(node: Node, inputs: list[Array]) -> Any:
    match node.op:
        case Op.CAST:
            return numerics.convert(inputs[0], node.dtype)
        case Op.CONCAT:
            return np.concatenate(inputs, node.axis)
        case Op.SUM | Op.MAX:
            return reductions.reduce(node, inputs)
        case Op.CUMSUM:
            return reductions.running_sums(inputs[0])
        case Op.TOP_K:
            return reductions.best_places(inputs[0], int(node.shape[-1]))
        case Op.DECODE:
            return numerics.decode(inputs[0], node.element)
        case Op.ENCODE:
            return numerics.encode(inputs[0], inputs[1], node.format)
        case Op.PACK:
            return numerics.pack(inputs[0], node.element.bits)
        case Op.E8M0_RCEIL | Op.E8M0_FLOOR:
            return numerics.e8m0_scale(inputs[0], node.element, node.op is Op.E8M0_RCEIL)
    return numerics.ELEMENTWISE[node.op](*inputs)


def _gather(table: Array, ids: Array, axis: int, shape: tuple[int, ...]) -> Array:
    live = (ids >= 0) & (ids < table.shape[axis])
    result = np.zeros(shape, table.dtype)
    before = (slice(None),) * axis
    result[(*before, live)] = table[(*before, ids[live])]
    return result


def _take(table: Array, ids: list[Array], axis: int, shape: tuple[int, ...]) -> Array:
    after = axis + len(ids)
    grown = len(shape) - table.ndim
    # Whole runs of trailing axes are copied at once, where no id varies along them.
    end = max([after + grown, *(at + 1 for one in ids for at, n in enumerate(one.shape) if n != 1)])
    if not table.size:
        return np.zeros(shape, table.dtype)
    own = [one.astype(np.int64).reshape(one.shape[:end]) for one in ids]
    live = [(one >= 0) & (one < size) for one, size in zip(own, table.shape[axis:], strict=False)]
    grid = np.indices(shape[:end], sparse=True)
    picks = [np.where(fits, one, 0) for one, fits in zip(own, live, strict=True)]
    result = table[(*grid[:axis], *picks, *grid[after + grown :])]
    for fits in live:
        result[~np.broadcast_to(fits, shape[:end])] = 0
    return np.asarray(result)


def _stored(array: Array, node: Node) -> Array:
    if array.dtype == node.dtype.numpy:
        return array
    return numerics.convert(numerics.widen(array, node.dtype), node.dtype)
