"""Keeps conversations in files, so that a public model's new instance has them after a reload."""

import hashlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from omni_backend.host.rundir import RunDir
from omni_backend.pipeline.conversations import Conversation

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.25  # A client can get the end of an answer a moment before the old instance has stored it.
POLL_SECONDS = 0.005
_decode = msgspec.msgpack.Decoder(tuple[str, Conversation]).decode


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
        """Yields each stored conversation with its session id, and removes its file."""
        for path in self._run.path.glob(f"{self._model}.*.conversation"):
            if found := _read(path):
                path.unlink(missing_ok=True)
                yield found

    def _name(self, session: str) -> str:
        return f"{self._model}.{hashlib.sha256(session.encode()).hexdigest()}.conversation"


def _read(path: Path) -> tuple[str, Conversation] | None:
    try:
        return _decode(path.read_bytes())
    except FileNotFoundError:
        return None
