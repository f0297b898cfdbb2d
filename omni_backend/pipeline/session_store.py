"""Files by which a public model that is reloaded passes its conversations to its next life."""

import hashlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from omni_backend.host.rundir import RunDir
from omni_backend.pipeline.conversations import Conversation

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.25  # a client can have an answer's end a moment before the shelf does
_decode = msgspec.msgpack.Decoder(tuple[str, Conversation]).decode


class FileSessionStore:
    def __init__(self, run: RunDir, model: str) -> None:
        self._run, self._model = run, model

    def put(self, session: str, conversation: Conversation) -> None:
        try:
            self._run.put(self._name(session), msgspec.msgpack.encode((session, conversation)))
        except OSError as error:
            self._run.unmark(self._name(session))
            log.error("a conversation will be lost in this reload: %s", error)

    def take(self, session: str) -> Conversation | None:
        path, deadline = self._run.path / self._name(session), time.monotonic() + SETTLE_SECONDS
        while (found := _read(path)) and found[1].answering and time.monotonic() < deadline:
            time.sleep(0.005)
        return found[1] if found else None

    def take_all(self) -> Iterator[tuple[str, Conversation]]:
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
