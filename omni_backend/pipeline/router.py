"""Takes each request through the stages, and starts it again when a stage or a handoff fails. Pure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from msgspec.structs import replace

from omni_backend.config.query import Query
from omni_backend.config.roles import CHUNKS, EDGE_TYPES
from omni_backend.errors import Code, RequestError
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
    Payload,
    Release,
    Retry,
    Sound,
    Stats,
    Token,
    Transcript,
)
from omni_backend.pipeline.replicas import Replica, Replicas, Seat
from omni_backend.pipeline.routes import route, with_transcripts
from omni_backend.transfer.imports import RENEWALS_PER_LEASE

MAX_DEATHS = 3  # a request that was present at so many may be their cause
MAX_LOST_HANDOFFS = 2


class Sink(Protocol):
    """Where a request's answer goes. It gets exactly one `finish` or `fail`, and nothing afterwards."""

    def output(self, index: int, stage: str, payload: Payload, last: bool) -> None:
        """`last` says that `finish` comes next."""

    def finish(self, stats: dict[str, Stats]) -> None: ...

    def fail(self, error: RequestError) -> None: ...


@dataclass(frozen=True)
class Visit:
    stage: str
    ended: float
    stats: Stats


@dataclass(eq=False)
class Flight:
    """A client's request."""

    query: Query
    sink: Sink
    arrival: float
    timeout: float
    legs: list["Leg"] = field(default_factory=list)  # those that have not finished
    stats: dict[str, Stats] = field(default_factory=dict)
    visits: list[Visit] = field(default_factory=list)


@dataclass(eq=False)
class Leg:
    """One of a flight's `n` outputs."""

    flight: Flight
    index: int
    query: Query  # the flight's, with words in place of its audio once that is transcribed
    route: list[int]  # the stages that an attempt goes through
    id: str = ""  # of the present attempt
    stage: int = 0  # the one that it has reached. Those that take its chunks work at the same time.
    sent: set[int] = field(default_factory=set)  # the stages that have the attempt, or chunks of it
    seats: dict[int, Seat] = field(default_factory=dict)  # the replica that it was sent to, in each stage
    unfinished: set[int] = field(default_factory=set)
    transfer_id: str = ""
    handoff: Handoff | None = None
    renew_at: float | None = None  # set while the ticket is ours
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
        send: Callable[[Seat, Command], None],
        mint: Callable[[], str],
    ) -> None:
        """`send` is used only for a replica that is up. What `mint` gives must be unguessable."""
        self._stages = stages
        self._unsent: list[dict[str, Add]] = [{} for _ in stages]  # until a replica is up and has room
        self._default_timeout = default_timeout
        self._send = send
        self._mint = mint
        self.legs: dict[str, Leg] = {}

    def replica(self, seat: Seat) -> Replica:
        return self._stages[seat.stage].members[seat.replica]

    def uses(self, seat: Seat) -> bool:
        return any(leg.seats.get(seat.stage) == seat for leg in self.legs.values())

    def trouble(self) -> str | None:
        """Names a stage of which no replica answers."""
        down = (stage for stage in self._stages if not any(replica.up for replica in stage.serving))
        return next((f"stage {stage.name} {stage.gone or 'is down'}" for stage in down), None)

    def submit(self, query: Query, sink: Sink, now: float) -> Flight:
        """Raises if the request is refused, and then never uses `sink`."""
        stages = route([stage.role for stage in self._stages], query)
        if error := self._gone(stages):
            raise error
        capacity = min(stage.room * len(stage.serving) for stage in self._stages)
        if query.params.n > capacity:
            raise RequestError(Code.INVALID_ARG, f"n: is more than max_num_seqs and max_queue_size, {capacity} in all")
        # Refusing here, rather than at the last stage's queue, wastes no earlier stage's work.
        if len(self.legs) + query.params.n > capacity:
            raise RequestError(Code.UNAVAILABLE, "the queue is full; try again later, or raise max_queue_size")
        flight = Flight(query, sink, now, query.params.timeout or self._default_timeout)
        flight.legs = [Leg(flight, index, query, stages) for index in range(query.params.n)]
        for leg in flight.legs:
            self._start(leg)
        self._flush()
        return flight

    def fail(self, flight: Flight, error: RequestError) -> None:
        if self.stop(flight):
            flight.sink.fail(error)

    def stop(self, flight: Flight) -> bool:
        """Ends the work, and tells the sink nothing. False if it had ended already."""
        legs, flight.legs = flight.legs, []
        for leg in legs:
            self._withdraw(leg)
        self._flush()
        return bool(legs)

    def on_load(self, seat: Seat, requests: int, cache_tokens: int) -> None:
        replica = self.replica(seat)
        replica.others, replica.cache_tokens = max(requests - replica.own, 0), cache_tokens

    def on_event(self, seat: Seat, event: Event, now: float) -> None:
        leg, stage = self.legs.get(event.id), seat.stage
        if leg is None or stage not in leg.sent:
            if isinstance(event, Handoff):  # it crossed our abort
                self._tell(seat, Release(event.ticket.transfer_id))
            return
        match event:
            case Handoff():
                self._add_stats(leg, stage, event.stats, now)
                self._leave(leg, stage)
                leg.unfinished.remove(stage)
                leg.stage, leg.handoff = stage + 1, event
                leg.renew_at = now + event.ticket.lease / RENEWALS_PER_LEASE
                self._dispatch(leg, stage + 1, rows=event.rows, ticket=event.ticket, facts=event.facts)
            case Opened():
                self._dispatch(leg, stage + 1, source=event.address)
            case Accepted():
                leg.renew_at = None
            case Output():
                self._deliver(leg, stage, event, now)
            case Failed():
                self._leave(leg, stage)
                if event.retry is Retry.LOST and not leg.producer_died:
                    leg.lost_handoffs += 1
                if event.retry is None or leg.lost_handoffs >= MAX_LOST_HANDOFFS:
                    self.fail(leg.flight, RequestError(event.code, event.message))
                else:
                    self._restart(leg, death=event.retry is Retry.LOST and leg.producer_died)
        self._flush()

    def stage_up(self, seat: Seat) -> None:
        replica = self.replica(seat)
        replica.up, replica.gone = True, None
        self._flush()

    def stage_down(self, seat: Seat) -> None:
        """The replica has forgotten, or will forget, all that we sent it."""
        stage, replica = seat.stage, self.replica(seat)
        replica.up = False
        replica.seen.clear()
        for leg in list(self.legs.values()):
            if not leg.flight.legs or leg.seats.get(stage) != seat:  # a sibling may just have failed it
                continue
            if stage in leg.sent:
                if stage == leg.stage:
                    leg.renew_at = 0.0  # nobody else will release its ticket now
                self._restart(leg, death=True)
            elif leg.handoff and leg.stage == stage + 1 and leg.stage in leg.sent:
                leg.producer_died = True  # the consumer knows whether it got the pages in time
            elif leg.handoff and leg.stage == stage + 1:
                self._restart(leg, death=False)
        self._flush()

    def stage_gone(self, seat: Seat, cause: str) -> None:
        self.replica(seat).gone = cause
        if error := self._gone([seat.stage]):
            for leg in [leg for leg in self.legs.values() if seat.stage in leg.unfinished - leg.sent]:
                self.fail(leg.flight, error)

    def tick(self, now: float) -> None:
        for leg in list(self.legs.values()):
            flight = leg.flight
            if now >= flight.arrival + flight.timeout:
                where = self._stages[min(leg.unfinished, default=leg.stage)].name
                self.fail(
                    flight, RequestError(Code.UNAVAILABLE, f"timeout: {flight.timeout:g} s ran out in stage {where}")
                )
            elif flight.legs and leg.handoff and leg.renew_at is not None and now >= leg.renew_at:
                leg.renew_at = now + leg.handoff.ticket.lease / RENEWALS_PER_LEASE
                self._tell(leg.seats[leg.stage - 1], Extend(leg.transfer_id))

    def _gone(self, stages: list[int]) -> RequestError | None:
        gone = next((self._stages[stage] for stage in stages if self._stages[stage].gone), None)
        return RequestError(Code.UNAVAILABLE, f"stage {gone.name} {gone.gone}") if gone else None

    def _start(self, leg: Leg) -> None:
        leg.id, leg.transfer_id = self._mint(), self._mint()
        leg.stage, leg.handoff, leg.renew_at, leg.producer_died = leg.route[0], None, None, False
        leg.sent, leg.seats, leg.unfinished = set(), {}, set(leg.route)
        self.legs[leg.id] = leg
        self._dispatch(leg, leg.stage, transfer_id=leg.transfer_id if len(leg.route) > 1 else "")

    def _restart(self, leg: Leg, death: bool) -> None:
        leg.deaths += death
        if leg.deaths >= MAX_DEATHS:
            self.fail(leg.flight, RequestError(Code.UNAVAILABLE, f"a stage died {MAX_DEATHS} times under this request"))
        elif error := self._gone(leg.route):
            self.fail(leg.flight, error)
        else:
            self._withdraw(leg)
            self._start(leg)

    def _streams(self, leg: Leg, stage: int) -> bool:
        return stage + 1 in leg.route and EDGE_TYPES[self._stages[stage].role, self._stages[stage + 1].role] == CHUNKS

    def _dispatch(self, leg: Leg, stage: int, **fields: Any) -> None:
        # A later stage gets the prompt as pages or chunks, and in no other way.
        query = leg.query if stage == leg.route[0] else replace(leg.query, prompt="", messages=(), images=())
        fields.update(streams=self._streams(leg, stage), spoken=tuple(leg.spoken))
        self._unsent[stage][leg.id] = Add(leg.id, query, leg.flight.arrival, leg.index, tuple(leg.delivered), **fields)

    def _flush(self) -> None:
        """Last in whatever may have made a request ready for a stage, or room for one."""
        for stage, unsent in enumerate(self._unsent):
            while unsent:
                leg = self.legs[next(iter(unsent))]
                if (number := self._stages[stage].choose(leg.query)) is None:
                    break
                leg.seats[stage] = seat = Seat(stage, number)
                leg.sent.add(stage)
                self.replica(seat).own += 1
                self._send(seat, unsent.pop(leg.id))

    def _leave(self, leg: Leg, stage: int) -> None:
        leg.sent.remove(stage)
        self.replica(leg.seats[stage]).own -= 1

    def _deliver(self, leg: Leg, stage: int, event: Output, now: float) -> None:
        flight, payload = leg.flight, event.payload
        if isinstance(payload, Token):
            leg.delivered.append(payload.token)
        elif isinstance(payload, Sound):
            leg.spoken.append(payload.codes)
        if event.stats is not None:
            self._add_stats(leg, stage, event.stats, now)
            leg.unfinished.remove(stage)
            if not self._streams(leg, stage):
                self._leave(leg, stage)
            if stage - 1 in leg.unfinished:
                self._tell(leg.seats[stage - 1], Detach(leg.id))
        if not leg.unfinished:
            flight.legs.remove(leg)
            self._withdraw(leg)  # in case a producer has missed the word that its last chunk arrived
        elif isinstance(payload, Transcript):
            del self.legs[leg.id]
            leg.query, leg.route = with_transcripts(leg.query, payload.texts), leg.route[1:]
            self._start(leg)
        if payload is not None:
            flight.sink.output(leg.index, self._stages[stage].name, payload, last=not flight.legs)
        if not flight.legs:
            flight.sink.finish(flight.stats)

    def _withdraw(self, leg: Leg) -> None:
        del self.legs[leg.id]
        for unsent in self._unsent:
            unsent.pop(leg.id, None)
        for stage in sorted(leg.sent):
            self._leave(leg, stage)
            self._tell(leg.seats[stage], Abort(leg.id))
        if leg.handoff and leg.renew_at is not None:
            self._tell(leg.seats[leg.stage - 1], Release(leg.transfer_id))

    def _tell(self, seat: Seat, command: Command) -> None:
        if self.replica(seat).up:
            self._send(seat, command)

    def _add_stats(self, leg: Leg, stage: int, stats: Stats, now: float) -> None:
        """With several outputs or attempts, a flight reports the longest times and the most cached tokens."""
        leg.flight.visits.append(Visit(self._stages[stage].name, now, stats))
        total = leg.flight.stats.setdefault(self._stages[stage].name, Stats())
        for name in Stats.__struct_fields__:
            setattr(total, name, max(getattr(total, name), round(getattr(stats, name), 3)))
