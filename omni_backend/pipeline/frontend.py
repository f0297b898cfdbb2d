"""Takes a public model's requests, and runs the threads around its router. One lock guards the router."""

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
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace

from omni_backend import metrics
from omni_backend.config.graph import graph_of
from omni_backend.config.migrations import fit_to_export
from omni_backend.config.params import SpeechParams
from omni_backend.config.query import Describe, LoadAdapter, Query, UnloadAdapter
from omni_backend.config.request_parser import RequestParser
from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.config.voice_admin import DeleteVoice
from omni_backend.errors import RequestError, as_request_error, cancelled, invalid, unavailable
from omni_backend.host.threads import restarting_thread
from omni_backend.messages import Command, Output, Reply, TextOutput
from omni_backend.pipeline.adapters import Adapters
from omni_backend.pipeline.conversations import Conversation, Conversations, Turn
from omni_backend.pipeline.replica_set import DOWN, DRAINING, UP
from omni_backend.pipeline.replicas import ReplicaId, Replicas
from omni_backend.pipeline.request_handler import (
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
from omni_backend.pipeline.session_store import FileSessionStore
from omni_backend.pipeline.stage_client import StageClient, StageTransport
from omni_backend.pipeline.utterances import Segment, Utterances
from omni_backend.pipeline.voices import Voices

log = logging.getLogger(__name__)

# Triton does not announce a cancellation, so the frontend asks: before each response, and at this interval.
TICK_SECONDS = 0.05
CHECKS_PER_TICK = 32  # Each check is a round trip to Triton, so beyond this number the requests take turns.
HEARTBEAT_SECONDS = 1.0
CONNECT_SECONDS = 2.0
CONNECT_POLL_SECONDS = 0.005
# Calls to the stages go on for this long after the last response, so that the last aborts are sent.
# `StageTransport.pauses_when_idle` says why they must then stop.
LINGER_SECONDS = 0.4
MAX_REQUEST_ID_CHARACTERS = 128
STOPPING = "the server is shutting down"
_DENOISING_ROLES = (Role.DRAW, Role.DENOISE, Role.DIFFUSE)


class Coordinator(Protocol):
    """Shares a public model's state with the server's other processes."""

    def set_load(self, busy: bool, admitted: int) -> None:
        """Publishes whether this model has an unanswered request, and how many outputs it has admitted."""

    def admitted_elsewhere(self) -> int:
        """Returns how many outputs the pipeline's other public model instances have admitted."""

    def draining(self) -> bool:
        """Tells whether the server has been asked to shut down."""

    def heartbeat(self) -> None:
        """Shows the hang detector that this model still runs."""


class NoCoordinator:
    """Stands in for the coordinator when a frontend runs outside Triton, where there are no other processes."""

    def set_load(self, busy: bool, admitted: int) -> None:
        pass

    def admitted_elsewhere(self) -> int:
        return 0

    def draining(self) -> bool:
        return False

    def heartbeat(self) -> None:
        pass


class _HealthCheck(NamedTuple):
    client: Client
    deadline: float


class Frontend:
    """Parses requests, answers the administrative ones that need no stage, and gives the others to the router."""

    def __init__(
        self, pipeline: PipelineConfig, decoupled: bool, record: metrics.Recorder, coordinator: Coordinator
    ) -> None:
        self.record = record
        self.connected = False
        self.adapters = Adapters(pipeline)
        self.outputs: Collection[str] | None = None  # the output tensors that the Triton model declares
        self._pipeline = pipeline
        self._graph = graph_of(pipeline)
        self._parser = RequestParser(pipeline, self._graph, decoupled)
        self._coordinator = coordinator
        self._stage_clients: dict[ReplicaId, StageClient] = {}
        self._stages: list[Replicas] = []
        for name, stage in pipeline.stages.items():
            room = stage.max_num_seqs + stage.max_queue_size
            self._stages.append(Replicas(name, pipeline.role(name), room, by_cache=pipeline.routing == "cache"))
        self._router = Router(
            self._graph, self._stages, pipeline.request_timeout, self._send, lambda: secrets.token_hex(16)
        )
        self._conversations = Conversations(pipeline.max_sessions, pipeline.session_timeout)
        self._voices = Voices(pipeline, self._admit, self._refuse)
        self._utterances = Utterances(self._router, pipeline.session_timeout)
        self._handlers: set[RequestHandler] = set()
        self._running_turns: dict[str, RequestHandler] = {}  # by session id
        self._health_checks: list[_HealthCheck] = []
        self._token_counter = TokenCounter(record)
        self._submitting = 0  # the outputs of the request that is being admitted
        self._polling_until = 0.0
        self._lock = threading.Condition(threading.Lock())
        self._closed = threading.Event()
        for outcome in OUTCOMES:
            record(metrics.OUTCOMES, 0, outcome=outcome)
        restarting_thread("omni-clock", self._run_clock).start()

    def handle_request(
        self,
        tensors: Mapping[str, Any],
        parameters: str,
        client: Client,
        request_id: str = "",
        trace: Trace | None = None,
        requested_outputs: Collection[str] = (),
    ) -> None:
        """Takes a request, and returns at once. The client gets exactly one last response."""
        if not self.connected:
            self._connect()
        if tensors.get("health_check", [False])[0]:
            with self._lock:
                self._health_checks.append(_HealthCheck(client, deadline=time.monotonic() + CONNECT_SECONDS))
                self._publish_load()
                self._answer_health_checks()
            return
        request_id = _safe_request_id(request_id)
        try:
            message = self._parser.parse(tensors, parameters, requested_outputs)
            match message:
                case Query():
                    query = self.adapters.resolve(self._fit_to_server(message, request_id))
                    self._voices.submit(query, client, trace)
                case LoadAdapter():
                    query = self._fit_to_server(message.query, request_id)
                    self.adapters.submit_load(partial(self._load_adapter, message.path, query, client, trace))
                case UnloadAdapter():
                    self.adapters.unload(message.name)
                    _send_stats(client, self._description())
                case DeleteVoice():
                    self._voices.delete(message.name, client, request_id)
                case Describe():
                    _send_stats(client, self._description())
        except RequestError as error:
            self._refuse(client, request_id, error)

    def close(self) -> bool:
        """Fails the running requests, and disconnects. Returns False if a call to a stage has not returned."""
        self._closed.set()
        self.adapters.close()
        self._voices.close()
        with self._lock:
            for handler in list(self._handlers):
                self._router.fail(handler.request, unavailable(STOPPING))
            self._answer_health_checks()
            self._lock.notify_all()
        calls_returned = [stage_client.close() for stage_client in list(self._stage_clients.values())]
        return all(calls_returned)

    # Adding and removing replicas.

    def add_replica(self, replica_id: ReplicaId, transport: StageTransport) -> None:
        with self._lock:
            self._stages[replica_id.stage].add(replica_id.replica)
            self._stage_clients[replica_id] = StageClient(replica_id, transport, self)
            if self.connected:
                self._stage_clients[replica_id].start()

    def set_draining(self, replica_id: ReplicaId, draining: bool) -> bool:
        """Stops or resumes sending new requests to a replica.

        A draining replica that has no requests left is removed, and then this returns True.
        """
        with self._lock:
            self._router.replica(replica_id).draining = draining
            if not draining or self._router.uses(replica_id):
                return False
        self._stage_clients[replica_id].close()
        with self._lock:
            del self._stage_clients[replica_id]
            del self._stages[replica_id.stage].members[replica_id.replica]
        return True

    def note_death(self, replica_id: ReplicaId) -> None:
        if stage_client := self._stage_clients.get(replica_id):
            stage_client.note_death()

    def replica_states(self) -> dict[ReplicaId, str]:
        with self._lock:
            replicas = {replica_id: self._router.replica(replica_id) for replica_id in self._stage_clients}
        states = {}
        for replica_id, replica in replicas.items():
            if replica.draining:
                states[replica_id] = DRAINING
            else:
                states[replica_id] = UP if replica.up else DOWN
        return states

    # Passing conversations from one model instance to the next, during a reload.

    def export_sessions(self, store: FileSessionStore | None) -> None:
        """Writes every conversation to the store, now and after each change. None stops that."""
        with self._lock:
            running_turns = [handler.turn for handler in self._running_turns.values() if handler.turn]
            self._conversations.mirror_to(store, running_turns)
            self._utterances.from_newer_instance = store

    def import_sessions(
        self, store: FileSessionStore | None, conversations: Iterable[tuple[str, Conversation]] = ()
    ) -> None:
        """Takes over the `conversations`. From here on, an unknown session id is looked up in `store`, if given."""
        with self._lock:
            self._conversations.previous_store = store
            self._utterances.to_older_instance = store
            for session, conversation in conversations:
                self._conversations.adopt(session, conversation, time.monotonic())

    # Callbacks from the request handlers. The lock is held during these.

    def before_last_response(self) -> None:
        self._publish_load()  # The client's next request may go to the other public model, which reads this load.

    def request_ended(self, handler: RequestHandler, outcome: str) -> None:
        self._handlers.remove(handler)
        self._utterances.request_ended(handler)
        if handler.turn:
            del self._running_turns[handler.turn.session]
            keep_turn = outcome in ("completed", "aborted")
            self._conversations.end(handler.turn, keep_turn, time.monotonic())
        if not self._handlers:
            self._publish_load()

    # Callbacks from the stage clients.

    def wants_polling(self) -> bool:
        return time.monotonic() < self._polling_until

    def stage_up(self, replica_id: ReplicaId) -> None:
        with self._lock:
            if replica_id in self._stage_clients:
                self._router.stage_up(replica_id)

    def stage_down(self, replica_id: ReplicaId, died: bool) -> None:
        with self._lock:
            if replica_id in self._stage_clients:
                self._router.stage_down(replica_id, died)

    def stage_gone(self, replica_id: ReplicaId, cause: str | None) -> None:
        with self._lock:
            if replica_id in self._stage_clients:
                self._router.stage_gone(replica_id, cause)

    def on_reply(self, replica_id: ReplicaId, reply: Reply) -> None:
        for event in reply.events:
            with self._lock:
                if replica_id not in self._stage_clients:
                    return
                stage_request = self._router.stage_requests.get(event.id)
                now = time.monotonic()
                if stage_request and isinstance(event, Output) and isinstance(event.payload, TextOutput):
                    self._token_counter.count(stage_request, event.payload, event.gaps, now)
                self._router.on_event(replica_id, event, now)
                handler = stage_request.request.handler if stage_request else None
                if isinstance(handler, RequestHandler) and handler.stopped_by:
                    self._router.fail(handler.request, handler.stopped_by)
        with self._lock:
            if replica_id in self._stage_clients:
                self._router.update_replica(replica_id, reply)

    # Admitting requests.

    def _fit_to_server(self, query: Query, request_id: str) -> Query:
        """Gives a query its id, and refuses it if this server was not set up for it."""
        query = replace(query, id=request_id)
        if self.outputs is not None:
            query = fit_to_export(query, self.outputs)
        if query.params.profile and not any(stage.profiler for stage in self._pipeline.stages.values()):
            raise invalid("profile", "no stage of this server has the profiler setting")
        return query

    def _admit(self, query: Query, client: Client, trace: Trace | None) -> None:
        with self._lock:
            self._submit(query, client, trace)

    def _submit(
        self, query: Query, client: Client, trace: Trace | None, on_success: Callable[[], None] | None = None
    ) -> None:
        utterance_session = query.session if query.is_verbatim else None
        if utterance_session and self._continues_utterance(query, client):
            return  # This is no new work, so a draining server takes it too.
        # This model publishes its load before it reads the others' state. A process that drains the server or admits
        # a request also writes before it reads, so neither can miss the other.
        self._submitting = query.params.n
        try:
            self._publish_load()
            if self._coordinator.draining() or self._closed.is_set():
                raise unavailable(STOPPING)
            now = time.monotonic()
            turn = None
            if utterance_session:
                query = replace(query, session="")  # An utterance is no turn, and has no history.
            elif query.session:
                turn = self._add_segment(query, now)
                if turn is None:
                    _acknowledge(client)
                    return
                query = turn.query
            handler = RequestHandler(self, query, client, turn=turn, trace=trace, on_success=on_success)
            handler.request = self._router.submit(query, handler, now, self._coordinator.admitted_elsewhere())
            self._handlers.add(handler)
            if utterance_session:
                self._utterances.begin(utterance_session, handler, query.end_of_segment, now)
            if turn:
                self._conversations.begin(turn)
                self._running_turns[turn.session] = handler
        finally:
            self._submitting = 0
            self._publish_load()

    def _add_segment(self, query: Query, now: float) -> Turn | None:
        """Adds a segment, which is one part of a user's turn, to its conversation. It interrupts a running answer."""
        running = self._running_turns.get(query.session)
        if running and self._router.stop(running.request):
            running.interrupt()
        self._utterances.interrupt(query.session)
        return self._conversations.add_segment(query, now)

    def _continues_utterance(self, query: Query, client: Client) -> bool:
        """Gives a `verbatim` segment to its utterance, and acknowledges it. Returns False for a first segment."""
        assert isinstance(query.params, SpeechParams)
        segment = Segment(query.params.segment_index, query.messages[0].content, last=query.end_of_segment)
        if segment.number == 0:
            self._utterances.check_first(query.session, segment)
            return False
        if self._utterances.add_segment(query.session, segment, time.monotonic()):
            _acknowledge(client)
        else:  # An error here could reach the client before the one that has ended the utterance.
            _acknowledge(client, warnings=["segment_index: the session has no utterance, so this segment is dropped"])
        return True

    def _refuse(self, client: Client, request_id: str, error: RequestError) -> None:
        client.fail(cancelled() if client.cancelled() else error)
        outcome = outcome_of(error)
        self.record(metrics.OUTCOMES, 1, outcome=outcome)
        log.info("request %s %s: %s", request_id, outcome, for_log(error))

    # Administration.

    def _load_adapter(self, path: str, query: Query, client: Client, trace: Trace | None) -> None:
        """Copies an adapter's files, and then submits the query that uses them. It runs on the adapters' thread."""

        def check_wanted() -> None:
            if self._closed.is_set():
                raise unavailable(STOPPING)
            if client.cancelled():
                raise cancelled()

        try:
            query = replace(query, adapter=self.adapters.load(query.params.lora, path, check_wanted))
            with self._lock:
                self._submit(query, client, trace, on_success=partial(self.adapters.keep, query))
        except Exception as error:
            self._refuse(client, query.id, as_request_error(error))

    def _description(self) -> dict[str, Any]:
        pipeline = self._pipeline
        description: dict[str, Any] = {
            "served_model_name": pipeline.served_model_name,
            "adapters": self.adapters.names,
            "loads_adapters": pipeline.adapter_stage is not None,
            "roles": [pipeline.role(stage).value for stage in pipeline.stages],
            "kind": pipeline.kind,
            "inputs": list(self._graph.request_inputs),
            "main_outputs": list(self._graph.main_outputs),
        }
        with self._lock:
            description["capacity"] = min(stage.capacity for stage in self._stages)
            description["max_num_seqs"] = {
                stage.name: pipeline.stages[stage.name].max_num_seqs * len(stage.serving) for stage in self._stages
            }
            for stage in self._stages:
                if stage.role in _DENOISING_ROLES:
                    description["denoising_replicas"] = len(stage.serving)
        return description

    def _answer_health_checks(self) -> None:
        """Answers the health checks that are due. After a pause in polling, they wait for the stages' status."""
        stopping = self._closed.is_set() or self._coordinator.draining()
        while self._health_checks:
            client, deadline = self._health_checks[0]
            if not (stopping or self._all_statuses_known or time.monotonic() > deadline):
                return
            del self._health_checks[0]
            problem = STOPPING if stopping else self._why_unhealthy()
            if problem:
                client.fail(unavailable(problem))
            else:
                _send_stats(client, {})
            self._publish_load()

    def _why_unhealthy(self) -> str | None:
        if cause := self._router.why_not_ready():
            return cause
        answered = {
            replica_id.stage for replica_id, stage_client in self._stage_clients.items() if stage_client.status_known
        }
        for index, stage in enumerate(self._stages):
            if index not in answered:
                return f"stage {stage.name} does not answer"
        return None

    # The connections to the stages, and the clock.

    def _connect(self) -> None:
        """Starts the stage clients, at the first request. Triton refuses calls between models until all have loaded."""
        deadline = time.monotonic() + CONNECT_SECONDS
        with self._lock:
            self.connected = True
            self._polling_until = deadline
            for stage_client in self._stage_clients.values():
                stage_client.start()
            while not self._all_statuses_known and time.monotonic() < deadline:
                self._lock.wait(CONNECT_POLL_SECONDS)
            self._publish_load()

    @property
    def _all_statuses_known(self) -> bool:
        return all(stage_client.status_known for stage_client in self._stage_clients.values())

    def _publish_load(self) -> None:
        """Tells the other processes, the stage clients and the clock thread whether there is work."""
        busy = bool(self._handlers or self._submitting)
        now = time.monotonic()
        self._coordinator.set_load(busy, admitted=self._router.admitted + self._submitting)
        previous_until = self._polling_until
        if busy or self._health_checks:
            self._polling_until = math.inf
        else:
            self._polling_until = min(previous_until, now + LINGER_SECONDS)
        if self._polling_until > previous_until:
            self._lock.notify_all()
            if previous_until <= time.monotonic():  # The stage clients may have paused.
                for stage_client in self._stage_clients.values():
                    stage_client.wake()

    def _send(self, replica_id: ReplicaId, command: Command) -> None:
        self._stage_clients[replica_id].send(command)

    def _run_clock(self) -> None:
        """Sends heartbeats, enforces deadlines, and looks for cancelled requests."""
        heartbeat_at = 0.0
        while not self._closed.wait(TICK_SECONDS):
            with self._lock:
                if not (self._handlers or self._health_checks):
                    self._lock.wait(HEARTBEAT_SECONDS)
                if self._closed.is_set():
                    return
                now = time.monotonic()
                if now >= heartbeat_at:  # This is under the lock, so that a send which is stuck stops the heartbeat.
                    self._coordinator.heartbeat()
                    heartbeat_at = now + HEARTBEAT_SECONDS / 2
                self._conversations.expire(now)
                self._utterances.tick(now)
                self._router.tick(now)
                if self._health_checks:
                    self._answer_health_checks()
                handlers = nsmallest(CHECKS_PER_TICK, self._handlers, key=attrgetter("checked_at"))
            # No handler may stay in a variable: Triton counts a request as live until its response sender is dropped.
            while handlers:
                self._stop_if_cancelled(handlers.pop())

    def _stop_if_cancelled(self, handler: RequestHandler) -> None:
        with self._lock:  # The lock keeps us from querying a response sender after its last response.
            is_due = time.monotonic() > handler.checked_at + TICK_SECONDS / 2
            if not is_due or handler not in self._handlers:
                return
            if error := handler.check_stopped():
                self._router.fail(handler.request, error)


def _safe_request_id(given: str) -> str:
    """Makes a client's request id safe for a log line, or makes up an id if the client gave none."""
    cleaned = re.sub(r"[^\w.:-]", "?", given[:MAX_REQUEST_ID_CHARACTERS], flags=re.ASCII)
    return cleaned or secrets.token_hex(12)


def _acknowledge(client: Client, **stats: Any) -> None:
    """Answers a segment. A stream that has been cancelled must not get a last response at once."""
    if client.cancelled():
        client.fail(cancelled())
    else:
        _send_stats(client, stats)


def _send_stats(client: Client, stats: Mapping[str, Any]) -> None:
    """Sends a last response that has only the tensor `stats`."""
    client.send({"stats": strings(json.dumps(stats))}, last=True)
