"""The calls that `mirgen bench` times, and the bytes that they have to move."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

import mirgen as mg
from mirgen.api.launcher import SIZE_QUERY, Launcher
from mirgen.api.variant import Variant
from mirgen.check.devices import Device
from mirgen.check.roles import picked_shares, products
from mirgen.check.transfers import size_of, uploaded
from mirgen.ir.dims import concrete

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
    sizes = {name: size_of(value) for name, value in arguments.items()}
    while len(calls) < 2 or len(calls) < min(footprint / (sum(sizes.values()) or 1), _MAX_COPIES):
        names = launcher.declaration.signature.parameters
        given = tuple(uploaded(arguments.get(name), device) for name in names)
        scratch = launcher(given, None, None, SIZE_QUERY)
        workspace = uploaded(np.empty(scratch, np.uint8), device) if scratch else None
        out = launcher(given)
        calls.append(functools.partial(launcher, given, out, None, workspace))
        calls[-1]()
        sizes[""] = size_of(out)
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
    passes |= dict(picked_shares(variant.program, sizes))
    return round(sum(size * passes.get(name, 1) for name, size in workload.sizes.items()))
