"""A kernel may start before the one ahead of it ends. Nothing that it reads or writes may race."""

import numpy as np
import pytest
from product_support import random_weight
from support import assert_same, normal

import mirgen as mg
from mirgen import ops
from mirgen.cli.selection import launchers_in
from mirgen.layers import MoE

HIDDEN, EXPERTS, ROUNDS = 256, 8, 40
tokens = mg.Dim("tokens")


@mg.operator(x=mg.Tensor(mg.bf16, tokens, HIDDEN))
def normalized_in_reverse(x):
    """Reads the rows that the kernel before wrote last."""
    rows = x[tokens - 1 - mg.arange(tokens)]
    return (rows * mg.rsqrt(mg.mean(rows * rows) + 1e-6)).to(mg.bf16)


def test_every_stock_kernel_waits_for_the_one_before():
    variants = [variant for one in launchers_in(None) for variant in one.listed_variants]
    sources = {kernel.source for variant in variants for kernel in variant.plan.kernels}
    assert sources
    for source in sources:
        assert "  wait_for_earlier_kernel();" in source
        assert "__restrict__ " not in source.replace("must not be __restrict__", "")


@pytest.mark.backends("cupy")
@pytest.mark.parametrize("count", [1, 24, 3000])
def test_a_chain_gives_what_it_gives_with_a_wait_after_every_kernel(backend, count):
    """Three buffers go round, so each step also overwrites what the one before it read."""
    cuda, rng = backend.cupy.cuda, np.random.default_rng(0)
    weight = mg.pack(backend.put(random_weight("nvfp4", HIDDEN, HIDDEN)))
    banks = [random_weight("nvfp4", EXPERTS, HIDDEN, HIDDEN, seed=seed) for seed in range(3)]
    layer = MoE(*map(backend.put, banks))
    ids = backend.put(rng.integers(EXPERTS, size=(count, 2), dtype=np.int32))
    routing = backend.put(np.full((count, 2), 0.5, np.float32))
    workspace = backend.put(np.zeros(layer.workspace_bytes(count, 2), np.uint8))
    start = normal(count, HIDDEN)
    x, y, z = (backend.put(start) for _ in range(3))
    q = ops.quantize(x, mg.nvfp4, "amax")
    steps = [
        lambda: normalized_in_reverse(x, out=y),
        lambda: ops.linear(y, weight, out=x),
        lambda: ops.quantize(x, mg.nvfp4, "amax", out=q, workspace=workspace),
        lambda: ops.dequantize(q, out=z),
        lambda: layer(z, ids, routing, out=x, workspace=workspace),
    ]

    def outcome(run):
        backend.overwrite(x, start)
        cuda.Device().synchronize()
        run()
        cuda.Device().synchronize()
        return backend.get(x)

    def chain(between=lambda: None):
        for step in steps * ROUNDS:
            step()
            between()

    expected = outcome(lambda: chain(cuda.Device().synchronize))
    assert np.isfinite(expected.astype(np.float32)).all()
    assert expected.any()
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        chain()
        graph = stream.end_capture()
    assert_same(outcome(chain), expected)
    for _ in range(10):
        assert_same(outcome(lambda: graph.launch(stream)), expected)
