"""Compares results in norm, where they are too large for the reference's elementwise bounds."""

import numpy as np

from mirgen.check.comparison import MismatchError, refuse_stray_writes
from mirgen.check.guarded import Guarded

# In relative norm: of a product, of several launches in turn, and of any one row.
LAUNCH_TOLERANCE = 3e-3
PIPELINE_TOLERANCE = 1e-2
_ROW_TOLERANCE = 3e-2
# One rounding that falls the other way would outweigh fewer elements than this.
_FEWEST_FOR_NORM = 100
# A scale at a threshold takes a block of codes with it.
_BLOCK_BYTES = 16


class Closeness:
    """Admits the memories of `array` that are near `expected`."""

    def __init__(self, array: Guarded, expected: np.ndarray, tolerance: float) -> None:
        self._array, self._memory, self._tolerance = array, expected, tolerance
        self._expected = expected_rows = self._rows(expected)
        self._is_float = array.dtype.kind == "float" and array.dtype.bits >= 16
        self._overflows = False
        if self._is_float:
            values = expected_rows.astype(np.float32)
            finite = np.isfinite(values)
            self._overflows = not finite.all()
            # Whatever the call leaves as it was may be poison.
            values[~finite | (_bits(expected_rows) == _bits(self._rows(array.memory)))] = 0
            self._squares = np.einsum("ij,ij->i", values, values, dtype=np.float64)

    def check(self, memory: np.ndarray) -> None:
        if np.array_equal(memory, self._memory):
            return
        refuse_stray_writes(self._array, memory)
        actual = self._rows(memory)
        places = np.flatnonzero(_bits(actual) != _bits(self._expected))
        if not self._is_float:
            self._check_flips(places.size)
            return
        got, wanted = (one.ravel()[places].astype(np.float64) for one in (actual, self._expected))
        with np.errstate(invalid="ignore"):
            errors = np.where(np.isnan(got) & np.isnan(wanted), 0, got - wanted)
        if self._overflows:
            self._check_flips(np.count_nonzero(~np.isfinite(errors)))
            errors[~np.isfinite(errors)] = 0
        self._check_norms(np.bincount(places // actual.shape[1], errors**2, len(actual)))

    def _check_norms(self, errors: np.ndarray) -> None:
        # A row whose terms happen to cancel is held to the typical one's norm.
        far = ~(errors <= _ROW_TOLERANCE**2 * np.maximum(self._squares, self._squares.mean()))
        if far.any():
            raise MismatchError(
                f"{far.sum()} of {far.size} rows of {self._array.name} are off by over "
                f"{_ROW_TOLERANCE:.0%}, from row {far.argmax()} on"
            )
        error, whole = np.sqrt(errors.sum()), np.sqrt(self._squares.sum())
        if self._expected.size > _FEWEST_FOR_NORM and error > self._tolerance * whole:
            raise MismatchError(f"{self._array.name} is off by {error / whole:.1e} in norm")

    def _check_flips(self, count: int | np.intp) -> None:
        """For codes, integers and overflows, which have no small errors."""
        size = self._expected.size
        if count > self._tolerance * size + min(_BLOCK_BYTES, size // 8):
            raise MismatchError(f"{count} of {size} elements of {self._array.name} differ")

    def _rows(self, memory: np.ndarray) -> np.ndarray:
        values = np.atleast_1d(self._array.view(memory))
        return values.reshape(-1, values.shape[-1] or 1)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")
