"""Tells a process that is frozen from one that is busy."""

import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from http.client import HTTPException

from omni_backend.host.network import direct_opener
from omni_backend.host.threads import restarting_thread

FROZEN_SECONDS = 15.0  # a process counts as frozen after this long without a heartbeat
START_SECONDS = 60.0  # the longest wait for the first heartbeat
PING_SECONDS = 2.0
FIRST_PING_SECONDS = 0.2  # the interval between pings, until one is answered
MAX_COUNTED_GAP_SECONDS = 1.0  # a longer gap between two checks means that the detector itself was suspended


class HangDetector:
    """Detects a frozen process by its heartbeats. Time during which this detector was suspended is not counted."""

    def __init__(self) -> None:
        self._beats = -1
        self._silent_seconds = 0.0
        self._checked_at = time.monotonic()

    def is_frozen(self, beats: int, timeout: float = FROZEN_SECONDS) -> bool:
        """Takes the process's count of heartbeats so far. Call this at least once a second."""
        now = time.monotonic()
        if beats == self._beats:
            self._silent_seconds += min(now - self._checked_at, MAX_COUNTED_GAP_SECONDS)
        else:
            self._silent_seconds = 0.0
        self._beats = beats
        self._checked_at = now
        return self._silent_seconds > timeout


class HttpHangDetector:
    """Detects a frozen HTTP server by pinging it from a thread. Any response, even an error, counts as a heartbeat."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._beats = 0
        self._detector = HangDetector()
        self._closed = threading.Event()
        restarting_thread("omni-ping", self._ping_until_closed).start()

    def is_frozen(self) -> bool:
        return self._detector.is_frozen(self._beats, FROZEN_SECONDS if self._beats else START_SECONDS)

    def close(self) -> None:
        self._closed.set()

    def _ping_until_closed(self) -> None:
        opener = direct_opener()
        while not self._closed.wait(PING_SECONDS if self._beats else FIRST_PING_SECONDS):
            with suppress(OSError, HTTPException):
                try:
                    opener.open(self._url, timeout=FROZEN_SECONDS).close()
                except urllib.error.HTTPError as refusal:
                    refusal.close()
                self._beats += 1
