"""Finds the files of a LoRA adapter, and identifies the adapter by their content."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PEFT_CONFIG = "adapter_config.json"
PEFT_FILE = "adapter_model.safetensors"
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
SECOND_FILE = "transformer_2.safetensors"  # for a pipeline's second transformer
PART = r"(?:transformer|unet|text_encoder)(?:_\d)?"  # the parts of a diffusers pipeline that trainers adapt


def files_of(source: Path) -> dict[str, Path]:
    """Returns the files of the adapter at `source`, which is a file or a folder.

    Each file's key is the name that it would have in a folder that holds only this adapter. Raises FileNotFoundError
    if there is no adapter, and ValueError if there are several.
    """
    if source.is_file():
        if source.name == PEFT_FILE and _is_peft(source.parent):
            return _peft_files(source.parent)
        return {DIFFUSERS_FILE: source}
    files = _main_files(source)
    if (source / SECOND_FILE).is_file():
        files[SECOND_FILE] = source / SECOND_FILE
    if not files:
        raise FileNotFoundError(f"{source} has no adapter; only safetensors are read")
    return files


def version_of(source: Path) -> str:
    """Returns a hash of the contents of the adapter's files."""
    digests = {}
    for name, path in files_of(source).items():
        with path.open("rb") as file:
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return version_from(digests)


def version_from(digests: dict[str, str]) -> str:
    """Combines the SHA-256 digests of an adapter's files, by their names in `files_of`, into its version."""
    return "@" + hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:32]


@contextmanager
def reading(source: str, version: str, copy: str) -> Iterator[Path]:
    """Yields a path from which this version of an adapter can be read. Raises OSError if there is none.

    The server's `copy` never changes. A host that lacks it has only `source`, which may be overwritten at any time.
    """
    if copy and Path(copy).is_dir():
        yield Path(copy)
        return
    try:
        yield Path(source)
    finally:
        # This is also checked after a failed read, whose real cause may be that the files are half written.
        if version_of(Path(source)) != version:
            raise OSError(f"{source} has changed")


def _main_files(folder: Path) -> dict[str, Path]:
    if _is_peft(folder):
        return _peft_files(folder)
    if (folder / DIFFUSERS_FILE).is_file():
        return {DIFFUSERS_FILE: folder / DIFFUSERS_FILE}
    files: dict[str, Path] = {}
    for part in sorted(folder.glob("*")):
        if re.fullmatch(PART, part.name) and _is_peft(part):
            files |= {f"{part.name}/{name}": path for name, path in _peft_files(part).items()}
    if files:
        return files
    found = [path for path in sorted(folder.glob("*.safetensors")) if path.is_file() and path.name != SECOND_FILE]
    if len(found) > 1:
        raise ValueError(f"it has several files, such as {found[0].name} and {found[1].name}; name one")
    return {DIFFUSERS_FILE: found[0]} if found else {}


def _is_peft(folder: Path) -> bool:
    return all(path.is_file() for path in _peft_files(folder).values())


def _peft_files(folder: Path) -> dict[str, Path]:
    return {PEFT_CONFIG: folder / PEFT_CONFIG, PEFT_FILE: folder / PEFT_FILE}
