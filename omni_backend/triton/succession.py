"""Lets two lives of a stage's model share the memory for one worker, while Triton reloads it."""

import fcntl
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec

from omni_backend.engine.keeper import DRAIN_SECONDS
from omni_backend.errors import StartError
from omni_backend.host.memory import available_bytes, resident_bytes
from omni_backend.triton.context import Context

log = logging.getLogger(__name__)

YIELD_SECONDS = DRAIN_SECONDS + 90  # with the time that a worker may take to end
LOADING_FACTOR = 1.25  # a worker needs more while it loads


class _Worker(msgspec.Struct):
    pid: int
    on_gpu: bool
    size: int


class Succession:
    """The keeper's landlord."""

    def __init__(self, context: Context) -> None:
        self._context, self._run, self._model = context, context.run, context.model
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

    @contextmanager
    def tenancy(self) -> Iterator[None]:
        with self._tenancy.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            yield

    def must_yield(self) -> bool:
        return any(self._run.marked(f"{life}.heir") for life in self._context.other_lives()[1])

    def worker_started(self, pid: int, on_gpu: bool) -> None:
        self._run.put(f"{self._model}.worker", msgspec.json.encode(_Worker(pid, on_gpu, resident_bytes(pid))))

    def worker_failing(self, cause: str | None) -> None:
        if cause is None:
            self._run.unmark(f"{self._model}.failing")
        else:
            self._run.put(f"{self._model}.failing", cause)


def _fits_twice(worker: _Worker) -> bool:
    """On a GPU the pools have taken all that was free."""
    return not worker.on_gpu and available_bytes() > LOADING_FACTOR * max(worker.size, resident_bytes(worker.pid))
