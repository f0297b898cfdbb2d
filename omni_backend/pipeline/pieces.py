"""Carries large calls and replies in pieces.

Whatever passes between two models lies in /dev/shm, in regions that grow and never shrink. A piece fits into what a
region starts with, so a large image takes nothing from the other models of the server.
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
KEEP_SECONDS, MAX_UNFINISHED = 30.0, 64
_encode = msgspec.msgpack.encode
_decode_question = msgspec.msgpack.Decoder(Call | Piece).decode
_decode_answer = msgspec.msgpack.Decoder(Reply | Piece).decode
_STRANGER = _encode(Reply(0, known=False))  # the other pieces went to another life


def piece_bytes(pipeline: PipelineConfig) -> int:
    """The connector `inline` is there to send pages whole, through Triton."""
    return sys.maxsize if pipeline.kv_transfer_config.kv_connector == "inline" else PIECE_BYTES


def call_in_pieces(exchange: Callable[[bytes], bytes], call: Call, size: int) -> Reply:
    whole = _encode(call)
    if len(whole) <= size:
        answer = _decode_answer(exchange(whole))
    else:
        name = secrets.token_hex(8)
        for offset in range(0, len(whole), size):
            answer = _decode_answer(exchange(_encode(Piece(name, offset, len(whole), whole[offset : offset + size]))))
            if isinstance(answer, Reply):
                break
    received = bytearray()
    while isinstance(answer, Piece):
        received += answer.data
        done = len(received) == answer.size
        answer = _decode_answer(received if done else exchange(_encode(Piece(answer.id, len(received)))))
    return answer


@dataclass
class _Unfinished:
    data: bytearray
    until: float


class Assembler:
    """The stage's side."""

    def __init__(self, size: int, take: Callable[[Call, Callable[[Reply], None]], None]) -> None:
        self._size, self._take = size, take
        self._unfinished: dict[str, _Unfinished] = {}
        self._lock = threading.Lock()

    def receive(self, data: bytes | bytearray, send: Callable[[bytes], None]) -> None:
        """`send` is called once, from any thread, unless this raises msgspec.DecodeError."""
        question = _decode_question(data)
        if self._unfinished:
            self._expire()
        if not isinstance(question, Piece):
            self._take(question, partial(self._answer, send))
            return
        with self._lock:
            kept = self._unfinished.pop(question.id, None)
        whole = kept.data if kept else bytearray()
        if not question.data:
            send(self._next(question.id, whole, question.offset) if kept else _STRANGER)
        elif len(whole) != question.offset:
            send(_STRANGER)
        elif question.offset + len(question.data) < question.size:
            whole += question.data
            self._keep(question.id, whole)
            send(_encode(Piece(question.id)))
        else:
            self.receive(whole + question.data, send)

    def _answer(self, send: Callable[[bytes], None], reply: Reply) -> None:
        whole = _encode(reply)
        send(whole if len(whole) <= self._size else self._next(secrets.token_hex(8), bytearray(whole), 0))

    def _next(self, name: str, whole: bytearray, offset: int) -> bytes:
        if offset + self._size < len(whole):
            self._keep(name, whole)
        return _encode(Piece(name, offset, len(whole), bytes(whole[offset : offset + self._size])))

    def _keep(self, name: str, data: bytearray) -> None:
        with self._lock:
            self._unfinished[name] = _Unfinished(data, time.monotonic() + KEEP_SECONDS)

    def _expire(self) -> None:
        with self._lock:
            fresh = [item for item in self._unfinished.items() if time.monotonic() < item[1].until]
            self._unfinished = dict(fresh[-MAX_UNFINISHED:])
