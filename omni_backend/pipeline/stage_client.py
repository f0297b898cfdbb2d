"""Connects a public model to one replica of a stage. One thread sends commands, and another polls for events."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from omni_backend.config.values import size_of
from omni_backend.host.threads import restarting_thread
from omni_backend.messages import Add, Call, Command, Commands, Poll, Reply, Status
from omni_backend.pipeline.replicas import ReplicaId
from omni_backend.recordings import SentRecordings

log = logging.getLogger(__name__)

STALL_SECONDS = 20.0  # A poll returns within a second, so a stage that takes this long is frozen.
RECONNECT_SECONDS = 0.1
CLOSE_SECONDS = 2.0
MAX_BATCH_BYTES = 64 << 20


class CallFailed(Exception):
    """Says that a call did not reach its stage, or got no reply."""

    def __init__(self, cause: str, died: bool = True) -> None:
        """`died` is False if the stage was unloaded, or the server is stopping."""
        super().__init__(cause)
        self.died = died


class StageTransport(Protocol):
    """Carries calls to one replica: by BLS, by gRPC, or inside the process."""

    # Whether polling stops while the public model has no requests. Triton unloads a model a second after its last
    # response. It waits for the running calls, and only then tells the model. A call that starts later crashes Triton.
    pauses_when_idle: bool

    def call(self, call: Call) -> Reply:
        """Makes one call. It may raise CallFailed, and it may never return."""

    def expected_back(self) -> bool:
        """Tells whether requests should wait for the replica while it does not answer."""

    def stalled(self, since: float) -> None:
        """Handles a call that began at `since` and has not returned."""


class Listener(Protocol):
    """Receives a stage client's callbacks. The frontend implements this."""

    def wants_polling(self) -> bool: ...

    def stage_up(self, replica_id: ReplicaId) -> None: ...

    def stage_down(self, replica_id: ReplicaId, died: bool) -> None: ...

    def stage_gone(self, replica_id: ReplicaId, cause: str | None) -> None:
        """Records why a replica is not expected back. None means that it is expected after all."""

    def on_reply(self, replica_id: ReplicaId, reply: Reply) -> None: ...


@dataclass(frozen=True)
class _Disconnect:
    cause: str
    died: bool = False
    status: Status | None = None  # set if the stage's Triton model answered


_CLOSING = _Disconnect("is shutting down")


@dataclass
class _Connection:
    """Holds one connection's state. Each has a new caller id, so that no event of an earlier one can reach it."""

    caller: str
    outbox: list[Command] = field(default_factory=list)
    broken: _Disconnect | None = None


class StageClient:
    """Keeps a connection to one replica, and opens a new one whenever it breaks."""

    def __init__(self, replica_id: ReplicaId, transport: StageTransport, listener: Listener) -> None:
        self.status_known = False  # whether the listener knows the replica's current state
        self._replica_id = replica_id
        self._transport = transport
        self._listener = listener
        self._changed = threading.Condition()
        self._connection = _Connection(caller="")
        self._closed = threading.Event()
        self._running_calls = 0
        self._thread = restarting_thread("omni-events", self._run)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> bool:
        """Disconnects, and waits briefly for the running calls. Returns False if one of them has not returned."""
        self._closed.set()
        self._disconnect(self._connection, _CLOSING)
        if self._thread.is_alive():
            self._thread.join(CLOSE_SECONDS)
        with self._changed:
            return self._changed.wait_for(lambda: not self._running_calls, CLOSE_SECONDS)

    def wake(self) -> None:
        """Resumes polling, after the listener's `wants_polling` has become true."""
        with self._changed:
            self._changed.notify_all()

    def send(self, command: Command) -> None:
        with self._changed:
            self._connection.outbox.append(command)
            self._changed.notify_all()

    def note_death(self) -> None:
        """Abandons the running calls. Triton never ends a call to a process that has died."""
        self._disconnect(self._connection, _Disconnect("has died", died=True))

    def _may_call(self) -> bool:
        return not self._transport.pauses_when_idle or self._listener.wants_polling()

    def _disconnect(self, connection: _Connection, cause: _Disconnect) -> None:
        """Marks a connection as broken. The first cause is the one that is kept."""
        with self._changed:
            connection.broken = connection.broken or cause
            self._changed.notify_all()

    def _pause_while_idle(self, until: Callable[[], object]) -> None:
        if self._may_call():
            return
        self.status_known = False
        self._listener.stage_gone(self._replica_id, None)  # The replica may come back unnoticed during the pause.
        with self._changed:
            self._changed.wait_for(lambda: self._may_call() or until())

    def _run(self) -> None:
        timeout = STALL_SECONDS
        while True:
            self._pause_while_idle(until=self._closed.is_set)
            if self._closed.is_set():
                return
            connection = _Connection(caller=secrets.token_hex(8))
            self._connection = connection
            started = time.monotonic()
            first_reply = self._call(connection, Poll(connection.caller, received=0, opening=True), timeout)
            if first_reply:
                timeout = STALL_SECONDS
                self._poll_until_broken(connection, first_reply)
            elif time.monotonic() - started >= timeout:
                timeout *= 2  # Each abandoned call occupies one of Triton's threads for good.

            assert connection.broken
            status = connection.broken.status
            if status is Status.FAILING or (status is None and not self._transport.expected_back()):
                self._listener.stage_gone(self._replica_id, connection.broken.cause)
            elif status is Status.STARTING:
                self._listener.stage_gone(self._replica_id, None)
            successor_is_up = first_reply is not None and status is Status.SERVING
            if not successor_is_up:
                self.status_known = True
                self._closed.wait(RECONNECT_SECONDS)  # Nothing announces that a replica is back.

    def _poll_until_broken(self, connection: _Connection, first_reply: Reply) -> None:
        replica_id = self._replica_id
        received = 0
        try:
            self._listener.on_reply(replica_id, first_reply)
            self._listener.stage_up(replica_id)
            _in_background(lambda: self._send_commands(connection))
            self.status_known = True
            while True:
                self._pause_while_idle(until=lambda: connection.broken)
                poll = Poll(connection.caller, received, hurried=not self.status_known)
                reply = self._call(connection, poll, STALL_SECONDS)
                if reply is None:
                    break
                received += len(reply.events)
                self._listener.on_reply(replica_id, reply)
                self.status_known = True
        finally:
            # If the connection is not broken yet, the listener has raised.
            self._disconnect(connection, _Disconnect("has sent a reply that could not be handled", died=True))
            broken = connection.broken
            assert broken
            if broken.died:
                log.warning("stage %d, replica %d %s", replica_id.stage + 1, replica_id.replica, broken.cause)
            self.status_known = False
            self._listener.stage_down(replica_id, broken.died)

    def _send_commands(self, connection: _Connection) -> None:
        number = 0
        recordings = SentRecordings()
        while True:
            with self._changed:
                self._changed.wait_for(lambda: (connection.outbox and self._may_call()) or connection.broken)
                batch = _take_batch(connection.outbox)
            commands = recordings.pack(Commands(connection.caller, number, batch))
            if not self._call(connection, commands, STALL_SECONDS):
                return
            number += 1

    def _call(self, connection: _Connection, call: Call, timeout: float) -> Reply | None:
        """Makes a call on a thread that can be abandoned. Returns None once the connection is broken."""
        replies: list[Reply] = []

        def make_call() -> None:
            try:
                replies.append(self._transport.call(call))
            except Exception as error:
                died = error.died if isinstance(error, CallFailed) else True
                self._disconnect(connection, _Disconnect(f"cannot be reached: {error}", died))
            with self._changed:
                self._running_calls -= 1
                self._changed.notify_all()

        if connection.broken or self._closed.is_set():
            self._disconnect(connection, _CLOSING)
            return None
        with self._changed:
            self._running_calls += 1
        started = time.monotonic()
        _in_background(make_call)
        with self._changed:
            ended_in_time = self._changed.wait_for(lambda: replies or connection.broken, timeout)
        if not ended_in_time:
            self._transport.stalled(started)
            self._disconnect(connection, _Disconnect(f"has not answered for {timeout:g} s", died=True))
        elif replies and not replies[0].known:
            reply = replies[0]
            failing = reply.status is Status.FAILING
            cause = "cannot be reached: its worker does not start" if failing else "has lost its worker"
            self._disconnect(connection, _Disconnect(cause, reply.died, reply.status))
        return None if connection.broken else replies[0]


def _in_background(action: Callable[[], None]) -> None:
    threading.Thread(target=action, name="omni-call", daemon=True).start()


def _take_batch(outbox: list[Command]) -> list[Command]:
    """Removes and returns the oldest commands, until their size has reached MAX_BATCH_BYTES."""
    batch = []
    size = 0
    for command in outbox:
        batch.append(command)
        if isinstance(command, Add):
            size += command.query.size + sum(map(size_of, command.inputs.values()))
            if command.ticket and command.ticket.payload:
                size += len(command.ticket.payload)
        if size >= MAX_BATCH_BYTES:
            break
    del outbox[: len(batch)]
    return batch
