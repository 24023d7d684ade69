"""Operators made from a lambda and sample arrays."""

import inspect

import numpy as np

import mirgen as mg
from mirgen.check.comparison import compare
from mirgen.check.devices import EMULATOR, Gpu, Host
from mirgen.ir.types import TENSOR_TYPES

tokens, slots, width = mg.Dim("tokens"), mg.Dim("slots"), mg.Dim("width")
_TYPES = {dtype.numpy: dtype for dtype in TENSOR_TYPES}


def operator(body, kind=mg.operator, **tensors):
    def case(*values):
        return body(*values)

    places = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in tensors]
    case.__signature__ = inspect.Signature(places)
    return kind(**tensors)(case)


def like(array, *leading, **options):
    """The declaration of an array whose first axes are these dims, or else `tokens`."""
    leading = leading or (tokens,)
    return mg.Tensor(_TYPES[array.dtype], *leading, *array.shape[len(leading) :], **options)


def variant_of(operator):
    [variant] = operator._launcher.listed_variants
    return variant


def kernels_of(operator, capability=90):
    return [one for one in variant_of(operator).plan.kernels if one.runs_on(capability)]


def notes_of(operator):
    return [note for kernel in kernels_of(operator) for note in kernel.notes]


def assert_agrees(backend, operator, *arrays, arrangement="dense"):
    """With the reference, within its bounds, and with guard bytes around every array."""
    devices = {"emulator": EMULATOR, "emulator900": Host("emulator", 90)}
    arguments = dict(zip(variant_of(operator).declaration.parameters, arrays, strict=True))
    device = devices.get(backend.name) or Gpu()
    compare(operator._launcher, variant_of(operator), arguments, device, arrangement)


def assert_close(actual, expected, tolerance=1e-5):
    expected = np.asarray(expected, np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance * scale)
