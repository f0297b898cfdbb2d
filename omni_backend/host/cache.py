"""Chooses the folders for caches that outlive a server. If the home folder is read-only, they are temporary ones."""

import functools
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from omni_backend.host.permissions import can_write, is_private

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Returns this package's own cache folder."""
    usual = _user_cache() / "omni-backend"
    return usual if can_write(usual) else _temporary_cache() / "omni-backend"


def move_read_only_caches() -> None:
    """Points libraries at temporary caches if they cannot write to their usual ones.

    Call this before importing them, because they read their variables then. A variable that the user has set is kept.
    """
    hub_home = Path(os.environ.get("HF_HOME") or _user_cache() / "huggingface").expanduser()
    kernels_home = Path(os.environ.get("TRITON_HOME") or os.path.expanduser("~"))
    usual = {"HF_XET_CACHE": hub_home / "xet", "TRITON_CACHE_DIR": kernels_home / ".triton/cache"}
    if not os.path.isdir(hub_home / "hub"):  # an existing cache is kept, since its models can still be read
        usual["HF_HUB_CACHE"] = hub_home / "hub"
    for variable, folder in usual.items():
        if variable not in os.environ and not can_write(folder):
            os.environ[variable] = str(_temporary_cache() / variable.lower())
            log.info("cannot write to %s, so %s is %s", folder, variable, os.environ[variable])


def _user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


@functools.cache
def _temporary_cache() -> Path:
    """Returns the same folder at each start, unless another user could have put programs into it."""
    folder = Path(tempfile.gettempdir(), f"omni-backend-cache-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if is_private(folder):
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
