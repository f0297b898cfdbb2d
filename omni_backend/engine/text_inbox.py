"""Holds the text that a client streams to a stage, until the request's task takes it."""

import math
from dataclasses import dataclass

from omni_backend.messages import Feed

# A request that has waited this long for text gives up its place in the batch and its pages. To go on, it must compute
# its audio codes again, so it stays longer while no other request waits.
STARVED_SECONDS = 5.0
CONTENDED_STARVED_SECONDS = 0.5


@dataclass
class TextInbox:
    received: int = 0  # in characters
    waits_since: float = math.inf  # since when the request has had nothing to compute
    _unread: str = ""
    _has_unread_end: bool = False

    def put(self, feed: Feed) -> None:
        self.received += len(feed.text)
        self._unread += feed.text
        self._has_unread_end = feed.last

    def take(self) -> tuple[bytes, bool] | None:
        """Returns all the new text as one chunk, and whether it is the last. Returns None if nothing is new."""
        if not (self._unread or self._has_unread_end):
            return None
        chunk = self._unread.encode(), self._has_unread_end
        self._unread = ""
        self._has_unread_end = False
        return chunk

    def note_waiting(self, is_waiting: bool, now: float) -> None:
        """Text that allows no step does not restart the wait, so a trickle of letters cannot keep a place."""
        self.waits_since = min(self.waits_since, now) if is_waiting else math.inf

    def is_starved(self, now: float, others_wait: bool) -> bool:
        limit = CONTENDED_STARVED_SECONDS if others_wait else STARVED_SECONDS
        return now >= self.waits_since + limit
