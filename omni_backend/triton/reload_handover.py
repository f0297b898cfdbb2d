"""Hands a stage over from the old model instance to the new one, while Triton reloads it."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from omni_backend.engine.supervisor import DRAIN_SECONDS
from omni_backend.errors import StartError
from omni_backend.host.memory import available_bytes, resident_bytes
from omni_backend.transfer.fingerprint import checkpoint_in
from omni_backend.triton.context import Context

log = logging.getLogger(__name__)

YIELD_SECONDS = DRAIN_SECONDS + 90  # with the time that a worker may take to end
LOADING_FACTOR = 1.25  # a worker needs more while it loads


class _Worker(msgspec.Struct):
    pid: int
    on_gpu: bool
    size: int


class ReloadHandover:
    """Makes the old instance finish its requests first, if the new one needs its memory or has another checkpoint."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._run = context.run
        self._model = context.model
        self._checkpoint_note = f"{context.life.name}.checkpoint"  # which exists while its worker serves
        self._tenancy = context.run.path / f"{context.model}.tenancy"

    def make_room(self) -> None:
        """Before the first worker of this life starts. If that fails, the earlier life starts its own again."""
        notes = self._run.marks(f"{self._model}.worker")
        if not (notes and self._context.other_lives()[0]) or _fits_twice(msgspec.json.decode(notes[0], type=_Worker)):
            return
        log.info("two copies of this stage do not fit, so the old one finishes its requests and stops first")
        self._run.mark(f"{self._context.life.name}.heir")
        deadline = time.monotonic() + YIELD_SECONDS
        while time.monotonic() < deadline:
            with self._tenancy.open("w") as file, suppress(BlockingIOError):
                return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.1)
        raise StartError(f"memory: two copies do not fit, and the old worker has not ended in {YIELD_SECONDS:g} s")

    def drain_other_checkpoint(self) -> None:
        """Waits until an old instance with another checkpoint has finished its requests.

        Once the new instance has loaded, Triton sends it all calls, and it must not go on from the old one's tokens.
        """
        if not self._replaces_checkpoint():
            return
        log.info("the checkpoint has changed, so the old one finishes its requests first")
        self._run.mark(f"{self._context.life.name}.heir")
        deadline = time.monotonic() + YIELD_SECONDS
        while self._replaces_checkpoint() and time.monotonic() < deadline:
            time.sleep(0.1)

    def _replaces_checkpoint(self) -> bool:
        own = self._run.marks(self._checkpoint_note)
        earlier = [self._run.marks(f"{life}.checkpoint") for life in self._context.other_lives()[0]]
        return any(theirs and theirs != own for theirs in earlier)

    @contextmanager
    def tenancy(self) -> Iterator[None]:
        with self._tenancy.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            try:
                yield
            finally:
                self._run.unmark(self._checkpoint_note)

    def must_yield(self) -> bool:
        return any(self._run.marked(f"{life}.heir") for life in self._context.other_lives()[1])

    def worker_started(self, pid: int, on_gpu: bool, fingerprint: str) -> None:
        self._run.put(self._checkpoint_note, checkpoint_in(fingerprint))
        self._run.put(f"{self._model}.worker", msgspec.json.encode(_Worker(pid, on_gpu, resident_bytes(pid))))

    def worker_failing(self, cause: str | None) -> None:
        if cause is None:
            self._run.unmark(f"{self._model}.failing")
        else:
            self._run.put(f"{self._model}.failing", cause)


def _fits_twice(worker: _Worker) -> bool:
    """On a GPU the pools have taken all that was free."""
    return not worker.on_gpu and available_bytes() > LOADING_FACTOR * max(worker.size, resident_bytes(worker.pid))
