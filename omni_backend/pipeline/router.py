"""Takes each request through the stages, and retries it when a stage or a handoff fails.

A request's `Flow` says which chain of stages runs when. The router runs each chain, on the replicas that it chooses.

The router has no thread, clock or I/O of its own, so the simulation runs this same code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

from msgspec.structs import astuple, replace

from omni_backend.config.chat import Message
from omni_backend.config.nodes import Graph
from omni_backend.config.query import MAX_VERBATIM_CHARACTERS, Query
from omni_backend.config.roles import CHUNKS
from omni_backend.errors import Reason, RequestError, invalid, unavailable
from omni_backend.messages import (
    Abort,
    Accepted,
    Add,
    AudioOutput,
    Command,
    Detach,
    Event,
    Extend,
    Failed,
    Feed,
    FurtherOutputs,
    Handoff,
    Opened,
    Output,
    Payload,
    Release,
    Reply,
    Retry,
    Starved,
    Stats,
    Status,
    TextOutput,
    TranscriptDelta,
)
from omni_backend.pipeline.flow import Flow, cannot_be_taken_back
from omni_backend.pipeline.replicas import Replica, ReplicaId, Replicas
from omni_backend.pipeline.routes import Routes
from omni_backend.pipeline.runs import Run
from omni_backend.pipeline.stage_inputs import with_recording_for, without_prompt
from omni_backend.transfer.imports import RENEWALS_PER_LEASE

MAX_DEATHS = 3  # A request fails once this many workers have died while they had it, since it may be the cause.
MAX_LOST_HANDOFFS = 2
MISMATCH = "differ in their checkpoint, adapters, dtype, block_size or connector"


class OutputHandler(Protocol):
    """Receives a request's outputs. It gets exactly one `finish` or `fail`, and nothing afterwards."""

    def output(self, index: int, stage: str, payload: Payload | FurtherOutputs, last: bool) -> None:
        """Takes a payload for one of the request's `n` outputs. `last` says that `finish` comes next."""

    def start_over(self) -> None:
        """Forgets the outputs so far. It is called only for a request that is not streamed."""

    def finish(self, stats: dict[str, Stats]) -> None: ...

    def fail(self, error: RequestError) -> None: ...


@dataclass(frozen=True)
class StageSpan:
    """Records one pass of a request through a stage, for its trace."""

    stage: str
    ended: float
    stats: Stats


@dataclass
class StreamedText:
    """Holds all that a client has sent of a text in segments, since each new attempt needs it from its start."""

    content: str = ""
    ended: bool = False


@dataclass(eq=False)
class PipelineRequest:
    """Holds the router's state for one client's request."""

    query: Query
    handler: OutputHandler
    arrival: float
    timeout: float
    flow: Flow
    ended: bool = False
    stage_requests: list["StageRequest"] = field(default_factory=list)  # the runs that have not finished
    stats: dict[str, Stats] = field(default_factory=dict)  # by stage name
    spans: list[StageSpan] = field(default_factory=list)
    # The checkpoint that first served the request, by stage. Its other outputs and its retries must use the same one.
    checkpoints: dict[int, str] = field(default_factory=dict)
    committed: bool = False  # whether the client has received text or audio, which cannot be taken back
    text: StreamedText | None = None  # set if the text is not in `query`, and comes through `Router.add_text`


@dataclass(eq=False)
class StageRequest:
    """Holds the state of one run: one of a request's `n` outputs in one chain. The stages see it as a request."""

    request: PipelineRequest
    run: Run

    # These fields describe the current attempt.
    id: str = ""
    stage: int = 0  # The current stage. Later stages that consume its chunk stream run at the same time.
    sent: set[int] = field(default_factory=set)  # the stages that have the attempt, or still have chunks of it
    replica_ids: dict[int, ReplicaId] = field(default_factory=dict)  # by stage: the replica that it was sent to
    unfinished: set[int] = field(default_factory=set)  # the stages that have not sent their last output
    handoff: Handoff | None = None  # from the stage before `stage`
    renew_at: float | None = None  # set while the router owns the handoff's ticket
    producer_left: bool = False  # whether the handoff's producer has since restarted or been reloaded
    producer_died: bool = False
    starved: Starved | None = None  # set once its first stage has used up the streamed text, and waits for more

    # These fields last over all attempts.
    delivered: list[int] = field(default_factory=list)  # the tokens generated so far, from which a retry resumes
    spoken: list[bytes] = field(default_factory=list)  # the codec's codes for each piece of audio so far
    transcribed: list[bytes] = field(default_factory=list)  # the `progress` of each part of a transcript so far
    deaths: int = 0
    lost_handoffs: int = 0
    is_parked: bool = False  # whether its next attempt is held back until more of the streamed text has come


class Router:
    """Sends commands to the stages' replicas, in response to new requests, the stages' events and the time."""

    def __init__(
        self,
        graph: Graph,
        stages: Sequence[Replicas],
        default_timeout: float,
        send: Callable[[ReplicaId, Command], None],
        new_id: Callable[[], str],
    ) -> None:
        """`send` is called only for a replica that is up. The ids from `new_id` must be unguessable."""
        self._routes = Routes(graph)
        self._stages = stages
        self._streaming = {edge.source for edge in graph.edges if edge.type == CHUNKS}
        self.admitted = 0  # the outputs of the requests that have not ended
        # For each stage, the requests that wait for a replica which is up and has room.
        self._unsent: list[dict[str, Add]] = [{} for _ in stages]
        self._default_timeout = default_timeout
        self._send = send
        self._new_id = new_id
        self.stage_requests: dict[str, StageRequest] = {}  # by the id of their current attempt
        self._awaiting_text: list[PipelineRequest] = []  # those that start once their streamed text has ended

    def replica(self, replica_id: ReplicaId) -> Replica:
        return self._stages[replica_id.stage].members[replica_id.replica]

    def uses(self, replica_id: ReplicaId) -> bool:
        """Tells whether any current attempt has been sent to this replica."""
        return any(
            stage_request.replica_ids.get(replica_id.stage) == replica_id
            for stage_request in self.stage_requests.values()
        )

    def why_not_ready(self) -> str | None:
        """Returns why a new request could not get through the stages now, or None if it could."""
        for stage in self._stages:
            if not stage.fingerprints:
                return f"stage {stage.name} {stage.gone or 'is down'}"
        for producer, consumer in pairwise(self._stages):
            if consumer.role.consumes and producer.fingerprints.isdisjoint(consumer.fingerprints):
                return f"stages {producer.name} and {consumer.name} {MISMATCH}"
        return None

    def submit(self, query: Query, handler: OutputHandler, now: float, elsewhere: int = 0) -> PipelineRequest:
        """Admits a request. If this raises RequestError, the request is refused and `handler` is never called.

        `elsewhere` is how many outputs the pipeline's other routers have admitted. If the query has only the first
        segment of a `verbatim` text, the others must follow through `add_text`.
        """
        text = None
        if query.is_verbatim and not query.end_of_segment:
            text = StreamedText(query.messages[0].content)
            query = _with_text(query, "")
        flow = Flow(self._routes, query)
        if error := self._error_if_gone(flow.stages):
            raise error
        capacity = min(stage.capacity for stage in self._stages)
        if query.params.n > capacity:
            raise invalid("n", f"is more than max_num_seqs and max_queue_size, {capacity} in all")
        # Refusing here, rather than at the last stage's queue, wastes no earlier stage's work.
        if elsewhere + self.admitted + query.params.n > capacity:
            raise unavailable("the queue is full; try again later, or raise max_queue_size", Reason.QUEUE_FULL)
        timeout = query.params.timeout or self._default_timeout
        request = PipelineRequest(query, handler, arrival=now, timeout=timeout, flow=flow, text=text)
        self.admitted += query.params.n
        if text and not flow.takes_streamed_text:
            self._awaiting_text.append(request)
        else:
            self._start_runs(request)
        self._flush()
        return request

    def add_text(self, request: PipelineRequest, segment: str, last: bool) -> None:
        """Continues a request's streamed text."""
        text = request.text
        if request.ended or text is None or not (segment or last):
            return
        text.content += segment
        text.ended = last
        if len(text.content) > MAX_VERBATIM_CHARACTERS:
            cause = f"the segments have over {MAX_VERBATIM_CHARACTERS} characters, which is the limit for verbatim"
            self.fail(request, invalid("text_input", cause))
        elif last and not text.content.strip():
            self.fail(request, invalid("text_input", "is empty"))
        elif request.stage_requests:
            for stage_request in request.stage_requests:
                self._feed(stage_request, segment, last)
        elif last:
            self._start_with_whole_text(request, text.content)
        self._flush()

    def fail(self, request: PipelineRequest, error: RequestError) -> None:
        if self.stop(request):
            request.handler.fail(error)

    def stop(self, request: PipelineRequest) -> bool:
        """Stops a request's work without telling its handler. Returns False if the request had already ended."""
        if request.ended:
            return False
        self._end(request)
        self._flush()
        return True

    def update_replica(self, replica_id: ReplicaId, reply: Reply) -> None:
        """Updates a replica's load and status from its reply. The reply's events go to `on_event`."""
        replica = self.replica(replica_id)
        replica.others = max(reply.requests - replica.own, 0)
        replica.cache_tokens = reply.cache_tokens
        replica.room = reply.room or replica.room
        replica.fingerprint = reply.fingerprint or replica.fingerprint
        replica.retiring = reply.status is Status.RETIRING
        self._flush()

    def on_event(self, replica_id: ReplicaId, event: Event, now: float) -> None:
        stage_request = self.stage_requests.get(event.id)
        stage = replica_id.stage
        if stage_request is None or stage not in stage_request.sent:
            if isinstance(event, Handoff):  # The stage sent the handoff before our abort reached it.
                self._send_if_up(replica_id, Release(event.ticket.transfer_id))
            return
        match event:
            case Handoff():
                self._on_handoff(stage_request, stage, event, now)
            case Opened():
                self._enqueue(stage_request, stage + 1, source=event.address)
            case Accepted():
                stage_request.renew_at = None
            case Output():
                self._on_output(stage_request, stage, event, now)
                if event.stats is None and isinstance(event.payload, TextOutput):
                    return  # This most frequent event frees no room, so there is nothing to flush.
            case Starved():
                self._on_starved(stage_request, event)
            case Failed():
                self._on_failed(stage_request, stage, event)
        self._flush()

    def stage_up(self, replica_id: ReplicaId) -> None:
        replica = self.replica(replica_id)
        replica.up = True
        replica.gone = None
        self._flush()

    def stage_down(self, replica_id: ReplicaId, died: bool = True) -> None:
        """Retries the requests of a replica that has lost them. Unless it `died`, the replica was reloaded."""
        stage = replica_id.stage
        replica = self.replica(replica_id)
        replica.up = False
        replica.seen.clear()
        for stage_request in list(self.stage_requests.values()):
            if stage_request.id not in self.stage_requests:  # Its request has just failed, or has started over.
                continue
            if stage_request.replica_ids.get(stage) != replica_id:
                continue
            if stage in stage_request.sent:
                if stage == stage_request.stage:
                    # The consumer is gone, so the router owns the ticket again, and `_withdraw` releases it.
                    stage_request.renew_at = 0.0
                self._restart(stage_request, death=died)
            elif stage_request.handoff and stage_request.stage == stage + 1:  # The replica held the handoff's pages.
                if stage_request.stage in stage_request.sent:
                    # Only the consumer knows whether it read the pages in time. It reports a failure if not.
                    stage_request.producer_left = True
                    stage_request.producer_died = died
                else:
                    self._restart(stage_request, death=False)
        self._flush()

    def stage_gone(self, replica_id: ReplicaId, cause: str | None) -> None:
        """Notes why a replica is not expected back, or with None that it is expected after all.

        If its stage has no other replica, the requests that have yet to reach the stage fail.
        """
        self.replica(replica_id).gone = cause
        error = self._error_if_gone([replica_id.stage])
        if error is None:
            return
        for stage_request in list(self.stage_requests.values()):
            request = stage_request.request
            if replica_id.stage in (stage_request.unfinished - stage_request.sent) | request.flow.stages_to_come:
                self.fail(request, error)

    def tick(self, now: float) -> None:
        """Fails the requests that are past their deadline, and renews the leases of the router's tickets."""
        for request in list(self._awaiting_text):
            if now >= request.arrival + request.timeout:
                self.fail(request, self._timeout_error(request, "before the text had ended"))
        for stage_request in list(self.stage_requests.values()):
            request = stage_request.request
            handoff = stage_request.handoff
            if now >= request.arrival + request.timeout:
                self.fail(request, self._timeout_error(request, self._whereabouts(stage_request)))
                continue
            renewal_due = stage_request.renew_at is not None and now >= stage_request.renew_at
            if renewal_due and handoff and not request.ended:
                stage_request.renew_at = now + handoff.ticket.lease / RENEWALS_PER_LEASE
                self._send_to_producer(stage_request, Extend(handoff.ticket.transfer_id))

    # Events.

    def _on_handoff(self, stage_request: StageRequest, stage: int, event: Handoff, now: float) -> None:
        self._add_stats(stage_request, stage, event.stats, now)
        self._leave(stage_request, stage)
        stage_request.unfinished.remove(stage)
        stage_request.stage = stage + 1
        stage_request.handoff = event
        stage_request.producer_left = False
        stage_request.producer_died = False
        stage_request.renew_at = now + event.ticket.lease / RENEWALS_PER_LEASE
        self._enqueue(stage_request, stage + 1, seqs=event.seqs, ticket=event.ticket, facts=event.facts)

    def _on_failed(self, stage_request: StageRequest, stage: int, event: Failed) -> None:
        self._leave(stage_request, stage)
        handoff_lost = event.retry is Retry.LOST
        if handoff_lost and not stage_request.producer_left:
            stage_request.lost_handoffs += 1
        if event.retry is None or stage_request.lost_handoffs >= MAX_LOST_HANDOFFS:
            request = stage_request.request
            self.fail(request, request.flow.error_from(stage, event.error))
        else:
            self._restart(stage_request, death=handoff_lost and stage_request.producer_died)

    def _on_output(self, stage_request: StageRequest, stage: int, event: Output, now: float) -> None:
        request = stage_request.request
        payload = event.payload
        if isinstance(payload, TextOutput):
            stage_request.delivered += payload.tokens
        elif isinstance(payload, AudioOutput):
            stage_request.spoken.append(payload.codes)
        elif isinstance(payload, TranscriptDelta):
            stage_request.transcribed += payload.progress

        if event.stats is not None:  # This is the stage's last output.
            self._add_stats(stage_request, stage, event.stats, now)
            stage_request.unfinished.remove(stage)
            if not self._streams(stage_request, stage):
                self._leave(stage_request, stage)
            if stage - 1 in stage_request.unfinished:
                self._send_if_up(stage_request.replica_ids[stage - 1], Detach(stage_request.id))
        if not stage_request.unfinished:
            request.stage_requests.remove(stage_request)
            self._withdraw(stage_request)  # A producer may have missed the acknowledgement of its last chunk.

        try:
            if payload is not None:
                request.flow.on_payload(stage_request.run, stage, payload)
            if event.stats is not None:
                request.flow.on_stage_finished(stage_request.run, stage)
        except RequestError as error:
            self.fail(request, error)
            return
        if request.flow.runs:
            self._start_runs(request)
        self._deliver(request)
        self._park_if_silent(stage_request)

    def _deliver(self, request: PipelineRequest) -> None:
        """Gives the handler what the flow has released, and finishes a request that has no run left."""
        flow = request.flow
        is_finished = not request.stage_requests
        if is_finished:
            flow.on_finished()
            self._end(request)
        deliveries = flow.deliveries
        flow.deliveries = []
        for index, stage, payload in deliveries:
            request.committed |= request.query.stream and cannot_be_taken_back(payload)
            request.handler.output(index, stage, payload, last=is_finished)
        if is_finished:
            request.handler.finish(request.stats)

    def _add_stats(self, stage_request: StageRequest, stage: int, stats: Stats, now: float) -> None:
        """Records a stage's times. Of several outputs or attempts, it keeps the slowest and the most cached tokens."""
        request = stage_request.request
        name = self._stages[stage].name
        request.spans.append(StageSpan(stage=name, ended=now, stats=stats))
        rounded = [round(value, 3) for value in astuple(stats)]
        new = Stats(*rounded)
        old = request.stats.get(name, Stats())
        slowest = new if new.total_ms >= old.total_ms else old
        request.stats[name] = replace(slowest, cached_tokens=max(new.cached_tokens, old.cached_tokens))

    # Text that the client streams in.

    def _start_with_whole_text(self, request: PipelineRequest, text: str) -> None:
        self._awaiting_text.remove(request)
        request.text = None
        request.query = _with_text(request.query, text)
        self._start_flow(request)

    def _feed(self, stage_request: StageRequest, text: str, last: bool) -> None:
        """Sends text to the run's first stage. An attempt that is still queued gets all the text when it is sent."""
        stage_request.starved = None
        stage_request.is_parked = False
        stage = stage_request.run.stages[0]
        if stage in stage_request.sent:
            self._send_if_up(stage_request.replica_ids[stage], Feed(stage_request.id, text, last))

    def _on_starved(self, stage_request: StageRequest, event: Starved) -> None:
        text = stage_request.request.text
        assert text is not None
        is_more_on_its_way = text.ended or len(text.content) > event.characters
        if not is_more_on_its_way:
            stage_request.starved = event
            self._park_if_silent(stage_request)

    def _park_if_silent(self, stage_request: StageRequest) -> None:
        """Takes a starved run out of its stages, once the client has all its audio. It resumes as after a death."""
        starved = stage_request.starved
        if starved and stage_request.id in self.stage_requests and len(stage_request.spoken) >= starved.chunks:
            stage_request.is_parked = True
            self._restart(stage_request, death=False)

    # Attempts.

    def _start_flow(self, request: PipelineRequest) -> None:
        """Starts an admitted request with a new flow."""
        try:
            request.flow = Flow(self._routes, request.query)
        except RequestError as error:
            self.fail(request, error)
            return
        if gone := self._error_if_gone(request.flow.stages):
            self.fail(request, gone)
        else:
            self._start_runs(request)

    def _start_runs(self, request: PipelineRequest) -> None:
        for run in request.flow.runs:
            stage_request = StageRequest(request, run)
            request.stage_requests.append(stage_request)
            self._start(stage_request)
        request.flow.runs.clear()

    def _end(self, request: PipelineRequest) -> None:
        request.ended = True
        self.admitted -= request.query.params.n
        if request in self._awaiting_text:
            self._awaiting_text.remove(request)
        self._withdraw_all(request)

    def _withdraw_all(self, request: PipelineRequest) -> None:
        for stage_request in request.stage_requests:
            self._withdraw(stage_request)
        request.stage_requests = []

    def _start(self, stage_request: StageRequest) -> None:
        """Starts a new attempt at the run's first stage."""
        stage_request.request.flow.on_attempt(stage_request.run)
        stage_request.id = self._new_id()
        stage_request.stage = stage_request.run.stages[0]
        stage_request.handoff = None
        stage_request.renew_at = None
        stage_request.producer_left = False
        stage_request.producer_died = False
        stage_request.starved = None
        stage_request.sent = set()
        stage_request.replica_ids = {}
        stage_request.unfinished = set(stage_request.run.stages)
        self.stage_requests[stage_request.id] = stage_request
        self._enqueue(stage_request, stage_request.stage, **stage_request.run.add_fields)

    def _restart(self, stage_request: StageRequest, death: bool) -> None:
        """Replaces the current attempt by a new one, or fails the request if another attempt is useless."""
        if death:
            stage_request.deaths += 1
        if stage_request.deaths >= MAX_DEATHS:
            self.fail(stage_request.request, unavailable(f"a stage died {MAX_DEATHS} times under this request"))
        elif error := self._error_if_gone(stage_request.run.stages):
            self.fail(stage_request.request, error)
        else:
            self._withdraw(stage_request)
            self._start(stage_request)

    def _start_over(self, request: PipelineRequest, changed_stage: str) -> None:
        """Runs a whole request again without its outputs so far, because a stage has a new checkpoint."""
        if request.committed:
            cause = f"stage {changed_stage} has changed its checkpoint in the middle of this answer; ask again"
            self.fail(request, unavailable(cause))
            return
        self._withdraw_all(request)
        request.checkpoints.clear()
        # A streaming client has received only progress events so far. Its handler keeps its state, so that it does not
        # repeat them.
        if not request.query.stream:
            request.handler.start_over()
        self._start_flow(request)

    def _withdraw(self, stage_request: StageRequest) -> None:
        """Removes the current attempt from every queue and stage, and releases its ticket."""
        del self.stage_requests[stage_request.id]
        for unsent in self._unsent:
            unsent.pop(stage_request.id, None)
        for stage in sorted(stage_request.sent):
            self._leave(stage_request, stage)
            self._send_if_up(stage_request.replica_ids[stage], Abort(stage_request.id))
        if stage_request.handoff and stage_request.renew_at is not None:
            self._send_to_producer(stage_request, Release(stage_request.handoff.ticket.transfer_id))

    def _leave(self, stage_request: StageRequest, stage: int) -> None:
        """Notes that an attempt no longer takes room in a stage."""
        stage_request.sent.remove(stage)
        self.replica(stage_request.replica_ids[stage]).own -= 1

    def _error_if_gone(self, stages: list[int]) -> RequestError | None:
        for index in stages:
            stage = self._stages[index]
            if stage.gone:
                return unavailable(f"stage {stage.name} {stage.gone}")
        return None

    def _whereabouts(self, stage_request: StageRequest) -> str:
        text = stage_request.request.text
        if text and not text.ended:
            return "before the text had ended"
        stage = self._stages[min(stage_request.unfinished, default=stage_request.stage)]
        return f"in stage {stage.name}"

    def _timeout_error(self, request: PipelineRequest, whereabouts: str) -> RequestError:
        message = f"timeout: {request.timeout:g} s ran out {whereabouts}"
        if cause := self.why_not_ready():
            message += f"; {cause}"
        return unavailable(message, Reason.TIMEOUT)

    # Sending.

    def _streams(self, stage_request: StageRequest, stage: int) -> bool:
        """Tells whether this stage sends chunks to the next stage on the route."""
        return stage + 1 in stage_request.run.stages and self._stages[stage].name in self._streaming

    def _enqueue(self, stage_request: StageRequest, stage: int, **fields: Any) -> None:
        """Queues an attempt for a stage, with further `fields` of its `Add`. The next `_flush` sends it."""
        query = with_recording_for(self._stages[stage].role, stage_request.run.query)
        if stage != stage_request.run.stages[0]:  # A later stage gets the prompt only as pages or chunks.
            query = without_prompt(query)
        elif stage_request.request.text:
            fields["text_follows"] = True
        if self._stages[stage].role.produces and stage + 1 in stage_request.run.stages:
            fields["transfer_id"] = self._new_id()
        self._unsent[stage][stage_request.id] = Add(
            id=stage_request.id,
            query=query,
            arrival=stage_request.request.arrival,
            index=stage_request.run.output_index,
            delivered=tuple(stage_request.delivered),
            streams=self._streams(stage_request, stage),
            spoken=tuple(stage_request.spoken),
            transcribed=tuple(stage_request.transcribed),
            **fields,
        )

    def _flush(self) -> None:
        """Sends the queued requests that can be sent. Whatever queues a request or frees room calls this last."""
        self._restart_unreadable_handoffs()
        self._drop_old_checkpoints()
        for stage, unsent in enumerate(self._unsent):
            if unsent:
                self._send_unsent(stage)

    def _send_unsent(self, stage: int) -> None:
        replicas = self._stages[stage]
        in_rollout = len({replica.checkpoint for replica in replicas.serving}) > 1
        for add in list(self._unsent[stage].values()):
            stage_request = self.stage_requests[add.id]
            if stage_request.is_parked:
                continue
            checkpoints = stage_request.request.checkpoints
            number = replicas.choose(
                stage_request.run.query, self._fingerprints_for(stage, add), checkpoints.get(stage)
            )
            if number is None:
                if in_rollout and stage in checkpoints:  # Later requests may be free to use another checkpoint.
                    continue
                break
            replica_id = ReplicaId(stage, number)
            replica = self.replica(replica_id)
            replica.own += 1
            checkpoints[stage] = replica.checkpoint
            stage_request.replica_ids[stage] = replica_id
            stage_request.sent.add(stage)
            self._send(replica_id, self._unsent[stage].pop(add.id))
            text = stage_request.request.text
            if text and add.text_follows:
                self._feed(stage_request, text.content, text.ended)

    def _fingerprints_for(self, stage: int, add: Add) -> set[str]:
        """Returns the fingerprints that are acceptable in a replica for this request. An empty set accepts any.

        Pages can move only between replicas with the same fingerprint, and during a rollout the fingerprints differ.
        """
        if add.ticket:
            return {add.ticket.fingerprint}
        if add.transfer_id and self._stages[stage].role.produces:
            return self._stages[stage + 1].fingerprints
        return set()

    def _restart_unreadable_handoffs(self) -> None:
        """Restarts each queued request whose ticket has a fingerprint that no consumer has any more."""
        for stage, unsent in zip(self._stages, self._unsent, strict=True):
            if not (unsent and stage.role.consumes):
                continue
            fingerprints = stage.fingerprints
            if not fingerprints:  # No consumer is up, and the next one may still match.
                continue
            for add in list(unsent.values()):
                if add.id in unsent and add.ticket and add.ticket.fingerprint not in fingerprints:
                    self._restart(self.stage_requests[add.id], death=False)

    def _drop_old_checkpoints(self) -> None:
        """Starts over, or fails, each request that waits for a checkpoint which a rollout has replaced."""
        for stage, unsent in enumerate(self._unsent):
            for add in list(unsent.values()):
                if add.id not in unsent:  # It was withdrawn together with another output of its request.
                    continue
                request = self.stage_requests[add.id].request
                checkpoint = request.checkpoints.get(stage)
                if checkpoint is None:
                    continue
                replicas = self._stages[stage]
                if replicas.has_dropped(checkpoint, self._fingerprints_for(stage, add)):
                    self._start_over(request, replicas.name)

    def _send_to_producer(self, stage_request: StageRequest, command: Command) -> None:
        self._send_if_up(stage_request.replica_ids[stage_request.stage - 1], command)

    def _send_if_up(self, replica_id: ReplicaId, command: Command) -> None:
        if self.replica(replica_id).up:
            self._send(replica_id, command)


def _with_text(query: Query, text: str) -> Query:
    return replace(query, messages=(Message("user", text),))
