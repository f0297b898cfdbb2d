"""Bounds the requests that the gateway works on, and starts them one at a time."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.middleware import REQUESTS

MAX_REQUESTS = 1024
DISCARD_SECONDS = 10.0  # the longest wait for the body of a refused request
# A full gateway is still alive, so a probe must not fail and get it restarted.
ALWAYS_ADMITTED = ("/health", "/health/live", "/metrics")
# Starting a request takes time on threads that also carry the streams' tokens, here and in Triton. So while a stream is
# open and more than BURST requests wait, they start this far apart.
BURST = 32
BURST_INTERVAL_SECONDS = 0.005


class Admission:
    """Limits the number of requests in the gateway, and paces their starts. It is the outermost ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._requests = 0  # waiting or started
        self._waiting = 0
        self._streams = 0
        self._start_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in ALWAYS_ADMITTED:
            return await self._app(scope, receive, send)
        if self._requests >= MAX_REQUESTS:
            return await _refuse(scope, receive, send)
        self._requests += 1
        try:
            await self._wait_for_turn()
            await self._serve(scope, receive, send)
        finally:
            self._requests -= 1

    async def _wait_for_turn(self) -> None:
        """Lets the event loop poll its sockets between two starts. It would otherwise start a whole burst first."""
        self._waiting += 1
        try:
            async with self._start_lock:
                holds_up_streams = self._streams > 0 and self._waiting > BURST
                await asyncio.sleep(BURST_INTERVAL_SECONDS if holds_up_streams else 0)
        finally:
            self._waiting -= 1

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_stream = False

        async def send_and_count(message: Message) -> None:
            nonlocal is_stream
            if not is_stream and (message.get("more_body") or message["type"] == "websocket.accept"):
                is_stream = True
                self._streams += 1
            await send(message)

        try:
            await self._app(scope, receive, send_and_count)
        finally:
            if is_stream:
                self._streams -= 1


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    """Sends a 503 after reading the body. Closing a socket with unread data resets it, which loses the response."""
    with suppress(TimeoutError):
        async with asyncio.timeout(DISCARD_SECONDS):
            while (await receive()).get("more_body"):
                pass
    error = ApiError(503, f"the gateway is at its limit of {MAX_REQUESTS} requests; try again later")
    REQUESTS.labels("other", error.status).inc()
    await error.response()(scope, receive, send)
