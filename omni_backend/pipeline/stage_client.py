"""A public model's line to one replica: one thread sends commands, another polls for events."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from omni_backend.host.threads import lasting
from omni_backend.messages import Add, Call, Command, Commands, Poll, Reply, Status
from omni_backend.pipeline.replicas import ReplicaId

log = logging.getLogger(__name__)

STALL_SECONDS = 20.0  # a poll returns within one, so a stage that takes this long is frozen
RECONNECT_SECONDS = 0.1
MAX_BATCH_BYTES = 64 << 20


class CallFailed(Exception):
    def __init__(self, cause: str, died: bool = True) -> None:
        """Unless `died`, the stage was unloaded, or the server is stopping."""
        super().__init__(cause)
        self.died = died


class StageEnd(Protocol):
    """The stage, as seen from here."""

    # Whether calls stop while there are no requests. Triton unloads a model a second after its last response: it
    # waits for the calls under way, and only then tells the model. A call that starts later would crash it.
    rests: bool

    def call(self, call: Call) -> Reply:
        """May raise CallFailed, and may never return."""

    def expected_back(self) -> bool: ...

    def stalled(self, since: float) -> None:
        """A call that began then has not returned."""


class Listener(Protocol):
    def wants_links(self) -> bool: ...

    def stage_up(self, replica_id: ReplicaId) -> None: ...

    def stage_down(self, replica_id: ReplicaId, died: bool) -> None: ...

    def stage_gone(self, replica_id: ReplicaId, cause: str | None) -> None:
        """None takes it back."""

    def on_reply(self, replica_id: ReplicaId, reply: Reply) -> None: ...


@dataclass(frozen=True)
class _Break:
    cause: str
    died: bool = False
    status: Status | None = None  # if the stage's model has answered


_CLOSING = _Break("is shutting down")


@dataclass
class _Connection:
    """A stage knows each connection as a new caller, so nothing from an earlier one can be mistaken for news."""

    caller: str
    outbox: list[Command] = field(default_factory=list)
    broken: _Break | None = None


class StageClient:
    def __init__(self, replica_id: ReplicaId, end: StageEnd, listener: Listener) -> None:
        self.fresh = False  # whether the listener knows how the stage is now
        self._replica_id = replica_id
        self._end = end
        self._listener = listener
        self._changed = threading.Condition()
        self._connection = _Connection("")
        self._closed = threading.Event()
        self._calls = 0  # under way
        self._thread = lasting("omni-events", self._run)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> bool:
        """Waits a little for the calls under way. False if one has not returned."""
        self._closed.set()
        self._break(self._connection, _CLOSING)
        if self._thread.is_alive():
            self._thread.join(2)
        with self._changed:
            return self._changed.wait_for(lambda: not self._calls, 2)

    def wake(self) -> None:
        """The listener wants its links again."""
        with self._changed:
            self._changed.notify_all()

    def send(self, command: Command) -> None:
        with self._changed:
            self._connection.outbox.append(command)
            self._changed.notify_all()

    def note_death(self) -> None:
        """Abandons the calls under way. Triton never ends a call to a process that has died."""
        self._break(self._connection, _Break("has died", died=True))

    def _awake(self) -> bool:
        return not self._end.rests or self._listener.wants_links()

    def _break(self, connection: _Connection, cause: _Break) -> None:
        with self._changed:
            connection.broken = connection.broken or cause
            self._changed.notify_all()

    def _rest(self, until: Callable[[], object]) -> None:
        if not self._awake():
            self.fresh = False
            self._listener.stage_gone(self._replica_id, None)  # the next request finds out for itself
            with self._changed:
                self._changed.wait_for(lambda: self._awake() or until())

    def _run(self) -> None:
        patience = STALL_SECONDS
        while True:
            self._rest(until=self._closed.is_set)
            if self._closed.is_set():
                return
            connection = self._connection = _Connection(secrets.token_hex(8))
            started = time.monotonic()
            if reply := self._call(connection, Poll(connection.caller, 0, opening=True), patience):
                patience = STALL_SECONDS
                self._converse(connection, reply)
            elif time.monotonic() - started >= patience:
                patience *= 2  # each abandoned call keeps one of Triton's threads
            assert connection.broken
            status = connection.broken.status
            if status is Status.FAILING or (status is None and not self._end.expected_back()):
                self._listener.stage_gone(self._replica_id, connection.broken.cause)
            elif status is Status.STARTING:
                self._listener.stage_gone(self._replica_id, None)
            if not (reply and status is Status.SERVING):  # else its next life is there already
                self.fresh = True
                self._closed.wait(RECONNECT_SECONDS)  # nothing announces that it is back

    def _converse(self, connection: _Connection, first: Reply) -> None:
        replica_id, received = self._replica_id, 0
        try:
            self._listener.on_reply(replica_id, first)
            self._listener.stage_up(replica_id)
            _in_background(lambda: self._send_commands(connection))
            self.fresh = True
            while True:
                self._rest(until=lambda: connection.broken)
                poll = Poll(connection.caller, received, hurried=not self.fresh)
                if not (reply := self._call(connection, poll, STALL_SECONDS)):
                    break
                received += len(reply.events)
                self._listener.on_reply(replica_id, reply)
                self.fresh = True
        finally:
            self._break(connection, _Break("has sent what could not be handled", died=True))
            assert connection.broken
            if connection.broken.died:
                log.warning(
                    "stage %d, replica %d %s", replica_id.stage + 1, replica_id.replica, connection.broken.cause
                )
            self.fresh = False
            self._listener.stage_down(replica_id, connection.broken.died)

    def _send_commands(self, connection: _Connection) -> None:
        number = 0
        while True:
            with self._changed:
                self._changed.wait_for(lambda: (connection.outbox and self._awake()) or connection.broken)
                batch = _take_batch(connection.outbox)
            if not self._call(connection, Commands(connection.caller, number, batch), STALL_SECONDS):
                return
            number += 1

    def _call(self, connection: _Connection, call: Call, patience: float) -> Reply | None:
        """None once the connection is broken."""
        replies: list[Reply] = []

        def make_call() -> None:
            try:
                replies.append(self._end.call(call))
            except Exception as error:
                died = not isinstance(error, CallFailed) or error.died
                self._break(connection, _Break(f"cannot be reached: {error}", died))
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

        if connection.broken or self._closed.is_set():
            self._break(connection, _CLOSING)
            return None
        with self._changed:
            self._calls += 1
        started = time.monotonic()
        _in_background(make_call)
        with self._changed:
            answered = self._changed.wait_for(lambda: replies or connection.broken, patience)
        if not answered:
            self._end.stalled(started)
            self._break(connection, _Break(f"has not answered for {patience:g} s", died=True))
        elif replies and not (reply := replies[0]).known:
            failing = reply.status is Status.FAILING
            cause = "cannot be reached: its worker does not start" if failing else "has lost its worker"
            self._break(connection, _Break(cause, reply.died, reply.status))
        return None if connection.broken else replies[0]


def _in_background(action: Callable[[], None]) -> None:
    threading.Thread(target=action, name="omni-call", daemon=True).start()


def _take_batch(outbox: list[Command]) -> list[Command]:
    count = size = 0
    while count < len(outbox) and size < MAX_BATCH_BYTES:
        if isinstance(add := outbox[count], Add):
            size += add.query.size
            size += len(add.ticket.payload or b"") if add.ticket else 0
        count += 1
    batch = outbox[:count]
    del outbox[:count]
    return batch
