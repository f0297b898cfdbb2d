"""Carries large calls and replies in pieces.

Whatever passes between two Triton models goes through /dev/shm, in regions that grow and never shrink. A piece fits
in a region's initial size, so a large image takes no shared memory from the server's other models.
"""

import secrets
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from omni_backend.config.settings import PipelineConfig
from omni_backend.messages import Call, Piece, Reply

PIECE_BYTES = 128 << 10
KEEP_SECONDS = 30.0  # A stage keeps a partly transferred message for this long.
MAX_UNFINISHED = 64

_encode = msgspec.msgpack.encode
_decode_request = msgspec.msgpack.Decoder(Call | Piece).decode
_decode_response = msgspec.msgpack.Decoder(Reply | Piece).decode
# The reply to a piece whose earlier pieces have expired, or went to another model instance.
_UNKNOWN_MESSAGE = _encode(Reply(incarnation=0, known=False))


def piece_bytes(pipeline: PipelineConfig) -> int:
    """Returns the size of a piece. The connector `inline` exists to send pages whole, so it has no limit."""
    return sys.maxsize if pipeline.kv_transfer_config.kv_connector == "inline" else PIECE_BYTES


def call_in_pieces(round_trip: Callable[[bytes], bytes], call: Call, size: int) -> Reply:
    """Makes a call to a stage, in which no request or response carries more than `size` bytes of a message."""
    response = _send_call(round_trip, _encode(call), size)
    received = bytearray()
    while isinstance(response, Piece):
        received += response.data
        if len(received) == response.size:
            response = _decode_response(received)
        else:
            request_for_more = Piece(response.id, offset=len(received))
            response = _decode_response(round_trip(_encode(request_for_more)))
    return response


def _send_call(round_trip: Callable[[bytes], bytes], message: bytes, size: int) -> Reply | Piece:
    """Sends an encoded call, and returns the reply or the reply's first piece."""
    if len(message) <= size:
        return _decode_response(round_trip(message))
    message_id = secrets.token_hex(8)
    for offset in range(0, len(message), size):
        piece = Piece(message_id, offset, size=len(message), data=message[offset : offset + size])
        response = _decode_response(round_trip(_encode(piece)))
        if isinstance(response, Reply):
            break
    return response


@dataclass
class _Unfinished:
    """Holds a call that is partly received, or a reply that is partly sent."""

    data: bytearray
    expires_at: float


class Assembler:
    """Joins the pieces of the calls to a stage, and cuts the stage's replies into pieces."""

    def __init__(self, size: int, handle_call: Callable[[Call, Callable[[Reply], None]], None]) -> None:
        self._size = size
        self._handle_call = handle_call
        self._unfinished: dict[str, _Unfinished] = {}
        self._lock = threading.Lock()

    def receive(self, data: bytes | bytearray, send: Callable[[bytes], None]) -> None:
        """Handles a call or a piece. `send` is called once, from any thread, unless this raises DecodeError."""
        request = _decode_request(data)
        if self._unfinished:
            self._expire()
        if not isinstance(request, Piece):
            self._handle_call(request, partial(self._send_reply, send))
            return
        with self._lock:
            unfinished = self._unfinished.pop(request.id, None)
        message = unfinished.data if unfinished else bytearray()
        if not request.data:  # The caller asks for more of a reply.
            send(self._next_piece(request.id, message, request.offset) if unfinished else _UNKNOWN_MESSAGE)
        elif len(message) != request.offset:
            send(_UNKNOWN_MESSAGE)
        elif request.offset + len(request.data) < request.size:
            message += request.data
            self._keep(request.id, message)
            send(_encode(Piece(request.id)))
        else:
            self.receive(message + request.data, send)

    def _send_reply(self, send: Callable[[bytes], None], reply: Reply) -> None:
        message = _encode(reply)
        if len(message) <= self._size:
            send(message)
        else:
            send(self._next_piece(secrets.token_hex(8), bytearray(message), offset=0))

    def _next_piece(self, message_id: str, message: bytearray, offset: int) -> bytes:
        end = offset + self._size
        if end < len(message):
            self._keep(message_id, message)
        return _encode(Piece(message_id, offset, size=len(message), data=bytes(message[offset:end])))

    def _keep(self, message_id: str, data: bytearray) -> None:
        with self._lock:
            self._unfinished[message_id] = _Unfinished(data, expires_at=time.monotonic() + KEEP_SECONDS)

    def _expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            fresh = [(message_id, kept) for message_id, kept in self._unfinished.items() if now < kept.expires_at]
            self._unfinished = dict(fresh[-MAX_UNFINISHED:])
