"""Drives the worker process of a stage that runs a model."""

import pickle
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from omni_backend.engine.worker_process import LOAD_POLL_SECONDS, START_SECONDS, WorkerProcess
from omni_backend.errors import RequestError, StartError
from omni_backend.executor.interface import Listener, WorkerInfo, WorkerLost, WorkerSpec
from omni_backend.executor.result import Result
from omni_backend.executor.step_codec import decode_results, encode_steps
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.transfer.ticket import Ticket

SILENCE_SECONDS = 15.0  # A worker that sends no heartbeat for this long is killed.
STARTING_SILENCE_SECONDS = 300.0  # A library may hold the GIL for a long time while it loads.


class ProcessExecutor(WorkerProcess):
    """Forwards an engine's calls to a worker process, and watches that process.

    There are three connections to the worker. One carries the steps. One carries the calls that wait for an answer
    between steps. One carries notifications, which need no answer, in both directions.
    """

    info: WorkerInfo
    _listener: Listener | None = None

    def __init__(self, spec: WorkerSpec) -> None:
        self.carries_pages = spec.pipeline.kv_transfer_config.kv_connector == "inline"
        self._step_timeout = spec.pipeline.stages[spec.stage].step_timeout
        self._heard_at = time.monotonic()
        self._longest_wait = 0.0  # how long the worker's oldest background task has run, as of its last heartbeat
        self._waiting_since: dict[Connection, float] = {}  # for each connection on which an answer is due
        super().__init__("omni_backend.worker.main", spec, further_connections=2)
        self._steps, self._calls = self._further_connections

        self.prepare = partial(self._notify, "prepare")
        self.cancel = partial(self._notify, "cancel")
        self.render = partial(self._notify, "render")
        self.drop_renders = partial(self._notify, "drop_renders")
        self.forget = partial(self._notify, "forget")
        self.read = partial(self._notify, "read")
        self.disconnect = partial(self._notify, "disconnect")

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

    def _handle_notification(self, method: str, *arguments: Any) -> None:
        self._heard_at = time.monotonic()
        if method == "heartbeat":
            self._longest_wait = arguments[0]
        elif self._listener:
            getattr(self._listener, method)(*arguments)

    def _disconnected(self) -> None:
        if self._listener:
            self._listener.fail(self._cause_of_death())
