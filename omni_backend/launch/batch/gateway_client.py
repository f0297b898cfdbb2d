"""Sends a batch's requests to a gateway, and turns every kind of response into JSON."""

import asyncio
import base64
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec

from omni_backend.config.params import MAX_TIMEOUT
from omni_backend.errors import StartError
from omni_backend.launch.access import KEY_VARIABLE
from omni_backend.launch.batch.lines import VIDEOS, Error, Json, Request, Response

log = logging.getLogger(__name__)

PROBE_SECONDS = 10.0
OUTAGE_SECONDS = 600.0  # The batch stops if the server is down for this long.
HEALTH_POLL_SECONDS = 1.0
VIDEO_POLL_SECONDS = 0.5
MAX_ATTEMPTS = 3
MAX_SHOWN_BYTES = 200
_PROBE_TIMEOUT = aiohttp.ClientTimeout(PROBE_SECONDS)
# The server enforces each request's deadline, so the client's is later than any.
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(MAX_TIMEOUT + 60, sock_connect=30)
_FIELD_OF_HEADER = {"X-Warnings": "warnings", "X-Outputs": "outputs"}


@dataclass(frozen=True)
class Gateway:
    url: str  # without /v1
    api_key: str | None
    has_exited: Callable[[], bool] = lambda: False  # known only of a private server


@dataclass(frozen=True)
class Reply:
    """Holds the outcome of one attempt at a request. There is no `response` if the connection failed."""

    response: Response | None
    error: Error | None = None

    @property
    def status(self) -> int:
        return self.response.status_code if self.response else HTTPStatus.SERVICE_UNAVAILABLE

    @property
    def is_transient(self) -> bool:
        """Tells whether the request failed for a cause that may pass."""
        return self.status >= 500 or self.status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class GatewayClient:
    def __init__(self, gateway: Gateway) -> None:
        """This must be called inside the event loop."""
        self._url = gateway.url
        self._has_exited = gateway.has_exited
        headers = {"Content-Type": "application/json"}
        if gateway.api_key:
            headers["Authorization"] = f"Bearer {gateway.api_key}"
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(headers=headers, connector=connector, timeout=_REQUEST_TIMEOUT)
        self._health_check: asyncio.Task[None] | None = None

    async def close(self) -> None:
        if self._health_check:
            self._health_check.cancel()
        await self._session.close()

    async def check(self) -> None:
        """Raises unless the URL is a gateway's, and the gateway takes the key."""
        reply = await self._call("GET", "/v1/models", timeout=_PROBE_TIMEOUT)
        if reply.error is None:
            return
        if reply.response is None or reply.is_transient:
            raise StartError(f"--url: {self._url}: {reply.error.message}")
        raise StartError(f"--url: {self._url} has no /v1/models; give the address of omni serve's --port")

    async def send(self, request: Request) -> Reply:
        reply = await self._call("POST", request.url, data=request.body)
        if request.url != VIDEOS or reply.error:
            return reply
        path = f"{VIDEOS}/{_fields_of(reply)['id']}"
        try:
            return await self._finished_video(path)
        finally:  # This frees the gateway's disk, or cancels the job if the batch was interrupted.
            await self._call("DELETE", path, timeout=_PROBE_TIMEOUT)

    async def wait_until_healthy(self) -> None:
        """Raises if the server stays down. All the requests that wait share one series of probes."""
        if self._health_check is None or self._health_check.done():
            self._health_check = asyncio.create_task(self._poll_health())
        await asyncio.shield(self._health_check)

    async def _poll_health(self) -> None:
        deadline = time.monotonic() + OUTAGE_SECONDS
        warned = False
        while error := (await self._call("GET", "/health", timeout=_PROBE_TIMEOUT)).error:
            if self._has_exited():
                raise StartError("the server has exited")
            if time.monotonic() > deadline:
                raise StartError(f"the server has been down for {OUTAGE_SECONDS:g} s: {error.message}")
            if not warned:
                log.warning("waiting up to %g s for the server: %s", OUTAGE_SECONDS, error.message)
                warned = True
            await asyncio.sleep(HEALTH_POLL_SECONDS)

    async def _finished_video(self, path: str) -> Reply:
        """Waits for a video job, which the gateway ends within a day. Returns its video object with the file in it."""
        while True:
            await asyncio.sleep(VIDEO_POLL_SECONDS)
            job = await self._get(path)
            if job.error:
                return job
            video = _fields_of(job)
            if video["completed_at"] is not None:
                break
        assert job.response
        if error := video["error"]:
            is_server_fault = error["type"] == "server_error"
            status = HTTPStatus.SERVICE_UNAVAILABLE if is_server_fault else HTTPStatus.BAD_REQUEST
            return _failure(status, job.response.request_id, json.dumps({"error": error}).encode())
        content = await self._get(f"{path}/content")
        if content.error:
            return content
        video["data"] = [_fields_of(content)]
        return Reply(Response(HTTPStatus.OK, job.response.request_id, video))

    async def _get(self, path: str) -> Reply:
        """Gets a part of a video job. A job outlives a restart of the gateway, so this waits for one."""
        for _ in range(MAX_ATTEMPTS - 1):
            reply = await self._call("GET", path)
            if not reply.is_transient:
                return reply
            await self.wait_until_healthy()
        return await self._call("GET", path)

    async def _call(self, method: str, path: str, **options: Any) -> Reply:
        try:
            async with self._session.request(method, self._url + path, allow_redirects=False, **options) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = str(error) or type(error).__name__
            return Reply(None, Error(code="connection_error", message=f"the server cannot be reached: {cause}"))
        if response.status == HTTPStatus.UNAUTHORIZED:
            raise StartError(f"the API key is missing or wrong; give --api-key, or set {KEY_VARIABLE}")
        request_id = response.headers.get("X-Request-Id")
        if response.status != HTTPStatus.OK:
            return _failure(response.status, request_id, content)
        try:
            body = _json_body(response, content)
        except (ValueError, msgspec.DecodeError):
            return _failure(HTTPStatus.BAD_GATEWAY, request_id, content)
        return Reply(Response(response.status, request_id, body))


def _json_body(response: aiohttp.ClientResponse, content: bytes) -> Json:
    """Returns a successful response as a JSON object, with the fields that its headers carry."""
    body: Json
    if response.content_type == "application/json":
        body = json.loads(content)
    elif response.content_type == "text/plain":
        body = {"text": content.decode()}
    elif response.content_type.startswith(("video/", "image/")):
        body = {"b64_json": base64.b64encode(content).decode()}
    else:
        raise ValueError(response.content_type)
    for header, field in _FIELD_OF_HEADER.items():
        if header in response.headers:
            body[field] = json.loads(response.headers[header])
    return body


def _fields_of(reply: Reply) -> Json:
    assert reply.response and reply.response.body is not None
    return reply.response.body


def _failure(status: int, request_id: str | None, content: bytes) -> Reply:
    """Makes the reply for OpenAI's error body, or for whatever else a proxy has sent."""
    with suppress(ValueError, KeyError, TypeError, msgspec.ValidationError):
        body = json.loads(content)
        fields = body["error"]
        code = str(fields["code"] or fields["type"])
        # The types are checked, since the next run would not take a line with others for its own.
        error = msgspec.convert({"code": code, "message": fields["message"], "param": fields["param"]}, Error)
        return Reply(Response(int(status), request_id, body), error)
    text = content[:MAX_SHOWN_BYTES].decode(errors="replace")
    error = Error(code="server_error", message=f"the answer, with status {status:d}, is not the gateway's: {text!r}")
    return Reply(Response(int(status), request_id, None), error)
