"""Measures how much of the host's memory is used and free."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """Returns the free memory, within the container's limit if it has one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a cgroup without a limit has the word "max"
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, limit - int(used["anon"]) - int(used["shmem"]))
    return available


def resident_bytes(pid: int) -> int:
    """Returns the memory of a process and its descendants, or 0 if one of them has just ended."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0
