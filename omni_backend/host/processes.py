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

POOL_THREADS = 32  # the default thread-pool-size of Triton's Python backend
SPARE_THREADS = 8  # the threads of that pool that are kept for responses and commands
RESTRICTED_HTTP_FLAG = "--http-restricted-api"
SYS_PIDFD_OPEN = 434  # called by its number, since conda-forge's Python is built without os.pidfd_open
# Indices among the fields of /proc/PID/stat that follow the process's name.
_STATE = 0
_THREADS = 17
_START_TIME = 19


def wait_for_end(pid: int) -> None:
    descriptor = ctypes.CDLL(None).syscall(SYS_PIDFD_OPEN, pid, 0)
    if descriptor >= 0:
        select.select([descriptor], [], [])
        return
    # An old kernel has no such call.
    started = start_time_of(pid)
    while started and start_time_of(pid) == started:
        time.sleep(0.2)


def start_time_of(pid: int) -> str | None:
    """Returns a process's start in ticks since boot, or None if it has ended. With the pid, that identifies it.

    psutil's `create_time` would not do: it changes when the system clock is set, and all processes must get one value.
    """
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    if fields[_STATE] == "Z" and fields[_THREADS] == "1":  # a zombie with more threads is still ending
        return None
    return fields[_START_TIME]


def command_line(pid: int) -> list[str]:
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []


def flags(pid: int, name: str) -> list[str]:
    """Returns the values that a process was given for a flag, as `name=value` or as `name value`."""
    words = []
    for word in command_line(pid):
        words += word.split("=", 1) if word.startswith("-") else [word]
    return [value for key, value in pairwise(words) if key == name]


def flag(pid: int, name: str) -> str | None:
    """Returns the last value that a process was given for a flag."""
    values = flags(pid, name)
    return values[-1] if values else None


def loads_models(server_pid: int) -> bool:
    """Tells whether a tritonserver loads and unloads models on request."""
    return (flag(server_pid, "--model-control-mode") or "").lower() == "explicit"


def headers_for_inference(server_pid: int) -> dict[str, str]:
    """Returns the headers that a tritonserver on this host requires for inference, as read from its flags."""
    for restriction in flags(server_pid, RESTRICTED_HTTP_FLAG):
        apis, _, header = restriction.partition(":")
        if "inference" in apis.split(","):
            name, _, value = header.partition("=")
            return {name: value}
    return {}


def pool_threads(server_pid: int) -> int:
    """Returns how many calls and responses each Python model of a tritonserver can have under way."""
    sizes = re.findall(r"python,thread-pool-size=(\d+)", " ".join(command_line(server_pid)))
    return int(sizes[-1]) if sizes else POOL_THREADS


@dataclass(frozen=True)
class ProcessIdentity:
    """Identifies a process of a server, such that a later process with the same pid is not mistaken for it."""

    pid: int
    start_time: str | None
    shared_memory: list[str]  # the regions that Triton leaves behind if the process is killed

    @classmethod
    def of(cls, pid: int) -> "ProcessIdentity":
        regions = [word for word in command_line(pid) if re.fullmatch(r"triton_python_backend_shm_region_[\w-]+", word)]
        return cls(pid, start_time_of(pid), regions)

    @property
    def alive(self) -> bool:
        return self.start_time is not None and start_time_of(self.pid) == self.start_time

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    @property
    def has_shared_memory(self) -> bool:
        return any(Path("/dev/shm", name).exists() for name in self.shared_memory)

    def remove_shared_memory(self) -> None:
        for name in self.shared_memory:
            Path("/dev/shm", name).unlink(missing_ok=True)
