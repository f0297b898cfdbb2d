"""Runs a server that only its owner can call, and that ends with its owner.

The server is an `omni serve` in a child process. The owner cannot supervise Triton itself: its gRPC threads make a fork
unsafe, and it could not clean up after its own SIGKILL.
"""

import errno
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import IO, Self

import psutil

from omni_backend.errors import StartError
from omni_backend.functions import importing
from omni_backend.host import rundir
from omni_backend.host.processes import ProcessIdentity
from omni_backend.launch.access import environment_with
from omni_backend.launch.owner import STOP_SECONDS, remove_videos
from omni_backend.launch.server import MAX_LINE_BYTES, TRITON_SERVICES, Addresses

log = logging.getLogger(__name__)  # gets the supervisor's own lines, such as a download's progress
server_log = logging.getLogger("omni_backend.server")  # gets the lines of Triton, the stages and the gateway

KEPT_LINES = 20  # how many of the log's last lines an error shows, if the server ended without a message
_READY_LINE = re.compile(r"omni: serving (?P<names>.+) at http://")
_ERROR_LINE = re.compile(r"omni( serve)?: (error: )?")
_OWN_LOG_LINE = re.compile(r"(?P<level>[DIWEC]) [\d-]+ [\d:,]+ (?P<text>(?P<process>[^\]]*)\] (?P<message>.*))")
_TRITON_LOG_LINE = re.compile(r"[IWEF]\d{4} ")
_LEVELS = {"D": logging.DEBUG, "I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR, "C": logging.CRITICAL}


class PrivateServer:
    """Starts a server on free loopback ports with a random API key, and waits until it is ready.

    It stops at `close()`, when this object is collected, or when this process ends in any way.
    """

    def __init__(self, arguments: Sequence[str], gateway: bool = False) -> None:
        """`arguments` are those of `omni serve`, without ports. Raises StartError if the server does not start."""
        if importing.function_being_imported:  # The new server would import it too, and so on without end.
            raise StartError('importing it starts a server; put that code under `if __name__ == "__main__":`')
        self.key = secrets.token_hex(16)
        with ExitStack() as stack:
            self.addresses = _reserve_addresses(gateway, stack)
            command = [sys.executable, "-P", "-m", "omni_backend.launch", "serve", f"--owner-pid={os.getpid()}"]
            command += self.addresses.port_flags()
            if gateway:
                command.append(f"--openai-port={self.addresses.openai}")
            self.process = subprocess.Popen(
                [*command, *arguments],
                env=environment_with(self.key),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that the server outlives a Ctrl-C that only interrupts a request
            )
            stack.callback(_stop, self.process)
            self.pipeline_names = _Output(self.process).wait_until_ready()
            self._finalizer = weakref.finalize(self, _close_in_owner, stack.pop_all(), os.getpid())

    def close(self) -> None:
        """Stops the server without waiting for running requests, and returns when its processes have ended."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def serve_arguments(
    sources: Sequence[str], model: str | None, overrides: Sequence[str], repositories: Sequence[object] = ()
) -> list[str]:
    """Returns the arguments with which `omni serve` opens the same pipelines as `open_pipelines` does."""
    arguments = [f"--set={override}" for override in overrides]
    arguments += [f"--model-repository={path}" for path in repositories]
    if model is not None:
        arguments.append(f"--model={model}")
    return [*arguments, "--", *sources] if sources else arguments


def _reserve_addresses(gateway: bool, stack: ExitStack) -> Addresses:
    """Chooses free ports, and keeps other private servers from choosing them before Triton listens there.

    A port is reserved by an abstract socket with its number in the name, which the kernel frees when we end.
    """
    services = [*TRITON_SERVICES, "openai"] if gateway else TRITON_SERVICES
    while True:
        addresses = Addresses.unused(openai=gateway)
        with ExitStack() as reservations:
            sockets = [reservations.enter_context(socket.socket(socket.AF_UNIX)) for _ in services]
            try:
                for reservation, service in zip(sockets, services, strict=True):
                    reservation.bind(f"\0omni-backend-port-{getattr(addresses, service)}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                continue
            stack.push(reservations.pop_all())
            return addresses


def _close_in_owner(stack: ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child that exits must leave its parent's server alone
        stack.close()


def _stop(process: "subprocess.Popen[bytes]") -> None:
    descendants = _descendants(process.pid) if process.poll() is None else []
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    process.kill()
    process.wait()
    # A killed worker takes a moment to free its memory, which the owner may need for its next server.
    deadline = time.monotonic() + STOP_SECONDS
    while any(each.alive for each in descendants) and time.monotonic() < deadline:
        time.sleep(0.02)
    rundir.remove_stale()
    remove_videos(process.pid)


def _descendants(server_pid: int) -> list[ProcessIdentity]:
    """Finds a server's processes by their sessions, since the weight holder is not a child of any of them."""
    sessions = {server_pid}
    with suppress(psutil.Error):  # Triton and the gateway each lead a session.
        sessions |= {child.pid for child in psutil.Process(server_pid).children()}
    found = []
    for pid in psutil.pids():
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) in sessions:
                found.append(ProcessIdentity.of(pid))
    return found


class _Output:
    """Passes what `omni serve` prints on to Python's logging, and finds its ready line or its error in it."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process
        self._pipeline_names: list[str] = []
        self._error_lines: list[str] = []
        self._last_lines: deque[str] = deque(maxlen=KEPT_LINES)
        self._start_ended = threading.Event()
        # A line without a prefix, such as a traceback's, is logged as the line before it was.
        self._logger = server_log
        self._level = logging.INFO
        threading.Thread(target=self._read, args=[process.stdout], name="omni-server-log", daemon=True).start()

    def wait_until_ready(self) -> list[str]:
        """Returns the names of the pipelines. The server has its own deadline for starting."""
        self._start_ended.wait()
        if self._pipeline_names:
            return self._pipeline_names
        if self._error_lines:
            raise StartError("\n".join(self._error_lines))
        last_lines = "\n".join(self._last_lines)
        status = self._process.wait()
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise StartError(f"the server {ending} while starting; its log ends with:\n{last_lines}")

    def _read(self, output: IO[bytes]) -> None:
        try:
            with output:
                while line := output.readline(MAX_LINE_BYTES):
                    self._take(line.decode(errors="replace").rstrip())
        finally:
            self._start_ended.set()

    def _take(self, line: str) -> None:
        if self._start_ended.is_set():
            self._log(line)
        elif ready := _READY_LINE.match(line):
            self._pipeline_names = ready["names"].split(", ")
            self._start_ended.set()
        elif prefix := _ERROR_LINE.match(line):
            self._error_lines = [line[prefix.end() :]]
        elif self._error_lines and not _OWN_LOG_LINE.match(line):
            self._error_lines.append(line)
        else:
            self._last_lines.append(line)
            self._log(line)

    def _log(self, line: str) -> None:
        if own := _OWN_LOG_LINE.match(line):
            is_supervisors = own["process"] == "omni"
            self._logger = log if is_supervisors else server_log
            self._level = _LEVELS[own["level"]]
            line = own["message"] if is_supervisors else own["text"]
        elif _TRITON_LOG_LINE.match(line):  # Triton's warnings and errors repeat ours, or are about unused features
            self._logger = server_log
            self._level = logging.INFO
        self._logger.log(self._level, "%s", line)
