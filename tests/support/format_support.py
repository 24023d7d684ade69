"""Formats drawn at random, tensors in them, and their values by a decoding of the tests' own."""

import formulas
import numpy as np
from support import bf16, f16, f32

import mirgen as mg

INT4 = mg.Format("int4", mg.i4, 128, mg.bf16)
INT4_ZERO = mg.Format("int4_zero", mg.u4, 128, mg.bf16, zero="integer")

_SCALE_TYPES = {mg.f32: f32, mg.bf16: bf16, mg.f16: f16}
_BLOCKS = [2, 8, 16, 32, 48, 64, 128, 192, None, "matrix", (1, 128), (5, 20), (16, 64), (128, 128)]


def random_format(seed):
    """Neighbouring seeds differ in element, block and scale."""
    rng = np.random.default_rng(seed)
    table = mg.Table(rng.standard_normal(16) * rng.choice([0.05, 1, 40]))
    element = [mg.u4, mg.e2m1, mg.i4, table, mg.e4m3, mg.u8, mg.i8][seed % 7]
    scale = [mg.bf16, mg.f32, mg.e4m3, mg.f16, mg.e8m0][seed % 5]
    zeros = [None] if element not in (mg.u4, mg.u8) else ["integer"]
    zeros += ["offset"] * (element in (mg.u4, mg.u8, mg.i4, mg.i8) and scale is not mg.e8m0)
    return mg.Format(
        f"drawn{seed}",
        element,
        _BLOCKS[rng.integers(len(_BLOCKS))],
        scale,
        global_scale=bool(rng.random() < 0.25),
        zero=zeros[rng.integers(len(zeros))],
    )


def row_length(format, about):
    """Not whole units or, where the format allows it, whole blocks."""
    step = format.block if isinstance(format.block, int) else 32
    step = np.lcm(step, 32)
    return int(-(-about // step) * step)


def levels(element):
    if isinstance(element, mg.Table):
        return np.array(element.values)
    codes = np.arange(2**element.bits)
    if element in (mg.i4, mg.i8):
        return np.where(codes < len(codes) // 2, codes, codes - len(codes)).astype(float)
    is_float = element in (mg.e2m1, mg.e4m3)
    return (formulas.code_value(codes, element) if is_float else codes).astype(float)


def _block(format, shape):
    rows, columns = shape[-2:]
    named = {None: (1, columns), "matrix": (rows, columns)}
    block = named.get(format.block, format.block)
    return block if isinstance(block, tuple) else (1, block)


def per_element(part, format, shape):
    """For a matrix, or a bank of them."""
    rows, columns = _block(format, shape)
    return part[..., np.arange(shape[-2]) // rows, :][..., np.arange(shape[-1]) // columns]


def scale_values(stored, format):
    return formulas.scale_value(stored, format).astype(float)


def global_scales(q):
    given = 1.0 if q.global_scale is None else q.global_scale
    return np.reshape(given, (-1, 1, 1) if len(q.shape) > 2 else (1, 1)).astype(float)


def values_of(q):
    """In float64."""
    if not isinstance(q, mg.QuantizedTensor):
        return q.astype(float)
    format, data = q.format, q.data
    if format.element.bits == 4:
        data = np.stack([data % 16, data // 16], -1).reshape(q.shape)
    values = levels(format.element)[data]
    if format.zero == "integer":
        values = values - per_element(q.zeros, format, q.shape)
    values = values * per_element(scale_values(q.scales, format), format, q.shape)
    if format.zero == "offset":
        values = values + per_element(scale_values(q.zeros, format), format, q.shape)
    return values * global_scales(q)


def _stored(values, format):
    if format.scale is mg.e8m0:
        return (np.round(np.log2(values)) + 127).astype(np.uint8)
    if format.scale is mg.e4m3:
        return formulas.nearest_code(values, mg.e4m3)
    return values.astype(_SCALE_TYPES[format.scale])


def random_tensor(format, *shape, seed=0, negative=True):
    """Any codes but NaN, under uneven scales. Without `negative`, no code is."""
    rng, own = np.random.default_rng([seed, *shape]), levels(format.element)
    codes = rng.choice(np.flatnonzero(own >= (-np.inf if negative else 0)), shape).astype(np.uint8)
    data = codes if format.element.bits == 8 else codes[..., 0::2] + 16 * codes[..., 1::2]
    rows, columns = _block(format, shape)
    blocks = (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    top = np.nanmax(abs(own))
    scales = np.exp2(rng.uniform(-2, 2, blocks)) * (2**-5 if format.scale is mg.e4m3 else 1 / top)
    zeros = None
    if format.zero == "integer":
        zeros = rng.integers(len(own), size=blocks, dtype=np.uint8)
    elif format.zero:
        zeros = _stored(scales * top * rng.uniform(-0.7, 0.2, blocks), format)
    factors = rng.uniform(0.5, 2, shape[0] if len(shape) > 2 else 1).astype(f32)
    factors = factors if format.global_scale else None
    return mg.QuantizedTensor(format, data, _stored(scales, format), factors, zeros=zeros)


def assert_within(actual, exact, tolerance=5e-3):
    """In norm; and no element, such as one at an edge, is off by much more than the rest."""
    assert actual.shape == exact.shape
    error = actual.astype(float) - exact
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(exact)
    typical = np.sqrt(np.mean(exact**2, -1, keepdims=True))
    assert np.all(abs(error) <= tolerance * (abs(exact) + 8 * typical))
