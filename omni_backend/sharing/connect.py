"""Connects a worker to its server's weight holder, and starts the holder if there is none."""

import signal
import socket
import subprocess
import sys
from contextlib import suppress

import msgspec

from omni_backend.errors import StartError
from omni_backend.host.processes import ProcessIdentity
from omni_backend.host.rundir import RunDir
from omni_backend.sharing.protocol import Channel, Hello, Loaded, allow_many_descriptors

ANSWER_SECONDS = 30.0
GREETING_SECONDS = 15.0  # a holder that does not greet a worker within this time is replaced
_SOCKET = "weights.socket"  # in the server's folder, which only the server's user can open
_PROCESS_NOTE = "weights.holder"

_declined: list[Channel] = []  # They stay open, since the model's old worker may end only after this one has loaded.


def connect(run: RunDir, hello: Hello) -> Channel:
    allow_many_descriptors()  # a holder that this process starts inherits the limit
    with run.turn("weights"):
        with suppress(OSError):  # there is no holder, or it is just ending, or it is frozen
            return _greet(run, hello)
        if old := holder_of(run):
            old.signal(signal.SIGKILL)
        try:
            _start_holder(run)
            return _greet(run, hello)
        except (OSError, subprocess.SubprocessError) as error:
            raise StartError(f"share_weights: the weight holder did not start: {error!r}") from None


def decline_sharing(run: RunDir, model: str, rank: int) -> None:
    """Tells the holder, if there is one, to keep nothing for this model. Before a reload it may have shared."""
    with run.turn("weights"), suppress(OSError):
        channel = _greet(run, Hello(model, rank, version="private"))
        _declined.append(channel)
        channel.send(Loaded(frozenset()))


def holder_of(run: RunDir) -> ProcessIdentity | None:
    """Returns the holder that was started last. It may have ended."""
    notes = run.marks(_PROCESS_NOTE)
    return msgspec.json.decode(notes[0], type=ProcessIdentity) if notes else None


def _greet(run: RunDir, hello: Hello) -> Channel:
    connected = socket.socket(socket.AF_UNIX)
    channel = Channel(connected)
    try:
        connected.connect(str(run.path / _SOCKET))
        channel.send(hello)
        channel.receive(GREETING_SECONDS)
    except OSError:
        channel.close()
        raise
    return channel


def _start_holder(run: RunDir) -> None:
    run.unmark(_SOCKET)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(run.path / _SOCKET))
        listener.listen()
        descriptor = listener.fileno()
        arguments = [str(run.path), str(run.server_pid), str(descriptor)]
        pid = subprocess.check_output(
            [sys.executable, "-P", "-m", "omni_backend.sharing.holder", *arguments],
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            timeout=ANSWER_SECONDS,
        )
    run.put(_PROCESS_NOTE, msgspec.json.encode(ProcessIdentity.of(int(pid))))
