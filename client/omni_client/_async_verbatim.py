"""Has a voice speak a text that comes from an asynchronous iterable."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import Any

from tritonclient.utils import InferenceServerException

from omni_client import _wire
from omni_client._segments import STOP_SECONDS, Segments, is_acknowledgement
from omni_client._types import Result
from omni_client._wire import Request

Events = AsyncGenerator[Result, None]
OpenStream = Callable[[Request, AsyncIterator[Request]], Any]  # takes the first request, and those that follow


class GrowingText:
    """Holds a text that is still being written. Each iteration gives all of it, from its start, as it grows."""

    def __init__(self) -> None:
        self.content = ""
        self.ended = False
        self._changed = asyncio.Event()

    def append(self, text: str, end: bool = False) -> None:
        self.content += text
        self.ended = end
        self._changed.set()
        self._changed = asyncio.Event()

    async def after(self, offset: int) -> str:
        """Waits until the text goes on beyond `offset` or has ended, and returns that part."""
        while len(self.content) <= offset and not self.ended:
            await self._changed.wait()
        return self.content[offset:]

    async def __aiter__(self) -> AsyncIterator[str]:
        offset = 0
        while part := await self.after(offset):
            offset += len(part)
            yield part


class AsyncUtterance:
    """Reads a text's parts in a task of its own, and keeps them, so that a refused attempt can be made again."""

    def __init__(self, open_stream: OpenStream, segments: Segments, parts: AsyncIterable[str]) -> None:
        self._open_stream = open_stream
        self._segments = segments
        self._text = GrowingText()
        self._reading = asyncio.create_task(self._read(parts))

    def close(self) -> None:
        self._reading.cancel()

    async def speak(self, with_retries: Callable[[Request, Callable[[Request], Events]], Events]) -> Events:
        """Yields the audio of all passages. An exception from the iterable stops the speech, and is raised here."""
        last = Result()
        while last.stats is None:
            first = self._segments.first(self._text.content, self._text.ended)
            async with aclosing(with_retries(first, self._attempt)) as events:
                async for event in events:
                    if event.stats is None:
                        yield event
                    else:
                        last = self._segments.end_passage(event, self._text.content)
            yield last

    async def _attempt(self, first: Request) -> Events:
        self._segments.begin_attempt()
        is_answered: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        responses = self._open_stream(first, self._requests(is_answered))
        # gRPC cancels a stream if a task that waits for its next response is cancelled, so each read has its own task.
        reading = asyncio.ensure_future(anext(responses, None))
        last = None
        try:
            while last is None:
                await self._wait_for(reading)
                event = _event_of(reading.result())
                reading = asyncio.ensure_future(anext(responses, None))
                if event.stats is None:
                    yield event
                elif not is_acknowledgement(event):
                    last = event
        finally:
            is_answered.set_result(last is not None)
            await _read_to_end(responses, reading)
        yield last

    async def _read(self, parts: AsyncIterable[str]) -> None:
        async for part in parts:
            if not isinstance(part, str):
                raise TypeError(f"prompt: each part must be a string, not {type(part).__name__}")
            part.encode()  # raises for invalid Unicode here, where gRPC would only cancel the call
            self._text.append(part)
        self._text.append("", end=True)

    async def _wait_for(self, response: asyncio.Future[Any]) -> None:
        if not self._reading.done():
            await asyncio.wait([response, self._reading], return_when=asyncio.FIRST_COMPLETED)
        if self._reading.done():
            self._reading.result()
        await asyncio.wait([response])

    async def _requests(self, is_answered: asyncio.Future[bool]) -> AsyncIterator[Request]:
        """Yields the requests after the first. Parts that have piled up go as one segment."""
        text = self._text
        while not (is_answered.done() or self._segments.has_sent_passage):
            if segment := self._segments.following(text.content, text.ended):
                yield segment
                continue
            news: asyncio.Future[Any] = asyncio.ensure_future(text.after(len(text.content)))
            try:
                await asyncio.wait([news, is_answered], return_when=asyncio.FIRST_COMPLETED)
            finally:
                news.cancel()
        if not await asyncio.shield(is_answered):
            yield self._segments.interruption()


def _event_of(item: tuple[Any, InferenceServerException | None] | None) -> Result:
    if item is None:
        raise _wire.cut_short()
    response, error = item
    if error:
        raise _wire.grpc_error(error.message())
    return _wire.from_tensors(response)


async def _read_to_end(responses: Any, reading: asyncio.Future[Any]) -> None:
    async def read() -> None:
        with suppress(InferenceServerException):
            if await reading:
                async for _ in responses:
                    pass

    try:
        await asyncio.wait([asyncio.ensure_future(read())], timeout=STOP_SECONDS)
    finally:
        responses.cancel()
