"""The errors that users see."""

from enum import Enum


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


def shown(value: object) -> str:
    """A user's value as it may stand in a message or a log line: quoted, escaped and short."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
