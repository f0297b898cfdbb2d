"""The files of an adapter that is loaded while the server runs."""

import hashlib
from pathlib import Path

FILES = ("adapter_config.json", "adapter_model.safetensors")


def version_of(folder: Path) -> str:
    """Changes when they are written again. Raises OSError if one is missing."""
    facts = [(found.st_size, found.st_mtime_ns) for found in ((folder / name).stat() for name in FILES)]
    return "@" + hashlib.sha256(repr((str(folder), facts)).encode()).hexdigest()[:32]
