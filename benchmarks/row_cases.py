"""Makes a case of a row operator: mirgen beside torch.compile, both checked by the reference."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, TypeAlias

import attrs
import torch

import mirgen as mg
from benchmarks.cases import Case, Contender, Trial
from benchmarks.checking import PEER_TOLERANCE, require_close, sample_rows, values
from benchmarks.peers import formats, installed
from benchmarks.peers.compiling import compiled

COMPILED = "torch.compile"
# What is left when 0.1% of FP4 codes are a step off, as they may be after a reduction.
ROUNDED = 0.015
_SAMPLED_VALUES = 2**18

Arguments: TypeAlias = dict[str, torch.Tensor]


@attrs.frozen
class RowOperator:
    """`ours` and `formula` take the tensors of `make_arguments` by name."""

    ours: Callable[..., Any]
    formula: Callable[..., Any]
    make_arguments: Callable[[], Arguments]
    # The arguments whose first axis is the result's.
    per_row: Sequence[str] = ("x",)
    tolerance: float = ROUNDED
    # Whether the formula takes `Quantizers` first.
    quantizes: bool = False
    # Arguments written in place, each with the name of the ids that say where, if any.
    mutated: Mapping[str, str | None] = attrs.field(factory=dict)
    # Arguments too large to copy to the CPU, each with the name of the ids that read it.
    gathered: Mapping[str, str] = attrs.field(factory=dict)

    def case(self, name: str, traffic: int) -> Case:
        contenders = [
            Contender("mirgen", lambda turns: turns.trial(self.ours, self.tolerance), is_peer=False)
        ]
        if self.quantizes:
            libraries = {"plain": formats.plain}
            libraries |= {"torchao": formats.torchao} if installed("torchao") else {}
            contenders += [
                Contender(COMPILED, partial(self._compiled, library), formulation)
                for formulation, library in libraries.items()
            ]
        else:
            contenders.append(Contender(COMPILED, partial(self._compiled, None)))
        return Case(name, partial(_Turns, self), contenders, traffic)

    def _compiled(self, library: Callable[[], formats.Quantizers] | None, turns: "_Turns") -> Trial:
        formula = compiled(self.formula)
        return turns.trial(partial(formula, library()) if library else formula, PEER_TOLERANCE)


class _Turns:
    """Arguments for each turn, and what the reference makes of some rows of the last."""

    def __init__(self, operator: RowOperator, turns: int) -> None:
        self._operator = operator
        self._arguments = [operator.make_arguments() for _ in range(turns)]
        first = self._arguments[-1][operator.per_row[0]]
        self._rows = sample_rows(len(first), min(max(_SAMPLED_VALUES // first[0].numel(), 1), 61))

    def trial(self, function: Callable[..., Any], tolerance: float) -> Trial:
        arguments = [
            one | {name: one[name].clone() for name in self._operator.mutated}
            for one in self._arguments
        ]

        def check(result: Any) -> None:
            reference, sample = self._reference
            if isinstance(result, tuple):
                result = _as_quantized(result, reference, arguments[-1])
            require_close(values(result, self._rows), values(reference), tolerance)
            for name, ids in self._operator.mutated.items():
                actual, expected = arguments[-1][name].float(), sample[name].float()
                if ids:
                    actual, expected = actual[arguments[-1][ids]], expected[sample[ids]]
                require_close(actual[self._rows], expected, tolerance)

        return Trial(lambda turn: function(**arguments[turn]), check)

    @cached_property
    def _reference(self) -> tuple[Any, Arguments]:
        sample = dict(self._arguments[-1])
        sample |= {name: sample[name][self._rows] for name in self._operator.per_row}
        gathered = self._operator.gathered
        sample |= {name: sample[name][sample[ids]] for name, ids in gathered.items()}
        sample |= {ids: torch.arange(len(self._rows)) for ids in gathered.values()}
        sample = {name: tensor.to("cpu", copy=True) for name, tensor in sample.items()}
        return self._operator.ours(**sample), sample


def _as_quantized(
    parts: formats.Quantized, like: mg.QuantizedTensor[Any], arguments: Arguments
) -> mg.QuantizedTensor[Any]:
    data, scales = parts
    data = data.view(torch.uint8).reshape(-1, *like.data.shape[1:])
    return mg.QuantizedTensor(like.format, data, scales, arguments.get("global_scale"), like.layout)
