"""Finds the files that a package must carry for its spec to run elsewhere."""

from __future__ import annotations

import ast
import codecs
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mirgen.api.decorators import Operator
from mirgen.errors import MirgenError
from mirgen.packages.namespaces import is_neighbour, module_path
from mirgen.packages.spec_files import Spec, declaration_of, load_spec


def normalized(contents: bytes) -> bytes:
    """Without what editors and checkouts on Windows add."""
    return contents.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def carried_files(spec: Spec) -> tuple[str, dict[str, bytes]]:
    """The spec's own name among them, and the contents of each by its relative name."""
    paths = {Path(os.path.normpath(path)) for path in _needed(spec)}
    root = Path(os.path.commonpath([path.parent for path in paths]))
    files = {path.relative_to(root).as_posix(): normalized(path.read_bytes()) for path in paths}
    own_name = spec.path.relative_to(root).as_posix()
    _require_complete(own_name, files)
    return own_name, files


def _needed(spec: Spec) -> Iterator[Path]:
    """What has been loaded, and what the text names: a body may import in a branch not yet run."""
    assert spec.namespace is not None
    modules = spec.namespace.modules
    templates = [
        Path(declaration.location.file).parent / declaration.template.file
        for module in modules
        for value in vars(module).values()
        if isinstance(value, Operator) and value.__module__.startswith(spec.namespace.name)
        if (declaration := declaration_of(value)).template
    ]
    pending = [Path(str(module.__file__)) for module in modules]
    seen: set[Path] = set()
    while pending:
        if (path := pending.pop()) in seen:
            continue
        seen.add(path)
        for node in _nodes(path):
            pending += _imported(node, path.parent, spec.path.parent)
            match node:
                case ast.keyword(arg="template", value=ast.Constant(value=str(name))):
                    templates.append(path.parent / name)
    yield from seen
    yield from filter(Path.is_file, templates)


def _nodes(path: Path) -> Iterator[ast.AST]:
    try:
        return ast.walk(ast.parse(path.read_bytes()))
    except (SyntaxError, ValueError) as error:
        raise MirgenError(f"{path.name}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from None


def _imported(node: ast.AST, folder: Path, top: Path) -> Iterator[Path]:
    """The neighbours' files that an import statement in `folder` runs."""
    if isinstance(node, ast.Import):
        names, level = [alias.name for alias in node.names], 0
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        level = node.level
    else:
        return
    start = [top, folder, *folder.parents][: level + 1][-1]
    for parts in (name.split(".") for name in names):
        if start.is_relative_to(top) and (level or is_neighbour(top, parts[0])):
            for depth, part in enumerate(parts):
                path = module_path(start.joinpath(*parts[:depth]), part)
                if path and path.is_file():
                    yield path


def _require_complete(own_name: str, files: dict[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, contents in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(contents)
        try:
            load_spec(Path(folder, own_name))
        except MirgenError as error:
            raise MirgenError(
                f"{error}\nA package carries only the Python files and templates that its spec "
                "uses, and this one needs more; move that data into a Python file beside it"
            ) from None
