"""Identifies the code that turns a checkpoint into weights. It may be upgraded or edited while a server runs."""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

from omni_backend.models.registry import ENTRY_POINTS

LIBRARIES = ("torch", "transformers", "diffusers")


@cache
def code_version() -> str:
    """Returns a hash of the libraries' versions, of our source, and of the source of each plug-in family's package."""
    digest = hashlib.sha256(repr([version(name) for name in LIBRARIES]).encode())
    plug_ins = {point.module.partition(".")[0] for point in entry_points(group=ENTRY_POINTS)}
    for package in sorted({"omni_backend", *plug_ins}):
        for path in _source_files(package):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _source_files(package: str) -> Iterator[Path]:
    spec = find_spec(package)
    if spec is None:  # the registry reports a plug-in that does not load
        return
    if spec.submodule_search_locations:
        for folder in spec.submodule_search_locations:
            yield from filter(Path.is_file, sorted(Path(folder).rglob("*.py")))
    elif spec.origin:
        yield from filter(Path.is_file, [Path(spec.origin)])
