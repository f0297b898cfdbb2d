"""Makes the decisions of a stage that calls a function or a Triton model.

A call that hangs cannot be told from a slow one, and can be stopped only by killing its worker. Running another call
beside it in the same process would be unsafe. So the requests behind an overdue call go to a spare worker. If there is
no room for one, the overdue call is preempted: its worker is killed, and its request runs again after the others.

A worker's death does not end the engine. The core runs the lost calls again, and so knows which request is at fault.

The core has no threads and no clock of its own, so it can be simulated.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import count, islice
from typing import Protocol

from omni_backend import metrics
from omni_backend.config.settings import PipelineConfig
from omni_backend.engine.calls.state import Call, Entry, Patience, Queue, Worker
from omni_backend.errors import Code, Reason, RequestError, unavailable
from omni_backend.executor.calls import BatchFailed, CallWorkerInfo, Outcome
from omni_backend.messages import Abort, Add, Command, Event, Failed, Output, Report, Values
from omni_backend.scheduler.request import State

log = logging.getLogger(__name__)

FIRST_WORKER = 0
MAX_WORKERS = 8
MAX_DEATHS = 3
SPARE_IDLE_SECONDS = 30.0  # A spare worker is stopped after this long without a call.
SPARE_RETRY_SECONDS = 30.0  # After a spare worker has failed to start, no other is started for this long.
SHARED_GRACE_SECONDS = 10.0  # the least time that a cancelled call gets to end, if its worker has other calls
PREEMPT_SHARE = 0.1  # A request preempts an overdue call once it has waited for this share of its timeout.


class Workers(Protocol):
    """Carries out the core's decisions. Each method returns at once."""

    def has_room(self) -> bool:
        """Tells whether the memory of one more worker is free."""

    def start_worker(self, number: int) -> None: ...

    def kill_worker(self, number: int) -> None: ...

    def run(self, number: int, call_id: int, adds: Sequence[Add]) -> None: ...

    def cancel(self, number: int, call_id: int) -> None: ...


class CallCore:
    """Takes commands, the workers' reports and the time, and answers with calls and events."""

    def __init__(
        self,
        pipeline: PipelineConfig,
        stage: str,
        info: CallWorkerInfo,
        load_seconds: float,
        workers: Workers,
        post: Callable[[str, Event], None],
        record: metrics.Recorder,
    ) -> None:
        """The FIRST_WORKER is ready, and took `load_seconds` to start. `post` sends an event to a caller."""
        self.entries: dict[str, Entry] = {}
        self.workers = {FIRST_WORKER: Worker(FIRST_WORKER, started_at=0.0, ready=True)}  # from oldest to newest
        self._stage = stage
        self._config = pipeline.stages[stage]
        self._request_timeout = pipeline.request_timeout
        self._info = info
        self._pool = workers
        self._post = post
        self._record = record
        self._queue = Queue()
        self._patience = Patience(load_seconds)
        self._worker_numbers = count(FIRST_WORKER + 1)
        self._call_ids = count()
        self._no_spare_until = 0.0

    @property
    def room(self) -> int:
        return self._config.max_num_seqs + self._config.max_queue_size

    @property
    def callers(self) -> set[str]:
        return {entry.caller for entry in self.entries.values()}

    @property
    def needs_ticks(self) -> bool:
        return bool(self.entries) or len(self.workers) > 1 or any(worker.calls for worker in self.workers.values())

    # Requests.

    def handle_command(self, caller: str, command: Command, now: float) -> None:
        if isinstance(command, Add):
            self._accept(caller, command, now)
        elif isinstance(command, Abort) and command.id in self.entries:
            self._remove(self.entries[command.id], now)

    def abort_caller(self, caller: str, now: float) -> None:
        for entry in [entry for entry in self.entries.values() if entry.caller == caller]:
            self._remove(entry, now)

    def _accept(self, caller: str, add: Add, now: float) -> None:
        if len(self.entries) >= self.room:
            cause = f"the queue is full (max_queue_size is {self._config.max_queue_size})"
            self._post(caller, Failed.of(add.id, unavailable(cause, Reason.QUEUE_FULL)))
            return
        self.entries[add.id] = Entry(add, caller, accepted_at=now)
        self._queue.add_last(self.entries[add.id])

    def _remove(self, entry: Entry, now: float) -> None:
        del self.entries[entry.add.id]
        self._queue.discard(entry)
        self._leave_call(entry, now)

    def _leave_call(self, entry: Entry, now: float) -> None:
        """Takes a request out of its call, and cancels the call if that was its last."""
        call = entry.call
        entry.call = None
        if call and not call.wanted_by:
            call.abandoned_at = now
            self._pool.cancel(call.worker.number, call.id)

    def _fail(self, entry: Entry, error: RequestError, now: float) -> None:
        if error.code is Code.INTERNAL:
            log.error("request %s: %s", entry.add.query.id, error.message)
        self._remove(entry, now)
        self._post(entry.caller, Failed.of(entry.add.id, error))

    def _retry_alone(self, entry: Entry) -> None:
        entry.alone = True
        self._queue.put_back(entry)

    # Calls.

    def dispatch(self, now: float) -> float | None:
        """Starts the calls that can start. If a batch waits for more requests, it returns until when."""
        while self._queue:
            worker = self._worker_for(self._queue.first, now)
            if worker is None:
                break
            batch = self._next_batch()
            may_grow = len(batch) < self._info.max_batch and not batch[0].alone
            start_at = batch[0].accepted_at + self._config.admission_wait_ms / 1000
            if may_grow and now < start_at:
                return start_at
            self._start_call(worker, batch, now)
        return None

    def _worker_for(self, entry: Entry, now: float) -> Worker | None:
        """Returns the oldest worker that is not stalled, if it can take the request. So spare workers become idle."""
        for worker in self.workers.values():
            if worker.ready and self._can_take(worker, entry, now):
                return worker
            if not self._is_stalled(worker, now):
                break
        return None

    def _can_take(self, worker: Worker, entry: Entry, now: float) -> bool:
        if not worker.calls:
            return True
        if entry.alone or len(worker.calls) >= self._info.max_calls or self._is_blocked(worker, now):
            return False
        return not any(call.entries[0].alone for call in worker.calls.values())

    def _next_batch(self) -> list[Entry]:
        """Returns the first waiting request, and those that can share its call since they have its arguments."""
        first = self._queue.first
        if first.alone:
            return [first]
        alike = (entry for entry in self._queue if not entry.alone and entry.add.arguments == first.add.arguments)
        return list(islice(alike, self._info.max_batch))

    def _start_call(self, worker: Worker, batch: list[Entry], now: float) -> None:
        call = Call(next(self._call_ids), worker, batch, started_at=now, progress_at=now)
        if not worker.calls:
            worker.active_at = now
        worker.calls[call.id] = call
        for entry in batch:
            self._queue.discard(entry)
            self._leave_call(entry, now)
            entry.call = call
            entry.stats.queue_ms = (now - entry.accepted_at) * 1000
        self._pool.run(worker.number, call.id, [entry.add for entry in batch])

    # The workers' reports. Those of a worker that has been killed are ignored.

    def heartbeat(self, number: int, now: float) -> None:
        if number in self.workers:
            self.workers[number].active_at = now

    def piece(self, number: int, call_id: int, index: int, payload: Values | Report, now: float) -> None:
        """Passes on an output that is not the last, for the call's request at `index`."""
        if number not in self.workers:
            return
        self.heartbeat(number, now)
        call = self.workers[number].calls[call_id]
        call.progress_at = now
        entry = call.entries[index]
        if entry.call is call:
            self._post(entry.caller, Output(entry.add.id, payload))

    def finished(self, number: int, call_id: int, outcomes: Sequence[Outcome], now: float) -> None:
        if number not in self.workers:
            return
        self.heartbeat(number, now)
        call = self.workers[number].calls.pop(call_id)
        seconds = now - call.started_at
        self._patience.observe(seconds)
        self._record(metrics.STEP_SECONDS, seconds)
        self._record(metrics.BATCH_SIZE, len(call.entries))
        for entry, outcome in zip(call.entries, outcomes, strict=True):
            if entry.call is not call:
                continue
            entry.call = None
            if isinstance(outcome, BatchFailed):
                self._retry_alone(entry)
                continue
            self._record(metrics.QUEUE_SECONDS, entry.stats.queue_ms / 1000)
            if isinstance(outcome, RequestError):
                self._fail(entry, outcome, now)
                continue
            entry.stats.compute_ms = seconds * 1000
            entry.stats.total_ms = (now - entry.accepted_at) * 1000
            self._remove(entry, now)
            self._post(entry.caller, Output(entry.add.id, outcome, entry.stats))

    def worker_ready(self, number: int, now: float) -> None:
        worker = self.workers.get(number)
        if worker is None:
            return
        worker.ready = True
        worker.active_at = now
        self._patience.load_seconds = now - worker.started_at
        self._record(metrics.STAGE_UP, 1)

    def worker_not_started(self, number: int, now: float) -> None:
        """Forgets a worker that has failed to start. If it was the only one, the engine has to end."""
        del self.workers[number]
        self._no_spare_until = now + SPARE_RETRY_SECONDS

    def worker_died(self, number: int, cause: str, now: float) -> None:
        worker = self.workers.get(number)
        if worker is None:
            return
        for entry in worker.entries:
            entry.call = None
            if worker.is_shared:
                self._retry_alone(entry)
                continue
            entry.deaths += 1
            if entry.deaths < MAX_DEATHS:
                self._queue.add_last(entry)
            else:
                message = f"stage {self._stage} died {MAX_DEATHS} times under this request: {cause}"
                self._fail(entry, RequestError(Code.INTERNAL, message), now)
        self._replace(worker, cause, now)

    # Workers.

    def _start_worker(self, now: float) -> None:
        number = next(self._worker_numbers)
        self.workers[number] = Worker(number, started_at=now)
        self._pool.start_worker(number)

    def _stop_worker(self, worker: Worker) -> None:
        for entry in worker.entries:
            entry.call = None
            self._queue.put_back(entry)
        del self.workers[worker.number]
        self._pool.kill_worker(worker.number)

    def _replace(self, worker: Worker, cause: str, now: float) -> None:
        """Stops a worker after a fault, and starts a new one unless the stage has another."""
        log.error("replacing this stage's worker: %s", cause)
        self._record(metrics.RESTARTS, 1)
        self._stop_worker(worker)
        if not self.workers:
            self._record(metrics.STAGE_UP, 0)
            self._start_worker(now)

    def _is_blocked(self, worker: Worker, now: float) -> bool:
        """Tells whether one of a worker's calls keeps its event loop from running."""
        is_silent = now > worker.active_at + self._patience.seconds
        return self._info.sends_heartbeats and bool(worker.calls) and is_silent

    def _is_stalled(self, worker: Worker, now: float) -> bool:
        """Tells whether a worker is not expected to finish any of its calls soon."""
        if not worker.calls:
            return False
        newest_start = max(call.started_at for call in worker.calls.values())
        return now > newest_start + self._patience.seconds or self._is_blocked(worker, now)

    # Time.

    def tick(self, now: float) -> None:
        for worker in list(self.workers.values()):
            self._watch(worker, now)
        self.dispatch(now)
        holds_up = self._is_stalled if self._info.runs_user_code else self._is_blocked
        if self._queue and all(holds_up(worker, now) for worker in self.workers.values()):
            self._make_way(now)
        self._stop_idle_spares(now)

    def _watch(self, worker: Worker, now: float) -> None:
        """Ends a worker's calls that take too long, and queues again the requests that may wait for another's hang."""
        is_blocked = self._is_blocked(worker, now)
        patience = self._patience.seconds
        for call in worker.calls.values():
            depends_on_others = len(call.entries) > 1 or (is_blocked and worker.is_shared)
            is_overdue = is_blocked or now > call.started_at + patience
            has_timed_out = now > call.progress_at + self._config.step_timeout
            for entry in call.wanted_by:
                if depends_on_others and has_timed_out:
                    self._retry_alone(entry)
                    self._leave_call(entry, now)
                elif depends_on_others and is_overdue and entry.place is None:
                    self._retry_alone(entry)  # It stays in this call too, until another one starts for it.
                elif has_timed_out:
                    limit = f"the step_timeout of {self._config.step_timeout:g} s"
                    self._fail(entry, RequestError(Code.INTERNAL, f"stage {self._stage} has outlasted {limit}"), now)
        grace = max(patience, SHARED_GRACE_SECONDS) if worker.entries else patience
        if any(call.abandoned_at is not None and now > call.abandoned_at + grace for call in worker.calls.values()):
            self._replace(worker, "a call goes on although no request waits for it any more", now)

    def _make_way(self, now: float) -> None:
        """Finds a worker for the waiting requests, while all workers are stalled."""
        if len(self.workers) < MAX_WORKERS and now >= self._no_spare_until and self._pool.has_room():
            log.warning("a call is overdue, so a spare worker starts for the requests behind it")
            self._start_worker(now)
            return
        if not any(self._may_preempt(entry, now) for entry in self._queue):
            return
        for worker in self.workers.values():
            if any(entry.preempted for entry in worker.entries):
                continue
            for entry in worker.entries:
                entry.preempted = entry.place is None  # One that is queued already may only wait for another's hang.
            self._record(metrics.PREEMPTIONS, len(worker.entries))
            self._replace(worker, "a call is overdue, and there is no room for a spare worker", now)
            return

    def _may_preempt(self, entry: Entry, now: float) -> bool:
        timeout = entry.add.query.params.timeout or self._request_timeout
        return not entry.preempted and now > entry.accepted_at + PREEMPT_SHARE * timeout

    def _stop_idle_spares(self, now: float) -> None:
        idle = [worker for worker in self.workers.values() if worker.ready and not worker.calls]
        for worker in idle:
            has_older = any(
                other.number < worker.number and not self._is_stalled(other, now) for other in self.workers.values()
            )
            if has_older and now > worker.active_at + SPARE_IDLE_SECONDS:
                self._stop_worker(worker)

    def report(self) -> None:
        """Records the gauges of requests."""
        running = sum(entry.call is not None for entry in self.entries.values())
        self._record(metrics.REQUESTS, running, state=State.RUNNING.value)
        self._record(metrics.REQUESTS, len(self.entries) - running, state=State.WAITING.value)
