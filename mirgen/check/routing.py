"""The integers that place a grouped product's rows, as a router and dispatch would make them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mirgen.api.variant import Variant
from mirgen.check.groups import extent_parameters, routed_ids, sample_groups
from mirgen.check.roles import integer_parameters, products
from mirgen.ir.declaration import is_present
from mirgen.ir.dims import concrete
from mirgen.ir.graph import TemplateLaunch
from mirgen.ir.ops import Op


def sample_routing(
    variant: Variant, sizes: Mapping[str, int], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """By parameter. It is empty for a variant without groups."""
    program, settings = variant.program, variant.settings
    if not program.groupings:
        return {}
    tensors = variant.declaration.tensors
    shapes = {
        name: concrete(tensor.axes(settings), sizes)
        for name, tensor in tensors.items()
        if is_present(settings[name])
    }
    values = sample_groups(program, sizes, rng, routed=True)
    if extent_parameters(program).isdisjoint(tensors):
        # A hand-written kernel makes the groups, so its ids say where each row goes.
        [groups] = concrete(program.groupings[0].rows.shape, sizes)
        for launch in program.launches:
            for buffer in launch.inputs.values() if isinstance(launch, TemplateLaunch) else ():
                if buffer.dtype.kind == "int" and shapes.get(buffer.name):
                    values[buffer.name] = routed_ids(shapes[buffer.name], groups, rng)
    for x in (node.inputs[0] for node in products(program)):
        # As in x[assignments // top_k], where each row has an assignment of its own.
        if x.op is Op.GATHER and x.inputs[1].op is Op.FLOOR_DIVIDE:
            for name in integer_parameters(x.inputs[1]):
                values[name] = rng.permutation(concrete(x.shape, sizes)[0])
    return {
        name: value.astype(settings[name].numpy)
        for name, value in values.items()
        if shapes.get(name) == value.shape
    }
