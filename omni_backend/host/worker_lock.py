"""Lets one process wait until a model's workers have stopped, and have given their memory back."""

import fcntl
import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

import msgspec

from omni_backend.host.processes import ProcessIdentity
from omni_backend.host.rundir import RunDir

POLL_SECONDS = 0.1


class WorkerLock:
    """Each of a model's workers has a shared lock on one file, so an exclusive lock shows that none is left."""

    def __init__(self, run: RunDir, model: str) -> None:
        self._run = run
        self._path = run.path / f"{model}.memory_lock"
        self._stop_note = _stop_note(model)

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._path.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def wait_until_free(self, seconds: float) -> bool:
        """Returns False if a worker still runs after that time."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with self._path.open("w") as file, suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(POLL_SECONDS)
        return False

    def is_asked_to_stop(self) -> bool:
        """Tells whether a process is within `asking_to_stop` for this model. One that has died there does not count."""
        notes = self._run.marks(self._stop_note)
        return any(msgspec.json.decode(note, type=ProcessIdentity).alive for note in notes)


@contextmanager
def asking_to_stop(run: RunDir, models: Collection[str]) -> Iterator[None]:
    """Makes these models finish their requests and stop their workers. They start new ones when the context ends."""
    try:
        for model in models:
            run.put(_stop_note(model), msgspec.json.encode(ProcessIdentity.of(os.getpid())))
        yield
    finally:
        for model in models:
            run.unmark(_stop_note(model))


def _stop_note(model: str) -> str:
    return f"{model}.stop"
