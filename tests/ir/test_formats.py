"""Quantizing and decoding, bit for bit, with software and with hardware conversions."""

import formulas
import numpy as np
import pytest
from folders import DATA
from support import assert_same, bf16, f16, f32, normal

import mirgen as mg
from mirgen import ops

pytestmark = pytest.mark.backends(
    "reference", "emulator", "emulator900", "emulator1000", "cupy", "software"
)

VECTORS = dict(np.load(DATA / "quantize.npz"))
X = VECTORS["x_bf16_bits"].view(bf16)
FORMATS = [mg.nvfp4, mg.mxfp4, mg.mxfp8, mg.fp8_group128, mg.fp8_row]
# Ordinary ones, an all-ones significand, and some whose products overflow or vanish.
GLOBAL_SCALES = [1.0, 0.0137, 2 - 2.0**-23, 1e-19, 1e19, 1e-38, 2.0**-149, 1e36]


def row(*values):
    """Padded with zeros to the length of the vectors, so that their kernels serve."""
    return np.pad(values, (0, 160 - len(values))).astype(bf16)[None]


def as_rows(values, format):
    length = 384 if format is mg.fp8_group128 else 160
    return np.pad(values, (0, -values.size % length)).reshape(-1, length)


def every_value(dtype, format):
    """Each bit pattern beside its neighbours, beside values near in size, and beside any."""
    rng, patterns = np.random.default_rng(0), np.arange(2**16, dtype=np.uint16)
    binades = 12 << (7 if dtype is bf16 else 10)
    near = np.argsort(patterns % 2**15 + rng.uniform(0, binades, 2**16)).astype(np.uint16)
    return as_rows(np.concatenate([patterns, near, rng.permutation(patterns)]), format).view(dtype)


@pytest.mark.parametrize("layout", ["linear", "tiled"])
def test_nvfp4_equals_modelopt(backend, layout):
    for index, g in enumerate(VECTORS["nvfp4_global_scales"]):
        for global_scale in (float(g), np.array([g])):
            q = backend.run(ops.quantize, X, mg.nvfp4, global_scale, layout=layout)
            suffix = "_tiled" if layout == "tiled" else ""
            assert_same(q.data, VECTORS[f"nvfp4_{index}_data"])
            assert_same(q.scales, VECTORS[f"nvfp4_{index}_scales{suffix}"])
            assert q.global_scale == g


@pytest.mark.parametrize("rule", [None, "floor"])
@pytest.mark.parametrize("format", [mg.mxfp4, mg.mxfp8], ids=str)
def test_mx_equals_torchao(backend, format, rule):
    q = backend.run(ops.quantize, X, format, rule=rule)
    assert_same(q.data, VECTORS[f"{format}_{rule or 'rceil'}_data"])
    assert_same(q.scales, VECTORS[f"{format}_{rule or 'rceil'}_scales"])


def test_nvfp4_known_blocks(backend):
    for values, scale, data in [
        ((6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5), 0x38, "07224466"),
        ((5.625, 1.171875), 0x37, "27"),
        ((6000, 1000), 0x7E, "47"),
        ((2**-10, 2**-11), 0x01, "01"),
        ((6, -0.0, -0.1, 0), 0x38, "8708"),
        ((np.inf, -np.inf, 448), 0x7E, "f702"),
        ((6, np.nan), 0x7F, ""),
    ]:
        q = backend.run(ops.quantize, row(*values), mg.nvfp4, 1.0)
        assert q.scales[0].tolist() == [scale] + [0x38] * 9, values
        assert q.data.tobytes().hex() == data.ljust(160, "0"), values


def test_mxfp8_known_blocks(backend):
    q = backend.run(ops.quantize, row(600), mg.mxfp8)
    assert q.scales[0, 0] == 128
    assert backend.run(ops.dequantize, q, mg.f32)[0, 0] == 576
    q.data[...], q.scales[0, :2] = 0x78, (0, 255)
    values = backend.run(ops.dequantize, q, mg.f32)
    assert values[0, 0] == 2.0**-119
    assert np.isnan(values[0, 32])


@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_value(backend, format, dtype):
    x = every_value(dtype, format)
    for g in GLOBAL_SCALES if format.global_scale else [None]:
        assert_same(backend.run(ops.quantize, x, format, g), formulas.quantize(x, format, g))


@pytest.mark.parametrize(
    ("format", "rule"),
    [(mg.nvfp4, None), *((f, r) for f in (mg.mxfp4, mg.mxfp8) for r in (None, "floor"))],
    ids=str,
)
def test_every_magnitude_as_the_largest_of_its_block(backend, format, rule):
    blocks = np.zeros((2**15, format.block), np.uint16)
    blocks[:, 3] = np.arange(2**15)
    x, g = as_rows(blocks.ravel(), format).view(bf16), 0.0137 if format.global_scale else None
    expected = formulas.quantize(x, format, g, rule=rule)
    assert_same(backend.run(ops.quantize, x, format, g, rule=rule), expected)


def test_a_bad_global_scale_on_the_device_gives_nan_scales(backend):
    x = np.concatenate([normal(2, 160), row(0)])
    for g in (0.0, -0.0, -1.0, np.inf, np.nan):
        q = backend.run(ops.quantize, x, mg.nvfp4, np.array([g], f32))
        assert (q.scales == formulas.E4M3_NAN).all(), g
        assert not q.data.any(), g


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_code_with_every_scale(backend, format):
    scales = np.arange(256, dtype=np.uint8)
    if format.scale is mg.f32:
        scales = np.append(np.geomspace(1e-44, 3e38, 252), [0, -1, np.inf, np.nan]).astype(f32)
    data = as_rows(np.arange(256, dtype=np.uint8), format).reshape(-1)
    length = 384 if format is mg.fp8_group128 else 160
    data = np.tile(data.reshape(-1, length // format.per_byte), (256, 1))
    scales = scales.repeat(len(data) // 256)[:, None].repeat(format.scale_columns(length), 1)
    for g in [None, *GLOBAL_SCALES] if format.global_scale else [None]:
        q = mg.QuantizedTensor(format, data, scales, g)
        assert_same(backend.run(ops.dequantize, q, mg.f32), formulas.dequantize(q))


@mg.operator(
    x=mg.Tensor(mg.f32, mg.Dim("rows"), mg.Dim("length", static=True)),
    element=mg.Choice(mg.e2m1, mg.e4m3),
)
def quantize_f32(x, element):
    return mg.quantize(x, mg.Format("per_row", element, None, mg.f32))


@pytest.mark.parametrize(("element", "rows"), [(mg.e2m1, 4000), (mg.e4m3, 500)], ids=str)
def test_quotients_round_as_a_division_does_at_every_threshold(backend, element, rows):
    amax = (2 ** np.random.default_rng(1).uniform(-10, 20, (rows, 1))).astype(f32)
    divisors = amax / f32(element.largest)
    exact = (divisors * formulas.thresholds(element)).astype(f32).view(np.int32)
    nearby = np.concatenate([exact + ulps for ulps in range(-2, 3)], axis=1).view(f32)
    x = np.concatenate([amax, -nearby[:, 0::2], nearby[:, 1::2]], axis=1)
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % 16)])
    q = backend.run(quantize_f32, x, element)
    assert_same(q, formulas.quantize(x, q.format))


@mg.operator(
    x=mg.Tensor(mg.f32, mg.Dim("rows"), 160),
    g=mg.Tensor(mg.f32, 1),
)
def quantize_f32_to_fp4(x, g):
    return {"nvfp4": mg.quantize(x, mg.nvfp4, g), "mxfp4": mg.quantize(x, mg.mxfp4, rule="floor")}


def test_f32_values_beside_each_e2m1_tie_and_level(backend):
    """Under every block scale, and in blocks that saturate it, are infinite, or hold a NaN."""
    rng = np.random.default_rng(0)
    marks = np.array([*formulas.thresholds(mg.e2m1), 0, 0.5, 1, 1.5, 2, 3, 4, 6, 6.5, 7, 8], f32)
    e4m3_scales = formulas.scale_value(np.arange(1, 127, dtype=np.uint8), mg.nvfp4)
    for g in GLOBAL_SCALES:
        with np.errstate(over="ignore", invalid="ignore"):
            scales = np.append(e4m3_scales.astype(f32) * f32(g), 2.0 ** np.arange(-134, 128, 3))
            scales = scales.astype(f32).repeat(10)[:, None]
            x = rng.choice(marks, (len(scales), 32)) * scales
            x = np.clip(x.view(np.int32) + rng.integers(-2, 3, x.shape), 0, 0x7F800000)
            x = x.astype(np.int32).view(f32)
            # Most blocks get exactly their scale, which makes the ties true ones.
            fitted = np.arange(len(x)) % 10 < 8
            x[fitted] = np.minimum(x, 6 * scales)[fitted]
            x[fitted, ::16] = 6 * scales[fitted]
        x[9::30, 5], x[19::30, 6] = np.inf, np.nan
        x = as_rows(np.copysign(x, rng.choice([f32(-1), f32(1)], x.shape)).ravel(), mg.nvfp4)
        q = backend.run(quantize_f32_to_fp4, x, np.array([g], f32))
        assert_same(q.nvfp4, formulas.quantize(x, mg.nvfp4, g))
        assert_same(q.mxfp4, formulas.quantize(x, mg.mxfp4, rule="floor"))
