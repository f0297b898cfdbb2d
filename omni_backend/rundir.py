"""A private folder that the processes of one tritonserver share: its secret, and who is alive.

Each model locks a file here for as long as it lives. Whoever waits for that lock hears of its death at once,
which Triton itself never does.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path

from omni_backend.errors import StartError

_PREFIX = f"omni-backend-{os.getuid()}-"


def cache_folder() -> Path:
    """For what outlives a server: the compiled kernel, and the wheel's backend."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "omni-backend")


def _start_time(pid: int) -> str | None:
    """With the pid, this names a process for good."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
    except OSError:
        return None


def command_line(pid: int) -> list[str]:
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    except OSError:
        return []


def flag(pid: int, name: str) -> str | None:
    """The value that a process was given for a flag, as `name=value` or as `name value`."""
    words = [part for word in command_line(pid) for part in word.split("=", 1)]
    return next((value for key, value in reversed(list(pairwise(words))) if key == name), None)


def loads_models(server_pid: int) -> bool:
    return (flag(server_pid, "--model-control-mode") or "").lower() == "explicit"


@dataclass(frozen=True)
class Resident:
    """A model's process."""

    pid: int
    start_time: str | None
    shared_memory: list[str]  # Triton leaves it behind when the process is killed

    @classmethod
    def of(cls, pid: int) -> "Resident":
        regions = [word for word in command_line(pid) if re.fullmatch(r"triton_python_backend_shm_region_[\w-]+", word)]
        return cls(pid, _start_time(pid), regions)

    def signal(self, number: int) -> None:
        if self.start_time is not None and _start_time(self.pid) == self.start_time:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def remove_shared_memory(self) -> None:
        for name in self.shared_memory:
            Path("/dev/shm", name).unlink(missing_ok=True)


class Presence:
    """An open presence file. Its first byte says whether the model has requests; the rest is its Resident."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self._path = path
        self._descriptor = descriptor

    @property
    def busy(self) -> bool:
        return os.pread(self._descriptor, 1, 0) == b"1"

    @property
    def modified(self) -> float:
        return os.fstat(self._descriptor).st_mtime

    def set_busy(self, busy: bool) -> None:
        os.pwrite(self._descriptor, b"1" if busy else b"0", 0)

    @property
    def resident(self) -> Resident:
        return Resident(**json.loads(os.pread(self._descriptor, 4096, 1)))

    def alive(self, wait: bool = False) -> bool:
        """With `wait`, returns only when the model's process has gone."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return True
        return False

    @property
    def current(self) -> bool:
        """False once the model has left in good order, or has a successor."""
        return os.fstat(self._descriptor).st_nlink > 0

    def leave(self) -> None:
        if self.current:
            self._path.unlink(missing_ok=True)
        self.close()

    def close(self) -> None:
        os.close(self._descriptor)


class RunDir:
    def __init__(self, server_pid: int) -> None:
        self.server_pid = server_pid
        self.path = Path(tempfile.gettempdir(), f"{_PREFIX}{server_pid}-{_start_time(server_pid)}")
        self.path.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(self.path):
            raise StartError(f"{self.path} is not a folder that only this user can open")

    @property
    def alive(self) -> bool:
        return self.path.name.endswith(f"-{_start_time(self.server_pid)}")

    def secret(self) -> bytes:
        """The first to ask makes it."""
        path = self.path / "secret"
        with tempfile.NamedTemporaryFile(dir=self.path) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            draft.flush()
            os.link(draft.name, path)
        return path.read_bytes()

    def enter(self, model: str) -> Presence:
        descriptor, draft = tempfile.mkstemp(dir=self.path)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, b"0" + json.dumps(asdict(Resident.of(os.getpid()))).encode())
        os.rename(draft, self.path / f"{model}.presence")
        return Presence(self.path / f"{model}.presence", descriptor)

    def find(self, model: str) -> Presence | None:
        """The caller must close it."""
        path = self.path / f"{model}.presence"
        try:
            return Presence(path, os.open(path, os.O_RDONLY))
        except FileNotFoundError:
            return None

    def models(self) -> list[str]:
        return [path.stem for path in self.path.glob("*.presence")]

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Lets one process in at a time."""
        with (self.path / f"{name}.turn").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def mark(self, name: str, text: str = "") -> bool:
        """Leaves a note for the others. False if it was there already."""
        try:
            with (self.path / name).open("x") as file:
                file.write(text)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def put(self, name: str, text: str) -> None:
        """Leaves a note in place of the last. Nobody sees half of one."""
        descriptor, draft = tempfile.mkstemp(dir=self.path)
        with open(descriptor, "w") as file:
            file.write(text)
        os.rename(draft, self.path / name)

    def marks(self, pattern: str) -> list[str]:
        found = []
        for path in sorted(self.path.glob(pattern)):
            with suppress(FileNotFoundError):
                found.append(path.read_text())
        return found

    def marked(self, name: str) -> bool:
        return (self.path / name).exists()

    def unmark(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        _remove(self.path)


def _folders() -> Iterator[tuple[Path, int, bool]]:
    """Each of this user's, with its server's pid, and whether that still runs."""
    for path in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        if (match := re.fullmatch(r"(\d+)-(\d+)", path.name.removeprefix(_PREFIX))) and _is_private(path):
            yield path, int(match[1]), _start_time(int(match[1])) == match[2]


def running() -> list[RunDir]:
    return [RunDir(pid) for _, pid, alive in _folders() if alive]


def remove_stale() -> None:
    """Cleans up after servers that were killed."""
    for path, _, alive in _folders():
        if not alive and not _inhabited(path):
            _remove(path)


def _is_private(path: Path) -> bool:
    try:
        status = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077


def _presences(folder: Path) -> list[Presence]:
    found = []
    for path in folder.glob("*.presence"):
        with suppress(FileNotFoundError):
            found.append(Presence(path, os.open(path, os.O_RDONLY)))
    return found


def _inhabited(folder: Path) -> bool:
    """A server in another container may share this folder's parent, though we cannot see its processes."""
    presences = _presences(folder)
    alive = any(presence.alive() for presence in presences)
    for presence in presences:
        presence.close()
    return alive


def _remove(folder: Path) -> None:
    for presence in _presences(folder):
        presence.resident.remove_shared_memory()
        presence.close()
    shutil.rmtree(folder, ignore_errors=True)
