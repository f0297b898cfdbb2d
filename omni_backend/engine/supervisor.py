"""Keeps a stage alive: starts a worker and an engine for it, watches them, and starts new ones when they fail."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from omni_backend import metrics
from omni_backend.engine.engine import Engine
from omni_backend.engine.extensions import scheduler_class_of
from omni_backend.engine.mailbox import Respond
from omni_backend.engine.process_executor import ProcessExecutor
from omni_backend.errors import StartError
from omni_backend.executor.interface import WorkerSpec
from omni_backend.messages import Call, Reply, Status

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5
LAST_PAUSE = 10.0
MAX_FAILED_STARTS = 3  # in a row, after which requests no longer wait for it
DRAIN_SECONDS = 60.0
NOTICE_SECONDS = 1.5  # for every caller to hear that the stage is retiring


class Landlord(Protocol):
    """The stage's model, which knows of its other lives."""

    def tenancy(self) -> AbstractContextManager[None]:
        """For as long as a worker has memory."""

    def must_yield(self) -> bool:
        """Whether a successor needs the worker's memory."""

    def worker_started(self, pid: int, on_gpu: bool, fingerprint: str) -> None: ...

    def worker_failing(self, cause: str | None) -> None: ...


class WorkerSupervisor:
    def __init__(
        self, spec: WorkerSpec, host: str, record: metrics.Recorder, landlord: Landlord, patient: bool
    ) -> None:
        """Unless `patient`, it gives up if the first start fails."""
        scheduler_class_of(spec.pipeline.stages[spec.stage])  # a mistake in it should not wait for the weights
        self._spec = spec
        self._host = host
        self._record = record
        self._landlord = landlord
        self._patient = patient
        self._engine: Engine | None = None  # one that has ended still tells its callers so
        self._failed_starts = 0
        self._error: StartError | None = None
        self._tried = threading.Event()
        self._closed = threading.Event()
        self._woken = threading.Event()
        record(metrics.RESTARTS, 0)
        self._thread = threading.Thread(target=self._run, name="omni-keeper", daemon=True)
        self._thread.start()

    def wait_until_started(self) -> None:
        self._tried.wait()  # the start has its own deadline
        if self._error:
            self.close()
            raise self._error

    def call(self, call: Call, respond: Respond) -> None:
        failing = self._failed_starts >= MAX_FAILED_STARTS
        if self._engine and not failing:
            self._engine.call(call, respond)
        else:
            respond(Reply(0, known=False, status=Status.FAILING if failing else Status.STARTING))

    def close(self) -> None:
        self._closed.set()
        self._woken.set()
        self._thread.join(120)

    def _run(self) -> None:
        while not self._closed.is_set():
            if self._landlord.must_yield():
                self._closed.wait(WATCH_SECONDS)
                continue
            try:
                with self._landlord.tenancy():
                    self._live()
            except Exception as error:
                if not isinstance(error, StartError):
                    log.exception("this stage could not be started")
                self._start_failed(str(error))

    def _start_failed(self, cause: str) -> None:
        if not (self._patient or self._tried.is_set()):
            self._error = StartError(cause)
            self._closed.set()
            self._tried.set()
        if self._closed.is_set() or self._landlord.must_yield():
            return
        self._record(metrics.STAGE_UP, 0)  # an added replica that never starts would have no series
        pause = min(2.0**self._failed_starts - 1, LAST_PAUSE)
        self._failed_starts = min(self._failed_starts + 1, 10)
        log.error("this stage did not start; trying again in %g s: %s", pause, cause)
        if self._failed_starts >= MAX_FAILED_STARTS:
            self._landlord.worker_failing(cause)
        self._closed.wait(pause)

    def _live(self) -> None:
        """One life, from its start to its end."""
        spec = self._spec
        failures = list[str]()

        def failed(cause: str) -> None:
            failures.append(cause)
            self._woken.set()

        self._woken.clear()
        executor = ProcessExecutor(spec)
        engine = None
        try:
            executor.wait_until_loaded(lambda: self._closed.is_set() or self._landlord.must_yield())
            engine = Engine(spec.pipeline, spec.stage, executor, self._record, failed, self._host)
            engine.start()
            self._engine = engine
            self._failed_starts = 0
            self._announce(executor)
            self._watch(executor, engine, lambda: bool(failures))
            if failures:
                log.error("restarting this stage: %s", failures[0])
                self._record(metrics.RESTARTS, 1)
        finally:
            if engine:
                if not self._closed.is_set():  # after a reload the gauges are the new instance's
                    self._record_up(executor, 0)
                self._stop(executor, engine)
            executor.close()

    def _record_up(self, executor: ProcessExecutor, value: int) -> None:
        self._record(metrics.STAGE_UP, value)
        self._record(metrics.STAGE_INFO, value, **executor.info.labels)

    def _announce(self, executor: ProcessExecutor) -> None:
        info = executor.info
        self._record_up(executor, 1)
        for op, failed in info.fallbacks.items():
            self._record(metrics.KERNEL_FALLBACKS, failed, op=op)
        self._landlord.worker_started(executor.pid, info.labels["device"] != "cpu", info.identity.fingerprint)
        self._landlord.worker_failing(None)
        self._tried.set()

    def _watch(self, executor: ProcessExecutor, engine: Engine, failed: Callable[[], bool]) -> None:
        """Until it has failed, has drained for a successor, or is closed."""
        retiring_since = 0.0
        while not (failed() or self._closed.is_set()):
            executor.check()
            now = time.monotonic()
            if not engine.retiring:
                retiring_since = now
            engine.retiring = self._landlord.must_yield()
            if now > retiring_since + DRAIN_SECONDS or (now > retiring_since + NOTICE_SECONDS and engine.idle):
                log.info("stopping the worker, to hand the stage over to the model's new instance")
                return
            self._woken.wait(WATCH_SECONDS)

    @staticmethod
    def _stop(executor: ProcessExecutor, engine: Engine) -> None:
        """A question to a frozen worker holds the engine's lock, so the kill must not wait for that for long."""
        deadline = threading.Timer(2, executor.kill)
        deadline.start()
        engine.stop()
        deadline.cancel()
        executor.kill()
        engine.join()
