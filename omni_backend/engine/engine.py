"""Runs the threads that drive a `StageCore`. Each new worker process gets a new engine.

No thread holds the engine's lock while a step runs.
"""

import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from omni_backend import metrics
from omni_backend.config.roles import CHUNKS, HANDOFFS, TEXT_TO_SPEECH_ROLES
from omni_backend.config.settings import PipelineConfig
from omni_backend.engine.base_engine import BaseEngine
from omni_backend.engine.core import Delivery, StageCore
from omni_backend.engine.extensions import scheduler_class_of
from omni_backend.errors import RequestError
from omni_backend.executor.interface import Executor, Prepared
from omni_backend.executor.result import Deferred, Result
from omni_backend.host.network import ipv4_addresses
from omni_backend.kv.pool import PagePool
from omni_backend.messages import (
    Abort,
    Accepted,
    Commands,
    Delta,
    Event,
    Failed,
    Output,
    Payload,
    Reply,
)
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.transfer.channel import ControlChannel
from omni_backend.transfer.control import ControlMessage

MAX_RENDERS_PER_SEQ = 2  # No step is planned while this many times max_num_seqs outputs wait to be rendered.
LOOPBACK = "127.0.0.1"


@dataclass
class _TaskProxy:
    """Stands in for a request's task, which is in the worker, so that the core can feed it chunks."""

    executor: Executor
    request_id: str
    needs_input: bool
    spare_input: bool = False

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        tokens, self.needs_input, self.spare_input = self.executor.feed(self.request_id, data, last)
        return tokens


class _NoChannel:
    """Stands in for the control channel of a stage that exchanges no messages with other stages."""

    address = b""

    def send(self, address: bytes, message: ControlMessage) -> None:
        raise RuntimeError("this stage has no peers")


class Engine(BaseEngine):
    """Takes calls from the public models, runs the steps on an executor, and queues the outputs for their callers."""

    def __init__(
        self,
        pipeline: PipelineConfig,
        stage: str,
        executor: Executor,
        record: metrics.Recorder,
        on_failure: Callable[[str], None],
        host: str = LOOPBACK,
    ) -> None:
        """`on_failure` gets the cause of a fault that needs a restart. Other stages reach this one at `host`."""
        config = pipeline.stages[stage]
        info = executor.info
        super().__init__(info.identity.incarnation, on_failure)
        self._executor = executor
        self._has_profiler = bool(config.profiler)
        self._channel = _open_channel(pipeline, stage, executor, host)
        scheduler_class = scheduler_class_of(config)
        scheduler = scheduler_class(PagePool(info.pages), info.limits)
        channel = self._channel or _NoChannel()
        transfer = pipeline.kv_transfer_config
        self.core = StageCore(
            info.identity, scheduler, executor, channel, transfer, self._post, record, secrets.token_hex
        )
        self._in_worker: set[str] = set()  # the requests for which the worker keeps state
        self._rendering: dict[str, deque[Delivery]] = {}  # by request: the outputs that the worker is rendering
        self._producer_pools: dict[bytes, set[bytes]] = {}  # by producer: the addresses of its ranks' page pools
        self._loops["omni-steps"] = self._run_steps
        if self._channel:
            self._loops["omni-control"] = partial(self._channel.run, self)

    @property
    def idle(self) -> bool:
        return self.core.idle and not self._rendering and not self._mailboxes.has_events

    def start(self) -> None:
        self._executor.start(self)
        self.core.report()
        super().start()

    # Callbacks from the executor.

    def prepared(self, request_id: str, outcome: Prepared | RequestError) -> None:
        with self._locked() as now:
            entry = self.core.scheduler.requests.get(request_id)
            if entry is None:  # The request was aborted.
                return
            if isinstance(outcome, RequestError):
                self.core.fail(entry, outcome, now)
                return
            if outcome.report:
                self.core.send_report(entry, outcome.report, now, last=outcome.job is None)
            if outcome.job:
                task = _TaskProxy(self._executor, request_id, outcome.needs_input)
                self.core.prepared(entry, outcome.job, task, now)

    def rendered(self, request_id: str, outcome: Payload | RequestError, seconds: float) -> None:
        with self._locked() as now:
            if request_id not in self._rendering:  # The request was aborted.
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
            # Only the last output adds to the times. Earlier ones are rendered during steps, which are counted.
            if delivery.stats:
                entry.stats.compute_ms += seconds * 1000
                entry.stats.total_ms = (now - entry.accepted_at) * 1000
            self._post(entry.caller, Output(request_id, outcome, delivery.stats))

    def resumed(self, request_id: str) -> None:
        with self._locked():
            entry = self.core.scheduler.requests.get(request_id)
            if entry:
                self.core.scheduler.resume(entry)

    def read_ended(self, transfer_id: str, error: str | None) -> None:
        with self._locked() as now:
            self.core.imports.read_ended(transfer_id, error, now)

    # Callbacks from the control channel.

    def message_received(self, sender: bytes, message: ControlMessage) -> None:
        with self._locked() as now:
            self.core.message_received(sender, message, now)

    def peer_lost(self, address: bytes) -> None:
        with self._locked() as now:
            self.core.imports.peer_lost(address, now)
            for pool in self._producer_pools.pop(address, ()):
                self._executor.disconnect(pool)

    def _after_change(self, now: float) -> None:
        requests = self.core.scheduler.requests
        if len(self._in_worker) > len(requests):
            finished = list(self._in_worker - requests.keys())
            self._executor.forget(finished)
            self._in_worker.difference_update(finished)

    def _with_load(self, reply: Reply) -> Reply:
        scheduler = self.core.scheduler
        return replace(
            reply,
            requests=len(scheduler.requests),
            room=scheduler.limits.max_num_seqs + scheduler.limits.max_queue_size,
            cache_tokens=scheduler.cache_tokens,
            fingerprint=self.core.identity.fingerprint,
        )

    def _interrupted_callers(self) -> set[str]:
        waiting_for_renders = {deliveries[0].entry.caller for deliveries in self._rendering.values()}
        return self.core.callers | waiting_for_renders

    def _close(self) -> None:
        if self._channel:
            self._channel.close()

    def _post(self, caller: str, event: Event) -> None:
        self._mailboxes.post(caller, event, urgent=not isinstance(event, Accepted))

    def _handle_commands(self, call: Commands, now: float) -> None:
        for command in call.commands:
            added = self.core.handle_command(call.caller, command, now)
            if added:
                self._in_worker.add(added.id)
                self._executor.prepare(added.add)
                ticket = added.add.ticket
                if ticket and ticket.producer:
                    self._producer_pools[ticket.producer] = {shard.address for shard in ticket.shards}
            elif isinstance(command, Abort):
                self._drop_renders(command.id)
                aborted = self.core.scheduler.requests.get(command.id)
                if aborted and aborted.in_flight:
                    self._executor.cancel(command.id)

    def _drop_renders(self, request_id: str) -> None:
        if self._rendering.pop(request_id, None):
            self._executor.drop_renders(request_id)

    def _run_steps(self) -> None:
        self._executor.adopt_thread()
        in_flight: deque[list[ScheduledRequest]] = deque()
        must_report_idle = False  # A profiler ends its trace at a call to `step` that has no step in flight.
        while not self._ended.is_set():
            with self._locked(wake=False) as now:
                planned, wait_seconds = self._plan(now)
                in_flight += planned
                if not (in_flight or must_report_idle or self._ended.is_set()):
                    self._lock.wait(wait_seconds)
            if self._ended.is_set() or not (in_flight or must_report_idle):
                continue
            results = self._executor.step(planned)
            must_report_idle = self._has_profiler and bool(in_flight)
            if in_flight:
                with self._locked(wake=False) as now:
                    self._complete(in_flight.popleft(), results, now)

    def _plan(self, now: float) -> tuple[list[list[ScheduledRequest]], float | None]:
        """Returns the steps that can be planned now, and the seconds after which to plan again if there are none.

        None in place of the seconds means that planning is of no use until something changes.
        """
        planned: list[list[ScheduledRequest]] = []
        waiting_renders = sum(map(len, self._rendering.values()))
        if waiting_renders >= MAX_RENDERS_PER_SEQ * self.core.scheduler.limits.max_num_seqs:
            return planned, None
        while self.core.can_plan:
            plan = self.core.plan(now)
            if plan.scheduled:
                planned.append(plan.scheduled)
            elif plan.preempted:
                return planned, 0.0
            elif plan.retry_at is not None:
                return planned, plan.retry_at - now
            else:
                break
        return planned, None

    def _complete(self, step: list[ScheduledRequest], results: list[Result], now: float) -> None:
        """Gives a step's results to the core, and sends or renders the outputs."""
        scheduler = self.core.scheduler
        if self.core.inboxes or self.core.identity.role in TEXT_TO_SPEECH_ROLES:
            for scheduled, result in zip(step, results, strict=True):
                task = scheduler.requests[scheduled.request_id].task
                task.needs_input = result.needs_input
                task.spare_input = result.spare_input
        for scheduled, result in zip(step, results, strict=True):
            if result.waits_for:
                scheduler.suspend(scheduler.requests[scheduled.request_id])
        for delivery in self.core.complete(step, results, now):
            entry = delivery.entry
            payload = delivery.output
            if isinstance(payload, Deferred):
                self._rendering.setdefault(entry.id, deque()).append(delivery)
                self._executor.render(entry.id)
                continue
            assert not callable(payload)
            output = Output(entry.id, payload, delivery.stats, delivery.gaps)
            urgent = entry.add.query.stream or delivery.stats is not None
            if isinstance(payload, Delta):
                self._mailboxes.post_text(entry.caller, output, urgent)
            else:
                self._mailboxes.post(entry.caller, output, urgent)

    def _tick(self, now: float) -> None:
        self.core.tick(now)
        for caller in self._mailboxes.drop_silent(now, busy_callers=lambda: self.core.callers):
            self.core.abort_caller(caller, now)
        self.core.report()
        if self.core.is_stuck_on_quarantine(now):
            self._end("pages that are quarantined for unfinished reads leave no room in the pool")
        elif self.core.idle:
            self._stop_ticking()


def _open_channel(pipeline: PipelineConfig, stage: str, executor: Executor, host: str) -> ControlChannel | None:
    """Opens a control channel if the stage streams chunks, or hands off pages outside Triton."""
    edges = pipeline.edge_types(stage)
    has_handoffs = bool(edges & HANDOFFS) and not executor.carries_pages
    if CHUNKS not in edges and not has_handoffs:
        return None
    net_device = pipeline.kv_transfer_config.kv_connector_extra_config.net_devices
    return ControlChannel(ipv4_addresses().get(net_device or "", host))
