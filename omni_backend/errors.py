"""Defines the errors and warnings that users see."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum

log = logging.getLogger(__name__)
_warnings: ContextVar[list[str]] = ContextVar("warnings")

MAX_SHOWN_CHARACTERS = 80


class Code(Enum):
    """Lists the error codes that clients can get, under Triton's names."""

    INVALID_ARG = "INVALID_ARG"
    UNAVAILABLE = "UNAVAILABLE"
    CANCELLED = "CANCELLED"
    INTERNAL = "INTERNAL"


class Reason(Enum):
    """Tells apart errors that Triton gives the same code, and that callers treat differently."""

    QUEUE_FULL = "queue_full"
    SESSIONS_FULL = "sessions_full"
    TIMEOUT = "timeout"
    CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
    REFUSED_BY_GATE = "refused_by_gate"
    VOICE_NOT_FOUND = "voice_not_found"


@dataclass(frozen=True)
class ErrorDetails:
    """Holds what a program needs to know of an error, so that none has to read the message."""

    field: str | None = None  # the input or parameter that was refused
    reason: Reason | None = None
    max_model_len: int | None = None  # with CONTEXT_LENGTH_EXCEEDED


NO_DETAILS = ErrorDetails()


class RequestError(Exception):
    """Ends one request. The message is sent to the request's client."""

    def __init__(self, code: Code, message: str, details: ErrorDetails = NO_DETAILS) -> None:
        super().__init__(code, message, details)
        self.code = code
        self.message = message
        self.details = details

    def __str__(self) -> str:
        return self.message


class InvalidRequest(Exception):
    """Refuses a request. A stage's function raises it, and the request's client gets the message."""


class StartError(Exception):
    """Says that a setting, a checkpoint or the machine keeps the server from starting."""


def invalid(field: str, cause: str) -> RequestError:
    """Makes the error for a bad input or parameter."""
    return RequestError(Code.INVALID_ARG, f"{field}: {cause}", ErrorDetails(field=field))


def too_long(field: str, cause: str, max_model_len: int) -> RequestError:
    """Makes the error for a request that does not fit in the model's context."""
    details = ErrorDetails(field=field, reason=Reason.CONTEXT_LENGTH_EXCEEDED, max_model_len=max_model_len)
    return RequestError(Code.INVALID_ARG, f"{field}: {cause}", details)


def unavailable(message: str, reason: Reason | None = None) -> RequestError:
    return RequestError(Code.UNAVAILABLE, message, ErrorDetails(reason=reason))


def cancelled() -> RequestError:
    return RequestError(Code.CANCELLED, "the request was cancelled")


def warn(field: str, cause: str) -> None:
    """Warns the current request's client that a field was accepted but had no effect, or was truncated."""
    _warnings.get([]).append(f"{field}: {cause}")


def split_warning(warning: str) -> tuple[str, str]:
    """Returns a warning's field and cause. Warnings travel as the strings that `stats` shows to clients."""
    field, _, cause = warning.partition(": ")
    return field, cause


def warnings_so_far() -> list[str]:
    """Returns the current request's warnings, without duplicates."""
    return list(dict.fromkeys(_warnings.get([])))


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Yields the list to which `warn` appends inside this context."""
    token = _warnings.set([])
    try:
        yield _warnings.get()
    finally:
        _warnings.reset(token)


def as_request_error(error: Exception) -> RequestError:
    """Turns any exception into one that a client may see. The text of an unexpected one goes only to the log."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, InvalidRequest):
        return RequestError(Code.INVALID_ARG, str(error))
    log.error("a request failed", exc_info=error)
    return RequestError(Code.INTERNAL, f"the model failed with {type(error).__name__}; the server's log has more")


def shown(value: object) -> str:
    """Quotes, escapes and shortens a user's value, so that it is safe in a message or a log line."""
    text = repr(value)
    if len(text) <= MAX_SHOWN_CHARACTERS:
        return text
    return text[: MAX_SHOWN_CHARACTERS - len("...")] + "..."
