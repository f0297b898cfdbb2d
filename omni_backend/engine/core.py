"""A stage's decisions: joins the scheduler to handoffs and chunk streams. Pure, so that it can be simulated."""

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from omni_backend import metrics
from omni_backend.config.settings import TransferConfig
from omni_backend.errors import Code, RequestError, as_request_error
from omni_backend.executor.interface import Identity
from omni_backend.executor.result import Deferred, Render, Result
from omni_backend.kv.groups import first_page_read, interleave
from omni_backend.kv.layout import pages_for
from omni_backend.kv.sequences import extend_hashes
from omni_backend.messages import (
    Abort,
    Accepted,
    Add,
    Command,
    Detach,
    Event,
    Extend,
    Failed,
    Handoff,
    Opened,
    Output,
    Playable,
    Release,
    Report,
    Retry,
    Stats,
)
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import Request, RequestSpec, State
from omni_backend.scheduler.scheduler import Scheduler, SchedulerOutput
from omni_backend.transfer.connector import Move, PageMover
from omni_backend.transfer.control import Ack, AckReply, Channel, Chunk, Claim, ControlMessage, Renew, Want
from omni_backend.transfer.holds import Holds
from omni_backend.transfer.imports import Imports
from omni_backend.transfer.streams import Inboxes, Outboxes
from omni_backend.transfer.ticket import BadTicket, Ticket, TicketSequence, check_ticket
from omni_backend.transfer.turns import URGENT_SECONDS, Turns

log = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class Entry(Request):
    caller: str
    add: Add
    accepted_at: float
    task: Any = None  # an Intake, if the request takes chunks
    stats: Stats = field(default_factory=Stats)
    started: bool = False
    heard: bool = False  # its listener has had audio
    load_started_at: float = 0.0
    load_bytes: int = 0
    token_at: float | None = None
    gaps: list[float] = field(default_factory=list)  # between its tokens, since its last output
    outcome: Result | None = None  # that has ended its job, while a later step still has its pages


@dataclass(slots=True)
class Delivery:
    """An output that is yet to be rendered and sent."""

    entry: Entry
    output: Render | Deferred | None
    stats: Stats | None
    gaps: list[float]


def _adapted(job: RequestSpec, add: Add) -> RequestSpec:
    """Here, so that no family can let two adapters share a page."""
    name = add.query.adapter.version if add.query.adapter else add.query.params.lora
    return replace(job, rows=tuple(structs.replace(seq, adapter=name) for seq in job.rows)) if name else job


class StageCore:
    def __init__(
        self,
        identity: Identity,
        scheduler: Scheduler[Entry],
        connector: PageMover,
        channel: Channel,
        transfer: TransferConfig,
        post: Callable[[str, Event], None],
        record: metrics.Recorder,
        mint: Callable[[], str],
    ) -> None:
        self.identity = identity
        self.scheduler = scheduler
        self.holds = Holds(scheduler.pool, transfer.kv_lease_duration)
        self.imports = Imports(connector, channel, self, transfer.transfer_timeout, mint)
        self.outboxes = Outboxes(channel)
        self.inboxes = Inboxes(channel)
        self._turns = Turns(channel, identity.cpu)
        self._channel = channel
        self._connector = connector
        self._transfer = transfer
        self._post = post
        self._record = record
        self._planned_at: deque[float] = deque()  # of each step in flight
        self._completed_at = self._usual_step = 0.0
        for counter in (metrics.PREEMPTIONS, metrics.HIT_TOKENS):  # so that a scraper sees the first increase
            record(counter, 0)
        if identity.role.consumes:
            record(metrics.TRANSFER_BYTES, 0, connector=transfer.kv_connector)

    @property
    def idle(self) -> bool:
        return not (self.scheduler.requests or self.holds or self.imports or self.outboxes or self.inboxes)

    @property
    def callers(self) -> set[str]:
        """Those that have something here."""
        return {entry.caller for entry in self.scheduler.requests.values()} | self.outboxes.callers

    # Requests come and go.

    def handle_command(self, caller: str, command: Command, now: float) -> Entry | None:
        """An entry to prepare, if the command brought one."""
        match command:
            case Add():
                return self.accept(caller, command, now)
            case Abort():
                self.abort(command.id, now)
            case Detach():
                self.outboxes.close(command.id)
                self._pump(self.scheduler.requests.get(command.id), now)
            case Extend():
                self.holds.renew(command.transfer_id, now)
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
        if add.streams:
            self.outboxes.open(add.id, caller)
            self._post(caller, Opened(add.id, self._channel.address))
        return entry

    def prepared(self, entry: Entry, job: RequestSpec, task: object, now: float) -> None:
        if entry.state is not State.PREPARING:
            return
        job = _adapted(job, entry.add)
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
            if not (job.rows or job.steps or entry.add.spoken):
                entry.due += self._grace
            self._pump(entry, now)
            self._start_loads(now)

    def tell(self, entry: Entry, report: Report, now: float, last: bool = False) -> None:
        if not last or self._end(entry, now):
            self._post(entry.caller, Output(entry.id, report, entry.stats if last else None))

    def fail(self, entry: Entry, error: RequestError, now: float, retry: Retry | None = None) -> None:
        if self._end(entry, now):
            if error.code is Code.INTERNAL:
                log.error("request %s: %s", entry.add.query.id, error.message)
            self._post(entry.caller, Failed.of(entry.id, error, retry))

    def abort(self, request_id: str, now: float) -> None:
        self.outboxes.close(request_id)
        if entry := self.scheduler.requests.get(request_id):
            self._end(entry, now)

    def abort_caller(self, caller: str, now: float) -> None:
        self.outboxes.close_all_of(caller)
        for entry in [entry for entry in self.scheduler.requests.values() if entry.caller == caller]:
            self._end(entry, now)

    def _end(self, entry: Entry, now: float) -> bool:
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
        return len(self._planned_at) <= self.scheduler.limits.overlap

    def plan(self, now: float) -> SchedulerOutput[Entry]:
        if now < self._turns.waits_until and all(entry.add.streams for entry in self.scheduler.requests.values()):
            return SchedulerOutput(0, [], [], retry_at=self._turns.waits_until)
        plan = self.scheduler.plan(now, admit=not self.holds.full)
        if self.identity.cpu and not self.identity.role.paged and (plan.scheduled or not self._planned_at):
            self._turns.claim(self._producers_that_can_wait(plan, now))
        if plan.scheduled:
            self._planned_at.append(now)
        for entry in plan.preempted:
            self._record(metrics.PREEMPTIONS, 1)
            if entry.state is State.FINISHED:
                self.outboxes.close(entry.id)
                self._post(entry.caller, Failed(entry.id, Code.UNAVAILABLE, "preempted", Retry.PREEMPTED))
        for scheduled in plan.scheduled:
            entry = self.scheduler.requests[scheduled.request_id]
            if not entry.started:
                entry.started = True
                entry.stats.queue_ms = (now - entry.accepted_at) * 1000 - entry.stats.transfer_ms
                entry.stats.cached_tokens = entry.cached_tokens
                self._record(metrics.QUEUE_SECONDS, entry.stats.queue_ms / 1000)
                self._record(metrics.HIT_TOKENS, entry.cached_tokens)
        if plan.preempted:
            self._start_loads(now)
        return plan

    def complete(self, step: Sequence[ScheduledRequest], results: Sequence[Result], now: float) -> list[Delivery]:
        """Takes in the oldest step in flight."""
        seconds = now - max(self._planned_at.popleft(), self._completed_at)
        self._completed_at = now
        self._usual_step += (seconds - self._usual_step) / 8
        self.scheduler.pace.observe(step, seconds)
        self._record(metrics.STEP_SECONDS, seconds)
        self._record(metrics.BATCH_SIZE, len(step))
        deliveries = []
        scheduler = self.scheduler
        produces = self.identity.role.produces
        for scheduled, result in zip(step, results, strict=True):
            entry = scheduler.requests[scheduled.request_id]
            ended = entry.state is State.DRAINING  # before the step did
            scheduler.complete(entry, scheduled, result.token, result.error is not None or entry.outcome is not None)
            if ended:
                continue
            if entry.outcome:
                self._end_job(entry, entry.outcome, now)
                continue
            entry.stats.compute_ms += seconds * 1000
            if not (entry.job.rows or entry.job.steps or entry.heard) and entry.add.source is None:
                entry.due = now  # transcriptions take turns, so that a long one does not hold up those behind it
            if result.token is not None and not entry.job.grows:
                if entry.token_at is not None:
                    entry.gaps.append(now - entry.token_at)
                entry.token_at = now
            if result.report:
                self.tell(entry, result.report, now)
            if result.output is not None or (result.done and not (produces and entry.add.transfer_id)):
                deliveries.append(Delivery(entry, result.output, entry.stats if result.done else None, entry.gaps))
                entry.gaps = []
                if isinstance(result.output, Playable):
                    starts = max(entry.due, now) if entry.heard else now
                    entry.due = starts + result.output.seconds
                    entry.heard = True
            if result.chunks or result.done:
                self.outboxes.put(entry.id, result.chunks, last=result.done)
            if result.error is not None:
                self.fail(entry, result.error, now)
            elif result.done or result.then:
                self._end_job(entry, result, now)
            elif entry.add.streams or entry.add.source is not None:
                self._pump(entry, now)
        self._start_loads(now)
        return deliveries

    def _end_job(self, entry: Entry, result: Result, now: float) -> None:
        """A step that was planned before this was known gives the request nothing, but may write to its pages."""
        entry.stats.total_ms = (now - entry.accepted_at) * 1000
        entry.outcome = None
        entry.overlaps = True
        if not (result.then or (self.identity.role.produces and entry.add.transfer_id)):
            self.inboxes.close(entry.id)
            if entry.in_flight:
                self.scheduler.drain(entry, now)
            else:
                self.scheduler.finish(entry)
        elif entry.in_flight:
            entry.outcome = result
            entry.overlaps = False
        elif result.then:
            self._go_on(entry, result.then, now)
        else:
            self._hand_over(entry, now)

    def _go_on(self, entry: Entry, job: RequestSpec, now: float) -> None:
        try:
            self.scheduler.enqueue(entry, _adapted(job, entry.add), now)
        except RequestError as error:
            self.fail(entry, error, now)

    # Chunk streams.

    @property
    def _grace(self) -> float:
        """How long a new listener yields to those who play: four steps for each. A late start is better than a gap."""
        return min(4 * self._usual_step * (len(self.scheduler.requests) - 1), URGENT_SECONDS)

    def _producers_that_can_wait(self, plan: SchedulerOutput[Entry], now: float) -> set[bytes]:
        """Those of this step's listeners who will run out soon, and before any listener who lacks a chunk."""
        entries = self.scheduler.requests
        lacking = [entry.due for entry in entries.values() if entry.state is State.WAITING_FOR_CHUNK]
        before = min([now + URGENT_SECONDS, *lacking])
        served = (entries[each.request_id] for each in plan.scheduled)
        return {entry.add.source for entry in served if entry.add.source is not None and entry.due < before}

    def _pump(self, entry: Entry | None, now: float) -> None:
        """Feeds a request only what its next step needs, and holds it while it lacks chunks or has too many to send."""
        if entry is None or entry.task is None or entry.state is State.DRAINING or entry.outcome:
            return
        takes = entry.add.source is not None
        room = self.outboxes.room(entry.id)
        try:
            while takes and entry.task.needs_input and not entry.in_flight and (chunk := self.inboxes.take(entry.id)):
                self.scheduler.extend(entry, entry.task.feed(chunk.data, chunk.last))
        except Exception as error:
            self.fail(entry, as_request_error(error), now)
            return
        entry.overlaps = self.scheduler.limits.overlap and room > 1 and (not takes or entry.task.spare_input)
        if entry.in_flight:
            return
        if room <= 0:
            self.scheduler.hold(entry, State.BLOCKED)
        else:
            self.scheduler.hold(entry, State.WAITING_FOR_CHUNK if takes and entry.task.needs_input else None)

    # The handoff.

    def _hand_over(self, entry: Entry, now: float) -> None:
        own = self.identity
        layout = self.identity.layout
        seqs = tuple(
            TicketSequence(
                pages=tuple(interleave(entry.pages_of(index))),
                hashes=tuple(extend_hashes(seq.hashes, seq.spec, seq.tokens, layout.block_size)),
                num_tokens=seq.computed,
            )
            for index, seq in enumerate(entry.seqs)
        )
        lease = self._transfer.kv_lease_duration
        ticket = Ticket(entry.add.transfer_id, own.engine_id, own.incarnation, own.fingerprint, lease, own.shards, seqs)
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
        size = self.identity.layout.block_size
        for entry in self.scheduler.start_loads():
            ticket = entry.add.ticket
            assert ticket is not None and entry.job.imported is not None
            pairs = []
            windows = self.identity.layout.windows
            for index, tokens in enumerate(entry.job.imported):
                cached = entry.seqs[index].computed // size
                for group, ours in enumerate(entry.pages_of(index)):
                    theirs = ticket.seqs[index].pages[group :: len(windows)]
                    first = max(cached, first_page_read(tokens, windows[group], size))
                    pairs += [Move(theirs[at], ours[at], index, group) for at in range(first, pages_for(tokens, size))]
            entry.load_started_at = now
            entry.load_bytes = len(pairs) * self.identity.layout.page_bytes
            self.imports.start(ticket.transfer_id, pairs, now)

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

    def message_received(self, sender: bytes, message: ControlMessage, now: float) -> None:
        match message:
            case Ack():
                self._channel.send(sender, self.holds.acknowledge(message, now))
                self._start_loads(now)  # a stage between two others reads into the pages that it has held
            case Renew():
                for transfer_id in message.transfer_ids:
                    self.holds.renew(transfer_id, now)
            case AckReply():
                self.imports.ack_replied(message, now)
            case Want():
                self.outboxes.wanted(sender, message)
                self._pump(self.scheduler.requests.get(message.stream), now)
            case Chunk():
                self.inboxes.receive(message, now)
                self._pump(self.scheduler.requests.get(message.stream), now)
            case Claim():
                self._turns.claimed(message, now)

    # Time.

    def tick(self, now: float) -> None:
        self.holds.expire(now)
        self._start_loads(now)
        self.imports.tick(now)
        self.inboxes.tick(now)

    def choked(self, now: float) -> bool:
        """Only a restart can take pages back from a read that never ends."""
        return self.scheduler.choked(before=now - self._transfer.transfer_timeout)

    def report(self) -> None:
        for name, pages in self.scheduler.pool.counts().items():
            self._record(metrics.PAGES, pages, state=name)
        states = Counter(entry.state for entry in self.scheduler.requests.values())
        for state in State:
            if state is not State.FINISHED:
                self._record(metrics.REQUESTS, states[state], state=state.value)
