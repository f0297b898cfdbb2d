"""The control channel between stages, on ZeroMQ. It is the same whichever connector moves the pages."""

import hmac
import secrets
import threading
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec
import zmq

from omni_backend.errors import StartError
from omni_backend.transfer.control import ControlMessage

MAX_MESSAGE_BYTES, MAX_UNSENT_MESSAGES = 256 << 20, 10_000
HEARTBEAT_MS, SILENCE_MS = 5_000, 60_000  # a host that vanishes says nothing
_KEY_BYTES = 16  # an address starts with a key, which keeps strangers out and tells two lives on one port apart
_WAKE = "inproc://wake"
_decode = msgspec.msgpack.Decoder(tuple[bytes, ControlMessage]).decode


class Listener(Protocol):
    """Called from the channel's thread."""

    def message_received(self, sender: bytes, message: ControlMessage) -> None: ...

    def peer_lost(self, address: bytes) -> None:
        """A peer that we have sent to has gone, or cannot be reached."""


class _Peer(NamedTuple):
    outgoing: zmq.Socket[bytes]
    monitor: zmq.Socket[bytes]


class ControlChannel:
    def __init__(self, host: str) -> None:
        self._context = context = zmq.Context()
        context.linger = 0
        self._incoming, self._wake = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        self._incoming.maxmsgsize = MAX_MESSAGE_BYTES
        self._incoming.bind(_WAKE)
        self._wake.connect(_WAKE)
        try:
            self._incoming.bind(f"tcp://{host}:0")
        except zmq.ZMQError as error:
            context.destroy()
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
        """Receives until `close`."""
        try:
            while not self._closed:
                with self._lock:
                    monitors = {peer.monitor: address for address, peer in self._peers.items()}
                ready = zmq.select([self._incoming, *monitors], [], [])[0]
                if self._incoming in ready:  # first, since a peer's last words count
                    self._receive(listener)
                else:
                    with self._lock:
                        peer = self._peers.pop(address := monitors[ready[0]])
                        peer.outgoing.disable_monitor()
                        peer.outgoing.close()
                        peer.monitor.close()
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
        outgoing.sndhwm, outgoing.connect_timeout = MAX_UNSENT_MESSAGES, SILENCE_MS
        outgoing.heartbeat_ivl, outgoing.heartbeat_timeout = HEARTBEAT_MS, SILENCE_MS
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        peer = _Peer(outgoing, outgoing.get_monitor_socket(events, f"inproc://{secrets.token_hex(8)}"))
        self._peers[address] = peer
        outgoing.connect(address[_KEY_BYTES:].decode())
        self._wake.send(b"", zmq.NOBLOCK)
        return peer

    def _receive(self, listener: Listener) -> None:
        payload = self._incoming.recv()
        if hmac.compare_digest(payload[:_KEY_BYTES], self._key):
            listener.message_received(*_decode(memoryview(payload)[_KEY_BYTES:]))
