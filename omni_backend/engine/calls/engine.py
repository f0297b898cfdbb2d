"""Drives a `CallCore` with the callers' commands, the workers' reports and the clock."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from omni_backend import metrics
from omni_backend.config.settings import PipelineConfig
from omni_backend.engine.base_engine import BaseEngine
from omni_backend.engine.calls.core import CallCore
from omni_backend.engine.calls.pool import WorkerPool
from omni_backend.executor.calls import Outcome
from omni_backend.messages import Commands, Event, Reply, Report, Values

log = logging.getLogger(__name__)


class CallEngine(BaseEngine):
    """Serves a stage that calls a function or a Triton model. It outlives its workers, unless none can start."""

    def __init__(
        self,
        pipeline: PipelineConfig,
        stage: str,
        pool: WorkerPool,
        record: metrics.Recorder,
        on_failure: Callable[[str], None],
    ) -> None:
        super().__init__(time.time_ns(), on_failure)
        self._pool = pool
        self._timer: threading.Timer | None = None  # runs while a batch waits for more requests
        self.core = CallCore(pipeline, stage, pool.info, pool.load_seconds, pool, self._post, record)

    @property
    def idle(self) -> bool:
        return not self.core.entries and not self._mailboxes.has_events

    def start(self) -> None:
        self._pool.start(self)
        self.core.report()
        super().start()

    # Callbacks from the pool.

    def heartbeat(self, number: int) -> None:
        with self._locked() as now:
            self.core.heartbeat(number, now)

    def piece(self, number: int, call_id: int, index: int, payload: Values | Report) -> None:
        with self._locked() as now:
            self.core.piece(number, call_id, index, payload, now)

    def finished(self, number: int, call_id: int, outcomes: Sequence[Outcome]) -> None:
        with self._locked() as now:
            self.core.finished(number, call_id, outcomes, now)

    def worker_ready(self, number: int) -> None:
        with self._locked() as now:
            if not self._ended.is_set():
                self.core.worker_ready(number, now)

    def worker_not_started(self, number: int, cause: str) -> None:
        with self._locked() as now:
            self.core.worker_not_started(number, now)
            if not self.core.workers:
                self._end(cause)
            elif not self._ended.is_set():
                log.error("a spare worker did not start: %s", cause)

    def worker_died(self, number: int, cause: str) -> None:
        with self._locked() as now:
            if not self._ended.is_set():
                self.core.worker_died(number, cause, now)

    def _post(self, caller: str, event: Event) -> None:
        self._mailboxes.post(caller, event, urgent=True)

    def _handle_commands(self, call: Commands, now: float) -> None:
        for command in call.commands:
            self.core.handle_command(call.caller, command, now)

    def _after_change(self, now: float) -> None:
        dispatch_at = self.core.dispatch(now)
        if dispatch_at is not None and self._timer is None:
            self._timer = threading.Timer(dispatch_at - now, self._end_batch_wait)
            self._timer.daemon = True
            self._timer.start()

    def _end_batch_wait(self) -> None:
        with self._locked():
            self._timer = None

    def _tick(self, now: float) -> None:
        for caller in self._mailboxes.drop_silent(now, busy_callers=lambda: self.core.callers):
            self.core.abort_caller(caller, now)
        self.core.tick(now)
        self.core.report()
        if not self.core.needs_ticks:
            self._stop_ticking()

    def _with_load(self, reply: Reply) -> Reply:
        fingerprint = self._pool.info.fingerprint
        return replace(reply, requests=len(self.core.entries), room=self.core.room, fingerprint=fingerprint)

    def _interrupted_callers(self) -> set[str]:
        return set()  # The core counts the deaths that a request causes. No request keeps a worker from starting.

    def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
