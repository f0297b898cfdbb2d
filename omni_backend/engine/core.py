"""Makes a stage's decisions: it drives the scheduler, the KV handoffs and the chunk streams.

A request's `job` is its `RequestSpec`, the work that the scheduler sees. Its `task` is the runner's state for it.

The core has no threads and no clock of its own, so it can be simulated.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from omni_backend import metrics
from omni_backend.config.roles import TEXT_TO_SPEECH_ROLES
from omni_backend.config.settings import TransferConfig
from omni_backend.engine.handoff import pages_to_read, state_pages, ticket_sequences
from omni_backend.engine.text_inbox import TextInbox
from omni_backend.errors import Code, RequestError, as_request_error
from omni_backend.executor.interface import Identity
from omni_backend.executor.result import Deferred, Render, Result
from omni_backend.kv.layout import MAX_STEPS_IN_FLIGHT
from omni_backend.messages import (
    Abort,
    Accepted,
    Add,
    Command,
    Detach,
    Event,
    Extend,
    Failed,
    Feed,
    Handoff,
    Opened,
    Output,
    Playable,
    Release,
    Report,
    Retry,
    Starved,
    Stats,
)
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.pace import SMOOTHING
from omni_backend.scheduler.request import Request, RequestSpec, State
from omni_backend.scheduler.scheduler import Scheduler, SchedulerOutput
from omni_backend.transfer.connector import PageMover
from omni_backend.transfer.control import Ack, AckReply, Channel, Chunk, Claim, ControlMessage, Renew, Want
from omni_backend.transfer.holds import Holds
from omni_backend.transfer.imports import Imports
from omni_backend.transfer.streams import Inboxes, Outboxes
from omni_backend.transfer.ticket import BadTicket, Ticket, check_ticket
from omni_backend.transfer.turns import URGENT_SECONDS, CpuTurns

log = logging.getLogger(__name__)

NEW_STREAM_DELAY_STEPS = 4  # A new real-time request is delayed by this many steps for each other request in the stage.
_HELD_UP = (State.WAITING, State.READY, State.PREEMPTED, State.BLOCKED)  # by this stage's limits, or the next one's


@dataclass(eq=False, kw_only=True)
class Entry(Request):
    """Extends the scheduler's `Request` with the engine's own state for that request."""

    caller: str
    add: Add
    accepted_at: float
    task: Any = None  # a `runners.base.Intake`, if the request's input is a chunk stream
    text: TextInbox | None = None  # set if its chunks are the client's text
    stats: Stats = field(default_factory=Stats)
    started: bool = False
    is_playing: bool = False  # its client has received audio, and is assumed to be playing it
    load_started_at: float = 0.0
    load_bytes: int = 0
    token_at: float | None = None  # the time of its latest token
    gaps: list[float] = field(default_factory=list)  # the seconds between its tokens, since its last output
    # The result that ended its job. It is kept until the request's last step in flight has ended.
    outcome: Result | None = None


@dataclass(slots=True)
class Delivery:
    """Holds an output that is yet to be rendered and sent."""

    entry: Entry
    output: Render | Deferred | None
    stats: Stats | None
    gaps: list[float]


def _with_adapter(job: RequestSpec, add: Add) -> RequestSpec:
    """Tags the job's sequences with the request's adapter, so that different adapters never share cached pages.

    The engine does this, so that no model family can forget it.
    """
    name = add.query.adapter.version if add.query.adapter else add.query.params.lora
    if not name:
        return job
    return replace(job, rows=tuple(structs.replace(seq, adapter=name) for seq in job.rows))


class StageCore:
    """Takes commands, step results and control messages, and answers with steps and events."""

    def __init__(
        self,
        identity: Identity,
        scheduler: Scheduler[Entry],
        connector: PageMover,
        channel: Channel,
        transfer: TransferConfig,
        post: Callable[[str, Event], None],
        record: metrics.Recorder,
        new_id: Callable[[], str],
    ) -> None:
        """`post` sends an event to a caller, `record` takes a metric, and `new_id` returns a new unique id."""
        self.identity = identity
        self.scheduler = scheduler
        self.holds = Holds(scheduler.pool, transfer.kv_lease_duration)
        self.imports = Imports(connector, channel, self, transfer.transfer_timeout, new_id)
        self.outboxes = Outboxes(channel)
        self.inboxes = Inboxes(channel)
        self._cpu_turns = CpuTurns(channel, identity.cpu)
        self._channel = channel
        self._connector = connector
        self._transfer = transfer
        self._post = post
        self._record = record
        self._planned_at: deque[float] = deque()  # when each step in flight was planned
        self._completed_at = 0.0  # when the latest step ended
        self._usual_step = 0.0  # a moving average, in seconds
        # The counters start at 0, so that a scraper sees their first increase.
        for counter in (metrics.PREEMPTIONS, metrics.HIT_TOKENS):
            record(counter, 0)
        if identity.role.consumes:
            record(metrics.TRANSFER_BYTES, 0, connector=transfer.kv_connector)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.requests or self.holds or self.imports or self.outboxes or self.inboxes)

    @property
    def callers(self) -> set[str]:
        """Returns the callers that have a request or a stream in this stage."""
        return {entry.caller for entry in self.scheduler.requests.values()} | self.outboxes.callers

    # Request lifecycle.

    def handle_command(self, caller: str, command: Command, now: float) -> Entry | None:
        """Carries out a command. If that adds a request, it returns the entry, which the worker must prepare."""
        match command:
            case Add():
                return self.accept(caller, command, now)
            case Abort():
                self.abort(command.id, now)
            case Detach():
                self.outboxes.close(command.id)
                self._update_stream(self.scheduler.requests.get(command.id), now)
            case Extend():
                self.holds.renew(command.transfer_id, now)
            case Feed():
                self._receive_text(command, now)
            case Release():
                self.holds.release(command.transfer_id)
                self._start_loads(now)
        return None

    def accept(self, caller: str, add: Add, now: float) -> Entry | None:
        entry = Entry(add.id, add.query.params.priority, add.arrival, caller=caller, add=add, accepted_at=now)
        try:
            self.scheduler.accept(entry)
        except RequestError as error:
            self._post(caller, Failed.of(add.id, error))
            return None
        try:
            if (add.ticket is not None) != self.identity.role.consumes:
                raise BadTicket("this stage takes none" if add.ticket else "there is none")
            if add.ticket:
                self.imports.register(add.id, add.ticket)
                self._post(caller, Accepted(add.id))
        except BadTicket as error:
            self.import_lost(add.id, f"the ticket was refused: {error}", now)
            return None
        if add.source is not None:
            self.inboxes.open(add.id, add.source, now)
        if add.text_follows:
            entry.text = TextInbox()
        if add.streams:
            self.outboxes.open(add.id, caller)
            self._post(caller, Opened(add.id, self._channel.address))
        return entry

    def prepared(self, entry: Entry, job: RequestSpec, task: object, now: float) -> None:
        """Queues a request that the worker has prepared, unless it has ended meanwhile."""
        if entry.state is not State.PREPARING:
            return
        job = _with_adapter(job, entry.add)
        try:
            if entry.add.ticket:
                own = self.identity
                check_ticket(entry.add.ticket, own.fingerprint, own.layout, job.rows, job.imported or ())
            self.scheduler.enqueue(entry, job, now)
        except BadTicket as error:
            self.import_lost(entry.id, f"the ticket was refused: {error}", now)
        except RequestError as error:
            self.fail(entry, error, now)
        else:
            entry.task = task
            self._set_first_deadline(entry, now)
            self._update_stream(entry, now)
            self._start_loads(now)

    def send_report(self, entry: Entry, report: Report, now: float, last: bool = False) -> None:
        """Sends a report to the request's caller. The last one also ends the request."""
        if not last:
            self._post(entry.caller, Output(entry.id, report, None))
        elif self._end(entry, now):
            self._post(entry.caller, Output(entry.id, report, entry.stats))

    def fail(self, entry: Entry, error: RequestError, now: float, retry: Retry | None = None) -> None:
        if self._end(entry, now):
            if error.code is Code.INTERNAL:
                log.error("request %s: %s", entry.add.query.id, error.message)
            self._post(entry.caller, Failed.of(entry.id, error, retry))

    def abort(self, request_id: str, now: float) -> None:
        self.outboxes.close(request_id)
        entry = self.scheduler.requests.get(request_id)
        if entry:
            self._end(entry, now)

    def abort_caller(self, caller: str, now: float) -> None:
        self.outboxes.close_all_of(caller)
        for entry in [entry for entry in self.scheduler.requests.values() if entry.caller == caller]:
            self._end(entry, now)

    def _end(self, entry: Entry, now: float) -> bool:
        """Stops all work on a request. Returns False if it had ended before."""
        if entry.state in (State.DRAINING, State.FINISHED):
            return False
        self.outboxes.close(entry.id)
        self.inboxes.close(entry.id)
        ticket = entry.add.ticket
        reading = ticket is not None and self.imports.leave(entry.id, ticket.transfer_id, now)
        if reading or entry.in_flight:
            self.scheduler.drain(entry, now)
        else:
            self.scheduler.finish(entry)
        self._start_loads(now)
        return True

    # Steps.

    @property
    def can_plan(self) -> bool:
        most_in_flight = MAX_STEPS_IN_FLIGHT if self.scheduler.limits.overlap else 1
        return len(self._planned_at) < most_in_flight

    def plan(self, now: float) -> SchedulerOutput[Entry]:
        entries = self.scheduler.requests
        if now < self._cpu_turns.waits_until and all(entry.add.streams for entry in entries.values()):
            return SchedulerOutput(budget=0, scheduled=[], preempted=[], retry_at=self._cpu_turns.waits_until)
        plan = self.scheduler.plan(now, admit=not self.holds.full)
        if self.identity.cpu and not self.identity.role.paged and (plan.scheduled or not self._planned_at):
            self._cpu_turns.claim(self._producers_to_pause(plan, now))
        if plan.scheduled:
            self._planned_at.append(now)
        for entry in plan.preempted:
            self._record(metrics.PREEMPTIONS, 1)
            if entry.state is State.FINISHED:
                self.outboxes.close(entry.id)
                self._post(entry.caller, Failed(entry.id, Code.UNAVAILABLE, "preempted", Retry.PREEMPTED))
        for scheduled in plan.scheduled:
            entry = entries[scheduled.request_id]
            if not entry.started:
                self._record_start(entry, now)
        if plan.preempted:
            self._start_loads(now)
        return plan

    def _record_start(self, entry: Entry, now: float) -> None:
        entry.started = True
        entry.stats.queue_ms = (now - entry.accepted_at) * 1000 - entry.stats.transfer_ms
        entry.stats.cached_tokens = entry.cached_tokens
        self._record(metrics.QUEUE_SECONDS, entry.stats.queue_ms / 1000)
        self._record(metrics.HIT_TOKENS, entry.cached_tokens)

    def complete(self, step: Sequence[ScheduledRequest], results: Sequence[Result], now: float) -> list[Delivery]:
        """Takes in the results of the oldest step in flight, and returns the outputs to send."""
        seconds = now - max(self._planned_at.popleft(), self._completed_at)
        self._completed_at = now
        self._usual_step += SMOOTHING * (seconds - self._usual_step)
        self.scheduler.pace.observe(step, seconds)
        self._record(metrics.STEP_SECONDS, seconds)
        self._record(metrics.BATCH_SIZE, len(step))
        deliveries = []
        scheduler = self.scheduler
        produces = self.identity.role.produces
        for scheduled, result in zip(step, results, strict=True):
            entry = scheduler.requests[scheduled.request_id]
            ended_before_step = entry.state is State.DRAINING
            failed = result.error is not None or entry.outcome is not None
            scheduler.complete(entry, scheduled, result.token, failed)
            if ended_before_step:
                continue
            if entry.outcome:
                self._end_job(entry, entry.outcome, now)
                continue
            entry.stats.compute_ms += seconds * 1000
            if not (entry.job.rows or entry.job.steps or entry.is_playing) and entry.add.source is None:
                # Requests without a known length or a deadline take turns, so that a long one holds up no others.
                entry.due = now
            if result.token is not None and not entry.job.grows:
                if entry.token_at is not None:
                    entry.gaps.append(now - entry.token_at)
                entry.token_at = now
            if result.parts:
                scheduler.parts.update(entry, result.parts, now)
            if result.report:
                self.send_report(entry, result.report, now)
            if result.output is not None or (result.done and not (produces and entry.add.transfer_id)):
                deliveries.append(Delivery(entry, result.output, entry.stats if result.done else None, entry.gaps))
                entry.gaps = []
                if isinstance(result.output, Playable):
                    starts = max(entry.due, now) if entry.is_playing else now
                    entry.due = starts + result.output.seconds
                    entry.is_playing = True
            if result.chunks or result.done:
                self.outboxes.put(entry.id, result.chunks, last=result.done)
            if result.error is not None:
                self.fail(entry, result.error, now)
            elif result.done or result.then:
                self._end_job(entry, result, now)
            elif entry.add.streams or entry.add.takes_chunks:
                self._update_stream(entry, now)
        self._start_loads(now)
        return deliveries

    def _end_job(self, entry: Entry, result: Result, now: float) -> None:
        """Finishes a request whose job is done, starts its next job, or hands its pages over.

        The request may be in a further step that is already in flight. Its result from that step is discarded, but
        the step may still write to its pages.
        """
        entry.stats.total_ms = (now - entry.accepted_at) * 1000
        entry.outcome = None
        entry.overlaps = True
        hands_over = self.identity.role.produces and entry.add.transfer_id
        if not (result.then or hands_over):
            self.inboxes.close(entry.id)
            if entry.in_flight:
                self.scheduler.drain(entry, now)
            else:
                self.scheduler.finish(entry)
        elif entry.in_flight:
            entry.outcome = result
            entry.overlaps = False
        elif result.then:
            self._start_next_job(entry, result.then, now)
        else:
            self._hand_over(entry, now)

    def _start_next_job(self, entry: Entry, job: RequestSpec, now: float) -> None:
        try:
            self.scheduler.enqueue(entry, _with_adapter(job, entry.add), now)
        except RequestError as error:
            self.fail(entry, error, now)

    # Chunk streams.

    def _set_first_deadline(self, entry: Entry, now: float) -> None:
        """Lets a new real-time request wait for the others. A late start is better than a gap in audio."""
        if not entry.job.is_real_time:
            return
        entry.due = now
        if not entry.add.spoken:  # a retried request's client is playing already
            others = len(self.scheduler.requests) - 1
            entry.due += min(NEW_STREAM_DELAY_STEPS * self._usual_step * others, URGENT_SECONDS)

    def _producers_to_pause(self, plan: SchedulerOutput[Entry], now: float) -> set[bytes]:
        """Returns the producers of this step's urgent requests.

        A request is urgent if its output runs out soon, and before that of any request that waits for a producer.
        """
        entries = self.scheduler.requests
        urgent_before = now + URGENT_SECONDS
        for entry in entries.values():
            if entry.state is State.WAITING_FOR_CHUNK and entry.add.source is not None:
                urgent_before = min(urgent_before, entry.due)
        producers = set()
        for scheduled in plan.scheduled:
            entry = entries[scheduled.request_id]
            if entry.add.source is not None and entry.due < urgent_before:
                producers.add(entry.add.source)
        return producers

    def _update_stream(self, entry: Entry | None, now: float) -> None:
        """Feeds a request the chunks for its next step. Pauses it while it lacks input or its output buffer is full."""
        if entry is None or entry.task is None or entry.state is State.DRAINING or entry.outcome:
            return
        takes_chunks = entry.add.takes_chunks
        if takes_chunks and not entry.in_flight:
            try:
                self._feed(entry)
            except Exception as error:
                self.fail(entry, as_request_error(error), now)
                return
        room = self.outboxes.room(entry.id)
        entry.overlaps = self.scheduler.limits.overlap and room > 1 and (not takes_chunks or entry.task.spare_input)
        if entry.in_flight:
            return
        if room <= 0:
            self.scheduler.hold(entry, State.BLOCKED)
        elif takes_chunks and entry.task.needs_input:
            self.scheduler.hold(entry, State.WAITING_FOR_CHUNK)
        else:
            self.scheduler.hold(entry, None)
        if entry.text:
            entry.text.note_waiting(room > 0 and entry.task.needs_input, now)

    def _feed(self, entry: Entry) -> None:
        while entry.task.needs_input:
            chunk = self._next_chunk(entry)
            if chunk is None:
                return
            self.scheduler.extend(entry, entry.task.feed(*chunk))

    def _next_chunk(self, entry: Entry) -> tuple[bytes, bool] | None:
        if entry.text:
            return entry.text.take()
        chunk = self.inboxes.take(entry.id)
        return (chunk.data, chunk.last) if chunk else None

    # Text that a client streams in.

    def _receive_text(self, feed: Feed, now: float) -> None:
        entry = self.scheduler.requests.get(feed.id)
        if entry is None or entry.text is None:
            return
        entry.text.put(feed)
        if entry.state is State.WAITING_FOR_CHUNK and not entry.started:
            self._set_first_deadline(entry, now)  # The wait for its own client must not put it ahead of others.
        self._update_stream(entry, now)

    def _report_starved(self, now: float) -> None:
        """Tells the callers which requests have waited too long for text. A caller may then withdraw the request."""
        entries = self.scheduler.requests.values()
        others_wait = any(entry.state in _HELD_UP for entry in entries)
        for entry in entries:
            # Under contention, only a request that is in the batch is in the way.
            if entry.text and entry.text.is_starved(now, others_wait and entry.reservation is not None):
                self._post(entry.caller, Starved(entry.id, entry.text.received, self.outboxes.made(entry.id)))

    # The handoff.

    def _hand_over(self, entry: Entry, now: float) -> None:
        """Ends a producer's request with a ticket for its pages."""
        own = self.identity
        ticket = Ticket(
            transfer_id=entry.add.transfer_id,
            engine_id=own.engine_id,
            incarnation=own.incarnation,
            fingerprint=own.fingerprint,
            lease=self._transfer.kv_lease_duration,
            shards=own.shards,
            seqs=ticket_sequences(entry, own.layout),
            state=state_pages(entry),
        )
        try:
            ticket = self._connector.export(ticket)
        except RequestError as error:
            self.fail(entry, error, now)
            return
        if self._connector.carries_pages:
            self.scheduler.finish(entry)
        else:
            ticket = structs.replace(ticket, producer=self._channel.address)
            self.holds.hold(ticket.transfer_id, self.scheduler.hand_over(entry), now)
        self._post(entry.caller, Handoff(entry.id, entry.job.rows, ticket, entry.stats, entry.job.facts))

    def _start_loads(self, now: float) -> None:
        if not self.identity.role.consumes:
            return
        layout = self.identity.layout
        for entry in self.scheduler.start_loads():
            ticket = entry.add.ticket
            assert ticket is not None
            moves = pages_to_read(entry, ticket, layout)
            entry.load_started_at = now
            entry.load_bytes = len(moves) * layout.page_bytes
            self.imports.start(ticket.transfer_id, moves, now)

    def import_loaded(self, request_id: str, now: float) -> None:
        entry = self.scheduler.requests[request_id]
        self.scheduler.loaded(entry, now)
        entry.stats.transfer_ms = (now - entry.load_started_at) * 1000
        self._record(metrics.TRANSFER_BYTES, entry.load_bytes, connector=self._transfer.kv_connector)
        self._record(metrics.TRANSFER_SECONDS, now - entry.load_started_at, connector=self._transfer.kv_connector)

    def import_lost(self, request_id: str, cause: str, now: float) -> None:
        error = RequestError(Code.UNAVAILABLE, f"the handoff was lost: {cause}")
        self.fail(self.scheduler.requests[request_id], error, now, Retry.LOST)

    def import_drained(self, request_id: str, now: float) -> None:
        self.scheduler.finish(self.scheduler.requests[request_id])
        self._start_loads(now)

    # Messages from other stages.

    def message_received(self, sender: bytes, message: ControlMessage, now: float) -> None:
        match message:
            case Ack():
                self._channel.send(sender, self.holds.acknowledge(message, now))
                self._start_loads(now)  # a stage that both imports and exports can now reuse the freed pages
            case Renew():
                for transfer_id in message.transfer_ids:
                    self.holds.renew(transfer_id, now)
            case AckReply():
                self.imports.ack_replied(message, now)
            case Want():
                self.outboxes.wanted(sender, message)
                self._update_stream(self.scheduler.requests.get(message.stream), now)
            case Chunk():
                self.inboxes.receive(message, now)
                self._update_stream(self.scheduler.requests.get(message.stream), now)
            case Claim():
                self._cpu_turns.claimed(message, now)

    # Time.

    def tick(self, now: float) -> None:
        self.holds.expire(now)
        self._start_loads(now)
        self.imports.tick(now)
        self.inboxes.tick(now)
        if self.identity.role in TEXT_TO_SPEECH_ROLES:
            self._report_starved(now)

    def is_stuck_on_quarantine(self, now: float) -> bool:
        """Tells whether pages quarantined for hung reads leave no room for the next request.

        Only a restart of the worker frees those pages.
        """
        return self.scheduler.is_stuck_on_quarantine(before=now - self._transfer.transfer_timeout)

    def report(self) -> None:
        """Records the gauges of pages and requests."""
        for name, pages in self.scheduler.pool.counts().items():
            self._record(metrics.PAGES, pages, state=name)
        states = Counter(entry.state for entry in self.scheduler.requests.values())
        for state in State:
            if state is not State.FINISHED:
                self._record(metrics.REQUESTS, states[state], state=state.value)
