"""How a kernel sees the array behind one buffer."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import attrs

from mirgen.errors import MirgenError
from mirgen.ir.formats import Format
from mirgen.ir.layouts import LINEAR, TILED, Layout, matrices_and_rows
from mirgen.plan.abi import Matrices
from mirgen.runtime.formulas import HasFormulas
from mirgen.runtime.views import View


@attrs.frozen
class Placement(HasFormulas):
    name: str
    slot: int
    # None where a number stands for the array, or where a global scale is left out.
    view: View | None
    # The buffer's own axes, where several of the array's may be one.
    shape: tuple[int, ...]
    layout: Layout = LINEAR
    bank: bool = False
    # For packed weights.
    format: Format | None = None
    is_number: bool = False
    # Whether it came as `out=`.
    is_out: bool = False

    @property
    def array(self) -> View:
        assert self.view is not None
        return self.view

    def stride(self, axis: int) -> int:
        strides = self.array.strides
        place = len(strides) - len(self.shape) + axis
        return strides[place] if place >= 0 and self.array.size else 0

    def rows(self) -> tuple[int, int, int]:
        """A RowStride."""
        *outer, (run, step) = self._runs(len(self.array.shape) - len(self.shape) + 1)
        return (step, run, outer[0][1] - run * step) if outer else (step, 0, 0)

    def scale_layout(self) -> tuple[int, int, int, int, int]:
        """A ScaleLayout. For tiled or shared scales, `shape` is as the caller's data has it."""
        view = self.array
        if self.layout.is_tiled:
            if view.size and view.strides[-1] != 1:
                raise MirgenError(f"{self.name} is tiled, and must be contiguous")
            rows = matrices_and_rows(self.shape, self.bank)[1] if self.bank else 0
            return rows, view.strides[0], 0, 0, TILED.across(self.shape[-1])
        if abs(view.strides[-1]) * max(view.shape[-1], 4) >= 2**31:
            raise MirgenError(f"the columns of {self.name} are too far apart; make it contiguous")
        if self.layout.shared_rows > 1:
            rows = matrices_and_rows(self.shape, self.bank)[1] if self.bank else 0
            return rows, view.strides[0], view.strides[-2], view.strides[-1], 0
        *outer, (run, step) = self._runs(len(view.shape) - 1)
        return (run if outer else 0), (outer[0][1] if outer else 0), step, view.strides[-1], 0

    def factor(self) -> tuple[int, int]:
        """A Factor's stride and run."""
        if self.view is None or self.view.size <= 1:
            return 0, 0
        run = math.prod(self.shape) // self.view.size
        return max(self.view.strides, key=abs), run if run > 1 else 0

    def matrices(self) -> Matrices:
        view, size = self.array, self.array.itemsize
        if len(self.shape) == 3:
            runs = [*view.runs(len(view.shape) - 2), (view.shape[-2], view.strides[-2])]
        else:
            runs = [(1, 0), *view.runs(len(view.shape) - 1)]
        if len(runs) > 2:
            raise MirgenError(
                f"{self.name} has strides {view.strides}, and its leading axes do not merge into "
                "one; make it contiguous"
            )
        (count, matrix_stride), (rows, row_stride) = runs
        return Matrices(count, rows, view.shape[-1] * size, matrix_stride * size, row_stride * size)

    def _runs(self, axes: int) -> list[tuple[int, int]]:
        runs = self.array.runs(axes)
        if len(runs) > 2:
            raise MirgenError(
                f"{self.name} has strides {self.array.strides}, and its leading axes cannot be "
                "walked as rows; make it contiguous"
            )
        return runs

    def strides_align(self, alignment: int) -> bool:
        """Whether every row starts on `alignment` bytes if the first does, with no gaps to add."""
        view = self.array
        if self.layout.is_tiled or not view.size:
            return True
        leading = len(view.shape) - len(self.shape) + 1
        strides = view.strides[:-1] if alignment > view.itemsize else ()
        merged = len(view.runs(leading)) == 1
        return merged and all(stride * view.itemsize % alignment == 0 for stride in strides)


@attrs.frozen
class Bindings(HasFormulas):
    """What a call gives to each name of a program."""

    placements: Mapping[str, Placement]
    # The slot of each Scalar.
    scalars: Mapping[str, int]
    sizes: Mapping[str, int]
    # Global scales that pass from an input into an array of `out`: (target, source).
    copies: Sequence[tuple[Placement, Placement]]
