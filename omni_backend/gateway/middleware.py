"""Checks each request's API key and body size, and cancels its work when its client disconnects."""

import asyncio
import logging
import re
import secrets
from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_backend.errors import collecting_warnings
from omni_backend.gateway.access import check_key, check_origin, open_paths
from omni_backend.gateway.context import CALL
from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.wire import check_count

log = logging.getLogger(__name__)

BODY_SECONDS = 120.0  # the longest wait for a request's body
STALL_SECONDS = 60.0  # the longest wait for a client to read the next part of its response
MAX_ARRIVING = 512 << 20  # bytes, summed over all the bodies that are still being read
CLIENT_LEFT = 499  # nginx's status for a client that disconnected
SWITCHING_PROTOCOLS = 101
METRICS = CollectorRegistry()
REQUESTS = Counter(
    "omni_http_requests", "Requests to the gateway that have ended", ["route", "status"], registry=METRICS
)


class RequestGuard:
    """Wraps the application as ASGI middleware. It also gives each request an id, and counts it in the metrics."""

    def __init__(self, app: ASGIApp, api_key: str | None, max_body: int, routes: Sequence[Any] = ()) -> None:
        self._app = app
        self._key = api_key
        self._max_body = max_body
        self._routes = routes
        self._open_paths = open_paths()
        self._arriving = 0  # bytes of the bodies that are being read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        call = _call_context(headers)
        CALL.set(call)
        status = CLIENT_LEFT

        async def send_in_time(message: Message) -> None:
            nonlocal status
            if message["type"] == "websocket.accept":
                status = SWITCHING_PROTOCOLS
            elif "status" in message:
                status = message["status"]
            if message["type"] == "http.response.start":
                added = [(b"x-request-id", call["request_id"].encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message["headers"], *added]
            async with asyncio.timeout(STALL_SECONDS):
                await send(message)

        route = self._route_of(scope)
        try:
            with collecting_warnings():
                await self._serve(scope, route, headers, receive, send_in_time)
        finally:
            REQUESTS.labels(route.path_format if route else "other", status).inc()

    def _route_of(self, scope: Scope) -> Any:
        """Returns the route that has the request's path and method, or else any route with that path, or None."""
        with_path = [route for route in self._routes if route.path_regex.match(scope["path"])]
        with_method = [route for route in with_path if scope.get("method") in getattr(route, "methods", ())]
        return next(iter(with_method + with_path), None)

    async def _serve(self, scope: Scope, route: Any, headers: Headers, receive: Receive, send: Send) -> None:
        try:
            if route is not None and scope["path"] not in self._open_paths:
                self._check_access(scope, headers)
            if scope["type"] == "websocket":
                return await self._app(scope, receive, send)
            takes_body = scope["method"] == "POST" and "POST" in getattr(route, "methods", ())
            body = await self._read_body(headers, receive) if takes_body else b""
            if body and not headers.get("content-type", "").startswith("multipart/"):
                check_count(body, scope["path"])
                MutableHeaders(scope=scope)["content-type"] = "application/json"  # curl labels any body as a form
        except ApiError as error:
            return await error.response()(scope, receive, send)
        if body is not None:
            await self._run_route(scope, body, receive, send)

    def _check_access(self, scope: Scope, headers: Headers) -> None:
        if self._key:
            check_key(headers, self._key)
        else:
            own_address, _ = scope.get("server") or ("", None)
            check_origin(headers, own_address)

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """Returns the whole body, or None if the client has disconnected."""
        too_large = ApiError(413, f"the body is larger than the limit of {self._max_body} bytes")
        if int(headers.get("content-length", 0)) > self._max_body:
            raise too_large
        body = bytearray()
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    part = message.get("body", b"")
                    body += part
                    self._arriving += len(part)
                    if len(body) > self._max_body:
                        raise too_large
                    if not message.get("more_body"):
                        return bytes(body)
                    if self._arriving > max(MAX_ARRIVING, 2 * self._max_body):
                        raise ApiError(429, "too many uploads are under way; try again later")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_SECONDS:g} s") from None
        finally:
            self._arriving -= len(body)
        return None

    async def _run_route(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Runs the route on the body that has been read, and cancels it if the client disconnects."""
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        work = asyncio.ensure_future(self._app(scope, unread.get, send))
        disconnect = asyncio.ensure_future(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            disconnect.cancel()
        await asyncio.wait([work])
        error = None if work.cancelled() else work.exception()
        if isinstance(error, TimeoutError):
            log.warning("request %s: its client has stopped reading", CALL.get()["request_id"])
        elif error:
            raise error


def _call_context(headers: Headers) -> dict[str, str]:
    """Takes the request's id and trace context from its headers, if they are well formed. A missing id is made up."""
    request_id = headers.get("x-request-id", "")
    if not re.fullmatch(r"[\w.:-]{1,128}", request_id, re.ASCII):
        request_id = secrets.token_hex(12)
    call = {"request_id": request_id}
    traceparent = headers.get("traceparent", "")
    if re.fullmatch(r"[\da-f-]{55}", traceparent, re.ASCII):
        call["traceparent"] = traceparent
    return call


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
