"""Hands a stage over from the old model instance to the new one, while Triton reloads it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from omni_backend.engine.supervisor import DRAIN_SECONDS
from omni_backend.errors import StartError
from omni_backend.host.memory import available_bytes, resident_bytes
from omni_backend.host.worker_lock import WorkerLock
from omni_backend.transfer.fingerprint import checkpoint_in
from omni_backend.triton.context import Context

log = logging.getLogger(__name__)

YIELD_SECONDS = DRAIN_SECONDS + 90  # The addition is the time that a worker may take to exit.
POLL_SECONDS = 0.1
LOADING_FACTOR = 1.25  # A worker needs more memory while it loads than afterwards.


class _WorkerMemory(msgspec.Struct):
    pid: int
    on_gpu: bool
    size: int  # its resident bytes when it started


class ReloadHandover:
    """Makes the old instance finish its requests first, if the new one needs its memory or has another checkpoint."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._run = context.run
        self._model = context.model
        self._checkpoint_note = f"{context.instance.name}.checkpoint"  # exists while this instance's worker serves
        self._worker_lock = WorkerLock(context.run, context.model)

    def make_room(self) -> None:
        """Waits for the old instance's worker to stop, if two workers do not fit in memory.

        It is called before this instance's first worker starts. If that start fails, the old instance starts its own
        worker again.
        """
        notes = self._run.marks(f"{self._model}.worker")
        if not notes or not self._context.older_instances():
            return
        if _fits_twice(msgspec.json.decode(notes[0], type=_WorkerMemory)):
            return
        log.info("two copies of this stage do not fit, so the old one finishes its requests and stops first")
        self._ask_older_instances_to_yield()
        if not self._worker_lock.wait_until_free(YIELD_SECONDS):
            raise StartError(f"memory: two copies do not fit, and the old worker has not ended in {YIELD_SECONDS:g} s")

    def drain_other_checkpoint(self) -> None:
        """Waits until an old instance with another checkpoint has finished its requests.

        Once the new instance has loaded, Triton sends it all calls, and it must not continue the old one's tokens.
        """
        if not self._replaces_checkpoint():
            return
        log.info("the checkpoint has changed, so the old one finishes its requests first")
        self._ask_older_instances_to_yield()
        deadline = time.monotonic() + YIELD_SECONDS
        while self._replaces_checkpoint() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def _ask_older_instances_to_yield(self) -> None:
        self._run.mark(f"{self._context.instance.name}.waiting")

    def _replaces_checkpoint(self) -> bool:
        own = self._run.marks(self._checkpoint_note)
        older = [self._run.marks(f"{instance}.checkpoint") for instance in self._context.older_instances()]
        return any(theirs and theirs != own for theirs in older)

    @contextmanager
    def holding_memory(self) -> Iterator[None]:
        with self._worker_lock.held():
            try:
                yield
            except StartError:
                # A start that another stage has interrupted has not failed. The supervisor tries it again.
                if not self._worker_lock.is_asked_to_stop():
                    raise
            finally:
                self._run.unmark(self._checkpoint_note)

    def must_yield(self) -> bool:
        if self._worker_lock.is_asked_to_stop():  # another stage is being reloaded, and needs some of this one's pool
            return True
        return any(self._run.marked(f"{instance}.waiting") for instance in self._context.newer_instances())

    def worker_started(self, pid: int, on_gpu: bool, fingerprint: str) -> None:
        self._run.put(self._checkpoint_note, checkpoint_in(fingerprint))
        memory = _WorkerMemory(pid=pid, on_gpu=on_gpu, size=resident_bytes(pid))
        self._run.put(f"{self._model}.worker", msgspec.json.encode(memory))

    def worker_failing(self, cause: str | None) -> None:
        if cause is None:
            self._run.unmark(f"{self._model}.failing")
        else:
            self._run.put(f"{self._model}.failing", cause)


def _fits_twice(worker: _WorkerMemory) -> bool:
    """Tells whether a second worker like this one fits beside it."""
    if worker.on_gpu:  # The page pools have taken all the GPU memory that was free.
        return False
    return available_bytes() > LOADING_FACTOR * max(worker.size, resident_bytes(worker.pid))
