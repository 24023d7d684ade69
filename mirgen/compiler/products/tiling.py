"""The geometry of a matrix-product kernel. templates/matmul/base.cu.j2 explains its parts."""

from __future__ import annotations

import math

import attrs

from mirgen.ir.dims import Term, ceil_divide, join
from mirgen.ir.requests import WARP

# The rows of a panel of weights, and the columns of a unit.
PANEL = 64
WARPGROUP = 128
_SWIZZLE_BYTES = 1024
_STAGED_ROW_BYTES = 4 * (PANEL + 4)


@attrs.frozen
class Pass:
    """One walk along K, of one x against one or two weights."""

    length: int
    products: int
    bits: int
    block: int | None
    packed: bool
    gathers: bool
    scales_sums: bool

    @property
    def row_bytes(self) -> int:
        """Of one row of a unit."""
        return PANEL * self.bits // 8

    @property
    def has_stored_scales(self) -> bool:
        return self.block is not None and not self.packed

    def panel_bytes(self, units: int) -> int:
        """Of so many units in shared memory. Scales as stored are as ScaleCopier leaves them."""
        scales = units * PANEL // self.block if self.block else 0
        if self.block and not self.packed:
            scales = 4 * (math.ceil(scales / 4) + (self.length // self.block % 4 > 0))
        return PANEL * (units * self.row_bytes + scales)

    @property
    def is_whole_pieces(self) -> bool:
        """Whether its rows end on 16 bytes, as asynchronous copies need."""
        return self.length * (16 if self.packed else self.bits) % 128 == 0


@attrs.frozen
class Problem:
    rows: Term
    columns: Term
    groups: Term | None
    jobs: int
    # In each job.
    products: int
    passes: tuple[Pass, ...]

    @property
    def width(self) -> int:
        """The neighbouring columns that the epilogue takes at once."""
        return math.gcd(self.columns, 8) if isinstance(self.columns, int) else 1

    @property
    def suits_hopper(self) -> bool:
        """Scaling each block's sum would stall wgmma."""
        return not any(one.scales_sums for one in self.passes)

    @property
    def prefetched_stages(self) -> int:
        """Of a block's first weights, while the kernel before runs.

        Its copies queue behind these, and a dense block starts too late to hide more than one.
        A grouped one starts sooner, but 16-bit weights only take time from the product before.
        """
        if self.groups is None:
            return 1
        return 2 if self.passes[0].packed else 0 if self.passes[0].bits == 16 else 1


@attrs.frozen
class Tiling:
    # Whether it is of Hopper's family, with TMA and a ring of stages; and if so, how it multiplies.
    hopper: bool
    uses_wgmma: bool
    tokens: int
    teams: int
    depth: int
    split: int
    units: int
    stages: int
    blocks_per_sm: int
    aligned: bool = True
    # The blocks that share a tile of a dense product, and take turns along K.
    cluster: int = 1

    @property
    def name(self) -> str:
        hopper = "wgmma" if self.uses_wgmma else "tma"
        family = hopper if self.hopper else "mma" if self.aligned else "unaligned"
        split = f"_split{self.split}" if self.split > 1 else ""
        thin = "_thin" if self.blocks_per_sm > 2 else ""
        cluster = f"_cluster{self.cluster}" if self.cluster > 1 else ""
        return f"{family}_{PANEL * self.teams * self.depth}x{self.tokens}{split}{thin}{cluster}"

    @property
    def is_persistent(self) -> bool:
        """Whether a block takes one tile after another."""
        return self.hopper and self.cluster == 1

    def suits_cluster(self, problem: Problem) -> bool:
        """Each block needs a stage to carry its tile, and the last needs room for all sums."""
        shortest = min(math.ceil(one.length / PANEL) for one in problem.passes)
        sums = 4 * PANEL * self.tokens * self.sum_panels(problem)
        return self.cluster == 1 or (
            self.hopper
            and problem.groups is None
            and shortest > (self.cluster - 1) * self.split * self.units
            and (self.cluster - 1) * sums <= self.stages * self.stage_bytes(problem)
        )

    def sum_panels(self, problem: Problem) -> int:
        """The panels of sums that a block holds."""
        return self.teams * self.split * self.depth * problem.products

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.teams * self.split + self.hopper)

    @property
    def registers(self) -> tuple[int, int] | None:
        """For a copying thread and a multiplying one, where an even share would be too few."""
        shares = {(2, 1): (72, 216), (3, 1): (56, 152), (1, 2): (56, 200)}
        key = (self.teams * self.split, self.blocks_per_sm)
        return shares.get(key) if self.hopper and self.tokens >= 32 else None

    def tile_rows(self, problem: Problem) -> Term:
        """Dense tiles share the rows evenly, since TMA takes ten cycles for each past the last."""
        if problem.groups is not None:
            return self.tokens
        tiles = ceil_divide(problem.rows, self.tokens)
        at_least_one = join("-", join("+", tiles, 1), join("min", tiles, 1))
        return join("//", join("+", problem.rows, join("-", at_least_one, 1)), at_least_one)

    def copy_threads(self, problem: Problem) -> int:
        if not self.hopper:
            return self.threads
        by_hand = any(one.gathers or one.has_stored_scales for one in problem.passes)
        return WARPGROUP if by_hand else WARP

    def batch(self, problem: Problem) -> int:
        """The tokens that the epilogue passes through shared memory at a time."""
        most = 8 if problem.width <= 2 else 32 if self.split == 1 and self.tokens > 32 else 16
        return min(self.tokens, most)

    def items(self, problem: Problem) -> int:
        """The chunks of one token that a thread stores."""
        threads = WARPGROUP * self.split // self.batch(problem)
        return max(1, self.depth * PANEL // problem.width >> threads.bit_length() - 1)

    def widths(self, problem: Problem) -> tuple[int, ...]:
        """The token counts that have a main loop of their own, so that a small group costs less.

        Wider tiles, and those of more teams, would spill registers. The loops must also fit in the
        instruction cache together, which rules out some.
        """
        tokens = self.tokens
        if not self.hopper or problem.groups is None or tokens > 96 or self.teams > 2:
            return (tokens,)
        step = 8 if tokens <= 32 else 16 if tokens <= 64 else 32
        widths = (*range(max(step, 16), tokens, step), tokens)
        if len(problem.passes) > 1:
            return widths[-1:] if self.uses_wgmma else widths
        return widths if self.uses_wgmma else widths[-2:]

    def pitch(self, own: Pass) -> int:
        """The bytes of a row of stored weights in shared memory: as many units as fit in 128."""
        return own.row_bytes * math.gcd(128 // own.row_bytes, self.split * self.units)

    def stage_bytes(self, problem: Problem) -> int:
        units = self.split * self.units
        weights = max(one.products * one.panel_bytes(units) for one in problem.passes)
        size = units * 2 * PANEL * self.tokens + self.teams * self.depth * weights
        return -(-size // _SWIZZLE_BYTES) * _SWIZZLE_BYTES

    def shared_bytes(self, problem: Problem) -> int:
        epilogue = self.sum_panels(problem) * self.batch(problem) * _STAGED_ROW_BYTES
        ring = self.stages * self.stage_bytes(problem)
        # On Hopper, the next tile's copies are under way during the epilogue.
        return ring + epilogue if self.hopper else max(ring, epilogue)
