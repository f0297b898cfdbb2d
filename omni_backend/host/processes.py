"""Identifies, inspects and signals other processes of this host."""

import ctypes
import os
import re
import select
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

POOL_THREADS = 32  # Triton's default
SPARE_THREADS = 8  # of those, for responses and commands
SYS_PIDFD_OPEN = 434  # by number, since conda-forge's Python is built without os.pidfd_open


def wait_for_end(pid: int) -> None:
    if (descriptor := ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, pid, 0)) >= 0:
        select.select([descriptor], [], [])
        return
    started = start_time_of(pid)
    while started and start_time_of(pid) == started:  # an old kernel
        time.sleep(0.2)


def start_time_of(pid: int) -> str | None:
    """With the pid, this names a process for good. None once it has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" and fields[17] == "1" else fields[19]  # a zombie's threads may still be ending


def command_line(pid: int) -> list[str]:
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


def flags(pid: int, name: str) -> list[str]:
    """The values that a process was given for a flag, as `name=value` or as `name value`."""
    words = [part for word in command_line(pid) for part in word.split("=", 1)]
    return [value for key, value in pairwise(words) if key == name]


def flag(pid: int, name: str) -> str | None:
    return next(reversed(flags(pid, name)), None)


def loads_models(server_pid: int) -> bool:
    return (flag(server_pid, "--model-control-mode") or "").lower() == "explicit"


def pool_threads(server_pid: int) -> int:
    """How many calls and responses each Python model can have under way."""
    sizes = re.findall(r"python,thread-pool-size=(\d+)", " ".join(command_line(server_pid)))
    return int(sizes[-1]) if sizes else POOL_THREADS


@dataclass(frozen=True)
class Resident:
    """A process of a server."""

    pid: int
    start_time: str | None
    shared_memory: list[str]  # Triton leaves it behind when the process is killed

    @classmethod
    def of(cls, pid: int) -> "Resident":
        regions = [word for word in command_line(pid) if re.fullmatch(r"triton_python_backend_shm_region_[\w-]+", word)]
        return cls(pid, start_time_of(pid), regions)

    @property
    def alive(self) -> bool:
        return self.start_time is not None and start_time_of(self.pid) == self.start_time

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def remove_shared_memory(self) -> None:
        for name in self.shared_memory:
            Path("/dev/shm", name).unlink(missing_ok=True)
