"""Finds the planned call for a launcher's arguments, and plans one where there is none.

Calls that differ only in sizes and strides form a family. Whichever of those has been seen to vary
is a variable in the family's plans, so a new token count takes a few lines of arithmetic.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import attrs

from mirgen.errors import MirgenError
from mirgen.runtime.binding import Binding, Runnable
from mirgen.runtime.call import Call, write_call
from mirgen.runtime.code import MISS
from mirgen.runtime.formulas import Assumptions, variable
from mirgen.runtime.operands import Argument, flatten, options
from mirgen.runtime.recognizing import Recognizer, RecognizerWriter

# Beyond these, the oldest are dropped. Planning one again compiles nothing.
_MAX_FAMILIES, _MAX_PLANS_IN_FAMILY = 1024, 128
# Enough for the variants that one step of a model gives to one operator.
_MAX_RECENT = 8


def picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """An `itemgetter` that gives a sequence for fewer than two places as well."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


@attrs.frozen
class Roles:
    """The place among a launcher's arguments of each that takes slots, is a dim, or is neither."""

    operands: Mapping[str, int]
    dims: Mapping[str, int]
    constants: Sequence[int]
    # For a tensor's place, how many of its last axes are static. They tell variants apart.
    static_axes: Mapping[int, int]


class _Family:
    def __init__(self, geometry: tuple[int, ...], varying: frozenset[int] = frozenset()) -> None:
        self.geometry, self.varying = geometry, varying
        self.pick_varying = picker(sorted(varying))
        self._pick_fixed = picker([at for at in range(len(geometry)) if at not in varying])
        self._fixed = self._pick_fixed(geometry)
        # One for each range of sizes that the checks treat alike, such as 0, 1 and more.
        self.bindings: tuple[tuple[Assumptions, Binding], ...] = ()
        self.calls: tuple[Call, ...] = ()
        # The `sized` and the function of the last call.
        self.latest: tuple[Any, Any] = ((None,), None)

    def has(self, geometry: tuple[int, ...]) -> bool:
        return bool(self._pick_fixed(geometry) == self._fixed)

    def widened(self, geometry: tuple[int, ...]) -> _Family:
        changed = {at for at, size in enumerate(geometry) if size != self.geometry[at]}
        return _Family(geometry, self.varying | changed)

    def with_variables(self) -> list[Any]:
        numbers = {at: number for number, at in enumerate(sorted(self.varying))}
        return [
            variable(numbers[at]) if at in numbers else size
            for at, size in enumerate(self.geometry)
        ]

    def run(self, values: tuple[int, ...], leaves: Sequence[Any], out: Any, stream: Any) -> Any:
        for call in self.calls:
            sized = call.resize(values)
            if sized is not None and (result := call.run(sized, *leaves, out, stream)) is not MISS:
                self.latest = sized, call.run
                return result
        return MISS


class Calls:
    """Those of one launcher. With `forced`, products take that schedule whatever their size."""

    def __init__(self, roles: Roles, results: type | None, forced: str | None = None) -> None:
        self._roles, self._results, self._forced = roles, results, forced
        self._constants = picker(roles.constants)
        self._families: collections.OrderedDict[Hashable, tuple[_Family, Recognizer | None]]
        self._families = collections.OrderedDict()
        # A launcher tries these before it calls `run`.
        self.recent: tuple[Recognizer, ...] = ()

    def clear(self) -> None:
        self._families.clear()
        self.recent = ()

    def workspace_bytes(self, variant: Runnable, arguments: tuple[Any, ...], out: Any) -> int:
        return int(self._bind(variant, arguments, out, None)[1].workspace().size)

    def run(
        self,
        find: Callable[[tuple[Any, ...]], Runnable],
        arguments: tuple[Any, ...],
        out: Any,
        stream: Any,
        workspace: Any,
    ) -> Any:
        """`find` gives the variant for the arguments, or says what is wrong with them."""
        try:
            key, geometry, leaves = self._take_apart(arguments, out, workspace)
            family, recognize = self._families.get(key) or (_Family(geometry), None)
        except (MirgenError, TypeError):
            # Planning meets the same fault, and knows the operand's name.
            self._bind(find(arguments), arguments, out, workspace)
            raise
        if not family.has(geometry):
            family = family.widened(geometry)
        elif family.calls:
            result = MISS if recognize is None else recognize(arguments, out, stream, workspace)
            # A recognizer may be stricter than its family: about PyTorch's inference mode, for one.
            if result is MISS:
                recognize = self._recognizer(family, arguments, out, workspace)
                result = recognize(arguments, out, stream, workspace)
            if result is not MISS:
                self._keep(key, family, recognize)
                return result

        values = family.pick_varying(geometry)
        found = next((one for one in family.bindings if one[0].hold_for(values)), None)
        if found is None:
            found = self._bind(find(arguments), arguments, out, workspace, family, values)
            family.bindings = (*family.bindings, found)[-_MAX_PLANS_IN_FAMILY:]
        assumed, binding = found
        call = write_call(
            binding, Assumptions(values, assumed), leaves, self._results, self._forced
        )
        result = call.run(call.resize(values), *leaves, out, stream)
        assert result is not MISS
        family.calls = (*family.calls, call)[-_MAX_PLANS_IN_FAMILY:]
        self._keep(key, family, None)
        return result

    def _bind(
        self,
        variant: Runnable,
        arguments: tuple[Any, ...],
        out: Any,
        workspace: Any,
        family: _Family | None = None,
        values: Sequence[int] = (),
    ) -> tuple[Assumptions, Binding]:
        """For the family's variables, which have these values now, or for these sizes alone."""
        sizes, assumed = iter(family.with_variables()) if family else None, Assumptions(values)
        dims = {
            name: next(sizes) if sizes and type(arguments[at]) is int else arguments[at]
            for name, at in self._roles.dims.items()
        }
        with assumed.noting():
            return assumed, Binding(variant, self._operands(arguments), dims, out, workspace, sizes)

    def _operands(self, arguments: tuple[Any, ...]) -> list[Argument]:
        return [Argument(name, arguments[at]) for name, at in self._roles.operands.items()]

    def _take_apart(
        self, arguments: tuple[Any, ...], out: Any, workspace: Any
    ) -> tuple[Hashable, tuple[int, ...], list[Any]]:
        """The family's key, the geometry, and each slot's object."""
        constants = self._constants(arguments)
        # With their types, since True equals 1.
        kinds: list[Any] = [*constants, *map(type, constants)]
        kinds += (
            len(out) if isinstance(out, tuple) else out is None,
            isinstance(out, tuple),
            workspace is None,
        )
        geometry: list[int] = []
        leaves: list[Any] = []
        for at in self._roles.dims.values():
            size = arguments[at]
            kinds.append(int if type(size) is int else (type(size), size))
            geometry += [size] * (type(size) is int)
        flatten([*self._operands(arguments), *options(out, workspace)], kinds, geometry, leaves)
        for at, count in self._roles.static_axes.items():
            kinds.append(getattr(arguments[at], "shape", ())[-count:])
        return tuple(kinds), tuple(geometry), leaves

    def _recognizer(
        self, family: _Family, arguments: tuple[Any, ...], out: Any, workspace: Any
    ) -> Recognizer:
        writer, roles = RecognizerWriter(family.varying), self._roles
        for at in roles.constants:
            writer.constant(f"arguments[{at}]", arguments[at])
        for at in roles.dims.values():
            tell = writer.dim if type(arguments[at]) is int else writer.constant
            tell(f"arguments[{at}]", arguments[at])
        for name, at in roles.operands.items():
            writer.argument(f"arguments[{at}]", Argument(name, arguments[at]))
        if isinstance(out, tuple):
            writer.tuple_length("out", out)
        for name, value in (("out", out), ("workspace", workspace)):
            if value is None:
                writer.constant(name, None)
        for option in options(out, workspace):
            name, _, place = option.name.partition(".")
            writer.argument(f"{name}[{place}]" if place else name, option)
        return writer.finish(family)

    def _keep(self, key: Hashable, family: _Family, recognize: Recognizer | None) -> None:
        before, replaced = self._families.get(key) or (None, None)
        if family is before and recognize is None:
            return
        self._families[key] = family, recognize
        if len(self._families) > _MAX_FAMILIES:
            self._families.popitem(last=False)
        # One that was for narrower sizes would only be tried in vain.
        others = [
            one
            for one in self.recent
            if one is not recognize and (family is before or one is not replaced)
        ]
        self.recent = (*filter(None, [recognize]), *others)[:_MAX_RECENT]
