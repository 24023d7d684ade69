"""The formats as their specifications state them, sharing no code with mirgen."""

import numpy as np
from support import f32

import mirgen as mg

# The magnitude of each code.
MAGNITUDES = {
    mg.e2m1: np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
    mg.e4m3: np.array(
        [(8 * (code > 7) + code % 8) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)]
    ),
}
E4M3_NAN, E8M0_NAN = 0x7F, 255


def thresholds(element):
    return (MAGNITUDES[element][1:] + MAGNITUDES[element][:-1]) / 2


def nearest_code(values, element):
    """Ties go to the even code, and large values saturate."""
    below, above = (np.searchsorted(thresholds(element), abs(values), s) for s in ("left", "right"))
    codes = np.where(below % 2, above, below)
    return (codes | np.signbit(values) << (element.bits - 1)).astype(np.uint8)


def code_value(codes, element):
    magnitudes = np.append(MAGNITUDES[element], [np.nan] * (element is mg.e4m3))
    return np.concatenate([magnitudes, -magnitudes]).astype(f32)[codes]


def scale_value(scales, format):
    if format.scale is mg.e8m0:
        return np.append(2.0 ** np.arange(-127, 128), np.nan).astype(f32)[scales]
    return code_value(scales, mg.e4m3) if format.scale is mg.e4m3 else scales


def unpack(data, element):
    if element is mg.e4m3:
        return data
    return np.stack([data % 16, data // 16], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])


def _tile_positions(rows, columns):
    r, c = np.indices((rows, columns))
    across = -(-columns // 4)
    positions = 512 * (r // 128 * across + c // 4) + 16 * (r % 32) + 4 * (r // 32 % 4) + c % 4
    return positions, 512 * -(-rows // 128) * across


def tile(scales):
    """Of one matrix, whose rows are all the leading axes."""
    scales = scales.reshape(-1, scales.shape[-1])
    positions, size = _tile_positions(*scales.shape)
    tiled = np.zeros(size, np.uint8)
    tiled[positions] = scales
    return tiled


def linear_scales(q):
    if q.layout != "tiled":
        return q.scales
    shape = (*q.shape[:-1], q.shape[-1] // q.format.block)
    rows = int(np.prod(shape[q.scales.ndim - 1 : -1]))
    return q.scales[..., _tile_positions(rows, shape[-1])[0]].reshape(shape)


def _scales(amax, format, g, rule):
    top = MAGNITUDES[format.element][-1]
    if format.scale is mg.f32:
        scales = np.maximum(amax, f32(format.min_amax)) / f32(top)
        return np.where(np.isfinite(amax), scales, f32("nan"))
    if format.scale is mg.e4m3:
        ratio = np.where(amax == 0, 1, np.maximum(amax / (f32(top) * g), 2.0**-9))
        return np.where(np.isnan(ratio), np.uint8(E4M3_NAN), nearest_code(ratio, mg.e4m3))
    amax = amax.astype(np.float64)
    if rule == "floor":
        exponent = np.floor(np.log2(amax)) - np.floor(np.log2(top))
    else:
        exponent = np.ceil(np.log2(amax / top))
    return np.where(np.isfinite(amax), exponent.clip(-127, 127) + 127, E8M0_NAN).astype(np.uint8)


def _per_matrix(global_scale):
    """Lined up with [matrices, rows, blocks] if there are several."""
    g = np.asarray(1 if global_scale is None else global_scale, f32)
    return g.reshape(-1, 1, 1) if g.size > 1 else g.reshape(())


@np.errstate(all="ignore")
def quantize(x, format, global_scale=None, *, layout="linear", rule=None, bank=False):
    """Column scales come back as linear ones, which hold the same values."""
    block = format.block or x.shape[-1]
    blocks = x.astype(f32).reshape(*x.shape[:-1], x.shape[-1] // block, block)
    g = _per_matrix(global_scale)
    scales = _scales(abs(blocks).max(-1), format, g, rule or format.rule)
    divisor = (scale_value(scales, format) * g)[..., None]
    quotients = np.where((blocks == 0) | np.isinf(blocks), blocks, blocks / divisor)
    codes = nearest_code(np.where(np.isnan(divisor), 0, quotients), format.element).reshape(x.shape)
    data = codes[..., 0::2] + 16 * codes[..., 1::2] if format.element is mg.e2m1 else codes
    if layout != "tiled":
        return mg.QuantizedTensor(format, data, scales, global_scale)
    tiled = np.stack([*map(tile, scales)]) if bank else tile(scales)
    return mg.QuantizedTensor(format, data, tiled, global_scale, layout)


@np.errstate(all="ignore")
def dequantize(q, dtype=f32):
    scales = scale_value(linear_scales(q), q.format)
    values = code_value(unpack(q.data, q.format.element), q.format.element)
    values = values * scales.repeat(values.shape[-1] // scales.shape[-1], -1)
    return (values * _per_matrix(q.global_scale)).astype(dtype)


def rms_inverse(x, eps=1e-6):
    return (1 / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + eps)).astype(f32)


def _rank(codes, bits):
    """Sign and magnitude as an integer, so that neighbouring values are one apart."""
    codes, sign = codes.astype(np.int64), 1 << (bits - 1)
    return np.where(codes & sign, sign - codes, codes)


def _assert_few_steps(steps):
    assert steps.max(initial=0) <= 1
    assert np.count_nonzero(steps) <= 0.001 * steps.size


def assert_near(actual, expected):
    """The bound after a reduction or an approximate function: one step, in at most 0.1%."""
    assert actual.shape == expected.shape
    if not isinstance(expected, mg.QuantizedTensor):
        assert actual.dtype == expected.dtype
        one, other = (_rank(a.view(f"u{a.itemsize}"), 8 * a.itemsize) for a in (actual, expected))
        _assert_few_steps(abs(one - other))
        return
    format, element = expected.format, expected.format.element
    assert actual.format == format
    scales, wanted = linear_scales(actual), linear_scales(expected)
    if format.scale is mg.f32:
        # It follows the block's largest value, so its step is that of bf16.
        _assert_few_steps(np.ceil(abs(scales / wanted - 1) / 2**-7))
    else:
        _assert_few_steps(abs(scales.astype(int) - wanted))
    one, other = (_rank(unpack(q.data, element), element.bits) for q in (actual, expected))
    comparable = (scales == wanted).repeat(one.shape[-1] // scales.shape[-1], -1)
    _assert_few_steps(abs(one - other)[comparable])
