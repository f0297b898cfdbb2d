"""The executor whose worker is a child process. All that can crash, hang or be killed for memory is in there."""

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
from contextlib import suppress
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
# Without a heartbeat. A library may hold the interpreter's lock for long as it loads.
SILENCE_SECONDS, STARTING_SILENCE_SECONDS = 15.0, 300.0


class ProcessExecutor:
    """It has three lines to the child: for steps, for questions between them, and for what needs no answer."""

    info: WorkerInfo
    _listener: Listener | None = None

    def __init__(self, spec: WorkerSpec) -> None:
        """The child begins to load at once. It dies with the thread that calls this."""
        self.carries_pages = spec.pipeline.kv_transfer_config.kv_connector == "inline"
        self._step_timeout = spec.pipeline.stages[spec.stage].step_timeout
        ours, theirs = zip(*(socket.socketpair() for _ in range(3)), strict=True)
        self._steps, self._questions, self._notices = (Connection(end.detach()) for end in ours)
        descriptors = [end.fileno() for end in theirs]
        with theirs[0], theirs[1], theirs[2]:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "omni_backend.worker.main", spec.model, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                # It finds what the model's own process would, such as a processor in the model's folder.
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [*sys.path, os.getenv("PYTHONPATH")]))},
            )
        self.pid = self._process.pid
        self._heard_at, self._longest_wait = time.monotonic(), 0.0
        self._asked_at: dict[Connection, float] = {}
        self._verdict: str | None = None
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # the scheduler's bounds are its bound
        self._outbox.put(spec)
        self.prepare, self.render = partial(self._tell, "prepare"), partial(self._tell, "render")
        self.drop_renders, self.forget = partial(self._tell, "drop_renders"), partial(self._tell, "forget")
        self.read, self.disconnect = partial(self._tell, "read"), partial(self._tell, "disconnect")
        self.cancel = partial(self._tell, "cancel")
        loops = {"omni-to-worker": self._send_notices, "omni-from-worker": self._receive_notices}
        self._threads = [threading.Thread(target=loop, name=name, daemon=True) for name, loop in loops.items()]
        for thread in self._threads:
            thread.start()

    def wait_until_loaded(self, give_up: Callable[[], bool]) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self._steps.poll(0.2):
            if give_up() or time.monotonic() > min(deadline, self._heard_at + STARTING_SILENCE_SECONDS):
                raise StartError("its worker did not finish loading")
        try:
            answer = self._steps.recv()
        except (EOFError, OSError):
            raise StartError(f"{self._cause()} while loading") from None
        if isinstance(answer, StartError):
            raise answer
        self.info, self._heard_at = answer, time.monotonic()

    def start(self, listener: Listener) -> None:
        self._listener = listener

    def adopt_thread(self) -> None:
        pass

    def step(self, planned: Sequence[Sequence[ScheduledRequest]]) -> list[Result]:
        return decode_results(self._exchange(self._steps, encode_steps(planned)))

    def feed(self, request_id: str, data: bytes, last: bool) -> tuple[Sequence[int], bool, bool]:
        return self._ask("feed", request_id, data, last)

    def export(self, ticket: Ticket) -> Ticket:
        return self._ask("export", ticket) if self.carries_pages else ticket

    def check(self) -> None:
        """The watchdog: kills a worker that hangs, and tells the listener of one that has died."""
        now, asked_at = time.monotonic(), self._asked_at.copy()
        limit = f"the step_timeout of {self._step_timeout:g} s"
        if now > asked_at.get(self._steps, now) + self._step_timeout:
            self._verdict = f"a step has outlasted {limit}"
        elif self._longest_wait > self._step_timeout:
            self._verdict = f"reading an input or rendering an output has outlasted {limit}"
        elif now > min(self._heard_at, asked_at.get(self._questions, now)) + SILENCE_SECONDS:
            self._verdict = f"its worker has been silent for {SILENCE_SECONDS:g} s"
        if self._verdict or self._process.poll() is not None:
            self.kill()
            if self._listener:
                self._listener.fail(self._cause())

    def kill(self) -> None:
        """Whoever waits for it then gets WorkerLost."""
        self._process.kill()
        for line in (self._steps, self._questions, self._notices):
            with suppress(OSError), socket.socket(fileno=os.dup(line.fileno())) as end:
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Once nobody calls it. A worker that is stuck in a driver may not end even now."""
        self.kill()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(10)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(60)
        for line in (self._steps, self._questions, self._notices):
            line.close()

    def _cause(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        if self._verdict or status is None:
            return self._verdict or "its worker has closed its line"
        return (
            f"its worker died of {signal.Signals(-status).name}" if status < 0 else f"its worker exited with {status}"
        )

    def _exchange(self, line: Connection, question: bytes) -> bytes:
        self._asked_at[line] = time.monotonic()
        try:
            line.send_bytes(question)
            return line.recv_bytes()
        except (EOFError, OSError):
            raise WorkerLost(self._cause()) from None
        finally:
            del self._asked_at[line]

    def _ask(self, method: str, *arguments: Any) -> Any:
        answer = pickle.loads(self._exchange(self._questions, pickle.dumps((method, *arguments))))
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def _tell(self, method: str, *arguments: Any) -> None:
        self._outbox.put((method, *arguments))

    def _send_notices(self) -> None:
        with suppress(OSError):  # its death is heard on the same line
            while notice := self._outbox.get():
                self._notices.send(notice)
                del notice

    def _receive_notices(self) -> None:
        try:
            while True:
                self._hear(*self._notices.recv())
        except (EOFError, OSError):
            pass
        except Exception as error:
            log.exception("the worker's notice could not be read")
            self._verdict = repr(error)
        if self._listener:
            self._listener.fail(self._cause())

    def _hear(self, method: str, *arguments: Any) -> None:
        self._heard_at = time.monotonic()
        if method == "beat":
            self._longest_wait = arguments[0]
        elif self._listener:
            getattr(self._listener, method)(*arguments)
