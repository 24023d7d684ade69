"""What a spec may ask of the schedule."""

import attrs

from mirgen.language.locations import mistake

WARP = 32
MAX_THREADS = 1024


@attrs.frozen(kw_only=True)
class Schedule:
    """The block geometry of a row operator. The model chooses whatever is left out.

    `vector` is the number of neighbouring values that a thread handles at a time.
    """

    threads_per_row: int | None = None
    rows_per_block: int | None = None
    vector: int | None = None

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if value is not None and (type(value) is not int or value < 1):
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
