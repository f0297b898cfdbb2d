"""A private folder that the processes of one tritonserver share: its secret, and who is alive."""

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
from omni_backend.host.liveness_lock import LivenessLock
from omni_backend.host.permissions import is_private
from omni_backend.host.processes import start_time_of

ROOT = Path("/dev/shm")  # where Triton's own files are. Cleaners empty TMPDIR.
AMPLE_BYTES = 256 << 20  # free in it
OWNER = "+owner"  # the process that started the server, if that is ours. No model can have this name.
_PREFIX = f"omni-backend-{os.getuid()}-"
_DISK_SUFFIX = ".disk"  # of a link to a folder that `disk_folder` made


class RunDir:
    def __init__(self, server_pid: int) -> None:
        self.server_pid = server_pid
        self.path = ROOT / _name_for(server_pid)
        self._make()

    @property
    def alive(self) -> bool:
        return self.path.name == _name_for(self.server_pid)

    def secret(self) -> bytes:
        """The first to ask makes it."""
        path = self.path / "secret"
        with tempfile.NamedTemporaryFile(dir=self.path) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            draft.flush()
            os.link(draft.name, path)
        return path.read_bytes()

    def enter(self, model: str) -> LivenessLock:
        while True:
            self._make()
            with suppress(FileNotFoundError), self.turn("door"):  # the last model may have left just now
                return LivenessLock.enter(self.path, model)

    def leave(self, presence: LivenessLock) -> None:
        """The last to leave removes the folder."""
        self.bury(presence.model)
        with suppress(FileNotFoundError), self.turn("door"):
            presence.remove()
            if not _inhabited(self.path):
                self.remove()
        presence.close()

    def bury(self, model: str) -> None:
        """Removes what its dead lives have left."""
        with self.lives(model) as lives:
            for life in lives:
                if not life.alive():
                    life.resident.remove_shared_memory()
                    life.remove()

    def lives(self, model: str = "*") -> AbstractContextManager[list[LivenessLock]]:
        """The oldest first. Two overlap while Triton reloads a model."""
        return _lives(self.path, model)

    def has(self, model: str) -> bool:
        """Whether a life of it starts or serves."""
        return _inhabited(self.path, model)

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

    def put(self, name: str, content: str | bytes) -> None:
        """Leaves a note in place of the last. Nobody sees half of one."""
        with tempfile.NamedTemporaryFile(dir=self.path) as draft:
            draft.write(content.encode() if isinstance(content, str) else content)
            draft.flush()
            os.link(draft.name, whole := f"{draft.name}.whole")
        os.rename(whole, self.path / name)

    def marks(self, pattern: str) -> list[str]:
        found = []
        for path in sorted(self.path.glob(pattern)):
            with suppress(FileNotFoundError):
                found.append(path.read_text())
        return found

    def marked(self, name: str) -> bool:
        return (self.path / name).exists()

    def disk_folder(self, name: str) -> Path:
        """Returns a private folder on disk, for files that are too large for ROOT. It is removed with this folder."""
        link = self.path / f"{name}{_DISK_SUFFIX}"
        with self.turn(link.name):
            if not is_private(link.resolve()):  # it is new, or a cleaner has removed it
                link.unlink(missing_ok=True)
                link.symlink_to(tempfile.mkdtemp(prefix=_PREFIX))
            return link.resolve()

    def unmark(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove(self) -> None:
        _remove(self.path)

    def _make(self) -> None:
        self.path.mkdir(mode=0o700, exist_ok=True)
        if not is_private(self.path):
            raise StartError(f"{self.path} is not a folder that only this user can open")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """For what outlives one server. If this process is killed, `remove_stale` removes it."""
    with (
        tempfile.TemporaryDirectory(prefix=f"{_name_for(os.getpid())}-", dir=ROOT) as folder,
        closing(LivenessLock.enter(Path(folder), OWNER)),
    ):
        yield Path(folder)


def running() -> list[RunDir]:
    return [RunDir(pid) for path, pid, _ in _folders() if path.name == _name_for(pid)]


def remove_stale() -> None:
    """Cleans up after processes that were killed."""
    for path, _, alive in _folders():
        # A server in another container may share ROOT, though we cannot see its processes.
        if not alive and not _inhabited(path):
            _remove(path)


def _name_for(pid: int) -> str:
    return f"{_PREFIX}{pid}-{start_time_of(pid)}"


def _folders() -> Iterator[tuple[Path, int, bool]]:
    """Each of this user's, with its process, and whether that still runs."""
    for path in ROOT.glob(f"{_PREFIX}*"):
        if (match := re.fullmatch(r"(\d+)-(\w+)(-\w+)?", path.name.removeprefix(_PREFIX))) and is_private(path):
            yield path, int(match[1]), start_time_of(int(match[1])) == match[2]


@contextmanager
def _lives(folder: Path, model: str) -> Iterator[list[LivenessLock]]:
    with ExitStack() as stack:
        found = []
        names = []
        with suppress(FileNotFoundError):
            names = sorted(name for name in os.listdir(folder) if name.endswith(".presence"))
        for name in names:
            if model in ("*", name.rsplit(".", 2)[0]):
                with suppress(FileNotFoundError):
                    presence = LivenessLock(folder / name, os.open(folder / name, os.O_RDONLY))
                    found.append(stack.enter_context(closing(presence)))
        yield found


def _inhabited(folder: Path, model: str = "*") -> bool:
    with _lives(folder, model) as lives:
        return any(life.alive() for life in lives)


def _remove(folder: Path) -> None:
    with _lives(folder, "*") as lives:
        for life in lives:
            life.resident.remove_shared_memory()
    for link in folder.glob(f"*{_DISK_SUFFIX}"):
        if is_private(link.resolve()):
            shutil.rmtree(link.resolve(), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
