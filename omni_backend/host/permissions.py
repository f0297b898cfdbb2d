"""Checks what this user, and other users, may do with a folder."""

import os
import stat
import tempfile
from pathlib import Path


def is_private(path: Path) -> bool:
    """Tells whether a path is a folder that only this user can open."""
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def can_write(folder: Path) -> bool:
    """Tells whether files can be made in a folder, or if it is absent, whether it can be made."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError:
        return False
    return True
