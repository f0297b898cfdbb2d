"""Keeps conversations in files, so that a public model's new instance has them after a reload.

The segments of an utterance go the other way, since the old instance finishes speaking it.
"""

import hashlib
import logging
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

from omni_backend.errors import unavailable
from omni_backend.host.rundir import RunDir
from omni_backend.pipeline.conversations import Conversation
from omni_backend.pipeline.utterances import Segment

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.25  # A client can get the end of an answer a moment before the old instance has stored it.
POLL_SECONDS = 0.005
MAX_FORWARDED = 8192  # Nobody takes the segments of an utterance that has failed, so older files are removed.
_decode = msgspec.msgpack.Decoder(tuple[str, Conversation]).decode
_decode_segment = msgspec.msgpack.Decoder(Segment).decode


class FileSessionStore:
    def __init__(self, run: RunDir, model: str) -> None:
        self._run = run
        self._model = model
        self._forwarded: deque[str] = deque()  # the names of the latest files for utterances

    def put(self, session: str, conversation: Conversation) -> None:
        try:
            self._run.put(self._name(session), msgspec.msgpack.encode((session, conversation)))
        except OSError as error:
            self._run.unmark(self._name(session))
            log.error("a conversation will be lost in this reload: %s", error)

    def get(self, session: str) -> Conversation | None:
        """Reads a conversation. If it has an answer in progress, this waits a moment for that answer's end."""
        path = self._run.path / self._name(session)
        deadline = time.monotonic() + SETTLE_SECONDS
        while stored := _read(path):
            _, conversation = stored
            if not conversation.answering or time.monotonic() >= deadline:
                return conversation
            time.sleep(POLL_SECONDS)
        return None

    def take_all(self) -> Iterator[tuple[str, Conversation]]:
        """Yields each stored conversation with its session id, and removes its file.

        No other instance is left by then, so what is stored for utterances is removed too.
        """
        for path in self._run.path.glob(f"{self._model}.*.utterance*"):
            path.unlink(missing_ok=True)
        for path in self._run.path.glob(f"{self._model}.*.conversation"):
            if found := _read(path):
                path.unlink(missing_ok=True)
                yield found

    def forward_segment(self, session: str, segment: Segment) -> None:
        try:
            self._forward(self._utterance_note(session, segment.number), msgspec.msgpack.encode(segment))
        except OSError as error:
            raise unavailable(f"the model is being reloaded, and cannot pass a segment on: {error.strerror}") from None

    def take_segment(self, session: str, number: int) -> Segment | None:
        path = self._run.path / self._utterance_note(session, number)
        try:
            segment = _decode_segment(path.read_bytes())
        except FileNotFoundError:
            return None
        path.unlink(missing_ok=True)
        return segment

    def forward_interruption(self, session: str) -> None:
        try:
            self._forward(self._utterance_note(session, "interrupted"), b"")
        except OSError as error:  # Each segment of a turn interrupts, and the turn must not fail for this.
            log.error("an interruption may be lost in this reload: %s", error)

    def is_interrupted(self, session: str) -> bool:
        return self._run.marked(self._utterance_note(session, "interrupted"))

    def forget_forwarded(self, session: str) -> None:
        for path in self._run.path.glob(self._utterance_note(session, "*")):
            path.unlink(missing_ok=True)

    def _forward(self, name: str, content: bytes) -> None:
        self._run.put(name, content)
        self._forwarded.append(name)
        if len(self._forwarded) > MAX_FORWARDED:
            self._run.unmark(self._forwarded.popleft())

    def _utterance_note(self, session: str, suffix: int | str) -> str:
        return self._name(session, f"utterance.{suffix}")

    def _name(self, session: str, kind: str = "conversation") -> str:
        return f"{self._model}.{hashlib.sha256(session.encode()).hexdigest()}.{kind}"


def _read(path: Path) -> tuple[str, Conversation] | None:
    try:
        return _decode(path.read_bytes())
    except FileNotFoundError:
        return None
