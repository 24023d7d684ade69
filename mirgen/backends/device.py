"""What the runtime needs of a place where kernels run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from mirgen.plan.kernels import Card
from mirgen.plan.targets import Target

# The grid, the block and the bytes of dynamic shared memory, as seven words that may be rewritten.
Geometry: TypeAlias = Any
GRID, SHARED_BYTES = 0, 6


class Device(Protocol):
    """A `stream` is a handle on a GPU. In the emulator it lists the arrays that may be touched."""

    card: Card

    @property
    def target(self) -> Target: ...

    @property
    def options(self) -> Hashable:
        """Prepared launches serve for as long as this stays the same."""

    def context_test(self) -> Callable[[], bool]:
        """Whether the calling thread can launch. It is for one thread at a time."""

    def push_context(self) -> None: ...

    def pop_context(self) -> None: ...

    def function(self, source: str, entry: str, shared_bytes: int, label: str) -> Any: ...

    def launcher(
        self, function: Any, block: tuple[int, int], parameters: int
    ) -> tuple[Callable[[Any], None], Geometry]: ...

    def map_encoder(self, box_bytes: int) -> Callable[[int, Sequence[int]], bytes]: ...

    def lockers(self) -> int:
        """The address of the memory through which blocks pass their sums. It starts as zeros."""

    def fill(self, address: int, word: int, count: int, stream: Any) -> None: ...

    def clear(self, address: int, size: int, stream: Any) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: Any) -> None: ...
