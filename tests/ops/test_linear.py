"""`linear`, `mg.pack` and `Linear`, against float64."""

import formulas
import numpy as np
import pytest
from product_support import (
    FORMATS,
    K,
    N,
    arranged,
    assert_product,
    each_schedule,
    everywhere,
    product,
    random_weight,
    tiled,
    wide,
)
from support import assert_same, bf16, f16, f32, normal, shifted, spaced

import mirgen as mg
from mirgen import ops
from mirgen.layers import Linear
from mirgen.specs.products import linear

pytestmark = everywhere

QUANTIZED = ["nvfp4", "nvfp4_packed", "mxfp4", "mxfp4_packed", "mxfp8"]
X = normal(45, K)


def with_parts(change, q):
    return mg.QuantizedTensor(q.format, change(q.data), change(q.scales), q.global_scale)


@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("kind", QUANTIZED)
def test_every_scale_with_every_code(backend, kind, dtype):
    """Each row of the weight holds one code, so its product is that value, rounded once."""
    format = FORMATS[kind.removesuffix("_packed")]
    scale, code = np.indices((256, 2**format.element.bits), np.uint8).reshape(2, -1)
    if format is mg.mxfp8 and backend.name.startswith("emulator"):
        # Still every scale and every code, but not each pair.
        scale, code = scale[::17], code[::17]
    row, column = np.arange(len(code)), np.random.default_rng(0).integers(64, size=len(code))
    codes = np.zeros((len(code), 64), np.uint8)
    scales = np.full((len(code), 64 // format.block), 0x38 if format is mg.nvfp4 else 127, np.uint8)
    codes[row, column], scales[row, column // format.block] = code, scale
    data = codes if format is mg.mxfp8 else codes[:, 0::2] | codes[:, 1::2] << 4
    # These bring into f16's range values that lie outside it.
    x = np.array([1, 2**-14, 2**15] if dtype is f16 else [1])[:, None]
    weight = arranged(kind, mg.QuantizedTensor(format, data, scales))
    y = backend.run(ops.linear, x.repeat(64, 1).astype(dtype), weight)
    values = wide(formulas.code_value(code, format.element)) * formulas.scale_value(scale, format)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(wide(y), wide((x * values).astype(dtype)))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        pytest.param("nvfp4_packed", bf16, marks=pytest.mark.sanitize),
        ("nvfp4", bf16),
        ("mxfp8", bf16),
        ("bf16", bf16),
        ("mxfp4_packed", f16),
    ],
)
def test_every_schedule(backend, kind, dtype):
    x, weight = normal(150, K, dtype=dtype), random_weight(kind, N, K)
    for y in each_schedule(backend, linear, x, arranged(kind, weight)):
        assert_product(y, product(x, weight), dtype)


@pytest.mark.parametrize(
    ("kind", "dtype", "bias_dtype"),
    [
        ("f16", f16, f16),
        ("nvfp4", f16, f32),
        ("nvfp4_packed", f16, f16),
        ("mxfp4", bf16, bf16),
        ("mxfp4_packed", bf16, f32),
        ("mxfp8", f16, bf16),
    ],
)
def test_the_other_types_with_a_bias(backend, kind, dtype, bias_dtype):
    x, weight, bias = X.astype(dtype), random_weight(kind, 136, K), normal(136, dtype=bias_dtype)
    y = backend.run(ops.linear, x, arranged(kind, weight), bias)
    assert_product(y, product(x, weight) + wide(bias), dtype)


@pytest.mark.parametrize(
    ("kind", "length", "columns", "tokens"),
    [
        ("nvfp4", 16, 1, 3),
        ("nvfp4", 176, 65, 40),
        ("nvfp4_packed", 176, 65, 40),
        ("mxfp4", 96, 7, 140),
        ("mxfp4_packed", 160, 130, 1),
        ("mxfp8", 160, 258, 20),
        ("nvfp4", 704, 64, 5),
        ("mxfp4", 2880, 33, 20),
        ("mxfp4_packed", 2880, 33, 70),
        ("bf16", 37, 5, 9),
    ],
)
def test_any_whole_number_of_blocks(backend, kind, length, columns, tokens):
    x, weight = normal(tokens, length), random_weight(kind, columns, length)
    assert_product(backend.run(ops.linear, x, arranged(kind, weight)), product(x, weight))


@pytest.mark.parametrize("tokens", [0, 1, 8, 9, 33, 129, 300])
def test_any_number_of_tokens(backend, tokens):
    x, weight = normal(tokens, K), random_weight("nvfp4", N, K)
    assert_product(backend.run(ops.linear, x, mg.pack(weight)), product(x, weight))


def test_leading_axes_are_rows(backend):
    x, weight = normal(3, 15, K), random_weight("nvfp4", N, K)
    for view in (x, x[:, 1:], x[:, -1], x[::-1], x.swapaxes(0, 1), x[0, ::-1], x[0, 0]):
        assert_product(backend.run(ops.linear, view, weight), product(view, weight))


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("tokens", [2, 45])
def test_tiled_scales_give_the_same_bits(backend, kind, tokens):
    x, weight = X[:tokens], random_weight(kind, N, K)
    assert_same(backend.run(ops.linear, x, tiled(weight)), backend.run(ops.linear, x, weight))


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "bf16"])
def test_slices_of_a_larger_weight(backend, kind):
    bank = random_weight(kind, 2, 2 * N, K + 64)
    for weight in (bank[1, 1::2, :K], bank[0, N:, 32 : 32 + K]):
        assert_product(backend.run(ops.linear, X, weight), product(X, weight))


@pytest.mark.parametrize("view", [shifted, spaced, lambda array: spaced(array, 3)])
def test_unaligned_and_strided_views(backend, view):
    weight, room = random_weight("nvfp4", N, K), np.zeros((len(X), N), bf16)
    assert_product(backend.run(ops.linear, view(X), weight), product(X, weight))
    assert_product(backend.run(ops.linear, X, with_parts(view, weight)), product(X, weight))
    assert_product(backend.run(ops.linear, X, weight, out=view(room)), product(X, weight))


def test_a_repeated_row(backend):
    x, weight = np.broadcast_to(X[:1], X.shape), random_weight("nvfp4", N, K)
    assert_product(backend.run(ops.linear, x, weight), product(x, weight))


def test_neighbouring_memory_does_not_count(backend):
    x, weight = normal(140, 96), random_weight("mxfp4", 7, 96)
    expected = backend.run(ops.linear, x, weight)
    assert_same(backend.run(ops.linear, spaced(x), with_parts(spaced, weight)), expected)


def test_nothing_is_written_beside_the_output(backend):
    room = backend.put(np.full((len(X) + 2, N + 5), 7, bf16))
    ops.linear(*backend.put((X, random_weight("nvfp4", N, K))), out=room[1:-1, :N])
    after = backend.get(room)
    assert (after[[0, -1]] == 7).all()
    assert (after[:, N:] == 7).all()


def test_the_global_scale_applies_before_rounding(backend):
    """The raw sum overflows f16."""
    data, scales = np.full((4096, 32), 0x77, np.uint8), np.full((4096, 4), 0x7E, np.uint8)
    weight = mg.QuantizedTensor(mg.nvfp4, data, scales, 1 / 2688)
    for one in (weight, mg.pack(weight)):
        assert (backend.run(ops.linear, np.ones((1, 64), f16), one) == 64).all()


@pytest.mark.parametrize("layout", ["linear", "tiled"])
@pytest.mark.parametrize(("format", "factor"), [(mg.nvfp4, 0.01), (mg.mxfp8, None)], ids=str)
def test_quantized_x(backend, format, factor, layout):
    x, weight = formulas.quantize(X, format, factor, layout=layout), random_weight("nvfp4", N, K)
    assert_product(backend.run(ops.linear, x, weight), product(x, weight))


@pytest.mark.backends("reference", "emulator", "cupy")
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4"])
def test_packing_gives_the_same_bytes_from_any_layout(backend, kind, monkeypatch):
    bank = random_weight(kind, 3, N, K)
    packed = [backend.run(mg.pack, one) for one in (bank, tiled(bank), with_parts(spaced, bank))]
    monkeypatch.setenv("MIRGEN_BACKEND", "reference")
    for one in packed:
        assert (one.shape, one.layout) == (bank.shape, "packed")
        assert_same(one, mg.pack(bank))


def test_a_matrix_of_a_packed_bank(backend):
    bank = random_weight("nvfp4", 3, N, K)
    y = ops.linear(backend.put(X), mg.pack(backend.put(bank))[2])
    assert_product(backend.get(y), product(X, bank[2]))


@pytest.mark.backends("reference", "cupy", "torch", "torch_cpu")
@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "bf16"])
def test_the_layer(backend, kind):
    weight, bias = random_weight(kind, N, K), normal(N)
    given = shifted(weight) if kind == "bf16" else with_parts(shifted, weight)
    layer = Linear(*backend.put((given, bias)))
    assert_product(backend.get(layer(backend.put(X))), product(X, weight) + wide(bias))


@pytest.mark.parametrize(
    ("scale", "layout"),
    [(17, "linear"), (18, "packed"), (139, "packed"), (140, "linear"), (255, "linear")],
)
def test_mxfp4_is_packed_only_where_that_is_exact(backend, scale, layout):
    codes = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (8, 2))
    codes[0] = 0
    scales = np.full((8, 2), scale, np.uint8)
    # A row of zeros may have any scales.
    scales[0] = (0, 254)
    weight = mg.QuantizedTensor(mg.mxfp4, codes, scales)
    packed = mg.pack(backend.put(weight))
    assert packed.layout == layout
    x = np.eye(64, dtype=bf16)
    y = backend.get(ops.linear(backend.put(x), packed))
    np.testing.assert_array_equal(y.astype(np.float64), product(x, weight))
