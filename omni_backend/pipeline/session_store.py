"""Keeps conversations in files, so that a public model's new instance has them after a reload.

The segments of an utterance go the other way, since the old instance finishes speaking it.
"""

import hashlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from omni_backend.host.rundir import RunDir
from omni_backend.pipeline.conversations import Conversation
from omni_backend.pipeline.utterances import Segment

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.25  # A client can get the end of an answer a moment before the old instance has stored it.
POLL_SECONDS = 0.005
_decode = msgspec.msgpack.Decoder(tuple[str, Conversation]).decode
_decode_segment = msgspec.msgpack.Decoder(Segment).decode


class FileSessionStore:
    def __init__(self, run: RunDir, model: str) -> None:
        self._run = run
        self._model = model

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

    def expect_segments(self, session: str, expected: bool) -> None:
        name = self._name(session, "utterance")
        if expected:
            self._run.mark(name)
        else:
            self._run.unmark(name)

    def forward(self, session: str, segment: Segment) -> bool:
        name = self._name(session, "utterance")
        if not self._run.marked(name):
            return False
        self._run.put(f"{name}.{time.monotonic_ns():020}", msgspec.msgpack.encode(segment))
        if segment.last:
            self._run.unmark(name)
        return True

    def take_segments(self, session: str) -> list[Segment]:
        segments = []
        for path in sorted(self._run.path.glob(f"{self._name(session, 'utterance')}.{'[0-9]' * 20}")):
            segments.append(_decode_segment(path.read_bytes()))
            path.unlink()
        return segments

    def _name(self, session: str, kind: str = "conversation") -> str:
        return f"{self._model}.{hashlib.sha256(session.encode()).hexdigest()}.{kind}"


def _read(path: Path) -> tuple[str, Conversation] | None:
    try:
        return _decode(path.read_bytes())
    except FileNotFoundError:
        return None
