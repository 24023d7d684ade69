"""What a spec may ask of the schedule."""

import attrs

from mirgen.ir.locations import mistake

WARP = 32
MAX_THREADS = 1024
_TILES = [(rows, columns) for rows in (8, 16, 32, 64, 128) for columns in (64, 128, 256)]


@attrs.frozen(kw_only=True)
class Schedule:
    """The block geometry of a kernel. The model chooses whatever is left out.

    `vector` is the number of neighbouring values that a thread handles at a time. A matrix product
    takes `tile`, the rows and columns of its result that a block computes, and `stages`.
    """

    threads_per_row: int | None = None
    rows_per_block: int | None = None
    vector: int | None = None
    tile: tuple[int, int] | None = None
    stages: int | None = None

    def __attrs_post_init__(self) -> None:
        if self.tile is not None and self.tile not in _TILES:
            raise mistake(
                "impossible schedule: tile is (rows, columns), with 8, 16, 32, 64 or 128 rows and "
                f"64, 128 or 256 columns, not {self.tile!r}"
            )
        if self.stages == 1:
            raise mistake("impossible schedule: stages must be at least 2")
        for name, value in attrs.asdict(self).items():
            if name != "tile" and value is not None and (type(value) is not int or value < 1):
                raise mistake(f"impossible schedule: {name} must be a positive int, not {value!r}")
        threads = self.threads_per_row
        if threads and threads % WARP and WARP % threads:
            raise mistake(
                f"impossible schedule: threads_per_row must divide {WARP} or be a multiple of it, "
                f"not {threads}"
            )
        block = (threads or 1) * (self.rows_per_block or 1)
        if block > MAX_THREADS:
            raise mistake(f"impossible schedule: a block of {block} threads is over {MAX_THREADS}")
        if threads and self.rows_per_block and block % WARP:
            raise mistake(f"impossible schedule: a block of {block} threads is not whole warps")
        if self.vector not in (None, 1, 2, 4, 8, 16, 32):
            raise mistake(
                f"impossible schedule: vector must be a power of two up to 32, not {self.vector}"
            )
