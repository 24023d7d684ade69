"""Run as a program with "cupy" or "torch", prints as JSON what a million calls added to memory.

It needs a process of its own, in which no other test leaves or frees anything.
"""

import gc
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
from cuda.bindings import driver
from moe_support import layer_on, random_experts, random_inputs
from product_support import K, N, random_weight
from support import CuPyBackend, TorchBackend, f32, normal

import mirgen as mg
from mirgen import ops
from mirgen.backends.cuda.driver import gpu

# The warm-up has every size of product, and hardly a count that is measured.
MOST_TOKENS = 2200
WARM_COUNTS = [*range(MOST_TOKENS, 32, -10), *range(32, 0, -1)]
COUNTS = range(MOST_TOKENS - 1, 0, -2)
# So many counts take turns, call by call.
ROTATION = 4


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def checked(result):
    """The value of a call of cuda-bindings, which comes after its status."""
    assert result[0] == driver.CUresult.CUDA_SUCCESS
    return result[-1]


def next_buffer_id():
    """The driver numbers a process's allocations, while its free memory counts all processes'."""
    with gpu(0).current():
        checked(driver.cuCtxSynchronize())
        probe = checked(driver.cuMemAlloc(2**22))
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_BUFFER_ID
        number = int(checked(driver.cuPointerGetAttribute(attribute, probe)))
        checked(driver.cuMemFree(probe))
    return number


def device_allocations(work):
    """How many times the driver allocates for this process during `work`."""
    next_buffer_id()
    first, second = next_buffer_id(), next_buffer_id()
    work()
    return next_buffer_id() - second - (second - first)


def pool_bytes(backend):
    if backend.name == "cupy":
        pool = backend.cupy.get_default_memory_pool()
        return {"pool_used": pool.used_bytes(), "pool_reserved": pool.total_bytes()}
    cuda = backend.torch.cuda
    return {"pool_used": cuda.memory_allocated(), "pool_reserved": cuda.memory_reserved()}


def held(backend):
    gc.collect()
    return {
        "resident": resident_bytes(),
        "objects": sys.getallocatedblocks(),
        **pool_bytes(backend),
    }


def workloads(backend):
    """What makes a call for a token count, with its counts and the calls that each one gets."""
    x, y, weight = backend.put((normal(MOST_TOKENS, K), normal(MOST_TOKENS, K), normal(K)))
    global_scale = backend.put(np.ones((), f32))
    packed = mg.pack(backend.put(random_weight("nvfp4", N, K)))
    layer, routed = layer_on(backend, random_experts("nvfp4")), random_inputs(MOST_TOKENS)
    routed = backend.put(routed)

    def scale(count):
        rows, out = x[:count], y[:count]
        return lambda: ops.scale_selected(rows, 2.0, 3.0, out=out)

    def norm(count):
        rows = x[:count]
        return lambda: ops.rms_norm_nvfp4(rows, weight, global_scale)

    def product(count):
        rows = x[:count]
        return lambda: ops.linear(rows, packed)

    def experts(count):
        inputs = [one[:count] for one in routed]
        return lambda: layer(*inputs)

    few = COUNTS[::3]
    return [(scale, COUNTS, 840), (norm, COUNTS, 60), (product, few, 20), (experts, few, 20)]


def sweep(work):
    for prepare, counts, repeats in work:
        for start in range(0, len(counts), ROTATION):
            for call in [*map(prepare, counts[start : start + ROTATION])] * repeats:
                call()


def measure(backend):
    work = workloads(backend)
    sweep([(prepare, WARM_COUNTS, 2) for prepare, _, _ in work])
    before, started = held(backend), time.perf_counter()
    allocations = device_allocations(lambda: sweep(work))
    after, seconds = held(backend), time.perf_counter() - started
    with gpu(0).current():
        leaks = device_allocations(lambda: [checked(driver.cuMemAlloc(256)) for _ in range(100)])
    return {
        **{name: after[name] - before[name] for name in before},
        "device_allocations": allocations,
        "of_100_deliberate_leaks": leaks,
        "calls": sum(len(counts) * repeats for _, counts, repeats in work),
        "seconds": round(seconds, 1),
    }


if __name__ == "__main__":
    name = sys.argv[1]
    print(json.dumps(measure({"cupy": CuPyBackend, "torch": TorchBackend}[name](name))))
