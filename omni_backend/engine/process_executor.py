"""Runs a stage's worker in a child process, so that a crash, a hang or an OOM kill ends only that process."""

import logging
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from omni_backend.errors import RequestError, StartError
from omni_backend.executor.interface import Listener, WorkerInfo, WorkerLost, WorkerSpec
from omni_backend.executor.result import Result
from omni_backend.executor.step_codec import decode_results, encode_steps
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.transfer.ticket import Ticket

log = logging.getLogger(__name__)

START_SECONDS = 3600.0
SILENCE_SECONDS = 15.0  # A worker that sends no heartbeat for this long is killed.
STARTING_SILENCE_SECONDS = 300.0  # A library may hold the GIL for a long time while it loads.
LOAD_POLL_SECONDS = 0.2
JOIN_SECONDS = 10.0
EXIT_SECONDS = 60.0


class ProcessExecutor:
    """Forwards an engine's calls to a worker process, and watches that process.

    There are three connections to the worker. One carries the steps. One carries the calls that wait for an answer
    between steps. One carries notifications, which need no answer, in both directions.
    """

    info: WorkerInfo
    _listener: Listener | None = None

    def __init__(self, spec: WorkerSpec) -> None:
        """Starts the worker, which begins to load at once. The worker is killed when the calling thread ends."""
        self.carries_pages = spec.pipeline.kv_transfer_config.kv_connector == "inline"
        self._step_timeout = spec.pipeline.stages[spec.stage].step_timeout
        self._process, self._connections = _start_worker(spec)
        self._steps, self._calls, self._notifications = self._connections
        self.pid = self._process.pid
        self._heard_at = time.monotonic()
        self._longest_wait = 0.0  # how long the worker's oldest background task has run, as of its last heartbeat
        self._waiting_since: dict[Connection, float] = {}  # for each connection on which an answer is due
        self._kill_cause: str | None = None
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # The scheduler's limits bound this queue.
        self._outbox.put(spec)

        self.prepare = partial(self._notify, "prepare")
        self.cancel = partial(self._notify, "cancel")
        self.render = partial(self._notify, "render")
        self.drop_renders = partial(self._notify, "drop_renders")
        self.forget = partial(self._notify, "forget")
        self.read = partial(self._notify, "read")
        self.disconnect = partial(self._notify, "disconnect")

        self._threads = [
            threading.Thread(target=self._send_notifications, name="omni-to-worker", daemon=True),
            threading.Thread(target=self._receive_notifications, name="omni-from-worker", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def wait_until_loaded(self, give_up: Callable[[], bool]) -> None:
        """Waits for the worker to load its model. Raises StartError if that fails, or once `give_up` returns True."""
        deadline = time.monotonic() + START_SECONDS
        while not self._steps.poll(LOAD_POLL_SECONDS):
            if give_up() or time.monotonic() > min(deadline, self._heard_at + STARTING_SILENCE_SECONDS):
                raise StartError("its worker did not finish loading")
        try:
            answer = self._steps.recv()
        except (EOFError, OSError):
            raise StartError(f"{self._cause_of_death()} while loading") from None
        if isinstance(answer, StartError):
            raise answer
        self.info = answer
        self._heard_at = time.monotonic()

    def start(self, listener: Listener) -> None:
        self._listener = listener

    def adopt_thread(self) -> None:
        pass

    def step(self, planned: Sequence[Sequence[ScheduledRequest]]) -> list[Result]:
        return decode_results(self._round_trip(self._steps, encode_steps(planned)))

    def feed(self, request_id: str, data: bytes, last: bool) -> tuple[Sequence[int], bool, bool]:
        return self._call("feed", request_id, data, last)

    def export(self, ticket: Ticket) -> Ticket:
        return self._call("export", ticket) if self.carries_pages else ticket

    def check(self) -> None:
        """Kills a worker that hangs, and tells the listener if the worker is dead. The watchdog calls this."""
        now = time.monotonic()
        waiting_since = self._waiting_since.copy()
        step_started_at = waiting_since.get(self._steps, now)
        silent_since = min(self._heard_at, waiting_since.get(self._calls, now))
        limit = f"the step_timeout of {self._step_timeout:g} s"
        if now > step_started_at + self._step_timeout:
            self._kill_cause = f"a step has outlasted {limit}"
        elif self._longest_wait > self._step_timeout:
            self._kill_cause = f"reading an input or rendering an output has outlasted {limit}"
        elif now > silent_since + SILENCE_SECONDS:
            self._kill_cause = f"its worker has been silent for {SILENCE_SECONDS:g} s"
        if self._kill_cause or self._process.poll() is not None:
            self.kill()
            if self._listener:
                self._listener.fail(self._cause_of_death())

    def kill(self) -> None:
        """Kills the worker. Each thread that waits for an answer from the worker gets WorkerLost."""
        self._process.kill()
        for connection in self._connections:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Ends the worker, once no other thread uses this executor. A worker that is stuck in a driver may remain."""
        self.kill()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(JOIN_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        for connection in self._connections:
            connection.close()

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        status = self._process.returncode
        if self._kill_cause:
            return self._kill_cause
        if status is None:
            return "its worker has closed its connection"
        if status < 0:
            return f"its worker died of {signal.Signals(-status).name}"
        return f"its worker exited with {status}"

    def _round_trip(self, connection: Connection, message: bytes) -> bytes:
        self._waiting_since[connection] = time.monotonic()
        try:
            connection.send_bytes(message)
            return connection.recv_bytes()
        except (EOFError, OSError):
            raise WorkerLost(self._cause_of_death()) from None
        finally:
            del self._waiting_since[connection]

    def _call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the worker's executor, and waits for its result."""
        message = pickle.dumps((method, *arguments))
        answer = pickle.loads(self._round_trip(self._calls, message))
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def _notify(self, method: str, *arguments: Any) -> None:
        """Calls a method of the worker's executor without waiting."""
        self._outbox.put((method, *arguments))

    def _send_notifications(self) -> None:
        with suppress(OSError):  # The receiving thread reports the worker's death.
            while notification := self._outbox.get():
                self._notifications.send(notification)
                del notification  # It may hold large files, which should not stay in memory until the next one.

    def _receive_notifications(self) -> None:
        try:
            while True:
                self._handle_notification(*self._notifications.recv())
        except (EOFError, OSError):
            pass
        except Exception as error:
            log.exception("a notification from the worker could not be read")
            self._kill_cause = repr(error)
        if self._listener:
            self._listener.fail(self._cause_of_death())

    def _handle_notification(self, method: str, *arguments: Any) -> None:
        self._heard_at = time.monotonic()
        if method == "heartbeat":
            self._longest_wait = arguments[0]
        elif self._listener:
            getattr(self._listener, method)(*arguments)


def _start_worker(spec: WorkerSpec) -> tuple[subprocess.Popen[bytes], list[Connection]]:
    """Starts a worker process, and returns it with its connections for steps, calls and notifications."""
    # The worker must find the same modules as this process, such as a processor in the model's folder.
    search_path = os.pathsep.join(filter(None, [*sys.path, os.getenv("PYTHONPATH")]))
    connections = []
    descriptors = []
    with ExitStack() as worker_ends:
        for _ in ("steps", "calls", "notifications"):
            our_end, worker_end = socket.socketpair()
            worker_ends.enter_context(worker_end)
            connections.append(Connection(our_end.detach()))
            descriptors.append(worker_end.fileno())
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "omni_backend.worker.main", spec.model, *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": search_path},
        )
    return process, connections
