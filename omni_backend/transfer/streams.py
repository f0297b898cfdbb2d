"""Both ends of a stream of chunks. The consumer asks, so a slow one slows its producer and no buffer grows."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from omni_backend.transfer.control import Channel, Chunk, Want

WINDOW = 4  # chunks, at each end
FIRST_WAIT, LAST_WAIT = 0.5, 4.0  # before a consumer asks again


@dataclass
class _Outbox:
    caller: str
    chunks: deque[Chunk] = field(default_factory=deque)  # that the consumer does not have yet
    made: int = 0
    sent: int = 0
    limit: int = 0
    consumer: bytes = b""
    ended: bool = False


class Outboxes:
    """A stream is here until its last chunk has arrived, which may be after its request has left the stage."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._boxes: dict[str, _Outbox] = {}

    def __len__(self) -> int:
        return len(self._boxes)

    @property
    def callers(self) -> set[str]:
        return {box.caller for box in self._boxes.values()}

    def open(self, stream: str, caller: str) -> None:
        self._boxes[stream] = _Outbox(caller)

    def put(self, stream: str, pieces: Sequence[bytes], last: bool) -> None:
        if (box := self._boxes.get(stream)) is None:
            return
        pieces = [piece for piece in pieces if piece] or [b""] * last
        for index, piece in enumerate(pieces, 1):
            box.chunks.append(Chunk(stream, box.made, piece, last and index == len(pieces)))
            box.made += 1
        box.ended = last
        self._send(box)

    def room(self, stream: str) -> int:
        """For how many more chunks."""
        return WINDOW - len(self._boxes[stream].chunks) if stream in self._boxes else WINDOW

    def wanted(self, consumer: bytes, want: Want) -> None:
        if (box := self._boxes.get(want.stream)) is None:
            return
        while box.chunks and box.chunks[0].number < want.received:
            box.chunks.popleft()
        box.consumer, box.limit = consumer, max(box.limit, want.limit)
        if want.again:
            box.sent = min(box.sent, want.received)
        self._send(box)
        if box.ended and not box.chunks:
            self.close(want.stream)

    def close(self, stream: str) -> None:
        self._boxes.pop(stream, None)

    def close_all_of(self, caller: str) -> None:
        self._boxes = {stream: box for stream, box in self._boxes.items() if box.caller != caller}

    def _send(self, box: _Outbox) -> None:
        for chunk in box.chunks:
            if box.sent <= chunk.number < box.limit:
                self._channel.send(box.consumer, chunk)
                box.sent = chunk.number + 1


@dataclass
class _Inbox:
    producer: bytes
    ask_at: float
    wait: float = FIRST_WAIT
    chunks: dict[int, Chunk] = field(default_factory=dict)
    taken: int = 0
    received: int = 0  # without a gap
    ended: bool = False


class Inboxes:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._boxes: dict[str, _Inbox] = {}

    def __len__(self) -> int:
        return len(self._boxes)

    def open(self, stream: str, producer: bytes, now: float) -> None:
        self._boxes[stream] = _Inbox(producer, now + FIRST_WAIT)
        self._ask(stream)

    def receive(self, chunk: Chunk, now: float) -> None:
        box = self._boxes.get(chunk.stream)
        if box is None or not box.received <= chunk.number < box.taken + WINDOW:
            return
        box.chunks[chunk.number] = chunk
        while box.received in box.chunks:
            box.ended = box.chunks[box.received].last
            box.received += 1
            box.wait, box.ask_at = FIRST_WAIT, now + FIRST_WAIT
        self._ask(chunk.stream)

    def take(self, stream: str) -> Chunk | None:
        """Each once, and in order."""
        box = self._boxes.get(stream)
        if box is None or box.taken == box.received:
            return None
        box.taken += 1
        if not box.ended:
            self._ask(stream)
        return box.chunks.pop(box.taken - 1)

    def close(self, stream: str) -> None:
        self._boxes.pop(stream, None)

    def tick(self, now: float) -> None:
        for stream, box in self._boxes.items():
            if now >= box.ask_at and not box.ended and box.received < box.taken + WINDOW:
                box.wait = min(2 * box.wait, LAST_WAIT)
                box.ask_at = now + box.wait
                self._ask(stream, again=True)

    def _ask(self, stream: str, again: bool = False) -> None:
        box = self._boxes[stream]
        self._channel.send(box.producer, Want(stream, box.received, box.taken + WINDOW, again))
