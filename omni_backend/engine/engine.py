"""One life of a stage: the threads around its core. One lock guards the core, and nobody holds it during a step."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from omni_backend import metrics
from omni_backend.config.roles import CHUNKS, HANDOFFS
from omni_backend.config.settings import PipelineConfig
from omni_backend.engine.core import Delivery, StageCore
from omni_backend.engine.extensions import scheduler_class_of
from omni_backend.engine.mailbox import Mailboxes, Respond
from omni_backend.errors import RequestError
from omni_backend.executor.interface import Executor, Prepared, WorkerLost
from omni_backend.executor.result import Deferred, Result
from omni_backend.host.network import ipv4_addresses
from omni_backend.kv.pool import PagePool
from omni_backend.messages import (
    Abort,
    Accepted,
    Call,
    Commands,
    Delta,
    Event,
    Failed,
    Output,
    Payload,
    Poll,
    Reply,
    Status,
)
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.transfer.channel import ControlChannel
from omni_backend.transfer.control import ControlMessage

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
IDLE_SECONDS = 0.9  # between answers to the polls of an idle stage
LOOPBACK = "127.0.0.1"


@dataclass
class _Intake:
    """Stands for the worker's task."""

    executor: Executor
    request_id: str
    needs_input: bool
    spare_input: bool = False

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        tokens, self.needs_input, self.spare_input = self.executor.feed(self.request_id, data, last)
        return tokens


class _NoChannel:
    address = b""

    def send(self, address: bytes, message: ControlMessage) -> None:
        raise RuntimeError("this stage has no peers")


class Engine:
    def __init__(
        self,
        pipeline: PipelineConfig,
        stage: str,
        executor: Executor,
        record: metrics.Recorder,
        failed: Callable[[str], None],
        host: str = LOOPBACK,
    ) -> None:
        """`failed` is told when only a new life can put things right. Its peers reach it at `host`."""
        config = pipeline.stages[stage]
        transfer = pipeline.kv_transfer_config
        info = executor.info
        self.retiring = False
        self._executor = executor
        self._failed = failed
        self._profiles = bool(config.profiler)
        self._mailboxes = Mailboxes(info.identity.incarnation)
        scheduler = scheduler_class_of(config)(PagePool(info.pages), info.limits)
        edges = pipeline.edge_types(stage)
        device = transfer.kv_connector_extra_config.net_devices
        has_peers = CHUNKS in edges or (edges & HANDOFFS and not executor.carries_pages)
        self._channel = ControlChannel(ipv4_addresses().get(device or "", host)) if has_peers else None
        channel = self._channel or _NoChannel()
        self.core = StageCore(
            info.identity, scheduler, executor, channel, transfer, self._post, record, secrets.token_hex
        )
        self._in_worker: set[str] = set()
        self._rendering: dict[str, deque[Delivery]] = {}
        self._pools: dict[bytes, set[bytes]] = {}  # of each producer: its ranks' addresses
        self._lock = threading.Condition(threading.Lock())
        self._ended = threading.Event()
        self._stirred = threading.Event()  # set from a command until the stage has nothing left
        loops = {"omni-steps": self._run_steps, "omni-clock": self._run_clock}
        if self._channel:
            loops["omni-control"] = partial(self._channel.run, self)
        self._threads = [
            threading.Thread(target=self._guarded, args=(loop,), name=name, daemon=True) for name, loop in loops.items()
        ]

    @property
    def idle(self) -> bool:
        """Without the lock, so that the watchdog never waits for it."""
        return self.core.idle and not self._rendering and not self._mailboxes.has_events

    def start(self) -> None:
        self._executor.start(self)
        self.core.report()
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """From now on it knows no caller. They go on in the next life, and count no death."""
        with self._changing():
            self._end()

    def join(self) -> None:
        """After `stop`. A step under way ends first, or with its worker."""
        for thread in self._threads:
            thread.join(30)

    def call(self, call: Call, respond: Respond) -> None:
        """Returns at once. `respond` is called once, from any thread."""
        with self._changing(wake=not isinstance(call, Poll)) as now:
            if isinstance(call, Poll):
                self._mailboxes.poll(call, respond, now)
            elif self._mailboxes.receive(call, respond, now):
                self._obey(call, now)

    # The executor's listener.

    def prepared(self, request_id: str, outcome: Prepared | RequestError) -> None:
        with self._changing() as now:
            if (entry := self.core.scheduler.requests.get(request_id)) and isinstance(outcome, Prepared):
                if outcome.report:
                    self.core.tell(entry, outcome.report, now, last=outcome.job is None)
                if outcome.job:
                    intake = _Intake(self._executor, request_id, outcome.needs_input)
                    self.core.prepared(entry, outcome.job, intake, now)
            elif entry and isinstance(outcome, RequestError):
                self.core.fail(entry, outcome, now)

    def rendered(self, request_id: str, outcome: Payload | RequestError, seconds: float) -> None:
        with self._changing() as now:
            if request_id not in self._rendering:  # it was aborted
                return
            delivery = self._rendering[request_id].popleft()
            entry = delivery.entry
            if not self._rendering[request_id]:
                del self._rendering[request_id]
            if isinstance(outcome, RequestError):
                self._drop_renders(request_id)
                self.core.abort(request_id, now)
                self._post(entry.caller, Failed.of(request_id, outcome))
                return
            if delivery.stats:  # a preview is rendered beside the steps, whose time is counted already
                entry.stats.compute_ms += seconds * 1000
                entry.stats.total_ms = (now - entry.accepted_at) * 1000
            self._post(entry.caller, Output(request_id, outcome, delivery.stats))

    def resumed(self, request_id: str) -> None:
        with self._changing():
            if entry := self.core.scheduler.requests.get(request_id):
                self.core.scheduler.resume(entry)

    def read_ended(self, transfer_id: str, error: str | None) -> None:
        with self._changing() as now:
            self.core.imports.read_ended(transfer_id, error, now)

    def fail(self, cause: str) -> None:
        with self._changing():
            self._end(cause)

    # The channel's listener.

    def message_received(self, sender: bytes, message: ControlMessage) -> None:
        with self._changing() as now:
            self.core.message_received(sender, message, now)

    def peer_lost(self, address: bytes) -> None:
        with self._changing() as now:
            self.core.imports.peer_lost(address, now)
            for pool in self._pools.pop(address, ()):
                self._executor.disconnect(pool)

    @contextmanager
    def _changing(self, wake: bool = True) -> Iterator[float]:
        """Gives the core and the time to the caller, then sends the replies that have become due."""
        with self._lock:
            now = time.monotonic()
            scheduler = self.core.scheduler
            try:
                yield now
                if len(self._in_worker) > len(scheduler.requests) and not self._ended.is_set():
                    self._executor.forget(gone := list(self._in_worker - scheduler.requests.keys()))
                    self._in_worker.difference_update(gone)
            except WorkerLost as error:
                self._end(str(error))
            except Exception as error:
                log.exception("the stage's bookkeeping failed")
                self._end(repr(error))
            if wake:
                self._lock.notify_all()
            due = [(respond, self._with_news(reply)) for respond, reply in self._mailboxes.due(now)]
        for respond, reply in due:
            respond(reply)

    def _with_news(self, reply: Reply) -> Reply:
        if reply.status is not Status.SERVING:
            return reply
        scheduler = self.core.scheduler
        return replace(
            reply,
            status=Status.RETIRING if self.retiring else Status.SERVING,
            requests=len(scheduler.requests),
            room=scheduler.limits.max_num_seqs + scheduler.limits.max_queue_size,
            cache_tokens=scheduler.cache_tokens,
            fingerprint=self.core.identity.fingerprint,
        )

    def _end(self, failure: str | None = None) -> None:
        if self._ended.is_set():
            return
        rendering = {deliveries[0].entry.caller for deliveries in self._rendering.values()}
        self._mailboxes.close(bereaved=self.core.callers | rendering if failure else ())
        self._ended.set()
        self._stirred.set()
        self._lock.notify_all()
        if self._channel:
            self._channel.close()
        if failure:
            self._failed(failure)

    def _guarded(self, loop: Callable[[], None]) -> None:
        try:
            loop()
        except WorkerLost as error:
            self.fail(str(error))
        except Exception as error:
            log.exception("a thread of the stage failed")
            self.fail(repr(error))

    def _post(self, caller: str, event: Event) -> None:
        self._mailboxes.post(caller, event, urgent=not isinstance(event, Accepted))

    def _obey(self, call: Commands, now: float) -> None:
        self._stirred.set()
        for command in call.commands:
            if entry := self.core.handle_command(call.caller, command, now):
                self._in_worker.add(entry.id)
                self._executor.prepare(entry.add)
                if (ticket := entry.add.ticket) and ticket.producer:
                    self._pools[ticket.producer] = {shard.address for shard in ticket.shards}
            elif isinstance(command, Abort):
                self._drop_renders(command.id)
                if (ended := self.core.scheduler.requests.get(command.id)) and ended.in_flight:
                    self._executor.cancel(command.id)

    def _drop_renders(self, request_id: str) -> None:
        if self._rendering.pop(request_id, None):
            self._executor.drop_renders(request_id)

    def _run_steps(self) -> None:
        self._executor.adopt_thread()
        in_flight: deque[list[ScheduledRequest]] = deque()
        owes_pause = False
        while not self._ended.is_set():
            with self._changing(wake=False) as now:
                planned, seconds = self._plan(now)
                in_flight += planned
                if not (in_flight or owes_pause or self._ended.is_set()):
                    self._lock.wait(seconds)
            if self._ended.is_set() or not (in_flight or owes_pause):
                continue
            results = self._executor.step(planned)
            owes_pause = self._profiles and bool(in_flight)
            if in_flight:
                with self._changing(wake=False) as now:
                    self._complete(in_flight.popleft(), results, now)

    def _plan(self, now: float) -> tuple[list[list[ScheduledRequest]], float | None]:
        """The steps that can be planned now. Without any, for how long it need not try again unless it is woken."""
        planned: list[list[ScheduledRequest]] = []
        # A slow renderer slows the steps.
        renders = sum(map(len, self._rendering.values())) < 2 * self.core.scheduler.limits.max_num_seqs
        while renders and self.core.can_plan:
            plan = self.core.plan(now)
            if not plan.scheduled:
                return planned, 0.0 if plan.preempted else plan.retry_at and plan.retry_at - now
            planned.append(plan.scheduled)
        return planned, None

    def _complete(self, step: list[ScheduledRequest], results: list[Result], now: float) -> None:
        if self.core.inboxes:
            for scheduled, result in zip(step, results, strict=True):
                intake = self.core.scheduler.requests[scheduled.request_id].task
                intake.needs_input = result.needs_input
                intake.spare_input = result.spare_input
        for scheduled, result in zip(step, results, strict=True):
            if result.waits_for:
                self.core.scheduler.sit_out(self.core.scheduler.requests[scheduled.request_id])
        for delivery in self.core.complete(step, results, now):
            entry = delivery.entry
            output = delivery.output
            if isinstance(output, Deferred):
                self._rendering.setdefault(entry.id, deque()).append(delivery)
                self._executor.render(entry.id)
            else:
                assert not callable(output)
                post = self._mailboxes.post_text if isinstance(output, Delta) else self._mailboxes.post
                urgent = entry.add.query.stream or delivery.stats is not None
                post(entry.caller, Output(entry.id, output, delivery.stats, delivery.gaps), urgent)

    def _run_clock(self) -> None:
        while not self._ended.is_set():
            if self._stirred.wait(IDLE_SECONDS):
                self._tick()
                self._ended.wait(TICK_SECONDS * self._stirred.is_set())
            else:  # a whole tick would wake the steps' thread, and count the pages
                with self._changing(wake=False) as now:
                    self._mailboxes.drop_silent(now, set)
                    self._mailboxes.hurry()

    def _tick(self) -> None:
        with self._changing() as now:
            if self._ended.is_set():
                return
            self.core.tick(now)
            for caller in self._mailboxes.drop_silent(now, lambda: self.core.callers):
                self.core.abort_caller(caller, now)
            self.core.report()
            if self.core.choked(now):
                self._end("reads that never ended have left no room in the pool")
            elif self.core.idle:
                self._stirred.clear()
                self._mailboxes.hurry()
