"""Carries control messages between stages over ZeroMQ, whichever connector moves the pages."""

import hmac
import secrets
import threading
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec
import zmq

from omni_backend.errors import StartError
from omni_backend.transfer.control import ControlMessage

MAX_MESSAGE_BYTES = 256 << 20
MAX_UNSENT_MESSAGES = 10_000
HEARTBEAT_MS = 5_000
SILENCE_MS = 60_000  # a host that vanishes closes no connection, so a peer counts as lost after this time
# An address starts with a random key. It keeps strangers out, and tells a restarted stage from the old one on its port.
_KEY_BYTES = 16
_WAKE = "inproc://wake"
_decode = msgspec.msgpack.Decoder(tuple[bytes, ControlMessage]).decode


class Listener(Protocol):
    """Receives what arrives on a channel. Its methods are called from the channel's thread."""

    def message_received(self, sender: bytes, message: ControlMessage) -> None: ...

    def peer_lost(self, address: bytes) -> None:
        """Reports that a peer that we have sent to has gone, or cannot be reached."""


class _Peer(NamedTuple):
    outgoing: zmq.Socket[bytes]
    monitor: zmq.Socket[bytes]


class ControlChannel:
    def __init__(self, host: str) -> None:
        self._context = zmq.Context()
        self._context.linger = 0
        self._incoming = self._context.socket(zmq.PULL)
        self._wake = self._context.socket(zmq.PUSH)  # interrupts the wait in `run`
        self._incoming.maxmsgsize = MAX_MESSAGE_BYTES
        self._incoming.bind(_WAKE)
        self._wake.connect(_WAKE)
        try:
            self._incoming.bind(f"tcp://{host}:0")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise StartError(f"net_devices: cannot listen on {host}: {error}") from None
        self._key = secrets.token_bytes(_KEY_BYTES)
        self.address = self._key + self._incoming.last_endpoint  # type: ignore[operator]
        self._peers: dict[bytes, _Peer] = {}
        self._lock = threading.Lock()  # a socket is for one thread at a time
        self._closed = False

    def send(self, address: bytes, message: ControlMessage) -> None:
        payload = msgspec.msgpack.encode((self.address, message))
        with self._lock, suppress(zmq.Again):
            if not self._closed:
                peer = self._peers.get(address) or self._connect(address)
                peer.outgoing.send(address[:_KEY_BYTES] + payload, zmq.NOBLOCK)

    def run(self, listener: Listener) -> None:
        """Receives messages until `close` is called."""
        try:
            while not self._closed:
                with self._lock:
                    monitors = {peer.monitor: address for address, peer in self._peers.items()}
                ready = zmq.select([self._incoming, *monitors], [], [])[0]
                if self._incoming in ready:  # a peer's last messages must be handled before its loss
                    self._receive(listener)
                else:
                    address = monitors[ready[0]]
                    self._disconnect(address)
                    listener.peer_lost(address)
        finally:
            with self._lock:
                self._closed = True
                self._context.destroy()

    def close(self) -> None:
        with self._lock, suppress(zmq.Again):
            if not self._closed:
                self._closed = True
                self._wake.send(b"", zmq.NOBLOCK)

    def _connect(self, address: bytes) -> _Peer:
        outgoing = self._context.socket(zmq.PUSH)
        outgoing.sndhwm = MAX_UNSENT_MESSAGES
        outgoing.connect_timeout = SILENCE_MS
        outgoing.heartbeat_ivl = HEARTBEAT_MS
        outgoing.heartbeat_timeout = SILENCE_MS
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        peer = _Peer(outgoing, outgoing.get_monitor_socket(events, f"inproc://{secrets.token_hex(8)}"))
        self._peers[address] = peer
        outgoing.connect(address[_KEY_BYTES:].decode())
        self._wake.send(b"", zmq.NOBLOCK)
        return peer

    def _disconnect(self, address: bytes) -> None:
        with self._lock:
            peer = self._peers.pop(address)
            peer.outgoing.disable_monitor()
            peer.outgoing.close()
            peer.monitor.close()

    def _receive(self, listener: Listener) -> None:
        payload = self._incoming.recv()
        if hmac.compare_digest(payload[:_KEY_BYTES], self._key):
            sender, message = _decode(memoryview(payload)[_KEY_BYTES:])
            listener.message_received(sender, message)
