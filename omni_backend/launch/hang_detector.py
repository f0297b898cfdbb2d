"""Tells a process that is frozen from one that is busy."""

import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from omni_backend.host.network import direct_opener
from omni_backend.host.threads import lasting

FROZEN_SECONDS, START_SECONDS = 15.0, 60.0
ASK_SECONDS = 2.0


class HangDetector:
    """Only the time in which it was watched counts, so that a paused machine wakes up whole."""

    def __init__(self) -> None:
        self._beats, self._still, self._looked_at = -1, 0.0, time.monotonic()

    def has_stopped(self, beats: int, patience: float = FROZEN_SECONDS) -> bool:
        now = time.monotonic()
        self._still = self._still + min(now - self._looked_at, 1.0) if beats == self._beats else 0.0
        self._beats, self._looked_at = beats, now
        return self._still > patience


class HttpHangDetector:
    """Any answer is a beat."""

    def __init__(self, url: str) -> None:
        self._url, self._beats, self._pulse = url, 0, HangDetector()
        self._closed = threading.Event()
        lasting("omni-pulse", self._ask).start()

    def has_stopped(self) -> bool:
        return self._pulse.has_stopped(self._beats, FROZEN_SECONDS if self._beats else START_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def _ask(self) -> None:
        opener = direct_opener()
        while not self._closed.wait(ASK_SECONDS if self._beats else 0.2):
            with suppress(OSError, HTTPException):
                try:
                    opener.open(self._url, timeout=FROZEN_SECONDS).close()
                except urllib.error.HTTPError as refusal:
                    refusal.close()
                self._beats += 1
