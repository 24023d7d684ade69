"""Runs small hand-written kernels in the emulator."""

import ctypes

import numpy as np

from mirgen.backends.emulator.kernel import EmulatedKernel


def launch(kernel, *arguments, grid=1, block=32, shared_bytes=0):
    """Pass arrays as pointers, and ctypes values as they are."""
    arrays = [a for a in arguments if isinstance(a, np.ndarray)]
    values = [ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments]
    parameters = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    kernel.launch(
        grid if isinstance(grid, tuple) else (grid, 1, 1),
        block if isinstance(block, tuple) else (block, 1, 1),
        shared_bytes,
        ctypes.addressof(parameters),
        [extent(array) for array in arrays],
    )


def extent(array):
    return array.ctypes.data, array.ctypes.data + array.nbytes, array.flags.writeable


class Kernels:
    """One-line kernels with a common signature, in one source so that they share a build."""

    def __init__(self, parameters, bodies, helpers=""):
        self.names = {body: f"kernel_{number}" for number, body in enumerate(bodies)}
        self.source = helpers + "".join(
            f'\nextern "C" __global__ void {name}({parameters}) {{\n'
            f"  int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;\n  {body};\n}}"
            for body, name in self.names.items()
        )

    def __getitem__(self, body):
        return EmulatedKernel(self.source, self.names[body])
