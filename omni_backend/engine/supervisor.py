"""Keeps a stage alive: starts a worker and an engine for it, watches them, and starts new ones when they fail."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from omni_backend import metrics
from omni_backend.engine.base_engine import BaseEngine
from omni_backend.engine.calls.engine import CallEngine
from omni_backend.engine.calls.pool import WorkerPool
from omni_backend.engine.engine import Engine
from omni_backend.engine.extensions import scheduler_class_of
from omni_backend.engine.mailbox import Respond
from omni_backend.engine.process_executor import ProcessExecutor
from omni_backend.errors import StartError
from omni_backend.executor.interface import WorkerSpec
from omni_backend.messages import Call, Reply, Status

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 10.0
MAX_COUNTED_FAILURES = 10  # keeps the backoff's power of two from overflowing
MAX_FAILED_STARTS = 3  # After this many in a row, requests fail at once instead of waiting for the worker.
DRAIN_SECONDS = 60.0
NOTICE_SECONDS = 1.5  # long enough for every caller to learn that the stage is retiring
STOP_SECONDS = 2.0
CLOSE_SECONDS = 120.0

_Executor = ProcessExecutor | WorkerPool


class Handover(Protocol):
    """Coordinates a stage's worker with the other instances of its Triton model, which overlap during a reload."""

    def holding_memory(self) -> AbstractContextManager[None]:
        """Returns a context that lasts for as long as a worker has memory."""

    def must_yield(self) -> bool:
        """Tells whether a newer model instance is waiting for this instance's worker to stop."""

    def worker_started(self, pid: int, on_gpu: bool, fingerprint: str) -> None: ...

    def worker_failing(self, cause: str | None) -> None:
        """Publishes why the worker keeps failing to start. None says that it has started."""


class WorkerSupervisor:
    def __init__(
        self, spec: WorkerSpec, host: str, record: metrics.Recorder, handover: Handover, retry_first_start: bool
    ) -> None:
        """Starts the supervising thread. Without `retry_first_start`, it gives up if the first start fails."""
        # A mistake in scheduler_cls should be reported before the weights are loaded.
        scheduler_class_of(spec.pipeline.stages[spec.stage])
        self._spec = spec
        self._host = host
        self._record = record
        self._handover = handover
        self._retry_first_start = retry_first_start
        self._engine: BaseEngine | None = None  # An engine that has ended stays here, to tell its callers so.
        self._failed_starts = 0
        self._start_error: StartError | None = None
        self._first_start_ended = threading.Event()
        self._closed = threading.Event()
        self._wake_watchdog = threading.Event()
        record(metrics.RESTARTS, 0)
        self._thread = threading.Thread(target=self._run, name="omni-supervisor", daemon=True)
        self._thread.start()

    def wait_until_started(self) -> None:
        self._first_start_ended.wait()  # The start has its own deadline.
        if self._start_error:
            self.close()
            raise self._start_error

    def call(self, call: Call, respond: Respond) -> None:
        """Passes a public model's call to the engine, or answers that there is none."""
        if self._failed_starts >= MAX_FAILED_STARTS:
            respond(Reply(incarnation=0, known=False, status=Status.FAILING))
        elif self._engine is None:
            respond(Reply(incarnation=0, known=False, status=Status.STARTING))
        else:
            self._engine.call(call, respond)

    def close(self) -> None:
        self._closed.set()
        self._wake_watchdog.set()
        self._thread.join(CLOSE_SECONDS)

    def _run(self) -> None:
        while not self._closed.is_set():
            if self._handover.must_yield():
                self._closed.wait(WATCH_SECONDS)
                continue
            try:
                with self._handover.holding_memory():
                    self._run_worker()
            except Exception as error:
                if not isinstance(error, StartError):
                    log.exception("this stage could not be started")
                self._handle_failed_start(str(error))

    def _handle_failed_start(self, cause: str) -> None:
        """Gives up, or waits with exponential backoff before the next attempt."""
        if not (self._retry_first_start or self._first_start_ended.is_set()):
            self._start_error = StartError(cause)
            self._closed.set()
            self._first_start_ended.set()
        if self._closed.is_set() or self._handover.must_yield():
            return
        self._record(metrics.STAGE_UP, 0)  # Otherwise an added replica that never starts would have no series.
        backoff = min(2.0**self._failed_starts - 1, MAX_BACKOFF_SECONDS)
        self._failed_starts = min(self._failed_starts + 1, MAX_COUNTED_FAILURES)
        log.error("this stage did not start; trying again in %g s: %s", backoff, cause)
        if self._failed_starts >= MAX_FAILED_STARTS:
            self._handover.worker_failing(cause)
        self._closed.wait(backoff)

    def _run_worker(self) -> None:
        """Starts one worker and its engine, and returns when they have ended."""
        failures: list[str] = []

        def on_failure(cause: str) -> None:
            failures.append(cause)
            self._wake_watchdog.set()

        self._wake_watchdog.clear()
        runs_model = self._spec.pipeline.role(self._spec.stage).is_model
        executor = ProcessExecutor(self._spec) if runs_model else WorkerPool(self._spec)
        engine = None
        try:
            executor.wait_until_loaded(give_up=lambda: self._closed.is_set() or self._handover.must_yield())
            engine = self._new_engine(executor, on_failure)
            engine.start()
            self._engine = engine
            self._failed_starts = 0
            self._announce_start(executor)
            self._watch(executor, engine, has_failed=lambda: bool(failures))
            if failures:
                log.error("restarting this stage: %s", failures[0])
                self._record(metrics.RESTARTS, 1)
        finally:
            if engine:
                if not self._closed.is_set():  # After a reload, the gauges belong to the new model instance.
                    self._record_up(executor, 0)
                _stop(executor, engine)
            executor.close()

    def _new_engine(self, executor: _Executor, on_failure: Callable[[str], None]) -> BaseEngine:
        spec = self._spec
        if isinstance(executor, WorkerPool):
            return CallEngine(spec.pipeline, spec.stage, executor, self._record, on_failure)
        return Engine(spec.pipeline, spec.stage, executor, self._record, on_failure, self._host)

    def _record_up(self, executor: _Executor, value: int) -> None:
        self._record(metrics.STAGE_UP, value)
        self._record(metrics.STAGE_INFO, value, **executor.info.labels)

    def _announce_start(self, executor: _Executor) -> None:
        info = executor.info
        self._record_up(executor, 1)
        for op, failed in info.fallbacks.items():
            self._record(metrics.KERNEL_FALLBACKS, failed, op=op)
        on_gpu = info.labels["device"] != "cpu"
        self._handover.worker_started(executor.pid, on_gpu, info.fingerprint)
        self._handover.worker_failing(None)
        self._first_start_ended.set()

    def _watch(self, executor: _Executor, engine: BaseEngine, has_failed: Callable[[], bool]) -> None:
        """Runs the watchdog until the stage fails, has drained for a new model instance, or is closed."""
        retiring_since = 0.0
        while not (has_failed() or self._closed.is_set()):
            executor.check()
            now = time.monotonic()
            if not engine.retiring:
                retiring_since = now
            engine.retiring = self._handover.must_yield()
            retiring_seconds = now - retiring_since
            has_drained = retiring_seconds > NOTICE_SECONDS and engine.idle
            if has_drained or retiring_seconds > DRAIN_SECONDS:
                log.info("stopping the worker, to hand the stage over to the model's new instance")
                return
            self._wake_watchdog.wait(WATCH_SECONDS)


def _stop(executor: _Executor, engine: BaseEngine) -> None:
    """Stops the engine and then kills the worker, so that the callers do not count the stop as a crash."""
    # A call to a frozen worker holds the lock that `engine.stop` needs. Killing the worker releases it.
    timer = threading.Timer(STOP_SECONDS, executor.kill)
    timer.start()
    engine.stop()
    timer.cancel()
    executor.kill()
    engine.join()
