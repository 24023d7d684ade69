"""Looks in stored kernels for signs that they were written for another program.

It is for packages whose digest this release cannot compare. Releases write other text for the same
program, so it reads only what they all write alike, and some edits escape it.
"""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mirgen.compiler.cuda.text import comment, literal, stored_type
from mirgen.compiler.rows.schedule import row_length
from mirgen.compiler.template_kernel import authors_lines, is_stock, write_template_kernel
from mirgen.files import STOCK_SPECS
from mirgen.ir.graph import Node, Program, RowLaunch, TemplateLaunch, reachable
from mirgen.ir.layouts import PACKED
from mirgen.ir.ops import Op
from mirgen.ir.types import i64
from mirgen.plan.kernels import Kernel, Plan

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.\d+(?:e[-+]\d+)?f|\d+LL)\b")
# What the generator writes of its own accord: a product's gains, and the bounds of an index.
_OWN_NUMBERS = frozenset({"32.0f", "128.0f", "65536.0f", "0LL", "1LL"})
_FUNCTIONS = {
    Op.EXP: "exp_approx",
    Op.LOG: "logf",
    Op.SQRT: "sqrtf",
    Op.RSQRT: "rsqrt_approx",
    Op.TANH: "tanh_approx",
    **{op: op.value for op in (Op.SIGMOID, Op.SILU, Op.GELU_ERF, Op.GELU_TANH)},
}
# A line of the spec. The generator's own comments are sentences.
_QUOTE = re.compile(r"^ +// (return .*[^.\n]|[\w, ]+ [-+*/|&^]?= .*[^.\n])$", re.MULTILINE)
_LAYOUT = re.compile(r"""#.*|[\s,()'"]""")


def differences(program: Program, plan: Plan) -> Iterator[str]:
    generated = [one for one in plan.kernels if one.bundled]
    rows = [one for one in program.launches if isinstance(one, RowLaunch)]
    nodes = reachable(root for launch in rows for root in launch.roots)
    bodies = "".join(one.source.partition("struct Arguments {")[2] for one in generated)
    code = re.sub(r"//.*", "", bodies)
    yield from _arrays(program, plan)
    yield from _steps(program, plan)
    yield from _weights(nodes, code)
    yield from _arithmetic(nodes, code)
    yield from _lines(nodes, bodies)


def _arrays(program: Program, plan: Plan) -> Iterator[str]:
    buffers = {one.name: one for one in program.buffers if one.role != "temporary"}
    temporaries = {one.name for one in plan.temporaries}
    named = set()
    titles = [*map(comment, program.declaration.identity(program.settings).labels)]
    for kernel in plan.kernels:
        title = kernel.source.partition("\n")[0].removeprefix("// ")
        if title.startswith(f"{program.declaration.name}(") and title not in titles:
            yield f"they are of {title}"
        opening = "struct Arguments {" if kernel.bundled else f" {kernel.entry}("
        declared = re.split("[;,]", kernel.source.partition(opening)[2])
        for field, text in zip(kernel.fields, declared, strict=False):
            named.add(name := str(field.source))
            if field.kind != "pointer" or name in temporaries:
                continue
            if name not in buffers or f"{stored_type(buffers[name].dtype)}*" not in text.split():
                yield f"they take {text.strip()}"
    for name, buffer in buffers.items():
        if buffer.role == "output" and name not in named:
            yield f"they do not store {name}"


def _steps(program: Program, plan: Plan) -> Iterator[str]:
    last_of_step = [*{kernel.step: kernel for kernel in plan.kernels}.values()]
    templates = [one for one in program.launches if isinstance(one, TemplateLaunch)]
    written = [one for one in last_of_step if not one.bundled]
    if len(templates) != len(written):
        yield "they have other steps"
    for launch, kernel in zip(templates, written, strict=False):
        if not is_stock(launch) and not _is_of_template(kernel, program, launch):
            yield f"{launch.declaration.name} has another template or grid"
    # The generator may split a launch, and the steps then no longer pair up.
    if len(last_of_step) == len(program.launches):
        for step, kernel in zip(program.launches, last_of_step, strict=True):
            length = re.search(r"rows of (\d+):", kernel.reason)
            if length and isinstance(step, RowLaunch) and int(length[1]) != row_length(step):
                yield f"they have rows of {length[1]}"


def _is_of_template(kernel: Kernel, program: Program, launch: TemplateLaunch) -> bool:
    fresh, place = write_template_kernel(program, launch), 0
    for line in authors_lines(launch):
        if (place := kernel.source.find(line, place)) < 0:
            return False
    geometries = [
        (one.grid, one.block, one.shared_bytes, bool(one.cleared)) for one in (kernel, fresh)
    ]
    return geometries[0] == geometries[1]


def _weights(nodes: Sequence[Node], code: str) -> Iterator[str]:
    wanted = {
        (str(node.inputs[1].buffer.layout is PACKED).lower(), str(node.inputs[0].shape[1]))
        for node in nodes
        if node.op is Op.PRODUCT
    }
    if wanted != set(re.findall(r"(true|false)>;\s+static constexpr int K = (\d+)", code)):
        yield "they multiply other weights"


def _arithmetic(nodes: Sequence[Node], code: str) -> Iterator[str]:
    ops = {node.op for node in nodes}
    texts = [literal(node.value, node.dtype) for node in nodes if node.op is Op.CONSTANT]
    wanted = set(_NUMBER.findall(" ".join(texts))) | {_FUNCTIONS[op] for op in ops & {*_FUNCTIONS}}
    found = {*_NUMBER.findall(code), *re.findall(rf"\b({'|'.join(_FUNCTIONS.values())})\(", code)}
    allowed = wanted | _OWN_NUMBERS | {f"-{one}" for one in wanted if Op.NEGATE in ops}
    for node in nodes:
        if node.op is Op.CAST and node.dtype.kind == "int":
            limits = np.iinfo(node.dtype.numpy)
            allowed |= {literal(limits.min, i64), literal(limits.max, i64)}
    yield from (f"they use {one}" for one in sorted(found - allowed))
    # A kernel leaves out the pieces of a concat that it never reads, and a tile knows its group.
    if Op.CONCAT not in ops:
        found |= {one.removeprefix("-") for one in found if Op.NEGATE in ops}
        missing = (one for one in wanted - found if not (Op.FIND_GROUP in ops and "LL" in one))
        yield from (f"they do not use {one}" for one in sorted(missing))


def _lines(nodes: Sequence[Node], bodies: str) -> Iterator[str]:
    # Releases quoted the line of `cached_property` where a spec reached mirgen through one.
    files = {node.location.file for node in nodes} | {functools.__file__}
    # The lines of stock operators change from one release to the next.
    if all(Path(file).resolve().parent != STOCK_SPECS.resolve() for file in files):
        text = _LAYOUT.sub("", "".join(line for file in files for line in linecache.getlines(file)))
        for line in _QUOTE.findall(bodies):
            if _LAYOUT.sub("", line) not in text:
                yield f"they are of the line `{line}`"
