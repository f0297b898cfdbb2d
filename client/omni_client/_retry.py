"""Decides when a request that met a full queue is sent again, for both clients.

If each refused request backed off by itself, a thousand of them would flood the server with attempts, and some would
never get in. So a client's requests to one pipeline wait in one line, oldest first. The first in line is sent when
another of the client's requests ends. Other clients' requests end unseen, so it is also sent after a backoff.
"""

import bisect
import math
import random
import threading
import time
from collections.abc import Callable
from typing import Self

from omni_client._types import OmniError
from omni_client._wire import Request

QUEUE_FULL = "queue_full"
MIN_BACKOFF_SECONDS = 0.02
MAX_BACKOFF_SECONDS = 0.5


class Backoff:
    def __init__(self) -> None:
        self._seconds = MIN_BACKOFF_SECONDS

    def lengthen(self) -> None:
        self._seconds = min(2 * self._seconds, MAX_BACKOFF_SECONDS)

    def shorten(self) -> None:
        self._seconds = max(self._seconds / 2, MIN_BACKOFF_SECONDS)

    def with_jitter(self) -> float:
        return self._seconds * random.SystemRandom().uniform(0.5, 1)  # leaves the user's seeded generator alone


def still_full(request: Request) -> OmniError:
    message = f"the queue is full, and had no room within the timeout of {request.time_limit:g} s"
    return OmniError(message, "UNAVAILABLE", reason=QUEUE_FULL)


class WaitingLine:
    """Holds back a client's requests to one pipeline while the pipeline has no room for them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # reentrant, since the collector may close an abandoned stream at any time
        self._waiting: list[Ticket] = []  # the oldest first
        self._in_flight = 0
        self._limit = math.inf  # how many of our requests the server has had room for
        self._backoff = Backoff()
        # A probe sends requests beyond the limit. Each one that the server takes is followed by one of twice the size.
        self._probe_at = 0.0
        self._probe_size = 1
        self._probe_refused = False

    def join(self, ticket: "Ticket") -> None:
        with self._lock:
            bisect.insort(self._waiting, ticket, key=lambda each: each.created)

    def try_to_send(self, ticket: "Ticket", now: float) -> float:
        """Returns 0 if the ticket's request may go now, and takes it out of the line. Else returns how long to wait."""
        with self._lock:
            if self._waiting[0] is not ticket:
                return math.inf
            if self._in_flight >= self._limit:
                if now < self._probe_at:
                    return self._probe_at - now
                self._start_probe(now)
            del self._waiting[0]
            self._in_flight += 1
            self._wake_first()
            return 0

    def refused(self, ticket: "Ticket", now: float) -> None:
        """Puts a request that met a full queue back in its place in the line."""
        with self._lock:
            self._in_flight -= 1
            self._limit = self._in_flight
            if not self._probe_refused:
                self._probe_refused = True
                self._backoff.lengthen()
            self._probe_at = now + self._backoff.with_jitter()
            self.join(ticket)

    def leave(self, ticket: "Ticket") -> None:
        with self._lock:
            if ticket.in_flight:
                self._in_flight -= 1
            else:
                self._waiting.remove(ticket)
            if not (self._in_flight or self._waiting):
                self._limit = math.inf
                self._backoff = Backoff()
            self._wake_first()

    def _start_probe(self, now: float) -> None:
        if self._probe_refused:
            self._probe_size = 1
        else:
            self._probe_size = min(2 * self._probe_size, len(self._waiting))
            self._backoff.shorten()
        self._probe_refused = False
        self._limit = self._in_flight + self._probe_size
        self._probe_at = now + self._backoff.with_jitter()

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].wake()


class WaitingLines:
    """Has a client's line for each pipeline. Unless `retry`, every request is sent at once, and only once."""

    def __init__(self, retry: bool) -> None:
        self.retry = retry
        self._by_pipeline: dict[str, WaitingLine] = {}

    def ticket(self, request: Request, wake: Callable[[], None]) -> "Ticket":
        if not (self.retry and request.can_retry):
            return Ticket(None, request, wake)
        pipeline = request.model.removesuffix("_stream")  # a pipeline's two public models share its queue
        if pipeline not in self._by_pipeline:
            self._by_pipeline.setdefault(pipeline, WaitingLine())
        return Ticket(self._by_pipeline[pipeline], request, wake)


class Ticket:
    """Follows one call through its waits and attempts. It is in its line for as long as its context lasts."""

    def __init__(self, line: WaitingLine | None, request: Request, wake: Callable[[], None]) -> None:
        """`wake` must end the caller's wait, who then asks `seconds_to_wait` again."""
        self.created = time.monotonic()
        self.wake = wake
        self.in_flight = False
        self.has_output = False  # set by the caller once the user has seen an event, which a retry would repeat
        self._line = line
        self._request = request
        self._has_waited = False

    def __enter__(self) -> Self:
        if self._line:
            self._line.join(self)
        return self

    def __exit__(self, *error: object) -> None:
        if self._line:
            self._line.leave(self)

    @property
    def request(self) -> Request:
        """Returns the request to send now, with what is left of its timeout."""
        if not self._has_waited:
            return self._request
        return self._request.after(time.monotonic() - self.created)

    def seconds_to_wait(self) -> float:
        """Returns 0 if the request must be sent now. Raises if its timeout has passed while it waited."""
        if self._line is None:
            return 0
        now = time.monotonic()
        left = self.created + self._request.time_limit - now
        if self._has_waited and left <= 0:
            raise still_full(self._request)
        seconds = self._line.try_to_send(self, now)
        if not seconds:
            self.in_flight = True
            return 0
        self._has_waited = True
        if left <= 0:
            raise still_full(self._request)
        return min(seconds, left)

    def retry_after(self, error: OmniError) -> bool:
        """Tells whether the request will be sent again after this error."""
        if self._line is None or error.reason != QUEUE_FULL or self.has_output:
            return False
        self._line.refused(self, time.monotonic())
        self.in_flight = False
        self._has_waited = True
        return True
