"""Operands for matrix products, their results in float64, and a way to run every schedule."""

import formulas
import ml_dtypes
import numpy as np
import pytest
from support import bf16, f16, f32, normal

import mirgen as mg
from mirgen.backends.cuda.driver import gpu
from mirgen.backends.emulator.device import Emulator
from mirgen.compiler.products import kernel as product_kernel
from mirgen.compiler.products.choosing import choose_products
from mirgen.compiler.products.family import Rule
from mirgen.compiler.products.hopper.costs import H200
from mirgen.compiler.products.hopper.tiling import HopperTiling
from mirgen.plan.kernels import choose

everywhere = pytest.mark.backends("reference", "emulator", "emulator900", "cupy")
on_gpu = pytest.mark.backends("cupy")

# Neither is whole tiles. Tests share them, since each size is another kernel to compile.
N, K = 203, 352
FORMATS = {"nvfp4": mg.nvfp4, "mxfp4": mg.mxfp4, "mxfp8": mg.mxfp8}


def random_weight(kind, *shape, seed=0):
    """Random codes under uneven scales, with products near 1. `kind` may end in "_packed"."""
    name, scale = kind.removesuffix("_packed"), shape[-1] ** -0.5
    if name not in FORMATS:
        return (normal(*shape, dtype=f32, seed=seed + 100) * scale).astype(
            {"bf16": bf16, "f16": f16}[name]
        )
    format, rng = FORMATS[name], np.random.default_rng([seed, *shape])
    data = rng.integers(256, size=(*shape[:-1], shape[-1] // format.per_byte), dtype=np.uint8)
    blocks = (*shape[:-1], shape[-1] // format.block)
    if format is mg.nvfp4:
        factors = rng.uniform(0.1, 0.3, shape[0] if len(shape) > 2 else 1) * scale
        scales = rng.integers(0x28, 0x48, blocks, np.uint8)
        return mg.QuantizedTensor(format, data, scales, factors.astype(f32))
    if format is mg.mxfp8:
        data[data & 0x7F == formulas.E4M3_NAN] = 0
    middle = 127 + round(np.log2(scale / (100 if format is mg.mxfp8 else 3)))
    return mg.QuantizedTensor(format, data, rng.integers(middle - 2, middle + 2, blocks, np.uint8))


def arranged(kind, weight):
    return mg.pack(weight) if kind.endswith("_packed") else weight


def tiled(q):
    scales = np.stack([*map(formulas.tile, q.scales)]) if q.scales.ndim > 2 else None
    scales = formulas.tile(q.scales) if scales is None else scales
    return mg.QuantizedTensor(q.format, q.data, scales, q.global_scale, "tiled")


def without_global_scale(q):
    return mg.QuantizedTensor(q.format, q.data, q.scales, None, q.layout)


def wide(operand):
    is_quantized = isinstance(operand, mg.QuantizedTensor)
    return (formulas.dequantize(operand) if is_quantized else operand).astype(np.float64)


def product(x, weight):
    return wide(x) @ wide(weight).T


def live_groups(indices, rows, offsets, capacity, matrices, max_rows=None):
    """The number, matrix and slice of rows of each group that is not skipped."""
    metadata = zip(indices.tolist(), rows.tolist(), offsets.tolist(), strict=True)
    for number, (matrix, count, start) in enumerate(metadata):
        stop = min(start + (count if max_rows is None else min(count, max_rows)), capacity)
        if 0 <= matrix < matrices and 0 <= start < stop:
            yield number, matrix, slice(start, stop)


def grouped_product(x, bank, indices, rows, offsets, max_rows=None):
    """The product, zero for a row in no group; and each row's matrix, -1 for such a row."""
    x, bank = wide(x), wide(bank)
    y, matrix_of_row = np.zeros((len(x), bank.shape[1])), np.full(len(x), -1)
    for _, matrix, own in live_groups(indices, rows, offsets, len(x), len(bank), max_rows):
        y[own], matrix_of_row[own] = x[own] @ bank[matrix].T, matrix
    return y, matrix_of_row


def scattered_groups(counts, matrices, dtype=np.int32, seed=0):
    """Indices, rows and offsets of groups in no order with a row after each; and the capacity."""
    rng, rows = np.random.default_rng(seed), np.array(counts)
    order, offsets = rng.permutation(len(rows)), np.zeros_like(rows)
    offsets[order] = np.cumsum(rows[order] + 1) - (rows[order] + 1)
    indices = rng.integers(matrices, size=len(rows))
    return tuple(one.astype(dtype) for one in (indices, rows, offsets)), sum(counts) + len(rows)


def assert_product(actual, exact, dtype=bf16):
    """Each element is rounded once, from a sum as good as f32's. That is within 3e-3 in norm."""
    assert (actual.shape, actual.dtype) == (exact.shape, dtype)
    typical = np.sqrt(np.mean(exact[exact != 0] ** 2)) if exact.any() else 0
    rounding = float(ml_dtypes.finfo(dtype).eps) / 2
    np.testing.assert_allclose(wide(actual), exact, rounding, 1e-4 * typical, equal_nan=False)
    if np.count_nonzero(exact) > 100:
        assert np.linalg.norm(wide(actual) - exact) <= 3e-3 * np.linalg.norm(exact)


def plan_of(operator, *args, **kwargs):
    given = operator._signature.bind(*args, **kwargs)
    given.apply_defaults()
    return operator._launcher.variant_for(tuple(given.arguments.values())).plan


def chosen(plan, capability, step=0, card=H200, **sizes):
    kernels = [one for one in plan.kernels if one.step == step and one.runs_on(capability)]
    return choose(kernels, card, sizes)


def schedules_of(backend, operator, *args, sample=None, **kwargs):
    """The names of the schedules that the back end can run for these arguments.

    `operator` is a decorated one, not a generated launcher. The reference has no schedules.
    With `sample`, the emulator takes only one schedule of each family, to save compiling. If it is
    an int, that says which, and it holds on a GPU too.
    """
    kernels = [one for one in plan_of(operator, *args, **kwargs).kernels if one.schedule]
    capability = (gpu(0) if backend.name == "cupy" else Emulator()).target.capability
    names = [one.schedule for one in kernels if capability == 90 or not one.needs]
    if backend.name == "emulator900":
        names = [one.schedule for one in kernels if one.needs] or names[:1]
    if type(sample) is int or (sample and backend.name != "cupy"):
        families = {}
        for name in dict.fromkeys(names):
            families.setdefault(name.partition("_")[0], []).append(name)
        names = [own[-1 if sample is True else sample % len(own)] for own in families.values()]
    assert names
    return [None] if backend.name == "reference" else list(dict.fromkeys(names))


def each_schedule(backend, operator, *args, repeats=0, sample=None, **kwargs):
    """The result of each of `schedules_of`, which its `repeats` must equal."""
    args, kwargs = backend.put(args), {name: backend.put(one) for name, one in kwargs.items()}
    for name in schedules_of(backend, operator, *args, sample=sample, **kwargs):
        with operator._launcher.forcing(name):
            first = backend.get(operator(*args, **kwargs))
            for _ in range(repeats):
                assert backend.get(operator(*args, **kwargs)).tobytes() == first.tobytes(), name
        # Shown if the test fails.
        print("schedule:", name)
        yield first


def projection(format, columns, length):
    """A new operator, which has no plan yet."""
    rows, weight = mg.Tensor(mg.bf16, mg.Dim("tokens"), length), mg.Tensor(format, columns, length)

    @mg.operator(x=rows, w=weight)
    def project(x, w):
        return mg.matmul(x, w).to(mg.bf16)

    return project


@pytest.fixture
def force(backend, monkeypatch):
    """Gives the products that are planned afterwards one of Hopper's tilings, with these fields."""
    if backend.name == "cupy" and gpu(0).target.capability != 90:
        pytest.skip("needs a Hopper GPU")

    def force(shape, **expected):
        def only(problem, launch):
            tiling = HopperTiling.fit(problem, shape)
            assert {name: getattr(tiling, name) for name in expected} == expected
            assert (tiling.cluster, tiling.parts) == (shape.cluster, shape.parts)
            assert tiling.can_share_tiles(problem)
            return [Rule(tiling, 0, "forced"), choose_products(problem, launch)[-1]]

        monkeypatch.setattr(product_kernel, "choose_products", only)

    return force
