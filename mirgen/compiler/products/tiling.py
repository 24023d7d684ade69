"""The geometry of a matrix-product kernel. templates/matmul/base.cu.j2 explains its parts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import attrs

from mirgen.compiler.products.problem import Pass, Problem
from mirgen.ir.dims import Term, ceil_divide, join
from mirgen.ir.packing import PANEL
from mirgen.plan.kernels import MULTIPROCESSORS

WARPGROUP = 128
MAX_STAGES = 8
_SWIZZLE_BYTES = 1024
_STAGED_ROW_BYTES = 4 * (PANEL + 4)


@attrs.frozen
class Shape:
    """What is asked of a tiling. Unlike one, it outlasts a change to the kernels."""

    tokens: int
    teams: int = 1
    slots: int = 1
    split: int = 1
    units: int = 1
    # For each multiprocessor.
    blocks: int = 1
    # The blocks that share a tile of a dense product, and take turns along K.
    cluster: int = 1
    # The most parts into which a dense tile is cut along K, to even out the last wave.
    parts: int = 1

    @property
    def is_shared(self) -> bool:
        return self.cluster * self.parts > 1


@attrs.frozen(kw_only=True)
class Tiling(ABC):
    """A Shape that is fitted to a problem. Each family has a class of its own."""

    template: ClassVar[str]
    # That of the one GPU whose instructions it needs.
    capability: ClassVar[int | None] = None
    # Whether matrices are read through tensor maps, and not by their addresses.
    uses_maps: ClassVar[bool] = False

    tokens: int
    teams: int
    depth: int
    split: int
    units: int
    stages: int
    blocks_per_sm: int
    cluster: int
    parts: int
    uses_wgmma: bool = False
    # The blocks that share their copies of x.
    pair: int = 1
    # Whether a team keeps its results in shared memory, and stores them during its next tile.
    holds: bool = False
    aligned: bool = True

    @classmethod
    def fit(cls, problem: Problem, shape: Shape) -> Self:
        depth = max(1, shape.slots // problem.products)
        if PANEL * depth < problem.span and shape.teams != 2:
            shape = attrs.evolve(shape, teams=2, split=1, blocks=1)
        return cls(
            tokens=shape.tokens,
            teams=shape.teams,
            depth=depth,
            split=shape.split,
            units=shape.units,
            stages=MAX_STAGES,
            blocks_per_sm=shape.blocks,
            cluster=shape.cluster,
            parts=shape.parts,
        ).shrunk(problem)

    def shrunk(self, problem: Problem) -> Self:
        """With as many stages as fit. Stages shrink until there are three."""
        tiling = self
        while tiling.shared_bytes(problem) > tiling.shared_budget:
            if tiling.stages > 3 or tiling.units * tiling.split == 1:
                tiling = attrs.evolve(tiling, stages=tiling.stages - 1)
            elif tiling.units > 1:
                # Rows as stored are copied in boxes of two or four units.
                is_packed = all(one.packed for one in problem.passes)
                fewer = tiling.units - 1 if is_packed and tiling.units <= 4 else tiling.units // 2
                tiling = attrs.evolve(tiling, units=fewer, stages=MAX_STAGES)
            else:
                tiling = attrs.evolve(tiling, split=tiling.split // 2, stages=MAX_STAGES)
        return tiling

    @property
    @abstractmethod
    def kind(self) -> str:
        """The first word of its name."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @property
    @abstractmethod
    def shared_budget(self) -> int:
        """The dynamic shared memory that one block may have."""

    @abstractmethod
    def shared_bytes(self, problem: Problem) -> int:
        """The template asserts that its layout fits in this."""

    @abstractmethod
    def copy_threads(self, problem: Problem) -> int: ...

    def own_context(self, problem: Problem) -> dict[str, Any]:
        """What only this family's template reads."""
        return {}

    @property
    def is_persistent(self) -> bool:
        """Whether a block takes one tile after another."""
        return False

    def registers(self, problem: Problem) -> tuple[int, int] | None:
        """For a copying thread and a multiplying one, where an even share would be too few."""
        return None

    def is_transposed(self, problem: Problem) -> bool:
        """Whether x is the tensor cores' first operand, and the weights their second."""
        return False

    def width(self, problem: Problem) -> int:
        """The neighbouring columns that a thread of the epilogue takes at once."""
        return problem.width

    def widths(self, problem: Problem) -> tuple[int, ...]:
        """The token counts that have a main loop of their own, so that fewer rows cost less."""
        return (self.tokens,)

    def can_share_tiles(self, problem: Problem) -> bool:
        """Whether the problem allows its `cluster` and `parts`."""
        return self.cluster == self.parts == 1

    @property
    def name(self) -> str:
        split = f"_split{self.split}" if self.split > 1 else ""
        thin = "_thin" if self.blocks_per_sm > 2 else ""
        shared = "".join(
            f"_{word}{count}"
            for word, count in (("cluster", self.cluster), ("parts", self.parts))
            if count > 1
        )
        return f"{self.kind}_{self.columns}x{self.tokens}{split}{thin}{shared}"

    @property
    def columns(self) -> int:
        return PANEL * self.teams * self.depth

    def across(self, problem: Problem) -> Term:
        """The tiles, or pairs of them, that share their rows."""
        return join("*", ceil_divide(problem.columns, self.columns * self.pair), problem.jobs)

    def fewest_rows(self, problem: Problem) -> int:
        """Of a dense tile that is made shorter than it could be, to fill the last wave."""
        across = self.across(problem)
        fills = self.is_persistent and self.parts == 1 and isinstance(across, int) and across > 0
        return self.widths(problem)[0] if fills else self.tokens

    def stage_count(self, problem: Problem) -> int:
        return max(math.ceil(problem.passes[0].unit_count / (self.split * self.units)), 1)

    def sum_panels(self, problem: Problem) -> int:
        """The panels of sums that a block holds."""
        return self.teams * self.split * self.depth * problem.products

    def tile_rows(self, problem: Problem) -> Term:
        """Dense tiles share the rows evenly, since TMA takes ten cycles for each past the last."""
        if problem.groups is not None:
            return self.tokens
        before_last = join("-", problem.rows, join("min", problem.rows, 1))
        down = join("+", join("//", before_last, self.tokens), 1)
        if (fewest := self.fewest_rows(problem)) < self.tokens:
            across = self.across(problem)
            blocks = join("//", join("*", MULTIPROCESSORS, self.blocks_per_sm), self.pair)
            waves = join("+", join("//", join("-", join("*", down, across), 1), blocks), 1)
            filling = join("//", join("*", waves, blocks), across)
            down = join("min", filling, join("+", join("//", before_last, fewest), 1))
        return join("+", join("//", before_last, down), 1)

    def batch(self, problem: Problem) -> int:
        """The tokens that the epilogue passes through shared memory at a time."""
        most = 8 if problem.width <= 2 else 32 if self.split == 1 and self.tokens > 32 else 16
        # The threads of one token must cover a span.
        threads = WARPGROUP * self.split * self.crew(problem)
        return min(self.tokens, most, threads * problem.width // problem.span)

    def crew(self, problem: Problem) -> int:
        """The teams that share an epilogue, so that it holds whole spans."""
        return math.ceil(problem.span / (PANEL * self.depth))

    def items(self, problem: Problem) -> int:
        """The chunks of one token that a thread stores."""
        crew = self.crew(problem)
        threads = WARPGROUP * self.split * crew // self.batch(problem)
        return max(1, crew * self.depth * PANEL // problem.width >> threads.bit_length() - 1)

    def held_registers(self, problem: Problem) -> int:
        """Of a multiplying thread, for its sums and for what a unit keeps in flight."""
        sums = self.depth * problem.products * self.tokens // 2
        if not (problem.promotes and self.uses_wgmma):
            return sums
        return sums + self.tokens // 2 + 32 * any(one.decodes for one in problem.passes)

    def pitch(self, own: Pass) -> int:
        """The bytes of a row of stored weights in shared memory: as many units as fit in 128."""
        return own.row_bytes * math.gcd(128 // own.row_bytes, self.split * self.units)

    def stage_bytes(self, problem: Problem) -> int:
        units = self.split * self.units
        weights = max(one.products * one.panel_bytes(units) for one in problem.passes)
        size = units * 2 * PANEL * self.tokens + self.teams * self.depth * weights
        if any(one.has_x_scales for one in problem.passes):
            size += units * 4 * (self.tokens + self.tokens % 16)
        return -(-size // _SWIZZLE_BYTES) * _SWIZZLE_BYTES

    def epilogue_bytes(self, problem: Problem) -> int:
        return self.sum_panels(problem) * self.batch(problem) * _STAGED_ROW_BYTES
