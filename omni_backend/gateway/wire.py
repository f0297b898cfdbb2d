"""Reads request bodies and sends responses, in the ways that all routes share."""

import base64
import binascii
import json
import re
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
from omni_backend.gateway.fields import FailFastList, Json, StrictModel, ignored, refused

B = TypeVar("B", bound=StrictModel)

MAX_VALUES = 200_000
# OpenAI takes 300,000 token ids in one request for embeddings, and LangChain fills its requests up to that number.
MAX_VALUES_BY_PATH = {"/v1/embeddings": 320_000}
WHITE_SPACE = string.whitespace.encode()
NO_STORE = "this server keeps nothing"
NO_FILES = "this server has no files to name; send the file itself"
COMMON_PARAMETERS = ("seed", "priority", "timeout", "cache_salt", "lora", "stages", "outputs")


class GraphOptions(BaseModel):
    """Holds the fields that address the stages and the outputs of a pipeline by their names."""

    stages: Json | None = None  # The pipeline checks it. pydantic's errors would put the user's keys in the log.
    outputs: FailFastList[str] | None = None


class Body(StrictModel, GraphOptions):
    """Holds the fields that every generation route takes."""

    model: str | None = None
    seed: int | None = None
    priority: int | None = None
    timeout: float | None = None
    cache_salt: str | None = None
    lora: Any = None

    UNUSED = ignored("user", "safety_identifier", "request_id", "session_id", "service_tier") | {
        "watermarking": refused("nothing here is watermarked", False),
        "vllm_xargs": refused("no extension reads them"),
    }

    @field_validator("seed")
    @classmethod
    def _unsigned(cls, seed: int) -> int | None:
        """Wraps a negative 64-bit seed around. As in vLLM and llama.cpp, -1 asks for a random seed."""
        if seed == -1:
            return None
        if -(2**63) <= seed < 0:
            return seed % 2**64
        return seed

    def parameters(self, *models: type[BaseModel]) -> dict[str, Any]:
        """Returns the common fields and those of the given base classes, where they are set, as Triton's parameters."""
        names = list(COMMON_PARAMETERS)
        for model in models:
            names += model.model_fields
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def check_count(document: bytes, path: str = "") -> None:
    """Refuses a JSON document with too many values, before it is parsed.

    Parsing and validating a value can take hundreds of times its size in memory. Each value follows a comma or an
    opening bracket, so those are counted.
    """
    limit = MAX_VALUES_BY_PATH.get(path, MAX_VALUES)

    def count_marks(text: bytes) -> int:
        return text.count(b",") + text.count(b"[") + text.count(b"{")

    if count_marks(document) <= limit:
        return
    # The marks inside strings do not count. Finding the strings by their quotes works only in UTF-8, and JSON in any
    # other encoding has zero bytes.
    if b"\0" not in document:
        max_quotes = 2 * limit
        unescaped = document.replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = unescaped.split(b'"', max_quotes)
        outside_strings = parts[::2]
        if len(parts) <= max_quotes and count_marks(b"".join(outside_strings)) <= limit:
            return
    raise ApiError(413, f"the JSON has more than the limit of {limit} values")


def parse_json(document: str | bytes, name: str) -> Any:
    """Parses JSON from a client, or raises a 400. `name` is what the error calls the document, such as "body"."""
    try:
        return json.loads(document)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the {name} is not valid JSON: {error}") from None


def inline_file(field: str, text: str) -> bytes:
    """Decodes a file that a request holds as base64, either bare or in a data URL."""
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    try:
        return base64.b64decode(text.encode("ascii").translate(None, WHITE_SPACE), validate=True)
    except (binascii.Error, ValueError):
        raise bad(field, "must be base64 or a data: URL; this server fetches no URL and opens no path") from None


def to_base64(file: bytes) -> str:
    return base64.b64encode(file).decode()


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").startswith("multipart/form-data")


async def read_json(request: Request, model: type[B]) -> B:
    """Returns a JSON body as `model`, for a route that also takes a form."""
    try:
        return model.model_validate_json(await request.body())
    except ValidationError as error:
        raise from_validation(error.errors()) from None


async def read_form(
    request: Request, model: type[B], *required: str, optional: Sequence[str] = ()
) -> tuple[B, dict[str, list[bytes]]]:
    """Returns a multipart form's fields as `model`, and the files of each required and optional file field.

    An optional field may have at most one file.
    """
    file_fields = [*required, *optional]
    fields: dict[str, Any] = {}
    files: dict[str, list[bytes]] = {name: [] for name in file_fields}
    list_fields = {name for name, field in model.model_fields.items() if get_origin(field.annotation) is list}
    list_fields.add("outputs")
    async with request.form(max_files=16, max_fields=64) as form:
        for key, value in form.multi_items():
            name = key.partition("[")[0]  # OpenAI's clients send a list's items as name[]
            if name in files:
                if key.endswith("[file_id]"):
                    raise bad(f"{name}.file_id", NO_FILES)
                content = await value.read() if isinstance(value, UploadFile) else inline_file(name, value)
                files[name].append(content)
            elif name == "stages" and isinstance(value, str):
                _add_to_stages(fields, key, value)
            elif name in list_fields:
                fields.setdefault(name, []).append(value)
            else:
                fields[name] = value
    for name, contents in files.items():
        if name in required and not contents:
            raise bad(name, "is required")
        if name in optional and len(contents) > 1:
            raise bad(name, "must be one file")
    try:
        return model.model_validate(fields), files
    except ValidationError as error:
        raise from_validation(error.errors()) from None


def _add_to_stages(fields: Json, key: str, value: str) -> None:
    """Adds a form's entry to the field `stages`. The entry has all of it as JSON, or else one parameter.

    OpenAI's clients send a parameter as stages[STAGE][PARAMETER], and add [] to that for each item of a list.
    """
    if key == "stages":
        check_count(value.encode())
        given = parse_json(value, "field stages")
        if not (isinstance(given, dict) and all(isinstance(parameters, dict) for parameters in given.values())):
            raise bad("stages", "must map stages' names to their parameters")
        fields.setdefault("stages", {}).update(given)
        return
    parts = re.fullmatch(r"stages\[(?P<stage>[^\]]+)\]\[(?P<parameter>[^\]]+)\](?P<is_item>\[\])?", key)
    if parts is None:
        raise bad("stages", "in a form, a parameter that is an object needs all of stages as one JSON string")
    parameters = fields.setdefault("stages", {}).setdefault(parts["stage"], {})
    name = parts["parameter"]
    if not parts["is_item"]:
        parameters[name] = value
    elif isinstance(parameters.get(name), list):
        parameters[name].append(value)
    else:
        parameters[name] = [value]


def form_schema(form_model: type[BaseModel], *required: str, optional: Sequence[str] = ()) -> dict[str, Any]:
    """Returns the OpenAPI description of the body of a route that uses `read_form`."""
    form = _inline_schema(form_model)
    form["properties"] |= {name: {"type": "string", "format": "binary"} for name in (*required, *optional)}
    form["required"] = [*form.get("required", ()), *required]
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": form}}}}


def form_or_json_schema(
    form_model: type[BaseModel], json_model: type[BaseModel], *required: str, optional: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns the OpenAPI description of the body of a route that uses `read_form` and `read_json`."""
    schema = form_schema(form_model, *required, optional=optional)
    schema["requestBody"]["content"]["application/json"] = {"schema": _inline_schema(json_model)}
    return schema


def _inline_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Returns a model's JSON schema without references, which would lead nowhere inside the OpenAPI document."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def resolve(part: dict[str, Any]) -> dict[str, Any]:
        return definitions[part["$ref"].rpartition("/")[2]] if "$ref" in part else part

    return json.loads(json.dumps(schema), object_hook=resolve)


def as_json(content: object) -> Response:
    return Response(json.dumps(content), media_type="application/json")


class _Streamed(StreamingResponse):
    """Streams a response, and closes its source however the response ends, which cancels the work in Triton."""

    def __init__(self, parts: AsyncIterator[bytes], source: AsyncGenerator[Any, None], media_type: str) -> None:
        super().__init__(parts, headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=media_type)
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await self.stream_response(send)


async def streamed(parts: AsyncGenerator[bytes, None], media_type: str) -> Response:
    """Streams the parts. It waits for the first, so that a refusal gets its status code.

    An error after the first part closes the connection.
    """
    first = await anext(parts, b"")

    async def all_parts() -> AsyncIterator[bytes]:
        yield first
        async for part in parts:
            yield part

    return _Streamed(all_parts(), parts, media_type)


async def server_sent(
    events: AsyncGenerator[dict[str, Any] | None, None], done: bool = False, named: bool = True
) -> Response:
    """Streams server-sent events, and then `[DONE]` if `done` is set.

    An event of None sends only the response's headers, to show that the work has started. An error after the first
    event is sent as an event. With `named`, an event's `type` is also sent as its name.
    """

    async def lines() -> AsyncGenerator[bytes, None]:
        started = False
        try:
            async with aclosing(events):
                async for event in events:
                    started = True
                    if not event:
                        yield b""
                        continue
                    name = f"event: {event['type']}\n" if named and "type" in event else ""
                    yield f"{name}data: {json.dumps(event)}\n\n".encode()
        except ApiError as error:
            if not started:
                raise
            error_event = {**error.body, "type": "error", "error": error.body}
            yield f"data: {json.dumps(error_event)}\n\n".encode()
        else:
            yield b"data: [DONE]\n\n" if done else b""

    return await streamed(lines(), "text/event-stream")
