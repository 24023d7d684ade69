"""An operator as HTML, for IPython's `_repr_html_`. It compiles nothing and asks no driver."""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import islice

from mirgen.api.display.graph import graph_lines
from mirgen.api.display.launches import ShownKernel, shown_kernels
from mirgen.api.guessing import guessed_variant
from mirgen.api.launcher import Launcher
from mirgen.api.variant import Variant
from mirgen.errors import MirgenError
from mirgen.plan.targets import TARGETS

# A graph may have 50,000 values, and a spec any number of variants.
_MOST_LINES = 1000


def operator_html(launcher: Launcher) -> str:
    declaration = launcher.declaration
    parts = [
        _paragraph(f"mirgen {declaration.kind}", f"{declaration.name}{declaration.signature}"),
        _text(declaration.doc) if declaration.doc else "",
    ]
    try:
        parts += _variant_parts(*_variant_to_show(launcher))
    except MirgenError as error:
        parts.append(_paragraph("It has no kernel to show:", str(error)))
    labels = [*map(declaration.label, declaration.variants)]
    if labels:
        parts.append(_section(f"Listed variants ({len(labels)})", _listing(labels)))
    return f"<div>{''.join(parts)}</div>"


def _variant_to_show(launcher: Launcher) -> tuple[str, Variant]:
    if launcher.called:
        return "The newest variant that was called is", [*launcher.called][-1]
    # A trace fixes the globals that a body reads, which only a call should do.
    spare = launcher.unused_copy()
    if listed := spare.declaration.variants:
        return "The first listed variant is", spare.variant(listed[0])
    return "No variant is listed or was called, so these sizes are a guess:", guessed_variant(spare)


def _variant_parts(why: str, variant: Variant) -> Iterator[str]:
    yield _paragraph(why, variant.label)
    yield _section("Graph", _listing(graph_lines(variant.program)))
    kernels = [*shown_kernels(variant.plan, TARGETS)]
    yield _section("Launches", _text("\n\n".join(map(_launch, kernels))))
    sources = [
        _section(", ".join(one.place), _text(one.source)) if one.place else _text(one.source)
        for one in kernels
    ]
    yield _section("CUDA", "".join(sources))


def _launch(kernel: ShownKernel) -> str:
    title = ", ".join([kernel.rules[0].entry, *kernel.place])
    targets = f"For:    {', '.join(map(str, kernel.targets))}"
    return "\n  ".join([title, *kernel.launch_lines(), targets])


def _listing(lines: Iterable[str]) -> str:
    rest = iter(lines)
    shown = [*islice(rest, _MOST_LINES)]
    if more := sum(1 for _ in rest):
        shown.append(f"... and {more} more")
    return _text("\n".join(shown))


# Text from a spec goes only into <pre> and <code>, where a notebook looks for no mathematics.
def _text(text: str) -> str:
    return f"<pre>{escape(text)}</pre>"


def _paragraph(words: str, code: str) -> str:
    return f"<p>{escape(words)} <code>{escape(code)}</code></p>"


def _section(title: str, markup: str) -> str:
    indented = f'<div style="margin-left: 1.5em">{markup}</div>'
    return f"<details><summary>{escape(title)}</summary>{indented}</details>"
