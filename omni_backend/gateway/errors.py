"""OpenAI's error bodies and status codes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from omni_backend.errors import shown
from omni_client import OmniError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_STATUSES = {"INVALID_ARG": 400, "NOT_FOUND": 503, "UNAVAILABLE": 503, "CANCELLED": 503}
# The server's name for a field, where OpenAI's differs.
_FIELDS = {"height": "size", "width": "size", "height and width": "size", "num_previews": "partial_images"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body = {"message": message, "type": kind, "param": param, "code": code or _CODES.get(status)}

    def response(self) -> Response:
        headers = {429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}
        return Response(json.dumps({"error": self.body}), self.status, headers.get(self.status), "application/json")


def bad(field: str, cause: str) -> ApiError:
    return ApiError(400, f"{field}: {cause}", field)


def from_triton(error: OmniError, prompt_field: str) -> ApiError:
    message, status = str(error), _STATUSES.get(error.code or "", 500)
    if message.startswith("the queue is full"):
        return ApiError(429, message)
    if status == 400 and (found := re.fullmatch(r"([\w .\[\]]+): (.*)", message, re.S)):
        return bad({**_FIELDS, "text_input": prompt_field}.get(found[1], found[1]), found[2])
    return ApiError(status, message)


def from_validation(problems: Sequence[Any]) -> ApiError:
    """Of a value that fits no member of a union, the complaint that got furthest says the most."""
    problem = max(problems, key=lambda each: len(each["loc"]))
    if problem["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {problem.get('ctx', {}).get('error', problem['msg'])}")
    parts = [str(part) for part in problem["loc"]]
    if parts[:1] == ["body"]:
        del parts[0]
    last = parts.pop() if problem["type"] == "extra_forbidden" else None
    parts = [part for part in parts if re.fullmatch(r"[a-z_\d]+", part) and part not in ("str", "int", "none")]
    if last is not None:
        name = last if re.fullmatch(r"[\w.-]{1,80}", last) else shown(last)
        return bad(".".join([*parts, name]), "is not supported")
    return bad(".".join(parts) or "body", problem["msg"].removeprefix("Value error, "))
