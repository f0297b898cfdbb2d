"""How much of the host's memory is used and free."""

from contextlib import suppress
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def available_bytes() -> int:
    """Within the container's limit, if it has one."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no limit is written as "max"
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return available


def resident_bytes(pid: int) -> int:
    """Of a process and its descendants. 0 if one has just ended."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0
