"""Manages the private folder that the processes of one tritonserver share.

The folder has the server's secret, a liveness lock for each model instance, and notes. A note is a small named file
through which one process tells the others something.
"""

import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from omni_backend.errors import StartError
from omni_backend.host.liveness_lock import SUFFIX, LivenessLock
from omni_backend.host.permissions import is_private
from omni_backend.host.processes import start_time_of

ROOT = Path("/dev/shm")  # Triton's own files are there too. TMPDIR would not do, because cleanup jobs empty it.
LOW_SPACE_BYTES = 256 << 20  # the server warns if ROOT has less free space than this
# The name under which our launcher, such as `omni serve`, holds its liveness lock. No model can have this name.
OWNER = "+owner"
_PREFIX = f"omni-backend-{os.getuid()}-"
_DISK_SUFFIX = ".disk"  # marks a link to a folder that `disk_folder` made
_MEMBERSHIP_LOCK = "door"  # held while an instance enters or leaves


class RunDir:
    """Gives a process access to the folder of one tritonserver, and makes the folder if it is absent."""

    def __init__(self, server_pid: int) -> None:
        self.server_pid = server_pid
        self.path = ROOT / _name_for(server_pid)
        self._make()

    @property
    def alive(self) -> bool:
        """Tells whether the server still runs."""
        return self.path.name == _name_for(self.server_pid)

    def secret(self) -> bytes:
        """Returns the secret that calls to the stages carry. The first process to ask creates it."""
        path = self.path / "secret"
        with tempfile.NamedTemporaryFile(dir=self.path) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            draft.flush()
            os.link(draft.name, path)
        return path.read_bytes()

    def enter(self, model: str) -> LivenessLock:
        """Registers a new instance of a model in this process."""
        while True:
            self._make()
            # The last instance may leave just now, and remove the folder.
            with suppress(FileNotFoundError), self.turn(_MEMBERSHIP_LOCK):
                return LivenessLock.enter(self.path, model)

    def leave(self, instance: LivenessLock) -> None:
        """Unregisters this process's instance. The last instance to leave removes the folder."""
        self.remove_dead_instances(instance.model)
        with suppress(FileNotFoundError), self.turn(_MEMBERSHIP_LOCK):
            instance.remove()
            if not _has_live_instance(self.path):
                self.remove()
        instance.close()

    def remove_dead_instances(self, model: str) -> None:
        """Removes the files and the shared memory that a model's dead instances have left."""
        with self.open_instances(model) as instances:
            for instance in instances:
                if not instance.alive():
                    instance.process.remove_shared_memory()
                    instance.remove()

    def open_instances(self, model: str = "*") -> AbstractContextManager[list[LivenessLock]]:
        """Opens the locks of a model's instances, the oldest first. There are two while Triton reloads the model."""
        return _instances(self.path, model)

    def has(self, model: str) -> bool:
        """Tells whether an instance of the model is starting or serving."""
        return _has_live_instance(self.path, model)

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Holds a named lock that excludes the server's other processes."""
        with (self.path / f"{name}.turn").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def mark(self, name: str, text: str = "") -> bool:
        """Adds a note. Returns False, and changes nothing, if the note exists or the folder is gone."""
        try:
            with (self.path / name).open("x") as file:
                file.write(text)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def put(self, name: str, content: str | bytes) -> None:
        """Adds or replaces a note, atomically."""
        with tempfile.NamedTemporaryFile(dir=self.path) as draft:
            draft.write(content.encode() if isinstance(content, str) else content)
            draft.flush()
            complete = f"{draft.name}.whole"
            os.link(draft.name, complete)
        os.rename(complete, self.path / name)

    def marks(self, pattern: str) -> list[str]:
        """Returns the text of each note whose name matches a glob pattern."""
        found = []
        for path in sorted(self.path.glob(pattern)):
            with suppress(FileNotFoundError):
                found.append(path.read_text())
        return found

    def marked(self, name: str) -> bool:
        return (self.path / name).exists()

    def unmark(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def disk_folder(self, name: str) -> Path:
        """Returns a private folder on disk, for files that are too large for ROOT. It is removed with this folder."""
        link = self.path / f"{name}{_DISK_SUFFIX}"
        with self.turn(link.name):
            if not is_private(link.resolve()):  # the folder is not made yet, or a cleanup job has removed it
                link.unlink(missing_ok=True)
                link.symlink_to(tempfile.mkdtemp(prefix=_PREFIX))
            return link.resolve()

    def remove(self) -> None:
        _remove(self.path)

    def _make(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        if not is_private(self.path):
            raise StartError(f"{self.path} is not a folder that only this user can open")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields a folder that outlives a server's restarts. If this process is killed, `remove_stale` removes it."""
    with (
        tempfile.TemporaryDirectory(prefix=f"{_name_for(os.getpid())}-", dir=ROOT) as folder,
        closing(LivenessLock.enter(Path(folder), OWNER)),
    ):
        yield Path(folder)


def running() -> list[RunDir]:
    """Returns the folders of this user's running servers."""
    return [RunDir(pid) for path, pid, _ in _folders() if path.name == _name_for(pid)]


def remove_stale() -> None:
    """Cleans up after processes that were killed."""
    for path, _, alive in _folders():
        # A server in another container may share ROOT. We cannot see its processes, but we do see its locks.
        if not alive and not _has_live_instance(path):
            _remove(path)


def _name_for(pid: int) -> str:
    return f"{_PREFIX}{pid}-{start_time_of(pid)}"


def _folders() -> Iterator[tuple[Path, int, bool]]:
    """Yields each of this user's folders, with the pid of its process and whether that process still runs."""
    for path in ROOT.glob(f"{_PREFIX}*"):
        match = re.fullmatch(r"(?P<pid>\d+)-(?P<start>\w+)(-\w+)?", path.name.removeprefix(_PREFIX))
        if match and is_private(path):
            pid = int(match["pid"])
            yield path, pid, start_time_of(pid) == match["start"]


@contextmanager
def _instances(folder: Path, model: str) -> Iterator[list[LivenessLock]]:
    names = []
    with suppress(FileNotFoundError):
        names = sorted(name for name in os.listdir(folder) if name.endswith(SUFFIX))
    with ExitStack() as stack:
        found = []
        for name in names:
            if model in ("*", name.rsplit(".", 2)[0]):
                with suppress(FileNotFoundError):
                    instance = LivenessLock(folder / name, os.open(folder / name, os.O_RDONLY))
                    found.append(stack.enter_context(closing(instance)))
        yield found


def _has_live_instance(folder: Path, model: str = "*") -> bool:
    with _instances(folder, model) as instances:
        return any(instance.alive() for instance in instances)


def _remove(folder: Path) -> None:
    with _instances(folder, "*") as instances:
        for instance in instances:
            instance.process.remove_shared_memory()
    for link in folder.glob(f"*{_DISK_SUFFIX}"):
        if is_private(link.resolve()):
            shutil.rmtree(link.resolve(), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
