"""Holds the context of the HTTP request that is being handled."""

from contextvars import ContextVar

# The request's id and its `traceparent`, which go to Triton with every call that the request makes.
CALL: ContextVar[dict[str, str]] = ContextVar("call")
