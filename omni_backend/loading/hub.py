"""Downloads files from the hub.

A server pins the revision that it first saw of each repository, and keeps to it through every restart of a worker.
A `model` here is a hub id, which may be followed by @ and a revision.
"""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from omni_backend.loading.variants import DIFFUSERS, TRANSFORMERS

PINS_VARIABLE = "OMNI_HUB_PINS"  # a folder that a server's processes share, with a link for each repository
# The files that say what a repository holds.
NAMING = ("config.json", "model_index.json", "modular_model_index.json", "adapter_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_VOCABULARY_FILES = ("vocab.json", "merges.txt", "spiece.model", "tokenizer.model")  # tokenizer.json replaces these
_REQUEST_ID = re.compile(r"\((Request ID|Amz CF ID): [^)]*\)")
_TOKEN_ADVICE = "For a gated or private model, set HF_TOKEN to the token of an account that has been given access."


def repository_of(model: str) -> str:
    return model.partition("@")[0]


def download_file(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(repository_of(model), name, revision=_pinned_revision(model) or _named_revision(model)))
    revision = path.parents[name.count("/")].name
    if _pin(model, revision) != revision:  # another process has pinned another revision meanwhile
        return download_file(model, name)
    return path


def download_folder(model: str, patterns: Sequence[str], skipped: Sequence[str]) -> Path:
    """Fetches the files that match, and returns their folder in the cache.

    As in transformers, the revision is that of the config. A mirror may list a newer one than it has files of.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

    revision = _pinned_revision(model)
    for name in NAMING:
        with suppress(EntryNotFoundError):
            revision = revision or download_file(model, name).parent.name
    repository = repository_of(model)
    filters: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": list(skipped)}
    try:
        return Path(snapshot_download(repository, revision=revision or _named_revision(model), **filters))
    except LocalEntryNotFoundError:
        if revision is None:  # not even a config is cached
            raise
    # The hub is out of reach. If diffusers or transformers filled the cache, it has only the files that they read.
    folder = Path(snapshot_download(repository, revision=revision, allow_patterns=[], local_files_only=True))
    listed = listed_files(model, revision)
    for name in filter_repo_objects(listed, **filters):
        path = folder / name
        if path.parent.is_dir() and not path.exists() and _is_needed(name, listed):
            raise FileNotFoundError(f"it cannot be reached or HF_HUB_OFFLINE is set, and the cache lacks {name}")
    return folder


def _is_needed(name: str, listed: Collection[str]) -> bool:
    """Tells whether a model might load without this file and be wrong: with a default, or with another variant."""
    path = PurePosixPath(name)
    if path.name in _VOCABULARY_FILES:
        return str(path.with_name("tokenizer.json")) not in listed
    if path.suffix == ".safetensors":
        return path.name.startswith((DIFFUSERS, TRANSFORMERS))
    return name == "generation_config.json" or path.name in _TOKENIZER_FILES


def explain(error: Exception) -> str:
    """Returns all that the hub says of a failed download on one line, with what to do if access was denied."""
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

    said = " ".join(_REQUEST_ID.sub("", str(error)).split()) or type(error).__name__
    denied = isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403)
    if denied or isinstance(error, RepositoryNotFoundError):
        return f"{said.rstrip('.')}. {_TOKEN_ADVICE}"
    return said


def listed_files(model: str, revision: str) -> list[str]:
    """Returns the repository's files as `download_folder` saw them. A cache that another program filled has no list."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(repository_of(model), revision=revision)]
    except CachedRepoTreeNotFoundError:
        return []


@contextmanager
def pinning(folder: Path) -> Iterator[None]:
    """Pins the revisions of what this process downloads, by links in `folder`."""
    os.environ[PINS_VARIABLE] = str(folder)
    try:
        yield
    finally:
        del os.environ[PINS_VARIABLE]


def read_pins(folder: Path) -> dict[str, str]:
    return {link.name: os.readlink(link) for link in folder.glob("*.revision")}


def write_pins(folder: Path, pins: Mapping[str, str]) -> None:
    """Gives another host the pins that `read_pins` has returned."""
    for name, revision in pins.items():
        (folder / name).symlink_to(revision)


def _named_revision(model: str) -> str | None:
    return model.partition("@")[2] or None


def _pin_link(model: str) -> Path | None:
    folder = os.environ.get(PINS_VARIABLE)
    return Path(folder, f"{quote(model, safe='')}.revision") if folder else None


def _pinned_revision(model: str) -> str | None:
    link = _pin_link(model)
    return os.readlink(link) if link and link.is_symlink() else None


def _pin(model: str, revision: str) -> str:
    """Pins a revision unless another process has pinned one, and returns the revision that holds."""
    if link := _pin_link(model):
        with suppress(FileExistsError):
            link.symlink_to(revision)
    return _pinned_revision(model) or revision
