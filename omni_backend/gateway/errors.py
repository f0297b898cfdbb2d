"""OpenAI's error bodies and status codes."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from omni_backend.errors import shown
from omni_backend.gateway.context import CALL
from omni_backend.host.logs import without_user_text
from omni_client import OmniError

log = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_STATUSES = {"INVALID_ARG": 400, "NOT_FOUND": 503, "UNAVAILABLE": 503, "CANCELLED": 503}
# The server's name for a field, where OpenAI's differs.
_FIELDS = {
    **dict.fromkeys(("height", "width", "height and width"), "size"),
    "num_previews": "partial_images",
    "transcription_prompt": "prompt",
    "transcription_temperature": "temperature",
    "timestamps": "timestamp_granularities",
}
_PYDANTIC_WORDS = (
    ("^Field required", "is required"),
    (r"^\w+ should", "must"),
    ("(, unable to .*| after validation.*| or (instance|object) .*)$", ""),
    ("a valid dictionary", "an object"),
    ("a valid integer", "an integer"),
    ("a valid ", "a "),
)


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"message": message, "type": kind, "param": param, "code": code or _CODES.get(status)}

    def renamed(self, field: str) -> "ApiError":
        """Returns the same refusal for a route that has another name for the refused field."""
        cause = str(self).removeprefix(f"{self.param}: ")
        return ApiError(self.status, f"{field}: {cause}", field, self.code)

    def note(self) -> None:
        """Logs the refusal with its cause."""
        request_id = CALL.get({}).get("request_id")
        log.warning("request %s refused with %d: %s", request_id, self.status, without_user_text(str(self)))

    def response(self) -> Response:
        self.note()
        headers = {429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}
        return Response(json.dumps({"error": self.body}), self.status, headers.get(self.status), "application/json")


def bad(field: str, cause: str) -> ApiError:
    return ApiError(400, f"{field}: {cause}", field)


def key_refused_by_triton() -> ApiError:
    """The fault is the operator's, so the client must not get a 401."""
    return ApiError(502, "Triton refused the gateway's API key; start both with the same one")


def from_triton(error: OmniError, prompt_field: str) -> ApiError:
    if error.code == "UNAUTHENTICATED":
        return key_refused_by_triton()
    message = str(error)
    status = _STATUSES.get(error.code or "", 500)
    if message.startswith("the queue is full"):
        return ApiError(429, message)
    if status != 400 or not (found := re.fullmatch(r"([\w .\[\]]+): (.*)", message, re.S)):
        return ApiError(status, message)
    field = api_field(found[1], prompt_field)
    if limit := re.search(r"max_model_len (?:is|of) (\d+)$", found[2]):  # clients look for OpenAI's very words
        cause = f"{found[2]}. This model's maximum context length is {limit[1]} tokens."
        return ApiError(400, f"{field}: {cause}", field, "context_length_exceeded")
    return bad(field, found[2])


def api_field(field: str, prompt_field: str) -> str:
    return prompt_field if field in ("text_input", "prompt_token_ids") else _FIELDS.get(field, field)


def from_validation(problems: Sequence[Any]) -> ApiError:
    """Of a value that fits no member of a union, the complaint that got furthest says the most."""
    problem = max(problems, key=lambda each: (len(each["loc"]), each["type"] == "refused"))
    kind = problem["type"]
    facts = problem.get("ctx", {})
    if kind == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {facts.get('error', problem['msg'])}")
    parts = [str(part) for part in problem["loc"]]
    if parts[:1] in (["body"], ["query"]):
        del parts[0]
    last = parts.pop() if kind == "extra_forbidden" else facts.get("field")
    parts = [part for part in parts if re.fullmatch(r"[a-z_\d]+", part) and part not in ("str", "int", "none")]
    if kind.startswith("union_tag"):
        expected = facts.get("expected_tags")
        return bad(".".join([*parts, "type"]), f"must be one of {expected}" if expected else "is required")
    if last is not None:
        name = last if re.fullmatch(r"[\w.-]{1,80}", last) else shown(last)
        return bad(".".join([*parts, name]), facts.get("cause", "is not supported"))
    cause = problem["msg"].removeprefix("Value error, ")
    for theirs, ours in _PYDANTIC_WORDS:
        cause = re.sub(theirs, ours, cause)
    return bad(".".join(parts) or "body", cause)
