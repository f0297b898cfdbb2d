"""Decides how many of a route's requests are at the server at once."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

# A request's wait in the server's queue counts towards its timeout, which is 600 s by default. So once responses take
# this long, the limit stops growing, although the queue may have room.
SLOW_SECONDS = 120.0


class Pace:
    """Limits the requests in flight, as TCP limits its packets.

    The limit doubles with each round of responses, until the server first refuses a request. It then falls to the
    number that the server has accepted, and grows slowly from there.
    """

    def __init__(self, start: int, maximum: int) -> None:
        self._start = min(start, maximum)
        self._maximum = maximum
        self._limit = float(self._start)
        self._was_refused = False
        self._in_flight = 0
        self._turn = asyncio.Lock()  # Requests wait in order, so that one that is sent again goes before new ones.
        self._one_ended = asyncio.Event()

    @property
    def limit(self) -> int:
        return int(self._limit)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self._turn:
            while self._in_flight >= self.limit:
                self._one_ended.clear()
                await self._one_ended.wait()
            self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            self._one_ended.set()

    def succeeded(self, seconds: float) -> None:
        if seconds > SLOW_SECONDS:
            if self._limit > self._start:
                self._limit -= 0.5
        elif self._was_refused:
            self._limit += 1 / math.sqrt(self._limit)
        else:
            self._limit += 1
        self._limit = min(self._limit, self._maximum)

    def overloaded(self) -> None:
        """Notes that the server had no room or no time for a request. Call this while the request has its slot."""
        self._was_refused = True
        others = self._in_flight - 1
        self._limit = max(min(self._limit, others), 1)
