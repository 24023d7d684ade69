"""The geometry of a kernel of Hopper's family."""

from __future__ import annotations

import math
from typing import Any, Self

import attrs

from mirgen.compiler.fusion import EPILOGUE_WIDTH
from mirgen.compiler.products.hopper.costs import handover_stages
from mirgen.compiler.products.problem import Problem
from mirgen.compiler.products.tiling import MAX_STAGES, WARPGROUP, Shape, Tiling
from mirgen.ir.packing import PANEL
from mirgen.ir.requests import WARP
from mirgen.plan.abi import LOCKER_ROOM

_SHARED = 228 * 1024
# What the driver takes for each block, and what its barriers may.
_RESERVED_SHARED, _CONTROL_BYTES = 1024, 1024
# Where a warp has an epilogue to itself: the tokens that it takes at a time, and the room for each.
_WARP_BATCH, _WARP_ROW_BYTES = 4, 4 * 152
_STRIP_TOKENS, _STRIP_BYTES = 16, 16 * 2 * PANEL
# So that templates/matmul/division.cu.j2 can count in 32 bits.
_MOST_DIVIDED_STAGES = 2**15


@attrs.frozen(kw_only=True)
class HopperTiling(Tiling):
    template = "matmul/hopper.cu.j2"
    capability = 90
    uses_maps = True

    @classmethod
    def fit(cls, problem: Problem, shape: Shape) -> Self:
        # However few its tokens, a wgmma holds up decoding for as long as two mma.sync do. FP4 as
        # stored is also cheaper to decode for mma.sync, which can take K in any order.
        is_stored_fp4 = any(one.bits == 4 and not one.packed for one in problem.passes)
        uses_wgmma = problem.promotes or shape.tokens > (32 if is_stored_fp4 else 8)
        tiling = attrs.evolve(super().fit(problem, shape), uses_wgmma=uses_wgmma)
        if tiling._may_hold(problem):
            holding = attrs.evolve(tiling, holds=True, units=shape.units, stages=MAX_STAGES)
            holding = holding.shrunk(problem)
            # Scales as stored cost as much to copy for a short stage as for a long one.
            is_stored = any(one.has_stored_scales for one in problem.passes)
            if holding.stages >= 3 and not (is_stored and holding.units < tiling.units):
                tiling = holding
        return attrs.evolve(tiling, pair=2) if tiling._gains_from_a_pair(problem) else tiling

    @property
    def _is_large(self) -> bool:
        shares = self.split * self.cluster * self.blocks_per_sm
        return self.tokens >= 64 and self.teams > 1 and shares == 1

    def _may_hold(self, problem: Problem) -> bool:
        many = "columns" if self.is_transposed(problem) else "rows"
        is_plain = (problem.width, problem.span) == (EPILOGUE_WIDTH, 1)
        return self._is_large and is_plain and many in problem.light_axes

    def _gains_from_a_pair(self, problem: Problem) -> bool:
        """It saves about 2% in the widest tile of 16-bit weights, and slows every other."""
        own, across = problem.passes[0], self.across(problem)
        return (
            self._is_large
            and self.tokens == 4 * PANEL
            and problem.groups is None
            and len(problem.passes) == 1
            and (own.bits, own.gathers) == (16, False)
            and isinstance(across, int)
            and across % 2 == 0
        )

    @property
    def kind(self) -> str:
        return "wgmma" if self.uses_wgmma else "tma"

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.teams * self.split + 1)

    @property
    def shared_budget(self) -> int:
        return _SHARED // self.blocks_per_sm - _RESERVED_SHARED - _CONTROL_BYTES

    def shared_bytes(self, problem: Problem) -> int:
        """The next tile's copies are under way during the epilogue."""
        return self.stages * self.stage_bytes(problem) + self.epilogue_bytes(problem)

    def copy_threads(self, problem: Problem) -> int:
        by_hand = any(
            one.gathers or one.has_stored_scales or one.has_x_scales for one in problem.passes
        )
        return WARPGROUP if by_hand else WARP

    def own_context(self, problem: Problem) -> dict[str, Any]:
        return {
            "widths": self.widths(problem),
            "prefetched_stages": _prefetched_stages(problem),
            "registers": self.registers(problem),
            # A small tile's promotion is too short to be worth hiding.
            "takes_turns": problem.promotes
            and self.tokens >= 64
            and self.teams > self.split == self.cluster == 1,
            "control_bytes": _CONTROL_BYTES,
            # Decoding then goes on under the last products, but a stage is freed later. With scales
            # from global memory, ptxas would wait for each product.
            "runs_on": self.tokens >= 128
            and problem.groups is None
            and all(one.decodes and one.block for one in problem.passes)
            and not problem.promotes,
            # Of a unit's four, those that are decoded at once. Many sums leave room for only one.
            "steps": 1 if self.depth * problem.products > 1 or self.tokens > 128 else 2,
            "handover": handover_stages(problem, self),
            "strips_a_stage": min(max(math.ceil(self._strips / self.stage_count(problem)), 2), 4),
        }

    @property
    def is_persistent(self) -> bool:
        return self.cluster == 1

    def registers(self, problem: Problem) -> tuple[int, int] | None:
        shares = {(2, 1): (72, 216), (3, 1): (56, 152), (1, 2): (56, 200)}
        gathers = any(one.gathers for one in problem.passes)
        if problem.promotes and not (gathers and self.is_transposed(problem)):
            shares[2, 1] = (56, 224) if gathers or problem.groups is not None else (40, 232)
        key = (self.teams * self.split, self.blocks_per_sm)
        return shares.get(key) if self.tokens >= 32 else None

    def is_transposed(self, problem: Problem) -> bool:
        """See templates/matmul/transposed.cu.j2."""
        return (
            (self.tokens, self.teams, self.split, self.cluster) == (2 * PANEL, 2, 1, 1)
            and problem.width == EPILOGUE_WIDTH
            and (problem.span < 2 * PANEL or min(problem.spans) > EPILOGUE_WIDTH)
            and all(
                one.has_x_scales and not one.decodes and one.rows_per_scale % (2 * PANEL) == 0
                for one in problem.passes
            )
        )

    def width(self, problem: Problem) -> int:
        lanes = WARP // _WARP_BATCH
        is_wide = self.is_transposed(problem) and problem.span > lanes * problem.width
        return problem.span // lanes if is_wide else problem.width

    def batch(self, problem: Problem) -> int:
        return _WARP_BATCH if self.is_transposed(problem) else super().batch(problem)

    def crew(self, problem: Problem) -> int:
        is_shared = self.is_transposed(problem) and not self.holds
        return self.teams if is_shared else super().crew(problem)

    def items(self, problem: Problem) -> int:
        if not self.is_transposed(problem):
            return super().items(problem)
        return self.teams * self.depth * PANEL // (WARP // _WARP_BATCH * self.width(problem))

    @property
    def _strips(self) -> int:
        """Of a team's results. See templates/matmul/held.cu.j2."""
        return self.depth * self.tokens // _STRIP_TOKENS

    def epilogue_bytes(self, problem: Problem) -> int:
        if self.holds:
            rows = PANEL if self.is_transposed(problem) else self.tokens
            return self.teams * (self._strips * _STRIP_BYTES + 8 * rows)
        if not self.is_transposed(problem):
            return super().epilogue_bytes(problem)
        return self.teams * WARPGROUP // WARP * _WARP_BATCH * _WARP_ROW_BYTES

    def can_share_tiles(self, problem: Problem) -> bool:
        sums = 4 * PANEL * self.tokens * self.sum_panels(problem)
        if self.parts > 1:
            return (
                problem.groups is None
                and len(problem.passes) == self.cluster == self.blocks_per_sm == 1
                and self.stage_count(problem) <= _MOST_DIVIDED_STAGES
                and sums <= LOCKER_ROOM
            )
        # Each block of a cluster needs a stage to carry its tile, and the last room for all sums.
        shortest = min(one.unit_count for one in problem.passes)
        return self.cluster == 1 or (
            problem.groups is None
            and shortest > (self.cluster - 1) * self.split * self.units
            and (self.cluster - 1) * sums <= self.stages * self.stage_bytes(problem)
        )

    def widths(self, problem: Problem) -> tuple[int, ...]:
        tokens = self.tokens
        is_long = any(one.has_tiny_blocks for one in problem.passes)
        if is_long or self.teams > 2 or self.is_transposed(problem):
            return (tokens,)
        if problem.groups is not None and tokens <= 96:
            return self._small_group_widths(problem)
        if len(problem.passes) > 1 or tokens < 64 or self.cluster > 1:
            return (tokens,)
        # Below half, a smaller tiling serves better. INT8 has no wgmma for 40 or 56.
        step = 16 if tokens > 64 or problem.promotes else 8
        widths = tuple(range(tokens // 2 // step * step + step, tokens + 1, step))
        return widths if problem.groups is None else widths[-4:]

    def _small_group_widths(self, problem: Problem) -> tuple[int, ...]:
        """Their loops take turns, so they must fit in the instruction cache together."""
        step = 8 if self.tokens <= 32 else 16 if self.tokens <= 64 else 32
        widths = (*range(max(step, 16), self.tokens, step), self.tokens)
        if len(problem.passes) > 1:
            return widths[-1:] if self.uses_wgmma else widths
        return widths if self.uses_wgmma else widths[-2:]


def _prefetched_stages(problem: Problem) -> int:
    """Of a block's first weights, while the kernel before runs.

    Its copies queue behind these, and a dense block starts too late to hide more than one.
    A grouped one starts sooner, but 16-bit weights only take time from the product before.
    """
    if problem.groups is None:
        return 1
    return 2 if problem.passes[0].packed else int(problem.passes[0].decodes)
