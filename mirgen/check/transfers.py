"""Moves arguments to a device, and measures them."""

from typing import Any

import numpy as np

from mirgen.check.devices import Device
from mirgen.runtime.quantized import QuantizedTensor


def uploaded(value: Any, device: Device) -> Any:
    if isinstance(value, QuantizedTensor):
        return value._with_arrays(*(uploaded(part, device) for part in value._parts))
    if not isinstance(value, np.ndarray):
        return value
    # By its bytes, since CuPy cannot copy every NumPy type.
    dense = np.asarray(value, order="C")
    return device.view(device.upload(dense.reshape(-1).view(np.uint8)), 0, dense)


def size_of(value: Any) -> int:
    if isinstance(value, QuantizedTensor):
        value = value._parts
    return sum(map(size_of, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
