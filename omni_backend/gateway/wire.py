"""How requests and answers look on the wire, whatever the route."""

import base64
import binascii
import json
import string
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any, TypeVar, get_origin

from fastapi import Request
from pydantic import BaseModel, ValidationError, field_validator
from starlette.datastructures import UploadFile
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from omni_backend.gateway.errors import ApiError, bad, from_validation
from omni_backend.gateway.fields import Strict, hints, refused

B = TypeVar("B", bound=Strict)

MAX_VALUES = 200_000
WHITE_SPACE = string.whitespace.encode()
NO_STORE = "this server keeps nothing"
NO_FILES = "this server has no files to name; send the file itself"


class Body(Strict):
    model: str | None = None
    seed: int | None = None
    priority: int | None = None
    timeout: float | None = None
    cache_salt: str | None = None
    lora: Any = None

    UNUSED = hints("user", "safety_identifier", "request_id", "session_id", "service_tier") | {
        "watermarking": refused("nothing here is watermarked", False),
        "vllm_xargs": refused("no extension reads them"),
    }

    @field_validator("seed")
    @classmethod
    def _unsigned(cls, seed: int) -> int | None:
        """As in vLLM and llama.cpp, -1 is any."""
        if seed == -1:
            return None
        return seed % 2**64 if -(2**63) <= seed < 0 else seed

    def parameters(self, *models: type[BaseModel]) -> dict[str, Any]:
        """The fields of these models, and the common ones, all of which the server knows by the same name."""
        names = [
            "seed",
            "priority",
            "timeout",
            "cache_salt",
            "lora",
            *(n for model in models for n in model.model_fields),
        ]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def check_count(document: bytes) -> None:
    """Of a JSON document's values, before it is parsed. Each costs hundreds of times its size."""

    def marks(text: bytes) -> int:
        return sum(map(text.count, (b",", b"[", b"{")))

    if marks(document) <= MAX_VALUES:
        return
    if b"\0" not in document:  # it is UTF-8, so those inside its strings can be left out
        parts = document.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * MAX_VALUES)
        if len(parts) <= 2 * MAX_VALUES and marks(b"".join(parts[::2])) <= MAX_VALUES:
            return
    raise ApiError(413, f"the JSON has more than the limit of {MAX_VALUES} values")


def parse_json(document: str | bytes, name: str) -> Any:
    """Parses JSON from a client, or raises a 400. `name` is what the error calls the document, such as "body"."""
    try:
        return json.loads(document)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the {name} is not valid JSON: {error}") from None


def inline_file(field: str, text: str) -> bytes:
    """Base64, bare or in a data URL."""
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    try:
        return base64.b64decode(text.encode("ascii").translate(None, WHITE_SPACE), validate=True)
    except (binascii.Error, ValueError):
        raise bad(field, "must be base64 or a data: URL; this server fetches no URL and opens no path") from None


def encoded(file: bytes) -> str:
    return base64.b64encode(file).decode()


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").startswith("multipart/form-data")


async def read_form(
    request: Request, model: type[B], *required: str, optional: Sequence[str] = ()
) -> tuple[B, dict[str, list[bytes]]]:
    """With the files of the fields that are named. An optional one has at most one."""
    if not is_form(request):
        raise bad([*required, *optional][0], "must be sent as multipart/form-data")
    fields: dict[str, Any] = {}
    files: dict[str, list[bytes]] = {name: [] for name in (*required, *optional)}
    lists = {name for name, each in model.model_fields.items() if get_origin(each.annotation) is list}
    async with request.form(max_files=16, max_fields=64) as form:
        for key, value in form.multi_items():
            if (name := key.partition("[")[0]) not in files:
                fields[name] = [*fields.get(name, ()), value] if name in lists else value
            elif key.endswith("[file_id]"):
                raise bad(f"{name}.file_id", NO_FILES)
            else:
                files[name].append(await value.read() if isinstance(value, UploadFile) else inline_file(name, value))
    for name, own in files.items():
        if name in required and not own:
            raise bad(name, "is required")
        if name in optional and len(own) > 1:
            raise bad(name, "must be one file")
    try:
        return model.model_validate(fields), files
    except ValidationError as error:
        raise from_validation(error.errors()) from None


def form_schema(model: type[BaseModel], *required: str, optional: Sequence[str] = ()) -> dict[str, Any]:
    """For the OpenAPI description of a route that uses `read_form`."""
    schema = model.model_json_schema()
    schema["properties"] |= {name: {"type": "string", "format": "binary"} for name in (*required, *optional)}
    schema["required"] = [*schema.get("required", ()), *required]
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


def as_json(content: object) -> Response:
    return Response(json.dumps(content), media_type="application/json")


class _Streamed(StreamingResponse):
    def __init__(self, parts: AsyncIterator[bytes], source: AsyncGenerator[Any, None], media_type: str) -> None:
        super().__init__(parts, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=media_type)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):  # which cancels the work at once, however the answer ends
            await self.stream_response(send)


async def streamed(parts: AsyncGenerator[bytes, None], media_type: str) -> Response:
    """Waits for the first part, so that a refusal gets its status. A later error cuts the connection."""
    first = await anext(parts, b"")

    async def whole() -> AsyncIterator[bytes]:
        yield first
        async for part in parts:
            yield part

    return _Streamed(whole(), parts, media_type)


async def server_sent(events: AsyncGenerator[dict[str, Any] | None, None], done: bool = False) -> Response:
    """None says only that the work has started. An error after that is sent as an event."""

    async def lines() -> AsyncGenerator[bytes, None]:
        started = False
        try:
            async with aclosing(events):
                async for event in events:
                    started = True
                    name = f"event: {event['type']}\n" if event and "type" in event else ""
                    yield f"{name}data: {json.dumps(event)}\n\n".encode() if event else b""
        except ApiError as error:
            if not started:
                raise
            yield f"data: {json.dumps({**error.body, 'type': 'error', 'error': error.body})}\n\n".encode()
        else:
            yield b"data: [DONE]\n\n" * done

    return await streamed(lines(), "text/event-stream")
