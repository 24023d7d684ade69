"""The Jinja environment of mirgen's own templates."""

import hashlib
import textwrap
from functools import cache, lru_cache
from typing import Any

import jinja2

from mirgen.compiler.cuda.library import helpers_for
from mirgen.compiler.cuda.text import comment, identifier
from mirgen.compiler.cuda.wrapping import wrap
from mirgen.files import TEMPLATES
from mirgen.ir.declaration import Declaration

# These stand in a CUDA template for what is known only once the rest has been written.
_LATER = {name: f"\0{name}\0" for name in ("helpers", "namespace", "body_line", "body_starts")}


def new_environment(loader: jinja2.BaseLoader, **options: Any) -> jinja2.Environment:
    return jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,
    )


@cache
def _environment() -> jinja2.Environment:
    environment = new_environment(jinja2.FileSystemLoader(TEMPLATES), auto_reload=False)
    environment.filters |= {
        "comment": comment,
        "statements": _statements,
        "paragraph": _paragraph,
        "wrapped": _wrapped,
    }
    return environment


def _paragraph(text: str, label: str) -> str:
    first, later = f"// {label}", "// " + " " * len(label)
    return textwrap.fill(comment(text), 100, initial_indent=first, subsequent_indent=later)


def _wrapped(text: str) -> str:
    return "\n".join(part for line in text.split("\n") for part in wrap(line, 0))


def _statements(lines: list[str], indent: int = 2) -> str:
    return _indented(tuple(lines), indent)


# The tilings of a product have the same statements.
@lru_cache(maxsize=64)
def _indented(lines: tuple[str, ...], indent: int) -> str:
    wrapped = (part for line in lines for part in wrap(line, indent))
    return "\n".join(" " * indent + line if line else "" for line in wrapped).strip("\n")


def render(template: str, /, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def render_cuda(
    template: str, declaration: Declaration, /, needs: int | None = None, **context: Any
) -> str:
    """A whole file, from a template that extends file.cu.j2."""
    doc = declaration.doc.partition("\n\n")[0].splitlines()
    text = render(template, entry=entry_of(declaration), doc=doc, needs=needs, **_LATER, **context)
    # Files differ in their constants and helpers, so each needs a namespace of its own to link.
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    text = text.replace(_LATER["helpers"], helpers_for(text))
    text = text.replace(_LATER["namespace"], f"mirgen::{identifier(declaration.name)}_{digest}")
    before, _, body = text.partition(_LATER["body_starts"])
    return before.replace(_LATER["body_line"], str(before.count("\n") + 1)) + body


def entry_of(declaration: Declaration) -> str:
    return f"{identifier(declaration.name)}_kernel"
