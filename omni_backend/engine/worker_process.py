"""Runs a stage's worker in a child process, so that a crash, a hang or an OOM kill ends only that process."""

import logging
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from omni_backend.executor.interface import WorkerSpec
from omni_backend.host.child import child_environment

log = logging.getLogger(__name__)

START_SECONDS = 3600.0
LOAD_POLL_SECONDS = 0.2
JOIN_SECONDS = 10.0
EXIT_SECONDS = 60.0


class WorkerProcess(ABC):
    """Starts and ends a worker, and exchanges notifications with it. Those need no answer, and go both ways."""

    def __init__(self, module: str, spec: WorkerSpec, further_connections: int = 0, own_group: bool = False) -> None:
        """Starts the worker, which begins to load at once. The worker is killed when the calling thread ends.

        With `own_group`, the processes that the worker has started are killed together with it.
        """
        self._process, self._connections = _start(module, spec.model, further_connections + 1, own_group)
        *self._further_connections, self._notifications = self._connections
        self.pid = self._process.pid
        self._has_group = own_group
        self._kill_cause: str | None = None
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()  # The stage's limits on requests bound this queue.
        self._outbox.put(spec)
        self._threads = [
            threading.Thread(target=self._send_notifications, name="omni-to-worker", daemon=True),
            threading.Thread(target=self._receive_notifications, name="omni-from-worker", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def kill(self) -> None:
        """Kills the worker, and wakes each thread that waits on one of its connections."""
        if self._has_group:
            self._has_group = False  # Once the group is empty, its number may be given to another.
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        for connection in self._connections:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Ends the worker, once no other thread uses this object. A worker that is stuck in a driver may remain."""
        self.kill()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(JOIN_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        for connection in self._connections:
            connection.close()

    @abstractmethod
    def _handle_notification(self, method: str, *arguments: Any) -> None: ...

    @abstractmethod
    def _disconnected(self) -> None:
        """Is called once, after the worker's last notification."""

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

    def _notify(self, method: str, *arguments: Any) -> None:
        """Calls a method in the worker without waiting."""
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
        self._disconnected()


def _start(module: str, model: str, count: int, own_group: bool) -> tuple[subprocess.Popen[bytes], list[Connection]]:
    """Starts a worker process, and returns it with `count` connections to it."""
    connections = []
    descriptors = []
    with ExitStack() as worker_ends:
        for _ in range(count):
            our_end, worker_end = socket.socketpair()
            worker_ends.enter_context(worker_end)
            connections.append(Connection(our_end.detach()))
            descriptors.append(worker_end.fileno())
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, model, *map(str, descriptors)],
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            env=child_environment(),
            process_group=0 if own_group else None,
        )
    return process, connections
