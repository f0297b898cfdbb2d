"""Parses large request bodies on another thread. On the event loop, each would stop every stream for up to a second."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar, get_type_hints

from fastapi import Request
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.responses import Response

from omni_backend.gateway.errors import from_validation
from omni_backend.gateway.wire import parse_json

T = TypeVar("T")

LARGE_BYTES = 64 << 10  # parsing a smaller body takes at most a few milliseconds
# With more threads, the event loop would wait for the GIL behind each of them.
_parser = ThreadPoolExecutor(1, "omni-parse")


async def parse(size: int, function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function whose work grows with a body of `size` bytes, on the parsing thread if the body is large."""
    if size < LARGE_BYTES:
        return function(*arguments)
    loop = asyncio.get_running_loop()
    return await loop.run_in_executor(_parser, copy_context().run, function, *arguments)


async def parse_for(request: Request, function: Callable[..., T], *arguments: Any) -> T:
    """Does what `parse` does, for the size of the request's body."""
    return await parse(len(await request.body()), function, *arguments)


class LargeBodyRoute(APIRoute):
    """Validates a route's parameter `body` on the parsing thread if the body is large."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        model = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            content = await request.body()
            if len(content) >= LARGE_BYTES:
                body = await parse(len(content), _validate, model, content)
                request = _ValidatedRequest(request, content, body)
            return await handler(request)

        return handle


class _ValidatedRequest(Request):
    """Gives FastAPI a model in place of parsed JSON. pydantic does not validate a model again."""

    def __init__(self, request: Request, content: bytes, model: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._content = content
        self._model = model

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> BaseModel:
        return self._model


def _validate(model: type[BaseModel], content: bytes) -> BaseModel:
    fields = parse_json(content, "body")
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise from_validation(error.errors()) from None
