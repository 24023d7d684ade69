"""The Jinja environment of mirgen's own templates."""

from functools import cache, lru_cache
from typing import Any

import jinja2

from mirgen.compiler.cuda.library import helpers_for
from mirgen.compiler.cuda.text import comment, wrap
from mirgen.files import TEMPLATES

# Where a CUDA template wants the helpers that it calls.
HELPERS = "\0helpers\0"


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
    environment.filters |= {"comment": comment, "statements": _statements}
    return environment


def _statements(lines: list[str], indent: int = 2) -> str:
    return _indented(tuple(lines), indent)


# The tilings of a product have the same statements.
@lru_cache(maxsize=64)
def _indented(lines: tuple[str, ...], indent: int) -> str:
    wrapped = (part for line in lines for part in wrap(line, indent))
    return "\n".join(" " * indent + line if line else "" for line in wrapped).strip("\n")


def render(template: str, /, **context: Any) -> str:
    return _environment().get_template(template).render(context)


def render_cuda(template: str, /, **context: Any) -> str:
    text = render(template, helpers=HELPERS, **context)
    return text.replace(HELPERS, helpers_for([text.replace(HELPERS, "")]))
