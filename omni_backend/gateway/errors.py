"""Turns refusals and faults into OpenAI's error bodies and status codes."""

import json
import logging
import re
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from omni_backend.errors import Reason, shown
from omni_backend.gateway.context import CALL
from omni_backend.host.logs import without_user_text
from omni_client import OmniError

log = logging.getLogger(__name__)

REFUSED_BY_GATE = "content_policy_violation"  # OpenAI's code for what its safety system refuses
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_STATUSES = {"INVALID_ARG": 400, "NOT_FOUND": 503, "UNAVAILABLE": 503, "CANCELLED": 503}
# OpenAI's name for each of the pipeline's fields that has another name there.
_FIELDS = {
    "height": "size",
    "width": "size",
    "height and width": "size",
    "num_previews": "partial_images",
    "transcription_prompt": "prompt",
    "transcription_temperature": "temperature",
    "timestamps": "timestamp_granularities",
}
# Patterns and replacements that reword pydantic's messages like our own. No decision depends on them.
_PYDANTIC_WORDS = (
    ("^Field required", "is required"),
    (r"^\w+ should", "must"),
    ("(, unable to .*| after validation.*| or (instance|object) .*)$", ""),
    ("a valid dictionary", "an object"),
    ("a valid integer", "an integer"),
    ("a valid ", "a "),
)


class ApiError(Exception):
    """Ends a request to the gateway with an HTTP status and OpenAI's error body."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        default_type = "invalid_request_error" if status < 500 else "server_error"
        error_type = _TYPES.get(status, default_type)
        self.body = {"message": message, "type": error_type, "param": param, "code": code or _CODES.get(status)}

    def renamed(self, field: str) -> "ApiError":
        """Returns the same refusal for a route that has another name for the refused field."""
        cause = str(self).removeprefix(f"{self.param}: ")
        return ApiError(self.status, f"{field}: {cause}", field, self.code)

    def write_to_log(self) -> None:
        """Logs the refusal with its cause."""
        request_id = CALL.get({}).get("request_id")
        log.warning("request %s refused with %d: %s", request_id, self.status, without_user_text(str(self)))

    def response(self) -> Response:
        self.write_to_log()
        content = json.dumps({"error": self.body})
        return Response(content, self.status, headers=_HEADERS.get(self.status), media_type="application/json")


def bad(field: str, cause: str) -> ApiError:
    """Makes the error for a bad field."""
    return ApiError(400, f"{field}: {cause}", field)


def key_refused_by_triton() -> ApiError:
    """Makes the error for a key that Triton refuses. That is the operator's fault, so the client gets no 401."""
    return ApiError(502, "Triton refused the gateway's API key; start both with the same one")


def from_triton(error: OmniError, prompt_field: str) -> ApiError:
    """Translates a pipeline's error. `prompt_field` is the route's name for the prompt."""
    if error.code == "UNAUTHENTICATED":
        return key_refused_by_triton()
    message = str(error)
    if error.reason == Reason.QUEUE_FULL.value:
        return ApiError(429, message)
    if error.reason == Reason.REFUSED_BY_GATE.value:
        return ApiError(400, message, code=REFUSED_BY_GATE)
    if error.reason == Reason.VOICE_NOT_FOUND.value:
        return ApiError(404, message, param=error.field, code=error.reason)
    if error.field is None:
        return ApiError(_STATUSES.get(error.code or "", 500), message)
    field = api_field(error.field, prompt_field)
    cause = message.removeprefix(f"{error.field}: ")
    if error.reason == Reason.CONTEXT_LENGTH_EXCEEDED.value:
        # Clients search the message for OpenAI's exact words.
        cause += f". This model's maximum context length is {error.max_model_len} tokens."
        return ApiError(400, f"{field}: {cause}", param=field, code="context_length_exceeded")
    return bad(field, cause)


def api_field(field: str, prompt_field: str) -> str:
    """Returns the name that a route has for one of the pipeline's fields."""
    if field in ("text_input", "prompt_token_ids"):
        return prompt_field
    return _FIELDS.get(field, field)


def from_validation(problems: Sequence[Any]) -> ApiError:
    """Translates pydantic's validation errors into one refusal."""
    # A value that fits no member of a union gets an error from each. The deepest one is the most specific.
    problem = max(problems, key=lambda each: (len(each["loc"]), each["type"] == "refused"))
    error_type = problem["type"]
    context = problem.get("ctx", {})
    if error_type == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {context.get('error', problem['msg'])}")

    path = [str(part) for part in problem["loc"]]
    if path and path[0] in ("body", "query"):
        del path[0]
    refused_key = path.pop() if error_type == "extra_forbidden" else context.get("field")
    path = [part for part in path if _is_field_or_index(part)]

    if error_type.startswith("union_tag"):
        expected = context.get("expected_tags")
        cause = f"must be one of {expected}" if expected else "is required"
        return bad(".".join([*path, "type"]), cause)
    if refused_key is not None:
        name = refused_key if re.fullmatch(r"[\w.-]{1,80}", refused_key) else shown(refused_key)
        return bad(".".join([*path, name]), context.get("cause", "is not supported"))
    cause = problem["msg"].removeprefix("Value error, ")
    for pattern, replacement in _PYDANTIC_WORDS:
        cause = re.sub(pattern, replacement, cause)
    return bad(".".join(path) or "body", cause)


def _is_field_or_index(part: str) -> bool:
    """Tells the real parts of an error's location from the names of a union's members, which pydantic adds."""
    return bool(re.fullmatch(r"[a-z_\d]+", part)) and part not in ("str", "int", "none")
