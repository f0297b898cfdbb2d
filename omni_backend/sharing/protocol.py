"""Defines the messages between a worker and the weight holder."""

import os
import resource
import socket
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """Describes one shared value, such as a linear layer's matrix."""

    description: bytes  # the pickled value without its tensors' bytes. The holder never reads it.
    segment: str | None  # names the memory that has those bytes, if there are any


class Hello(NamedTuple):
    """Opens a connection. The holder answers with None."""

    model: str  # the stage's name in Triton
    rank: int
    version: str  # changes with the checkpoint's files, the code, and each setting that changes the weights
    code: str = ""  # identifies the code that makes the weights. Only workers with the same code share.


class Claim(NamedTuple):
    """Asks for an entry. The holder answers with it, or with None if this worker is to make it.

    After None, other workers that ask for the key wait until this one sends `Put` or `Release`, or dies.
    """

    key: str


class Put(NamedTuple):
    key: str
    entry: Entry


class Release(NamedTuple):
    key: str


class Loaded(NamedTuple):
    """Says that the worker has loaded its model, and which entries it still uses. The holder answers with None."""

    keys: frozenset[str]


class Channel:
    """Sends messages over a Unix socket. A message with an entry is followed by its segment's file descriptor."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._connection = Connection(os.dup(connected.fileno()))

    def send(self, message: object, descriptor: int | None = None) -> None:
        self._connection.send((message, descriptor is not None))
        if descriptor is not None:
            socket.send_fds(self._socket, [b"d"], [descriptor])

    def receive(self, seconds: float | None = None) -> tuple[Any, int | None]:
        """Returns a message and its descriptor, which the caller must close."""
        if not self._connection.poll(seconds):
            raise TimeoutError
        try:
            message, has_descriptor = self._connection.recv()
        except EOFError:
            raise ConnectionResetError from None
        if not has_descriptor:
            return message, None
        _, descriptors, _, _ = socket.recv_fds(self._socket, 1, 1)
        if not descriptors:
            raise ConnectionResetError
        os.set_inheritable(descriptors[0], False)
        return message, descriptors[0]

    def close(self) -> None:
        self._connection.close()
        self._socket.close()


def allow_many_descriptors() -> None:
    """Raises the limit of open files, which is often 1,024. A large model has hundreds of segments."""
    _, highest = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest, highest))
