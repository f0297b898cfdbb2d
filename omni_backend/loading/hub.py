"""Files from the hub. A server keeps to the revision that it first saw of each repository, through every restart.

A `model` here is a hub id, which may be followed by @ and a revision.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

PINS_VARIABLE = "OMNI_HUB_PINS"  # a folder that a server's processes share, with a link for each repository
_NAMING = ("config.json", "model_index.json", "adapter_config.json")


def repository_of(model: str) -> str:
    return model.partition("@")[0]


def download_file(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    path = Path(hf_hub_download(repository_of(model), name, revision=_pinned(model) or _named(model)))
    revision = path.parents[name.count("/")].name
    return path if _pin(model, revision) == revision else download_file(model, name)


def download_folder(model: str, patterns: Sequence[str], skipped: Sequence[str]) -> Path:
    """As in transformers, the revision is that of the config. A mirror may list a newer one than it has files of."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import EntryNotFoundError

    revision = _pinned(model)
    for name in _NAMING:
        with suppress(EntryNotFoundError):
            revision = revision or download_file(model, name).parent.name
    revision, allowed, ignored = revision or _named(model), list(patterns), list(skipped)
    return Path(
        snapshot_download(repository_of(model), revision=revision, allow_patterns=allowed, ignore_patterns=ignored)
    )


def listed_files(model: str, revision: str) -> list[str]:
    """All that the repository has, as `download_folder` saw it. A cache that was filled otherwise has no such list."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(repository_of(model), revision=revision)]
    except CachedRepoTreeNotFoundError:
        return []


@contextmanager
def pinning(folder: Path) -> Iterator[None]:
    """For what this process downloads."""
    os.environ[PINS_VARIABLE] = str(folder)
    try:
        yield
    finally:
        del os.environ[PINS_VARIABLE]


def read_pins(folder: Path) -> dict[str, str]:
    return {link.name: os.readlink(link) for link in folder.glob("*.revision")}


def write_pins(folder: Path, pins: Mapping[str, str]) -> None:
    """On another host."""
    for name, revision in pins.items():
        (folder / name).symlink_to(revision)


def _named(model: str) -> str | None:
    return model.partition("@")[2] or None


def _link(model: str) -> Path | None:
    folder = os.environ.get(PINS_VARIABLE)
    return Path(folder, f"{quote(model, safe='')}.revision") if folder else None


def _pinned(model: str) -> str | None:
    link = _link(model)
    return os.readlink(link) if link and link.is_symlink() else None


def _pin(model: str, revision: str) -> str:
    """The first process to pin one wins."""
    if link := _link(model):
        with suppress(FileExistsError):
            link.symlink_to(revision)
    return _pinned(model) or revision
