"""What belongs to the request under way."""

from contextvars import ContextVar

CALL: ContextVar[dict[str, str]] = ContextVar("call")  # what Triton is told of it
