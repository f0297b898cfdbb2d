"""Takes each request through the stages, and starts it again when a stage or a handoff fails. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Protocol

from msgspec.structs import astuple, replace

from omni_backend.config.query import Query
from omni_backend.config.roles import CHUNKS, EDGE_TYPES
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
    Handoff,
    Opened,
    Output,
    Payload,
    Release,
    Reply,
    Retry,
    Stats,
    Status,
    TextOutput,
    Transcript,
)
from omni_backend.pipeline.replicas import Replica, ReplicaId, Replicas
from omni_backend.pipeline.routes import route, with_transcripts
from omni_backend.transfer.imports import RENEWALS_PER_LEASE

MAX_DEATHS = 3  # a request that was present at so many may be their cause
MAX_LOST_HANDOFFS = 2
MISMATCH = "differ in their checkpoint, adapters, dtype, block_size or connector"


class Sink(Protocol):
    """Where a request's answer goes. It gets exactly one `finish` or `fail`, and nothing afterwards."""

    def output(self, index: int, stage: str, payload: Payload, last: bool) -> None:
        """`last` says that `finish` comes next."""

    def start_over(self) -> None:
        """Forgets the outputs so far. It is called only for a request that is not streamed."""

    def finish(self, stats: dict[str, Stats]) -> None: ...

    def fail(self, error: RequestError) -> None: ...


@dataclass(frozen=True)
class Visit:
    stage: str
    ended: float
    stats: Stats


@dataclass(eq=False)
class PipelineRequest:
    """A client's request."""

    query: Query
    sink: Sink
    arrival: float
    timeout: float
    stage_requests: list["StageRequest"] = field(default_factory=list)  # those that have not finished
    stats: dict[str, Stats] = field(default_factory=dict)
    visits: list[Visit] = field(default_factory=list)
    checkpoints: dict[int, str] = field(default_factory=dict)  # of each stage that it has reached: it keeps to these
    committed: bool = False  # its client has had text or audio


@dataclass(eq=False)
class StageRequest:
    """One of a request's `n` outputs."""

    request: PipelineRequest
    index: int
    query: Query  # the request's, with words in place of its audio once that is transcribed
    route: list[int]  # the stages that an attempt goes through
    id: str = ""  # of the present attempt
    stage: int = 0  # the one that it has reached. Those that take its chunks work at the same time.
    sent: set[int] = field(default_factory=set)  # the stages that have the attempt, or chunks of it
    replica_ids: dict[int, ReplicaId] = field(default_factory=dict)  # the replica that it was sent to, in each stage
    unfinished: set[int] = field(default_factory=set)
    handoff: Handoff | None = None
    renew_at: float | None = None  # set while the ticket is ours
    producer_left: bool = False
    producer_died: bool = False
    delivered: list[int] = field(default_factory=list)
    spoken: list[bytes] = field(default_factory=list)
    deaths: int = 0
    lost_handoffs: int = 0


class Router:
    def __init__(
        self,
        stages: Sequence[Replicas],
        default_timeout: float,
        send: Callable[[ReplicaId, Command], None],
        mint: Callable[[], str],
    ) -> None:
        """`send` is used only for a replica that is up. What `mint` gives must be unguessable."""
        self._stages = stages
        self._unsent: list[dict[str, Add]] = [{} for _ in stages]  # until a replica is up and has room
        self._default_timeout = default_timeout
        self._send = send
        self._mint = mint
        self.stage_requests: dict[str, StageRequest] = {}

    def replica(self, replica_id: ReplicaId) -> Replica:
        return self._stages[replica_id.stage].members[replica_id.replica]

    def uses(self, replica_id: ReplicaId) -> bool:
        return any(
            stage_request.replica_ids.get(replica_id.stage) == replica_id
            for stage_request in self.stage_requests.values()
        )

    def trouble(self) -> str | None:
        """Why a request would have to wait."""
        for stage in self._stages:
            if not stage.fingerprints:
                return f"stage {stage.name} {stage.gone or 'is down'}"
        for producer, consumer in pairwise(self._stages):
            if consumer.role.consumes and producer.fingerprints.isdisjoint(consumer.fingerprints):
                return f"stages {producer.name} and {consumer.name} {MISMATCH}"
        return None

    def submit(self, query: Query, sink: Sink, now: float, elsewhere: int = 0) -> PipelineRequest:
        """`elsewhere` is what other routers have admitted. Raises if it is refused, and then never uses `sink`."""
        stages = route([stage.role for stage in self._stages], query)
        if error := self._gone(stages):
            raise error
        capacity = min(stage.capacity for stage in self._stages)
        if query.params.n > capacity:
            raise invalid("n", f"is more than max_num_seqs and max_queue_size, {capacity} in all")
        # Refusing here, rather than at the last stage's queue, wastes no earlier stage's work.
        if elsewhere + len(self.stage_requests) + query.params.n > capacity:
            raise unavailable("the queue is full; try again later, or raise max_queue_size", Reason.QUEUE_FULL)
        request = PipelineRequest(query, sink, now, query.params.timeout or self._default_timeout)
        self._start_all(request, stages)
        self._flush()
        return request

    def fail(self, request: PipelineRequest, error: RequestError) -> None:
        if self.stop(request):
            request.sink.fail(error)

    def stop(self, request: PipelineRequest) -> bool:
        """Ends the work, and tells the sink nothing. False if it had ended already."""
        stage_requests = request.stage_requests
        request.stage_requests = []
        for stage_request in stage_requests:
            self._withdraw(stage_request)
        self._flush()
        return bool(stage_requests)

    def on_news(self, replica_id: ReplicaId, reply: Reply) -> None:
        """All but its events."""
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
            if isinstance(event, Handoff):  # it crossed our abort
                self._tell(replica_id, Release(event.ticket.transfer_id))
            return
        match event:
            case Handoff():
                self._add_stats(stage_request, stage, event.stats, now)
                self._leave(stage_request, stage)
                stage_request.unfinished.remove(stage)
                stage_request.stage = stage + 1
                stage_request.handoff = event
                stage_request.producer_left = stage_request.producer_died = False
                stage_request.renew_at = now + event.ticket.lease / RENEWALS_PER_LEASE
                self._dispatch(stage_request, stage + 1, seqs=event.seqs, ticket=event.ticket, facts=event.facts)
            case Opened():
                self._dispatch(stage_request, stage + 1, source=event.address)
            case Accepted():
                stage_request.renew_at = None
            case Output():
                self._deliver(stage_request, stage, event, now)
                if event.stats is None and isinstance(event.payload, TextOutput):
                    return  # the usual event, which makes no room
            case Failed():
                self._leave(stage_request, stage)
                if event.retry is Retry.LOST and not stage_request.producer_left:
                    stage_request.lost_handoffs += 1
                if event.retry is None or stage_request.lost_handoffs >= MAX_LOST_HANDOFFS:
                    self.fail(stage_request.request, event.error)
                else:
                    self._restart(stage_request, death=event.retry is Retry.LOST and stage_request.producer_died)
        self._flush()

    def stage_up(self, replica_id: ReplicaId) -> None:
        replica = self.replica(replica_id)
        replica.up = True
        replica.gone = None
        self._flush()

    def stage_down(self, replica_id: ReplicaId, died: bool = True) -> None:
        """The replica has forgotten, or will forget, all that we sent it. Unless it `died`, it was reloaded."""
        stage = replica_id.stage
        replica = self.replica(replica_id)
        replica.up = False
        replica.seen.clear()
        for stage_request in list(self.stage_requests.values()):
            if (
                not stage_request.request.stage_requests or stage_request.replica_ids.get(stage) != replica_id
            ):  # a sibling may just have failed it
                continue
            if stage in stage_request.sent:
                if stage == stage_request.stage:
                    stage_request.renew_at = 0.0  # nobody else will release its ticket now
                self._restart(stage_request, death=died)
            elif (
                stage_request.handoff and stage_request.stage == stage + 1 and stage_request.stage in stage_request.sent
            ):
                # The consumer knows whether it got the pages in time.
                stage_request.producer_left = True
                stage_request.producer_died = died
            elif stage_request.handoff and stage_request.stage == stage + 1:
                self._restart(stage_request, death=False)
        self._flush()

    def stage_gone(self, replica_id: ReplicaId, cause: str | None) -> None:
        self.replica(replica_id).gone = cause
        if error := self._gone([replica_id.stage]):
            for stage_request in [
                stage_request
                for stage_request in self.stage_requests.values()
                if replica_id.stage in stage_request.unfinished - stage_request.sent
            ]:
                self.fail(stage_request.request, error)

    def tick(self, now: float) -> None:
        for stage_request in list(self.stage_requests.values()):
            request = stage_request.request
            if now >= request.arrival + request.timeout:
                where = self._stages[min(stage_request.unfinished, default=stage_request.stage)].name
                cause = f"timeout: {request.timeout:g} s ran out in stage {where}"
                self.fail(request, unavailable("; ".join(filter(None, [cause, self.trouble()])), Reason.TIMEOUT))
            elif (
                request.stage_requests
                and stage_request.handoff
                and stage_request.renew_at is not None
                and now >= stage_request.renew_at
            ):
                stage_request.renew_at = now + stage_request.handoff.ticket.lease / RENEWALS_PER_LEASE
                extend = Extend(stage_request.handoff.ticket.transfer_id)
                self._tell(stage_request.replica_ids[stage_request.stage - 1], extend)

    def _gone(self, stages: list[int]) -> RequestError | None:
        gone = next((self._stages[stage] for stage in stages if self._stages[stage].gone), None)
        return unavailable(f"stage {gone.name} {gone.gone}") if gone else None

    def _start_all(self, request: PipelineRequest, stages: list[int]) -> None:
        query = request.query
        request.stage_requests = [StageRequest(request, index, query, stages) for index in range(query.params.n)]
        for stage_request in request.stage_requests:
            self._start(stage_request)

    def _start(self, stage_request: StageRequest) -> None:
        stage_request.id = self._mint()
        stage_request.stage = stage_request.route[0]
        stage_request.handoff = None
        stage_request.renew_at = None
        stage_request.producer_left = stage_request.producer_died = False
        stage_request.sent = set()
        stage_request.replica_ids = {}
        stage_request.unfinished = set(stage_request.route)
        self.stage_requests[stage_request.id] = stage_request
        self._dispatch(stage_request, stage_request.stage)

    def _restart(self, stage_request: StageRequest, death: bool) -> None:
        stage_request.deaths += death
        if stage_request.deaths >= MAX_DEATHS:
            self.fail(
                stage_request.request,
                unavailable(f"a stage died {MAX_DEATHS} times under this request"),
            )
        elif error := self._gone(stage_request.route):
            self.fail(stage_request.request, error)
        else:
            self._withdraw(stage_request)
            self._start(stage_request)

    def _streams(self, stage_request: StageRequest, stage: int) -> bool:
        return (
            stage + 1 in stage_request.route
            and EDGE_TYPES[self._stages[stage].role, self._stages[stage + 1].role] == CHUNKS
        )

    def _dispatch(self, stage_request: StageRequest, stage: int, **fields: Any) -> None:
        # A later stage gets the prompt as pages or chunks, and in no other way.
        query = (
            stage_request.query
            if stage == stage_request.route[0]
            else replace(stage_request.query, prompt="", messages=(), images=(), mask=None)
        )
        if self._stages[stage].role.produces and stage + 1 in stage_request.route:
            fields["transfer_id"] = self._mint()
        fields.update(streams=self._streams(stage_request, stage), spoken=tuple(stage_request.spoken))
        self._unsent[stage][stage_request.id] = Add(
            stage_request.id,
            query,
            stage_request.request.arrival,
            stage_request.index,
            tuple(stage_request.delivered),
            **fields,
        )

    def _flush(self) -> None:
        """Last in whatever may have made a request ready for a stage, or room for one."""
        self._restart_outdated()
        self._drop_old_checkpoints()
        for stage, unsent in enumerate(self._unsent):
            if unsent:
                self._send_unsent(stage)

    def _send_unsent(self, stage: int) -> None:
        replicas = self._stages[stage]
        in_rollout = len({replica.checkpoint for replica in replicas.serving}) > 1
        for add in list(self._unsent[stage].values()):
            stage_request = self.stage_requests[add.id]
            checkpoints = stage_request.request.checkpoints
            number = replicas.choose(stage_request.query, self._fingerprints_for(stage, add), checkpoints.get(stage))
            if number is None:
                if in_rollout and stage in checkpoints:  # those behind it may be able to use another replica
                    continue
                break
            replica_id = ReplicaId(stage, number)
            replica = self.replica(replica_id)
            replica.own += 1
            checkpoints[stage] = replica.checkpoint
            stage_request.replica_ids[stage] = replica_id
            stage_request.sent.add(stage)
            self._send(replica_id, self._unsent[stage].pop(add.id))

    def _fingerprints_for(self, stage: int, add: Add) -> set[str]:
        """While a new checkpoint is rolled out, pages go only between replicas that have the same."""
        if add.ticket:
            return {add.ticket.fingerprint}
        return self._stages[stage + 1].fingerprints if add.transfer_id and self._stages[stage].role.produces else set()

    def _restart_outdated(self) -> None:
        """Those whose pages no consumer can use any more."""
        for stage, unsent in zip(self._stages, self._unsent, strict=True):
            if unsent and stage.role.consumes and (fingerprints := stage.fingerprints):
                for add in list(unsent.values()):
                    if add.id in unsent and add.ticket and add.ticket.fingerprint not in fingerprints:
                        self._restart(self.stage_requests[add.id], death=False)

    def _drop_old_checkpoints(self) -> None:
        """Starts over, or fails, each request that waits for a checkpoint which a rollout has replaced."""
        for stage, unsent in enumerate(self._unsent):
            for add in list(unsent.values()):
                if add.id not in unsent:  # it went with another output of its request
                    continue
                request = self.stage_requests[add.id].request
                checkpoint = request.checkpoints.get(stage)
                if checkpoint is not None and self._stages[stage].has_dropped(
                    checkpoint, self._fingerprints_for(stage, add)
                ):
                    self._start_over(request, self._stages[stage].name)

    def _start_over(self, request: PipelineRequest, changed_stage: str) -> None:
        if request.committed:
            cause = f"stage {changed_stage} has changed its checkpoint in the middle of this answer; ask again"
            self.fail(request, unavailable(cause))
            return
        for stage_request in request.stage_requests:
            self._withdraw(stage_request)
        request.checkpoints.clear()
        if not request.query.stream:  # a stream has had only progress, which must not be sent twice
            request.sink.start_over()
        self._start_all(request, route([stage.role for stage in self._stages], request.query))

    def _leave(self, stage_request: StageRequest, stage: int) -> None:
        stage_request.sent.remove(stage)
        self.replica(stage_request.replica_ids[stage]).own -= 1

    def _deliver(self, stage_request: StageRequest, stage: int, event: Output, now: float) -> None:
        request = stage_request.request
        payload = event.payload
        if isinstance(payload, TextOutput):
            stage_request.delivered += payload.tokens
        elif isinstance(payload, AudioOutput):
            stage_request.spoken.append(payload.codes)
        if request.query.stream and isinstance(payload, TextOutput | AudioOutput):
            request.committed = True
        if event.stats is not None:
            self._add_stats(stage_request, stage, event.stats, now)
            stage_request.unfinished.remove(stage)
            if not self._streams(stage_request, stage):
                self._leave(stage_request, stage)
            if stage - 1 in stage_request.unfinished:
                self._tell(stage_request.replica_ids[stage - 1], Detach(stage_request.id))
        if not stage_request.unfinished:
            request.stage_requests.remove(stage_request)
            self._withdraw(stage_request)  # in case a producer has missed the word that its last chunk arrived
        elif isinstance(payload, Transcript):
            del self.stage_requests[stage_request.id]
            stage_request.query = with_transcripts(stage_request.query, payload.texts)
            stage_request.route = stage_request.route[1:]
            self._start(stage_request)
        if payload is not None:
            request.sink.output(stage_request.index, self._stages[stage].name, payload, last=not request.stage_requests)
        if not request.stage_requests:
            request.sink.finish(request.stats)

    def _withdraw(self, stage_request: StageRequest) -> None:
        del self.stage_requests[stage_request.id]
        for unsent in self._unsent:
            unsent.pop(stage_request.id, None)
        for stage in sorted(stage_request.sent):
            self._leave(stage_request, stage)
            self._tell(stage_request.replica_ids[stage], Abort(stage_request.id))
        if stage_request.handoff and stage_request.renew_at is not None:
            release = Release(stage_request.handoff.ticket.transfer_id)
            self._tell(stage_request.replica_ids[stage_request.stage - 1], release)

    def _tell(self, replica_id: ReplicaId, command: Command) -> None:
        if self.replica(replica_id).up:
            self._send(replica_id, command)

    def _add_stats(self, stage_request: StageRequest, stage: int, stats: Stats, now: float) -> None:
        """With several outputs or attempts, a request reports the times of the slowest, and the most cached tokens."""
        request = stage_request.request
        name = self._stages[stage].name
        request.visits.append(Visit(name, now, stats))
        both = Stats(*(round(value, 3) for value in astuple(stats))), request.stats.get(name, Stats())
        slowest = max(both, key=lambda each: each.total_ms)
        request.stats[name] = replace(slowest, cached_tokens=max(each.cached_tokens for each in both))
