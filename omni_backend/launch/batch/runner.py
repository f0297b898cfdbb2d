"""Runs a batch's unfinished requests at the server's pace, and sends again those that fail for a passing cause."""

import asyncio
import time
from collections.abc import Callable
from http import HTTPStatus

from omni_backend.errors import StartError
from omni_backend.host.network import allow_many_connections
from omni_backend.launch.batch.gateway_client import MAX_ATTEMPTS, OUTAGE_SECONDS, Gateway, GatewayClient, Reply
from omni_backend.launch.batch.index import Index
from omni_backend.launch.batch.lines import KIND_OF_ROUTE, Request
from omni_backend.launch.batch.pace import Pace

# A route's first limit of requests in flight. Many images at once would all be slow, and might all time out.
FIRST_LIMIT = {"text": 64, "embedding": 64, "speech": 16, "image": 8, "video": 8}
MAX_BYTES = 64 << 20  # No more of a route's requests are read while the unfinished ones have this size.
FIRST_PAUSE_SECONDS = 0.05
MAX_PAUSE_SECONDS = 2.0

OnReply = Callable[[Request, Reply], None]


def run_requests(gateway: Gateway, index: Index, max_inflight: int, on_reply: OnReply) -> None:
    """Sends each request that has no result to the gateway, and calls `on_reply` with its last reply."""

    async def run() -> None:
        client = GatewayClient(gateway)
        try:
            await client.check()
            await _Runner(client, index, max_inflight, on_reply).run()
        finally:
            await client.close()

    allow_many_connections()
    asyncio.run(run())


class _Runner:
    """Runs the routes side by side, each at its own pace, so that slow videos do not hold up quick chats."""

    def __init__(self, client: GatewayClient, index: Index, max_inflight: int, on_reply: OnReply) -> None:
        self._client = client
        self._index = index
        self._max_inflight = max_inflight
        self._on_reply = on_reply
        self._slots = asyncio.Semaphore(max_inflight)  # shared by all routes
        self._num_sent = 0  # the requests that are at the server now
        self._accepted_at = time.monotonic()  # when a request last ended in anything but a 429

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for url in self._index.routes():
                    group.create_task(self._run_route(url, group))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run_route(self, url: str, group: asyncio.TaskGroup) -> None:
        pace = Pace(FIRST_LIMIT[KIND_OF_ROUTE[url]], self._max_inflight)
        num_unfinished = 0
        unfinished_bytes = 0
        one_finished = asyncio.Event()

        async def finish(request: Request) -> None:
            nonlocal num_unfinished, unfinished_bytes
            self._on_reply(request, await self._final_reply(request, pace))
            num_unfinished -= 1
            unfinished_bytes -= len(request.body)
            one_finished.set()

        for request in self._index.unfinished(url):
            # Twice the limit, so that the server has work while some requests pause before their next attempt.
            while num_unfinished >= 2 * pace.limit or unfinished_bytes >= MAX_BYTES:
                one_finished.clear()
                await one_finished.wait()
            num_unfinished += 1
            unfinished_bytes += len(request.body)
            group.create_task(finish(request))

    async def _final_reply(self, request: Request, pace: Pace) -> Reply:
        """Sends a request until it succeeds or fails for good. A full queue does not count as an attempt."""
        attempts = 0
        pause = FIRST_PAUSE_SECONDS
        while True:
            reply = await self._send(request, pace)
            if reply.status != HTTPStatus.TOO_MANY_REQUESTS:
                attempts += 1
                if not reply.is_transient or attempts == MAX_ATTEMPTS:
                    return reply
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    async def _send(self, request: Request, pace: Pace) -> Reply:
        async with pace.slot(), self._slots:
            started = time.monotonic()
            self._num_sent += 1
            reply = await self._client.send(request)
            self._num_sent -= 1
            self._check_progress(reply)
            if reply.error is None:
                pace.succeeded(time.monotonic() - started)
            elif reply.status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.REQUEST_TIMEOUT):
                pace.overloaded()
            elif reply.status > HTTPStatus.INTERNAL_SERVER_ERROR:
                # The request keeps its slot meanwhile, so that no others are sent to a server that is down.
                await self._client.wait_until_healthy()
                pace.overloaded()
            return reply

    def _check_progress(self, reply: Reply) -> None:
        """Raises if the server has long had no room for any request of this batch."""
        if reply.status != HTTPStatus.TOO_MANY_REQUESTS:
            self._accepted_at = time.monotonic()
        elif self._num_sent == 0 and time.monotonic() - self._accepted_at > OUTAGE_SECONDS:
            raise StartError(f"the server's queue has been full for {OUTAGE_SECONDS:g} s")
