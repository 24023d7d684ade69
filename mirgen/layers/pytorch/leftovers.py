"""The report of what `convert` leaves as it was."""

import re
from collections.abc import Iterator
from typing import Any


class Leftovers:
    def __init__(self, model: Any) -> None:
        self._total = sum(one.numel() for one in model.parameters())
        # The sizes of matrices, by the reason for leaving them and a name with * for each number.
        self._sizes: dict[str, dict[str, int]] = {}

    def add(self, reason: str, name: str, matrix: Any) -> None:
        sizes, pattern = self._sizes.setdefault(reason, {}), re.sub(r"\b\d+\b", "*", name)
        sizes[pattern] = sizes.get(pattern, 0) + matrix.numel()

    def add_module(self, reason: str, name: str, module: Any) -> None:
        for full_name, matrix in own_matrices(name, module):
            self.add(reason, full_name, matrix)

    def report(self) -> str | None:
        if not self._sizes:
            return None
        share = sum(sum(one.values()) for one in self._sizes.values()) / self._total
        lines = [f"  {', '.join(names)}: {reason}" for reason, names in self._sizes.items()]
        return "\n".join([f"convert left {share:.1%} of the parameters as they were:", *lines])


def own_matrices(name: str, module: Any) -> Iterator[tuple[str, Any]]:
    for full_name, parameter in module.named_parameters(name, recurse=False):
        if sum(size > 1 for size in parameter.shape) > 1 and not full_name.endswith("bias"):
            yield full_name, parameter
