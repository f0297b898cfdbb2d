"""Finds the files that go with a function into an export: its module, and what that uses from the same folder.

The imports are read from the source, so that those inside a function's body count too, and nothing has to be run.
"""

import ast
import hashlib
import os
import re
from collections.abc import Iterator
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError

MAX_BYTES = 256 << 20
_OUR_PACKAGES = ("omni_backend", "omni_client")  # A pipeline file may lie in a checkout of them.
_IMPORT_FUNCTIONS = ("import_module", "__import__")

SourceFiles = dict[str, bytes]  # by their paths within the function's folder


def source_files(config: StageConfig, with_data: bool = True) -> SourceFiles:
    """Returns the files of a stage's function. There are none if its module is installed, and not in its folder.

    Without `with_data`, this leaves out the data files that lie outside its packages.
    """
    if not (config.function and config.function_folder):
        return {}
    folder = Path(config.function_folder)
    files: SourceFiles = {}
    size = 0
    try:
        for path in _used_paths(folder, config.function.replace(":", "."), with_data):
            name = str(path.relative_to(folder))
            if name in files:
                continue
            size += path.stat().st_size
            if size > MAX_BYTES:
                cause = f"the files of {config.function} have more than {MAX_BYTES >> 20} MiB, with {name}"
                raise StartError(f"function: {cause}; keep weights outside them, and name those in `model`")
            files[name] = path.read_bytes()
    except OSError as error:
        raise StartError(f"function: {error}") from None
    return files


def source_digest(config: StageConfig) -> str:
    """Returns a text that changes whenever one of a function's modules or packages does."""
    digest = hashlib.sha256()
    for name, content in sorted(source_files(config, with_data=False).items()):
        digest.update(os.fsencode(name) + hashlib.sha256(content).digest())
    return digest.hexdigest()


def write_source_files(files: SourceFiles, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _used_paths(folder: Path, function: str, with_data: bool) -> Iterator[Path]:
    modules = [function]
    seen_modules = {function}
    seen_paths = set()
    while modules:
        for path in _files_of(folder, modules.pop()):
            if path in seen_paths:
                continue
            seen_paths.add(path)
            yield path
            nodes = _syntax_nodes(path)
            imported = set(_imports(nodes, path.relative_to(folder).parent.parts))
            modules += imported - seen_modules
            seen_modules |= imported
            if with_data:
                yield from _data_files(nodes, path.parent)


def _files_of(folder: Path, module: str) -> Iterator[Path]:
    """Yields a module's file, or all files of the package that it is in. The name may go on with attributes.

    A folder without `__init__.py` may be a namespace package, or only have the same name as an installed package.
    So just the modules that are imported from it count.
    """
    if module.partition(".")[0] in _OUR_PACKAGES or not re.fullmatch(r"\w+(\.\w+)*", module):
        return
    for part in module.split("."):
        if (folder / part / "__init__.py").is_file():
            yield from _package_files(folder / part)
            return
        for suffix in (*EXTENSION_SUFFIXES, ".py"):
            if (folder / f"{part}{suffix}").is_file():
                yield folder / f"{part}{suffix}"
                return
        folder /= part


def _package_files(package: Path) -> Iterator[Path]:
    """Yields a package's modules and data, without hidden files, caches and the backups that an export makes."""
    for path in sorted(package.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or path.suffix == ".bak":
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not package.resolve().is_relative_to(path.resolve()):  # A link may lead back up.
            yield from _package_files(path)


def _syntax_nodes(path: Path) -> list[ast.AST]:
    if path.suffix != ".py":
        return []
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):  # A package may have a file that is never imported.
        return []


def _data_files(nodes: list[ast.AST], beside: Path) -> Iterator[Path]:
    """Yields the files and folders beside a module that it names in a string, if it uses `__file__`."""
    if not any(isinstance(node, ast.Name) and node.id == "__file__" for node in nodes):
        return
    for text in {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}:
        name = Path(text.lstrip("/"))  # as in os.path.dirname(__file__) + "/words.txt"
        if not name.parts or any(part.startswith(".") for part in name.parts):
            continue
        if os.path.isfile(beside / name):  # Unlike Path.is_file, this accepts a text of any length.
            yield beside / name
        elif os.path.isdir(beside / name):
            yield from _package_files(beside / name)


def _imports(nodes: list[ast.AST], package: tuple[str, ...]) -> Iterator[str]:
    """Yields the full names that a module in `package` imports anywhere. They may end in an attribute."""
    for node in nodes:
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                base = package[: len(package) - node.level + 1] if node.level else ()
                module = ".".join([*base, node.module] if node.module else base)
                yield module
                yield from (f"{module}.{alias.name}" for alias in node.names)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=[ast.Constant(str(name)), *_]):
                if called in _IMPORT_FUNCTIONS:
                    yield name
