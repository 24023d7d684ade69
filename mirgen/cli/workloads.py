"""The calls that `mirgen bench` times, and the bytes that they have to move."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import numpy as np

import mirgen as mg
from mirgen.checking.devices import Device
from mirgen.checking.roles import products, row_launches, weight_parameter
from mirgen.language.dims import concrete
from mirgen.language.graph import reachable
from mirgen.runtime.launcher import SIZE_QUERY, Launcher
from mirgen.runtime.variant import Variant

# A tiny call would need thousands of copies of its arrays to fill the L2 cache.
_MAX_COPIES = 512
_COPY_THREADS = 256
_PIECE_WORDS = 8 * _COPY_THREADS

_pieces = mg.Dim("pieces")


@mg.kernel(
    template="plain_copy.cu.j2",
    grid=_pieces,
    block=_COPY_THREADS,
    returns=mg.Tensor(mg.u32, _pieces, _PIECE_WORDS),
    x=mg.Tensor(mg.u32, _pieces, _PIECE_WORDS),
)
def plain_copy(x: Any) -> Any:
    """Copies a contiguous, aligned array. The driver's own copy is slower inside a graph."""
    return x


@attrs.frozen
class Workload:
    # The same call on separate copies of its arrays. Each has run once, and allocates nothing.
    calls: list[Callable[[], Any]]
    # The bytes of one call's arrays, by argument; "" stands for the results.
    sizes: dict[str, int]


def rotating(
    launcher: Launcher, arguments: Mapping[str, Any], device: Device, footprint: int
) -> Workload:
    """Uploads NumPy arguments again and again, until they take `footprint` bytes."""
    calls: list[Callable[[], Any]] = []
    sizes = {name: _size(value) for name, value in arguments.items()}
    while len(calls) < 2 or len(calls) < min(footprint / (sum(sizes.values()) or 1), _MAX_COPIES):
        names = launcher.declaration.signature.parameters
        given = tuple(_uploaded(arguments.get(name), device) for name in names)
        scratch = launcher(given, None, None, SIZE_QUERY)
        workspace = _uploaded(np.empty(scratch, np.uint8), device) if scratch else None
        out = launcher(given)
        calls.append(functools.partial(launcher, given, out, None, workspace))
        calls[-1]()
        sizes[""] = _size(out)
    return Workload(calls, sizes)


def copying(size: int, device: Device) -> Workload:
    """Plain copies of about `size` bytes."""
    shape = (size // (4 * _PIECE_WORDS), _PIECE_WORDS)
    x = np.random.default_rng(0).integers(2**32, size=shape, dtype=np.uint32)
    return rotating(plain_copy._launcher, {"x": x}, device, footprint=0)


def operations(variant: Variant, sizes: Mapping[str, int]) -> int:
    """The multiplications and additions of its matrix products."""
    shapes = [(*one.shape, one.inputs[0].shape[1]) for one in products(variant.program)]
    return sum(2 * math.prod(concrete(shape, sizes)) for shape in shapes)


def bytes_moved(variant: Variant, sizes: Mapping[str, int], workload: Workload) -> int:
    """Each array counts once, a table or bank for the part that is picked, and an update twice."""
    tensors = variant.declaration.tensors
    passes: dict[str, float] = {name: 1 + own.mutable for name, own in tensors.items()}
    passes |= dict(_picked_shares(variant, sizes))
    return round(sum(size * passes.get(name, 1) for name, size in workload.sizes.items()))


def _picked_shares(variant: Variant, sizes: Mapping[str, int]) -> Iterator[tuple[str, float]]:
    for launch in row_launches(variant.program):
        picks = [(one.buffer, one.at, one.buffer.shape[0]) for one in launch.stores if one.at]
        picks += [
            (load.detail, node.inputs[1], node.inputs[0].shape[node.detail])
            for node in reachable(launch.roots)
            if node.op == "gather"
            for load in reachable(node.inputs[:1])
            if load.op == "load"
        ]
        for table, ids, axis in picks:
            entries, *counts = concrete((axis, *ids.shape), sizes)
            yield table.name.partition(".")[0], min(math.prod(counts) / max(entries, 1), 1)
    for node in products(variant.program):
        if grouping := node.detail.grouping:
            shape = (node.shape[0], grouping.rows.shape[0], node.inputs[1].shape[0])
            rows, groups, matrices = concrete(shape, sizes)
            yield weight_parameter(node), min(rows, groups, matrices) / matrices


def _uploaded(value: Any, device: Device) -> Any:
    if isinstance(value, mg.QuantizedTensor):
        return value._with_arrays(*(_uploaded(part, device) for part in _parts(value)))
    if not isinstance(value, np.ndarray):
        return value
    # By its bytes, since CuPy cannot copy every NumPy type.
    dense = np.asarray(value, order="C")
    return device.view(device.upload(dense.reshape(-1).view(np.uint8)), 0, dense)


def _size(value: Any) -> int:
    if isinstance(value, mg.QuantizedTensor):
        value = _parts(value)
    return sum(map(_size, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


def _parts(tensor: mg.QuantizedTensor[Any]) -> tuple[Any, Any, Any]:
    return tensor.data, tensor.scales, tensor.global_scale
