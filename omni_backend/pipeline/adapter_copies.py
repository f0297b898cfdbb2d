"""Keeps a copy of each adapter that is loaded while the server runs.

A stage reads an adapter when it first needs it: on another replica, after a restart, or after an eviction. By then the
files in `lora_folder` may have been overwritten, so it reads the copy.
"""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from omni_backend.host.adapter_files import version_from

CHUNK_BYTES = 8 << 20


def copy_adapter(files: Mapping[str, Path], store: Path, check: Callable[[], None]) -> Path:
    """Copies an adapter's files into a folder of `store` that is named after its version, and returns that folder.

    `check` is called before each chunk, and raises to stop the work.
    """
    with tempfile.TemporaryDirectory(dir=store) as scratch:
        draft = Path(scratch, "adapter")
        digests = {name: _copy_file(path, draft / name, check) for name, path in files.items()}
        copy = store / version_from(digests)
        try:
            draft.rename(copy)
        except OSError:
            if not copy.is_dir():  # If the folder exists, the same content was loaded before.
                raise
    note_use(copy)
    return copy


def note_use(copy: Path) -> None:
    """Restarts a copy's grace period, during which `remove_unused` keeps it."""
    with suppress(FileNotFoundError):
        os.utime(copy)


def remove_unused(store: Path, in_use: Collection[str], grace_seconds: float) -> None:
    """Removes the copies whose version is not `in_use`, once no running request can need them."""
    for copy in store.glob("@*"):
        with suppress(FileNotFoundError):  # The pipeline's other public model may have removed the copy.
            if copy.name not in in_use and time.time() - copy.stat().st_mtime > grace_seconds:
                shutil.rmtree(copy)


def _copy_file(source: Path, target: Path, check: Callable[[], None]) -> str:
    """Copies a file and returns the digest of the copy, which is right even if the source changes meanwhile."""
    digest = hashlib.sha256()
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reader, target.open("wb") as writer:
        while chunk := reader.read(CHUNK_BYTES):
            check()
            digest.update(chunk)
            writer.write(chunk)
    return digest.hexdigest()
