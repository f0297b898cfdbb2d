"""Starts and ends the worker processes of a stage that calls a function or a Triton model."""

import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import psutil

from omni_backend.engine.calls.core import FIRST_WORKER
from omni_backend.engine.worker_process import EXIT_SECONDS, LOAD_POLL_SECONDS, START_SECONDS, WorkerProcess
from omni_backend.errors import StartError
from omni_backend.executor.calls import CallWorkerInfo, Outcome
from omni_backend.executor.interface import WorkerSpec
from omni_backend.host.memory import available_bytes, resident_bytes
from omni_backend.messages import Add, Report, Values

STOPPED_SECONDS = 15.0
SPARE_MEMORY_FACTOR = 2  # A spare worker starts only if this many times a worker's memory is free.


class Listener(Protocol):
    """Receives a pool's callbacks, which never come from inside a call to the pool."""

    def heartbeat(self, number: int) -> None: ...

    def piece(self, number: int, call_id: int, index: int, payload: Values | Report) -> None: ...

    def finished(self, number: int, call_id: int, outcomes: Sequence[Outcome]) -> None: ...

    def worker_ready(self, number: int) -> None: ...

    def worker_not_started(self, number: int, cause: str) -> None: ...

    def worker_died(self, number: int, cause: str) -> None: ...


class _CallWorker(WorkerProcess):
    def __init__(self, spec: WorkerSpec, number: int) -> None:
        self._number = number
        self._listener: Listener | None = None
        self._answers: queue.SimpleQueue[CallWorkerInfo | StartError] = queue.SimpleQueue()
        self._is_disconnected = False
        self._running_at = time.monotonic()
        super().__init__("omni_backend.worker.function_main", spec, own_group=True)
        self.run = partial(self._notify, "run")
        self.cancel = partial(self._notify, "cancel")

    def wait_until_loaded(self, give_up: Callable[[], bool]) -> CallWorkerInfo:
        deadline = time.monotonic() + START_SECONDS
        while not give_up() and time.monotonic() < deadline:
            try:
                answer = self._answers.get(timeout=LOAD_POLL_SECONDS)
            except queue.Empty:
                self.check()
                continue
            if isinstance(answer, StartError):
                raise answer
            return answer
        raise StartError("its worker did not finish loading")

    def start(self, listener: Listener) -> None:
        self._listener = listener
        if self._is_disconnected:
            self._disconnected()

    def check(self) -> None:
        """Kills a worker that a signal has stopped, since its call is not at fault for that.

        It also notices the death of a worker whose connection stays open in a process that it has forked.
        """
        now = time.monotonic()
        if not _is_stopped(self.pid):
            self._running_at = now
        elif now > self._running_at + STOPPED_SECONDS:
            self._kill_cause = f"its worker has been stopped for {STOPPED_SECONDS:g} s"
        if self._kill_cause or self._process.poll() is not None:
            self.kill()

    def _handle_notification(self, method: str, *arguments: Any) -> None:
        if method == "loaded":
            self._answers.put(*arguments)
        elif self._listener:
            getattr(self._listener, method)(self._number, *arguments)

    def _disconnected(self) -> None:
        cause = self._cause_of_death()
        self._is_disconnected = True
        self._answers.put(StartError(f"{cause} while loading"))
        if self._listener:
            self._listener.worker_died(self._number, cause)


def _is_stopped(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
    except psutil.Error:
        return False


class WorkerPool:
    """Has a replica's workers. There is one, unless a call is overdue.

    The first worker is killed when the thread that makes the pool ends.
    """

    info: CallWorkerInfo
    load_seconds: float
    _listener: Listener

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._started_at = time.monotonic()
        self._workers = {FIRST_WORKER: _CallWorker(spec, FIRST_WORKER)}
        self.pid = self._workers[FIRST_WORKER].pid
        self._killed = threading.Event()
        # One thread starts and closes workers in order, so that a worker's memory is free before the next one loads.
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run_tasks, name="omni-workers", daemon=True)
        self._thread.start()

    # For the supervisor.

    def wait_until_loaded(self, give_up: Callable[[], bool]) -> None:
        """Waits for the first worker. Raises StartError if it fails, or once `give_up` returns True."""
        self.info = self._workers[FIRST_WORKER].wait_until_loaded(give_up)
        self.load_seconds = time.monotonic() - self._started_at
        if self.info.labels["device"] == "cpu":  # Later workers need not ask the memory plan, which takes seconds.
            self._spec = dataclasses.replace(self._spec, known_on_cpu=True)

    def check(self) -> None:
        for worker in list(self._workers.values()):
            worker.check()

    def kill(self) -> None:
        self._killed.set()
        for worker in list(self._workers.values()):
            worker.kill()

    def close(self) -> None:
        self.kill()
        self._tasks.put(None)
        self._thread.join(EXIT_SECONDS)
        for worker in list(self._workers.values()):
            worker.close()

    # For the engine.

    def start(self, listener: Listener) -> None:
        self._listener = listener
        self._workers[FIRST_WORKER].start(listener)

    def has_room(self) -> bool:
        if self.info.labels["device"] != "cpu":  # The memory plan has given the rest of the GPU to other stages.
            return False
        largest = max(resident_bytes(worker.pid) for worker in list(self._workers.values()))
        return available_bytes() > SPARE_MEMORY_FACTOR * largest

    def start_worker(self, number: int) -> None:
        self._tasks.put(partial(self._load, number))

    def kill_worker(self, number: int) -> None:
        worker = self._workers.pop(number)
        worker.kill()
        self._tasks.put(worker.close)

    def run(self, number: int, call_id: int, adds: Sequence[Add]) -> None:
        self._workers[number].run(call_id, adds)

    def cancel(self, number: int, call_id: int) -> None:
        self._workers[number].cancel(call_id)

    def _run_tasks(self) -> None:
        while task := self._tasks.get():
            task()

    def _load(self, number: int) -> None:
        try:
            worker = _CallWorker(self._spec, number)
            self._workers[number] = worker
            worker.wait_until_loaded(give_up=self._killed.is_set)
        except (StartError, OSError) as error:
            if number in self._workers:
                self.kill_worker(number)
            self._listener.worker_not_started(number, str(error))
            return
        worker.start(self._listener)
        self._listener.worker_ready(number)
