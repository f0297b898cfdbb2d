"""Runs both ends of a stream of chunks.

The consumer asks for chunks, so a slow consumer slows its producer, and no buffer grows.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from omni_backend.transfer.control import Channel, Chunk, Want

WINDOW = 4  # the number of chunks that each end buffers
# A consumer that gets nothing asks again, after a wait that doubles from the first to the last, in seconds.
FIRST_WAIT = 0.5
LAST_WAIT = 4.0


@dataclass
class _Outbox:
    caller: str
    chunks: deque[Chunk] = field(default_factory=deque)  # the chunks that the consumer does not have yet
    made: int = 0  # the number of chunks so far
    sent: int = 0
    limit: int = 0  # the consumer has room for the chunks before this number
    consumer: bytes = b""
    ended: bool = False


class Outboxes:
    """Holds the producer's streams. Each stays until its last chunk has arrived, also after its request has left."""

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
        box = self._boxes.get(stream)
        if box is None:
            return
        pieces = [piece for piece in pieces if piece]
        if last and not pieces:  # the end must arrive, also without data
            pieces = [b""]
        for index, piece in enumerate(pieces, 1):
            box.chunks.append(Chunk(stream, box.made, piece, last and index == len(pieces)))
            box.made += 1
        box.ended = last
        self._send(box)

    def room(self, stream: str) -> int:
        """Returns how many more chunks the stream can buffer."""
        return WINDOW - len(self._boxes[stream].chunks) if stream in self._boxes else WINDOW

    def made(self, stream: str) -> int:
        """Returns how many chunks the stream has had so far."""
        return self._boxes[stream].made if stream in self._boxes else 0

    def wanted(self, consumer: bytes, want: Want) -> None:
        box = self._boxes.get(want.stream)
        if box is None:
            return
        while box.chunks and box.chunks[0].number < want.received:
            box.chunks.popleft()
        box.consumer = consumer
        box.limit = max(box.limit, want.limit)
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
    received: int = 0  # the number of chunks that have arrived without a gap
    ended: bool = False


class Inboxes:
    """Holds the consumer's streams."""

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
            box.wait = FIRST_WAIT
            box.ask_at = now + FIRST_WAIT
        self._ask(chunk.stream)

    def take(self, stream: str) -> Chunk | None:
        """Returns the stream's next chunk, if it has arrived. Each chunk is returned once, and in order."""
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
