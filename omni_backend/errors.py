"""The errors and warnings that users see."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum

log = logging.getLogger(__name__)
_warnings: ContextVar[list[str]] = ContextVar("warnings")


class Code(Enum):
    """Named as in Triton."""

    INVALID_ARG = "INVALID_ARG"
    UNAVAILABLE = "UNAVAILABLE"
    CANCELLED = "CANCELLED"
    INTERNAL = "INTERNAL"


class RequestError(Exception):
    """Ends one request. The message goes to its client."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class StartError(Exception):
    """A setting, a checkpoint or the machine keeps the server from starting."""


def invalid(field: str, cause: str) -> RequestError:
    return RequestError(Code.INVALID_ARG, f"{field}: {cause}")


def warn(field: str, cause: str) -> None:
    """Of the request that is being prepared: something was accepted and had no effect, or was cut."""
    _warnings.get([]).append(f"{field}: {cause}")


def warnings_so_far() -> list[str]:
    return list(dict.fromkeys(_warnings.get([])))


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    token = _warnings.set([])
    try:
        yield _warnings.get()
    finally:
        _warnings.reset(token)


def as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("a request failed", exc_info=error)
    return RequestError(Code.INTERNAL, f"the model failed with {type(error).__name__}; the server's log has more")


def shown(value: object) -> str:
    """A user's value as it may stand in a message or a log line: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
