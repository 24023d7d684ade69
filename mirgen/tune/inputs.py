"""The arguments that candidates are checked and timed on."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mirgen.api.variant import Variant
from mirgen.check.devices import Device
from mirgen.check.roles import picked_shares, products, weight_parameter
from mirgen.check.routing import sample_routing
from mirgen.check.samples import sample_arguments, sample_sizes
from mirgen.check.transfers import size_of, uploaded
from mirgen.ir.dims import concrete

_MAX_CALLS = 256
# Past this, calls share copies of a bank, and only their routing keeps its matrices out of L2.
_MAX_WEIGHT_BYTES = 2 << 30


class Inputs:
    """Weights are made and uploaded once, for all row counts."""

    def __init__(self, variant: Variant, device: Device, groups: int) -> None:
        self.variant, self.device, self._groups = variant, device, groups
        self._rng = np.random.default_rng(0)
        names = set(map(weight_parameter, products(variant.program)))
        self._weight_names = sorted(names & set(variant.declaration.tensors))
        self._weights: dict[str, Any] = {}
        self._copies: list[dict[str, Any]] = []

    def sizes(self, rows: int) -> dict[str, int]:
        return sample_sizes(self.variant, rows, self._groups)

    def weight_elements(self, rows: int) -> int:
        return sum(map(math.prod, self._weight_shapes(rows).values()))

    def arguments(self, rows: int) -> dict[str, Any]:
        """In NumPy arrays."""
        if {name: one.shape for name, one in self._weights.items()} != self._weight_shapes(rows):
            self._weights, self._copies = {}, []
        given = self._weights | sample_routing(self.variant, self.sizes(rows), self._rng)
        arguments = sample_arguments(
            self.variant, rows, self._rng, self._groups, given=given, packer=self.device
        )
        self._weights = {name: arguments[name] for name in self._weight_names}
        return arguments

    def on_device(self, arguments: Mapping[str, Any], copy: int = 0) -> dict[str, Any]:
        """The latest `arguments`."""
        copy %= max(1, _MAX_WEIGHT_BYTES // (size_of(tuple(self._weights.values())) or 1))
        while len(self._copies) <= copy:
            self._copies.append(
                {name: uploaded(one, self.device) for name, one in self._weights.items()}
            )
        return {
            name: self._copies[copy][name] if name in self._weights else uploaded(one, self.device)
            for name, one in arguments.items()
        }

    def rotation(
        self, arguments: Mapping[str, Any], rows: int, footprint: int
    ) -> Iterator[dict[str, Any]]:
        """Copies on the device, each routed anew, that together read `footprint` bytes."""
        sizes = self.sizes(rows)
        shares = dict(picked_shares(self.variant.program, sizes))
        read = sum(size_of(value) * shares.get(name, 1) for name, value in arguments.items())
        for copy in range(min(max(2, math.ceil(footprint / (read or 1))), _MAX_CALLS)):
            routing = sample_routing(self.variant, sizes, self._rng)
            yield self.on_device({**arguments, **routing}, copy)

    def _weight_shapes(self, rows: int) -> dict[str, tuple[int, ...]]:
        tensors, settings = self.variant.declaration.tensors, self.variant.settings
        return {
            name: concrete(tensors[name].axes(settings), self.sizes(rows))
            for name in self._weight_names
        }
