"""Orders a function's locals, names them, and prints them as C++ statements."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from mirgen.compiler.cuda.text import Namer
from mirgen.compiler.lowering.locals import TOKEN, Formula, Listed, Local, Locals, Routine

# Deeper expressions are split into variables, to keep lines readable.
_MAX_INLINE_DEPTH = 4
# What only renames another local adds no text, but printing recurses through it.
_MAX_ALIAS_DEPTH = 64
_MAX_WORK = 500_000


class TooMuchCodeError(Exception):
    pass


def _postorder(
    roots: Iterable[Local],
    needs: Callable[[Local], Sequence[Local]],
    wanted: Callable[[Local], bool],
) -> Iterator[Local]:
    """Each wanted local after those that it needs. No recursion: chains are thousands long."""
    seen: set[Local] = set()
    stack: list[tuple[Local | None, Iterator[Local]]] = [(None, iter(roots))]
    while stack:
        owner, rest = stack[-1]
        for local in rest:
            if local not in seen and wanted(local):
                seen.add(local)
                stack.append((local, iter(needs(local))))
                break
        else:
            stack.pop()
            if owner is not None:
                yield owner


def _variable(local: Local) -> Local | None:
    return local.definition.variable if isinstance(local.definition, Routine) else None


class Emitter:
    def __init__(self, locals: Locals, results: Sequence[Local], namer: Namer) -> None:
        self._locals = locals
        self._namer = namer
        self._names: dict[Local, str] = {}
        self._mentions: dict[Local, list[Local]] = {}
        self.order = list(_postorder(results, self._mentioned, lambda _: True))
        self._inlined = self._choose_inlined()
        # The loop variables that each local depends on.
        self.loops: dict[Local, frozenset[Local]] = {}
        self.after_barrier: set[Local] = set()
        self.after_load: set[Local] = set()
        for local in self.order:
            self._analyse(local)
        self._visible: set[Local] = set()
        # Values that an unrolled loop computed, and those of them that a later loop reads.
        self._resident: set[Local] = set()
        self._kept: set[Local] = set()
        self._commented: set[str] = set()
        self._work = 0

    def _mentioned(self, local: Local) -> list[Local]:
        if local not in self._mentions:
            tokens = [token for code in local.codes() for token in TOKEN.finditer(code)]
            self._mentions[local] = [
                self._source(token) for token in tokens if token[1] != "i" and token[4] != "!"
            ]
        return self._mentions[local]

    def _source(self, token: re.Match[str]) -> Local:
        local = self._locals.all[int(token[1])]
        source = self._locals.original(local)
        if local.named and not source.named and not source.is_alias:
            source.hint, source.named = local.hint, True
        return source

    def _choose_inlined(self) -> set[Local]:
        uses: Counter[Local] = Counter()
        depth: dict[Local, int] = {}
        pinned: set[Local] = set()
        inlined: set[Local] = set()
        for local in reversed(self.order):
            definition = local.definition
            if isinstance(definition, Formula) and local not in pinned and not local.words:
                trivial = (
                    local.is_alias
                    or bool(TOKEN.fullmatch(definition.code))
                    or (definition.simple and "«" not in definition.code)
                )
                deepest = _MAX_ALIAS_DEPTH if trivial else _MAX_INLINE_DEPTH
                shallow = depth.get(local, 0) < deepest
                if (trivial or uses[local] == 1) and shallow and not local.named:
                    inlined.add(local)
            inside = local in inlined
            for code in local.codes():
                for token in TOKEN.finditer(code):
                    if token[1] == "i" or token[4] == "!":
                        continue
                    source = self._source(token)
                    # A scalar inside a loop over elements counts as used by each of them.
                    repeated = source.width == 1 and local.width > 1
                    uses[source] += (uses[local] if inside else 1) + repeated
                    depth[source] = max(
                        depth.get(source, 0), depth.get(local, 0) + 1 if inside else 0
                    )
                    if token[2] is None and source.width > 1:
                        pinned.add(source)
        return inlined

    def _analyse(self, local: Local) -> None:
        needs = self._mentioned(local)
        own = local.spread.loops & {local}
        self.loops[local] = own.union(*(self.loops[need] for need in needs)) - {_variable(local)}
        waits = isinstance(local.definition, Routine) and local.definition.waits
        if waits or not self.after_barrier.isdisjoint(needs):
            self.after_barrier.add(local)
        if any(need.words or need in self.after_load for need in needs):
            self.after_load.add(local)

    def dependents(self, sources: Iterable[Local]) -> set[Local]:
        """`sources`, and every local that is made from one of them."""
        found = set(sources)
        for local in self.order:
            if not found.isdisjoint(self._mentioned(local)):
                found.add(local)
        return found

    def ahead(self, loads: Iterable[Local], comment: str, statement: str = "") -> list[Local]:
        """Routines that issue `loads`, each in the loop that it belongs to.

        Given a `statement`, they run that on each load's address instead.
        """
        groups: dict[Local | None, list[Local]] = {}
        for load in loads:
            groups.setdefault(next(iter(self.loops[load]), None), []).append(load)
        routines = []
        for variable, group in groups.items():
            routine = self._locals.new("", "")
            body = tuple(statement.format(load.address) for load in group if statement)
            routine.definition = Routine(
                variable=variable, body=body, needs=() if body else tuple(group)
            )
            routine.comment = comment if variable or body else ""
            self._analyse(routine)
            routines.append(routine)
        return routines

    def prerequisites(self, local: Local, entered: frozenset[Local] = frozenset()) -> list[Local]:
        """What must precede `local` within the loops `entered`. For a loop, all it leaves fixed."""
        if local in self._resident:
            return []
        if _variable(local) is None:
            return self._mentioned(local)

        def varies(one: Local) -> bool:
            return not self.loops[one] <= entered

        def needs(one: Local) -> Sequence[Local]:
            return () if one in self._resident else self._mentioned(one)

        inside = [*_postorder(self._mentioned(local), needs, varies), local]
        self._count(len(inside))
        return [need for member in inside for need in needs(member) if not varies(need)]

    def _count(self, steps: int) -> None:
        self._work += steps
        if self._work > _MAX_WORK:
            raise TooMuchCodeError

    def lines(self, roots: Sequence[Local]) -> list[str]:
        """The statements for `roots`, in that order, each after what it needs."""
        return list(self._print(self._arrange(roots, frozenset())))

    def _arrange(self, roots: Sequence[Local], entered: frozenset[Local]) -> list[_Item]:
        """Places whatever is not yet visible."""
        items: list[_Item] = []
        placed = []
        for local in _postorder(
            roots,
            lambda one: self.prerequisites(one, entered),
            lambda one: one not in self._visible,
        ):
            self._count(1)
            placed.append(local)
            self._visible.add(local)
            if local in self._resident:
                self._kept.add(local)
            elif local.definition is not None and local not in self._inlined:
                variable = _variable(local)
                inner = (
                    self._arrange(self._mentioned(local), entered | {variable}) if variable else []
                )
                items.append((local, inner))
        if entered:
            self._visible.difference_update(placed)
            if len(entered) == 1 and all(variable.unrolled for variable in entered):
                self._resident.update(local for local, _ in items if self._can_keep(local))
        return items

    def _can_keep(self, local: Local) -> bool:
        # Index arithmetic is cheaper to read when it is simply written again.
        is_index = local.size or (local.type == "bool" and local.width == 1) or "*" in local.type
        return (
            len(self.loops[local]) == 1
            and not isinstance(local.definition, Listed)
            and (bool(local.words) or not is_index)
        )

    def _print(self, items: list[_Item], indent: str = "") -> Iterator[str]:
        for local, inner in items:
            if local.comment and local.comment not in self._commented:
                self._commented.add(local.comment)
                yield from [*([] if indent else [""]), f"{indent}// {local.comment}"]
            routine = local.definition
            if not isinstance(routine, Routine):
                yield from (indent + line for line in self._define(local))
                continue
            lines = [self._declare(local)] if local.type and local not in self._kept else []
            lines += [self._code(code) for code in routine.head]
            if local.type and len(lines) > 1 and lines[1].startswith(f"{self._name(local)} = "):
                lines[:2] = [f"{local.type} {lines[1]}"]
            yield from (indent + line for line in lines)
            if routine.variable is None:
                yield from (indent + self._code(code) for code in routine.body)
            else:
                yield from self._loop(routine, routine.variable, inner, indent)
            yield from (indent + self._code(code) for code in routine.tail)

    def _loop(
        self, routine: Routine, variable: Local, inner: list[_Item], indent: str
    ) -> Iterator[str]:
        if not inner and not routine.body:
            return
        name = self._name(variable)
        yield from (
            indent + self._declare(one, variable.size) for one, _ in inner if one in self._kept
        )
        if variable.is_batched:
            counts = f"{variable.size}, {variable.batch}"
            yield f"{indent}in_batches<{counts}>([&](BatchedStep {name}) {{"
            yield from self._print(inner, indent + "  ")
            yield from (f"{indent}  {line}" for line in self._batched_body(routine))
            yield f"{indent}}});"
            return
        if variable.batch and not variable.unrolled:
            yield f"{indent}#pragma unroll {variable.batch}"
        unroll = "UNROLL " if variable.unrolled else ""
        end = self._code(variable.bound) or variable.size
        yield f"{indent}{unroll}for (int {name} = 0; {name} < {end}; ++{name}) {{"
        yield from self._print(inner, indent + "  ")
        yield from (f"{indent}  {self._code(code)}" for code in routine.body)
        yield f"{indent}}}"

    def _batched_body(self, routine: Routine) -> list[str]:
        lines = [self._code(code) for code in routine.body]
        if not routine.defers:
            return [*lines, "return [] {};"]
        return ["return [=, &args] {", *(f"  {line}" for line in lines), "};"]

    def _declare(self, local: Local, turns: int = 0) -> str:
        extents = "".join(f"[{extent}]" for extent in (turns, local.width) if extent > 1)
        return f"{local.type} {self._name(local)}{extents};"

    def _define(self, local: Local) -> list[str]:
        name, kept = self._reference(local), local in self._kept
        if isinstance(local.definition, Listed):
            elements = ", ".join(self._code(code) for code in local.definition.codes)
            return [f"const {local.type} {name}[{local.width}] = {{{elements}}};"]
        code = self._code(local.codes()[0])
        if local.width > 1:
            fill = f"UNROLL for (int i = 0; i < {local.width}; ++i) {name}[i] = {code};"
            return [fill] if kept else [self._declare(local), fill]
        declared = local.type if "*" in local.type else f"const {local.type}"
        return [f"{name} = {code};" if kept else f"{declared} {name} = {code};"]

    def _name(self, local: Local) -> str:
        if local not in self._names:
            given = local.definition is None and local not in local.spread.loops
            self._names[local] = local.hint if given else self._namer.take(local.hint)
        return self._names[local]

    def _reference(self, local: Local) -> str:
        if local in self._kept:
            return f"{self._name(local)}[{self._name(next(iter(self.loops[local])))}]"
        return self._name(local)

    def _code(self, code: str, stride: int = 1, offset: int = 0) -> str:
        """Replaces the tokens of `code`, in which `i` stands for `stride * i + offset`."""

        def replace(token: re.Match[str]) -> str:
            own_stride, own_offset = int(token[2] or 0), int(token[3] or 0)
            walk = (own_stride * stride, own_stride * offset + own_offset)
            if token[1] == "i":
                text, simple = _linear(*walk), walk[0] == 0 or walk == (1, 0)
            elif token[4] == "!":
                return self._reference(self._locals.all[int(token[1])])
            else:
                text, simple = self._element(self._source(token), token, walk)
            return text if simple or _stands_alone(token) else f"({text})"

        return TOKEN.sub(replace, code)

    def _element(
        self, source: Local, token: re.Match[str], walk: tuple[int, int]
    ) -> tuple[str, bool]:
        definition = source.definition
        if source in self._inlined and isinstance(definition, Formula):
            text, simple = self._code(definition.code, *walk), self._is_simple(source)
        elif source.width > 1 and token[2] is not None:
            text, simple = f"{self._reference(source)}[{_linear(*walk)}]", True
        else:
            text, simple = self._reference(source), True
        if token[4] == "[]" and source.width == 1:
            return f"{{{text}}}", True
        return text, simple

    def _is_simple(self, local: Local) -> bool:
        assert isinstance(local.definition, Formula)
        token = TOKEN.fullmatch(local.definition.code)
        if token is None:
            return local.definition.simple
        return token[1] != "i" and (
            self._source(token) not in self._inlined or self._is_simple(self._source(token))
        )


_Item = tuple[Local, list["_Item"]]


def _stands_alone(token: re.Match[str]) -> bool:
    """Whether a token is a whole argument, index or right-hand side, and so needs no brackets."""
    code, start, end = token.string, token.start(), token.end()
    opens = start == 0 or code.endswith(("(", ", ", " = ", " += ", "["), 0, start)
    return opens and (end == len(code) or code.startswith((")", ",", ";", "]"), end))


def _linear(stride: int, offset: int) -> str:
    if stride == 0:
        return str(offset)
    step = "i" if abs(stride) == 1 else f"{abs(stride)} * i"
    if stride < 0:
        return f"{offset} - {step}"
    return f"{step} + {offset}" if offset else step
