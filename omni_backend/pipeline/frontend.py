"""A public model's threads and clients, around the router. One lock guards the router."""

import json
import logging
import math
import re
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from heapq import nsmallest
from operator import attrgetter
from typing import Any, Protocol

from msgspec.structs import replace

from omni_backend import metrics
from omni_backend.config.migrations import fit_to_export
from omni_backend.config.query import Describe, LoadAdapter, Query, UnloadAdapter, parse_query
from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import Code, RequestError, as_request_error, invalid
from omni_backend.host.threads import lasting
from omni_backend.messages import Command, Output, Reply, TextOutput
from omni_backend.pipeline.adapters import Adapters
from omni_backend.pipeline.conversations import Conversation, Conversations, SessionStore, Turn
from omni_backend.pipeline.replica_set import DOWN, DRAINING, UP
from omni_backend.pipeline.replicas import ReplicaId, Replicas
from omni_backend.pipeline.request_handler import (
    CANCELLED,
    OUTCOMES,
    Client,
    RequestHandler,
    TokenCounter,
    Trace,
    for_log,
    outcome_of,
)
from omni_backend.pipeline.responses import strings
from omni_backend.pipeline.router import Router
from omni_backend.pipeline.stage_client import StageClient, StageEnd

log = logging.getLogger(__name__)

# Triton does not announce a cancel, so we ask: before each response, and at this interval.
TICK_SECONDS = 0.05
CHECKS_PER_TICK = 32  # each is a round trip to Triton, so with more requests they take turns
BEAT_SECONDS = 1.0
CONNECT_SECONDS = 2.0
LINGER_SECONDS = 0.4  # after the last response, for the last aborts to leave. See StageEnd.rests.
STOPPING = "the server is shutting down"


class Standing(Protocol):
    """What a public model tells the server's other processes, and hears from them."""

    def set_load(self, busy: bool, admitted: int) -> None: ...

    def admitted_elsewhere(self) -> int: ...

    def draining(self) -> bool: ...

    def beat(self) -> None: ...


class Alone:
    def set_load(self, busy: bool, admitted: int) -> None:
        pass

    def admitted_elsewhere(self) -> int:
        return 0

    def draining(self) -> bool:
        return False

    def beat(self) -> None:
        pass


class Frontend:
    def __init__(self, pipeline: PipelineConfig, decoupled: bool, record: metrics.Recorder, standing: Standing) -> None:
        self.record = record
        self.connected = False
        self.adapters = Adapters(pipeline)
        self.outputs: Collection[str] | None = None  # the tensors that its Triton model declares
        self._links: dict[ReplicaId, StageClient] = {}
        self._pipeline = pipeline
        self._request_defaults = pipeline.request_defaults
        self._decoupled = decoupled
        self._standing = standing
        self._stages = [
            Replicas(name, pipeline.role(name), stage.max_num_seqs + stage.max_queue_size, pipeline.routing == "cache")
            for name, stage in pipeline.stages.items()
        ]
        self._router = Router(self._stages, pipeline.request_timeout, self._send, lambda: secrets.token_hex(16))
        self._conversations = Conversations(pipeline.max_sessions, pipeline.session_timeout)
        self._turns: dict[str, RequestHandler] = {}  # that are under way, by session
        self._exchanges: set[RequestHandler] = set()
        self._probes: list[tuple[Client, float]] = []  # each with its deadline
        self._tokens = TokenCounter(record)
        self._submitting = 0
        self._links_wanted_until = 0.0
        self._lock = threading.Condition(threading.Lock())
        self._closed = threading.Event()
        for outcome in OUTCOMES:
            record(metrics.OUTCOMES, 0, outcome=outcome)
        lasting("omni-clock", self._run_clock).start()

    def take(
        self,
        tensors: Mapping[str, Any],
        parameters: str,
        client: Client,
        request_id: str = "",
        trace: Trace | None = None,
    ) -> None:
        """Returns at once. The client gets exactly one last response."""
        if not self.connected:
            self._connect()
        if tensors.get("health_check", [False])[0]:
            with self._lock:
                self._probes.append((client, time.monotonic() + CONNECT_SECONDS))
                self._publish()
                self._answer_probes()
            return
        request_id = re.sub(r"[^\w.:-]", "?", request_id[:128], flags=re.A) or secrets.token_hex(12)
        try:
            message = parse_query(self._pipeline.params, tensors, parameters, self._decoupled, self._request_defaults)
            match message:
                case Query():
                    query = self.adapters.resolve(self._fit_to_server(message, request_id))
                    with self._lock:
                        self._submit(query, client, trace)
                case LoadAdapter():
                    query = self._fit_to_server(message.query, request_id)
                    self.adapters.submit_load(partial(self._load_adapter, message.path, query, client, trace))
                case UnloadAdapter():
                    self.adapters.unload(message.name)
                    self._describe(client)
                case Describe():
                    self._describe(client)
        except RequestError as error:
            self._refuse(client, request_id, error)

    def close(self) -> bool:
        """False if a call to a stage has not returned."""
        self._closed.set()
        self.adapters.close()
        with self._lock:
            for exchange in list(self._exchanges):
                self._router.fail(exchange.request, RequestError(Code.UNAVAILABLE, STOPPING))
            self._answer_probes()
            self._lock.notify_all()
        returned = [link.close() for link in list(self._links.values())]
        return all(returned)

    # Replicas come and go.

    def add(self, replica_id: ReplicaId, end: StageEnd) -> None:
        with self._lock:
            self._stages[replica_id.stage].add(replica_id.replica)
            self._links[replica_id] = StageClient(replica_id, end, self)
            if self.connected:
                self._links[replica_id].start()

    def drain(self, replica_id: ReplicaId, draining: bool = True) -> bool:
        """Sends a replica no new requests, or sends it some again. True if it had none left, and has been let go."""
        with self._lock:
            self._router.replica(replica_id).draining = draining
            if not draining or self._router.uses(replica_id):
                return False
        self._links[replica_id].close()
        with self._lock:
            del self._links[replica_id], self._stages[replica_id.stage].members[replica_id.replica]
        return True

    def note_death(self, replica_id: ReplicaId) -> None:
        if link := self._links.get(replica_id):
            link.note_death()

    def states(self) -> dict[ReplicaId, str]:
        with self._lock:
            replicas = {replica_id: self._router.replica(replica_id) for replica_id in self._links}
        states = {}
        for replica_id, replica in replicas.items():
            if replica.draining:
                states[replica_id] = DRAINING
            else:
                states[replica_id] = UP if replica.up else DOWN
        return states

    # Conversations outlive a reload.

    def bequeath(self, shelf: SessionStore | None) -> None:
        with self._lock:
            self._conversations.bequeath(shelf, [each.turn for each in self._turns.values() if each.turn])

    def inherit(self, shelf: SessionStore | None, conversations: Iterable[tuple[str, Conversation]] = ()) -> None:
        """It takes the `conversations` now, and looks on the `shelf` for any other that it lacks."""
        with self._lock:
            self._conversations.inherited = shelf
            for session, conversation in conversations:
                self._conversations.adopt(session, conversation, time.monotonic())

    # The exchanges' owner.

    def ending(self) -> None:
        self._publish()  # its client's next request may go to the other public model

    def ended(self, exchange: RequestHandler, outcome: str) -> None:
        self._exchanges.remove(exchange)
        if exchange.turn:
            del self._turns[exchange.turn.session]
            self._conversations.end(exchange.turn, outcome in ("completed", "aborted"), time.monotonic())
        if not self._exchanges:
            self._publish()

    # The links' listener.

    def wants_links(self) -> bool:
        return time.monotonic() < self._links_wanted_until

    def stage_up(self, replica_id: ReplicaId) -> None:
        with self._lock:
            if replica_id in self._links:
                self._router.stage_up(replica_id)

    def stage_down(self, replica_id: ReplicaId, died: bool) -> None:
        with self._lock:
            if replica_id in self._links:
                self._router.stage_down(replica_id, died)

    def stage_gone(self, replica_id: ReplicaId, cause: str | None) -> None:
        with self._lock:
            if replica_id in self._links:
                self._router.stage_gone(replica_id, cause)

    def on_reply(self, replica_id: ReplicaId, reply: Reply) -> None:
        for event in reply.events:
            with self._lock:
                if replica_id not in self._links:
                    return
                stage_request = self._router.stage_requests.get(event.id)
                now = time.monotonic()
                if stage_request and isinstance(event, Output) and isinstance(event.payload, TextOutput):
                    self._tokens.note(stage_request, event.payload, event.gaps, now)
                self._router.on_event(replica_id, event, now)
                if stage_request and isinstance(sink := stage_request.request.sink, RequestHandler) and sink.stopped_by:
                    self._router.fail(sink.request, sink.stopped_by)
        with self._lock:
            if replica_id in self._links:
                self._router.on_news(replica_id, reply)

    def _fit_to_server(self, query: Query, request_id: str) -> Query:
        """Gives a query its id, and refuses it if this server was not set up for it."""
        query = replace(query, id=request_id)
        if self.outputs is not None:
            query = fit_to_export(query, self.outputs)
        if query.params.profile and not any(stage.profiler for stage in self._pipeline.stages.values()):
            raise invalid("profile", "no stage of this server has the profiler setting")
        return query

    def _load_adapter(self, path: str, query: Query, client: Client, trace: Trace | None) -> None:
        """Submits a request with `load_lora` once its files have been copied. It runs on the adapters' thread."""

        def check() -> None:
            if self._closed.is_set():
                raise RequestError(Code.UNAVAILABLE, STOPPING)
            if client.cancelled():  # to raise the shared instance would keep the traceback, and with it the sender
                raise RequestError(Code.CANCELLED, CANCELLED.message)

        try:
            query = replace(query, adapter=self.adapters.load(query.params.lora, path, check))
            with self._lock:
                self._submit(query, client, trace, on_success=partial(self.adapters.keep, query))
        except Exception as error:
            self._refuse(client, query.id, as_request_error(error))

    def _refuse(self, client: Client, request_id: str, error: RequestError) -> None:
        client.fail(CANCELLED if client.cancelled() else error)
        outcome = outcome_of(error)
        self.record(metrics.OUTCOMES, 1, outcome=outcome)
        log.info("request %s %s: %s", request_id, outcome, for_log(error))

    def _describe(self, client: Client) -> None:
        pipeline = self._pipeline
        description: dict[str, Any] = {
            "served_model_name": pipeline.served_model_name,
            "adapters": self.adapters.names,
            "loads_adapters": pipeline.adapter_stage is not None,
            "roles": [pipeline.role(stage).value for stage in pipeline.stages],
        }
        with self._lock:
            for stage in self._stages:
                if stage.role in (Role.DRAW, Role.DENOISE, Role.DIFFUSE):
                    description["denoising_replicas"] = len(stage.serving)
        client.send({"stats": strings(json.dumps(description))}, last=True)

    def _connect(self) -> None:
        """Not before the first request: until all models have loaded, Triton refuses calls between them."""
        deadline = time.monotonic() + CONNECT_SECONDS
        with self._lock:
            self.connected = True
            self._links_wanted_until = deadline
            for link in self._links.values():
                link.start()
            while not self._knows_stages and time.monotonic() < deadline:
                self._lock.wait(0.005)
            self._publish()

    @property
    def _knows_stages(self) -> bool:
        return all(link.fresh for link in self._links.values())

    def _publish(self) -> None:
        """Tells the other processes, the links and the clock whether there is work."""
        busy = bool(self._exchanges or self._submitting)
        now = time.monotonic()
        self._standing.set_load(busy, len(self._router.stage_requests) + self._submitting)
        before = self._links_wanted_until
        self._links_wanted_until = math.inf if busy or self._probes else min(before, now + LINGER_SECONDS)
        if self._links_wanted_until > before:
            self._lock.notify_all()
            if before <= time.monotonic():
                for link in self._links.values():
                    link.wake()

    def _submit(
        self, query: Query, client: Client, trace: Trace | None, on_success: Callable[[], None] | None = None
    ) -> None:
        # We write before we read, and so does whoever drains or admits elsewhere. So neither misses the other.
        self._submitting = query.params.n
        try:
            self._publish()
            if self._standing.draining() or self._closed.is_set():
                raise RequestError(Code.UNAVAILABLE, STOPPING)
            now = time.monotonic()
            turn = None
            if query.session:
                turn = self._take_segment(query, now)
                if turn is None:
                    client.send({"stats": strings("{}")}, last=True)
                    return
                query = turn.query
            exchange = RequestHandler(self, query, client, turn, trace, on_success)
            exchange.request = self._router.submit(query, exchange, now, self._standing.admitted_elsewhere())
            self._exchanges.add(exchange)
            if turn:
                self._conversations.begin(turn)
                self._turns[turn.session] = exchange
        finally:
            self._submitting = 0
            self._publish()

    def _take_segment(self, query: Query, now: float) -> Turn | None:
        """Whoever speaks interrupts the answer that is under way."""
        if (running := self._turns.get(query.session)) and self._router.stop(running.request):
            running.interrupt()
        return self._conversations.take(query, now)

    def _answer_probes(self) -> None:
        """Links that have rested ask their stages first."""
        stopping = self._closed.is_set() or self._standing.draining()
        while self._probes and (stopping or self._knows_stages or time.monotonic() > self._probes[0][1]):
            client, _ = self._probes.pop(0)
            heard = {at.stage for at, link in self._links.items() if link.fresh}
            silent = [f"stage {each.name} does not answer" for at, each in enumerate(self._stages) if at not in heard]
            if trouble := STOPPING if stopping else self._router.trouble() or next(iter(silent), None):
                client.fail(RequestError(Code.UNAVAILABLE, trouble))
            else:
                client.send({"stats": strings("{}")}, last=True)
            self._publish()

    def _send(self, replica_id: ReplicaId, command: Command) -> None:
        self._links[replica_id].send(command)

    def _run_clock(self) -> None:
        beat_at = 0.0
        while not self._closed.wait(TICK_SECONDS):
            with self._lock:
                if not (self._exchanges or self._probes):
                    self._lock.wait(BEAT_SECONDS)
                if self._closed.is_set():
                    return
                if (now := time.monotonic()) >= beat_at:  # under the lock, which a send that is stuck would hold
                    self._standing.beat()
                    beat_at = now + BEAT_SECONDS / 2
                self._conversations.expire(now)
                self._router.tick(now)
                if self._probes:
                    self._answer_probes()
                exchanges = nsmallest(CHECKS_PER_TICK, self._exchanges, attrgetter("checked_at"))
            while exchanges:  # none stays in a variable: Triton counts a request as live until its sender is dropped
                self._check(exchanges.pop())

    def _check(self, exchange: RequestHandler) -> None:
        with self._lock:  # a sender must not be asked once it has sent its last response
            due = time.monotonic() > exchange.checked_at + TICK_SECONDS / 2
            if due and exchange in self._exchanges and (error := exchange.check()):
                self._router.fail(exchange.request, error)
