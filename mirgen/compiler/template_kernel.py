"""Writes the kernel of an `@mg.kernel`: the author's template, under mirgen's parameter list."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import attrs
import jinja2
from jinja2.ext import Extension
from jinja2.lexer import Token, TokenStream

from mirgen.compiler.cuda.exported import EXPORTED
from mirgen.compiler.cuda.fields import Fields, address_field, stride_field, strided_axes
from mirgen.compiler.cuda.library import words_of
from mirgen.compiler.cuda.rendering import entry_of, new_environment, render, render_cuda
from mirgen.compiler.cuda.text import CPP_KEYWORDS, stored_type
from mirgen.errors import MirgenError
from mirgen.files import TEMPLATES
from mirgen.ir.declaration import Declaration
from mirgen.ir.dims import dims_of, evaluate, spell, term_of
from mirgen.ir.graph import Buffer, Node, Program, TemplateLaunch
from mirgen.ir.layouts import ANY_SCALES, FACTOR, IDS, LINEAR, Layout
from mirgen.ir.ops import Op
from mirgen.ir.parameters import Tensor
from mirgen.ir.types import DType
from mirgen.plan.kernels import Field, Kernel

_MARK = re.compile("\0(\\d+)\0")
_TEMPLATE_NAMES = frozenset({"signature", "block", "self", "loop", "true", "false", "none"})
_PARTS = {"data": LINEAR, "scales": ANY_SCALES, "zeros": ANY_SCALES, "global_scale": FACTOR}


@attrs.frozen
class TensorInfo:
    """What a template knows of a tensor."""

    dtype: Any
    # The C++ type of its elements.
    type: str


class _LineMarks(Extension):
    """Marks each line of literal text with its number, which survives rendering."""

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type != "data":
                yield token
                continue
            lines = enumerate(token.value.split("\n"), token.lineno)
            yield token._replace(value="\n".join(f"\0{number}\0{line}" for number, line in lines))


def template_path(declaration: Declaration) -> Path:
    """Beside the spec, or else among mirgen's own."""
    assert declaration.template is not None
    folders = (Path(declaration.location.file).parent, TEMPLATES)
    for folder in folders:
        if (folder / declaration.template.file).is_file():
            return folder / declaration.template.file
    raise declaration.location.error(f"no template {declaration.template.file!r} in {folders[0]}")


def is_stock(launch: TemplateLaunch) -> bool:
    return template_path(launch.declaration).is_relative_to(TEMPLATES)


def write_template_kernel(program: Program, launch: TemplateLaunch) -> Kernel:
    declaration, template = launch.declaration, launch.declaration.template
    assert template is not None
    fields = _fields(program, launch)
    declared = fields.declared()
    names = [text.rsplit(" ", 1)[1] for _, text in declared]
    _check_names(launch, names)

    entry = entry_of(declaration)
    context = _context(launch)
    context["signature"] = render(
        "kernel_signature.cu.j2",
        entry=entry,
        block=template.block,
        names=names,
        parameters=[text for _, text in declared],
    ).strip()
    body = _render(declaration, context)
    if entry not in body:
        raise declaration.location.error(
            f"{template.file} must open its kernel with {{{{ signature }}}}"
        )
    # An axis that a choice leaves out counts as one entry.
    sizes = dict.fromkeys(declaration.dims, 1) | dict(launch.sizes)
    grid, shared_bytes = (
        term_of(evaluate(term_of(size), sizes)) for size in (template.grid, template.shared_bytes)
    )
    source = render_cuda(
        "kernel.cu.j2",
        declaration,
        label=declaration.label(launch.settings),
        grid=spell(term_of(template.grid)),
        block=template.block,
        shared_bytes=spell(term_of(template.shared_bytes)),
        # In a namespace, an author's overload of `max`, say, would hide CUDA's own.
        body=body,
        used=sorted(words_of(body) & EXPORTED),
    )
    outputs = tuple(buffer.name for buffer in launch.outputs.values())
    return Kernel(
        source,
        entry,
        grid,
        (template.block, 1),
        shared_bytes,
        tuple(field for field, _ in declared),
        bundled=False,
        contiguous=outputs,
        cleared=outputs if template.zeroed else (),
        reason="as the spec declares",
    )


def authors_lines(launch: TemplateLaunch) -> list[str]:
    """The code that the template itself gives, without comments or indentation."""
    text = _render(launch.declaration, _context(launch) | {"signature": "\n"})
    lines = (line.partition("//")[0].strip() for line in text.split("\n"))
    return [line for line in lines if line and not line.startswith("#line ")]


def _check_names(launch: TemplateLaunch, parameters: list[str]) -> None:
    """The author writes these names, so they cannot be changed to suit C++ or Jinja."""
    taken = CPP_KEYWORDS | EXPORTED
    clashes = [
        name
        for name in parameters
        if name in taken or parameters.count(name) > 1 or not name.isascii() or name.isupper()
    ]
    clashes += [name for name in (*launch.settings, *launch.outputs) if name in _TEMPLATE_NAMES]
    if clashes:
        raise launch.declaration.location.error(
            f"a kernel's template cannot use the name {clashes[0]!r}; rename it"
        )


def _fields(program: Program, launch: TemplateLaunch) -> Fields:
    declaration = launch.declaration
    fields = Fields("", frozenset(), ())
    spanning = program.declaration.spanning_dims(program.settings)
    for name, given in launch.inputs.items():
        if given.layout.shared_rows > 1:
            raise declaration.location.error(
                f"a template cannot take {name.partition('.')[0]}, whose rows share their scales; "
                "declare its data and scales as plain tensors"
            )
        tensor = declaration.tensors[name.partition(".")[0]]
        hint = name.replace(".", "_")
        buffer = attrs.evolve(given, layout=_layout(name, tensor, launch))
        fields.add(*address_field(buffer, tensor.mutable), hint, exact=True)
        if buffer.layout.is_described:
            fields.add(Field("layout", buffer.name), "ScaleLayout", f"{hint}_layout", exact=True)
        elif buffer.layout is not FACTOR:
            for axis in _strided_axes(buffer, tensor, launch):
                spans = axis == 0 and term_of(buffer.shape[0]) in spanning
                fields.add(*stride_field(buffer, axis, spans), f"{hint}_stride{axis}", exact=True)
    for key, buffer in launch.outputs.items():
        fields.add(*address_field(buffer, writes=True), key or "out", exact=True)
    for name, size in launch.sizes.items():
        if not declaration.dims[name].static:
            fields.add(Field("size", term_of(size)), "i64", name, exact=True)
    for name, node in launch.values.items():
        if name not in declaration.tensors:
            fields.add(_scalar_field(node), stored_type(node.dtype), name, exact=True)
    return fields


def _layout(name: str, tensor: Tensor, launch: TemplateLaunch) -> Layout:
    """The declaration alone fixes the parameters, wherever a pipeline got the buffer."""
    if "." in name:
        return _PARTS[name.partition(".")[2]]
    if tensor.holds_ids:
        return IDS
    return FACTOR if tensor.is_factor(launch.settings, launch.settings[name]) else LINEAR


def _strided_axes(buffer: Buffer, tensor: Tensor, launch: TemplateLaunch) -> Sequence[int]:
    """A last axis that is declared as run-time keeps its stride where a pipeline knows its size."""
    if all(dim.static for dim in dims_of(tensor.axes(launch.settings)[-1:])):
        return strided_axes(buffer)
    return range(len(buffer.shape))


def _scalar_field(node: Node) -> Field:
    source = node.inputs[0] if node.op is Op.CAST else node
    return Field(source.op.value, source.detail, type=node.dtype.name)  # type: ignore[arg-type]


def _context(launch: TemplateLaunch) -> dict[str, Any]:
    def info(dtype: Any) -> Any:
        if isinstance(dtype, str | None):
            return dtype
        return TensorInfo(dtype, stored_type(dtype) if isinstance(dtype, DType) else "u8")

    assert launch.declaration.template is not None
    context: dict[str, Any] = {"block": launch.declaration.template.block, **launch.settings}
    context |= {name: info(launch.settings[name]) for name in launch.declaration.tensors}
    return context | {key or "out": info(buffer.dtype) for key, buffer in launch.outputs.items()}


def _render(declaration: Declaration, context: dict[str, Any]) -> str:
    path = template_path(declaration)
    try:
        marked = _compiled(path.read_text(encoding="utf-8-sig")).render(context)
    except jinja2.TemplateSyntaxError as error:
        raise MirgenError(f"{path.name}:{error.lineno}: {error.message}") from None
    except Exception as error:  # noqa: BLE001 (a template may raise anything)
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == "<template>"]
        raise MirgenError(f"{path.name}:{lines[-1] if lines else 1}: {error}") from None
    return "\n".join(_with_line_directives(marked, path.name))


# By text and not by path, since an author may edit the file between calls.
@lru_cache(maxsize=32)
def _compiled(text: str) -> jinja2.Template:
    return new_environment(jinja2.DictLoader({}), extensions=[_LineMarks]).from_string(text)


def _with_line_directives(marked: str, file: str) -> Iterator[str]:
    """Has the compiler report the template's own lines."""
    quoted = re.sub(r"[^\w .+-]", "_", file, flags=re.ASCII)
    expected = None
    continued = False
    for line in marked.split("\n"):
        opening = re.match("(?:\0\\d+\0| )*", line)
        assert opening is not None
        marks = _MARK.findall(opening[0])[-1:] or _MARK.findall(line)[:1]
        text = _MARK.sub("", line)
        if marks and text.strip() and int(marks[0]) != expected and not continued:
            yield f"#line {marks[0]}" + (f' "{quoted}"' if expected is None else "")
            expected = int(marks[0])
        yield text
        expected = expected and expected + 1
        continued = text.endswith("\\")
