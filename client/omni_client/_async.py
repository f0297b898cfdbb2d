"""Implements the client for asyncio."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, aclosing, closing, suppress
from typing import Any, Self

import aiohttp
import tritonclient.grpc.aio as triton_grpc
import tritonclient.http.aio as triton_http

from omni_client import _map, _snapshot, _wire
from omni_client._async_verbatim import AsyncUtterance
from omni_client._retry import Ticket, WaitingLines
from omni_client._segments import Segments
from omni_client._types import OmniError, Result
from omni_client._voices import Recording
from omni_client._wire import ImageInput, Prompt, Request


class _Grpc:
    """Calls Triton through tritonclient's asyncio client for gRPC."""

    def __init__(self, address: str, key_headers: dict[str, str]) -> None:
        self._key_headers = key_headers
        self._client = triton_grpc.InferenceServerClient(address, channel_args=_wire.CHANNEL_OPTIONS)

    async def metadata(self, model: str, timeout: float) -> Any:
        return await self._client.get_model_metadata(
            model, headers=self._key_headers, as_json=True, client_timeout=timeout
        )

    async def infer(self, request: Request) -> Any:
        return await self._client.infer(
            request.model,
            request.tensors(triton_grpc),
            request_id=request.id,
            client_timeout=request.timeout,
            headers={**request.headers, **self._key_headers},
            parameters=_wire.REQUEST_PARAMETERS,
        )

    def open_stream(self, first: Request, following: AsyncIterator[Request]) -> Any:
        def arguments(request: Request) -> dict[str, Any]:
            return {
                "model_name": request.model,
                "request_id": request.id,
                "parameters": {**_wire.REQUEST_PARAMETERS, **request.headers},
                "inputs": request.tensors(triton_grpc),
            }

        async def requests() -> AsyncIterator[dict[str, Any]]:
            yield arguments(first)
            async for request in following:
                yield arguments(request)

        return self._client.stream_infer(requests(), first.timeout, {**first.headers, **self._key_headers})

    async def stream(self, request: Request) -> AsyncGenerator[Result, None]:
        async def read_to_end() -> None:
            """Waits for the stream's end, because a cancel just as it ends can crash Triton 2.51."""
            async for _ in responses:
                pass

        responses = self.open_stream(request, following=_as_async(()))
        try:
            async for response, error in responses:
                if error:
                    await read_to_end()
                    raise _wire.grpc_error(error.message())
                event = _wire.from_tensors(response)
                if event.stats is not None:
                    await read_to_end()
                yield event
        finally:
            responses.cancel()

    async def close(self) -> None:
        await self._client.close()


class _Http:
    """Calls Triton with aiohttp. tritonclient's own session cannot stream, and has one timeout for all requests."""

    def __init__(self, address: str, key_headers: dict[str, str]) -> None:
        connector = aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(f"http://{address}", connector=connector, headers=key_headers)

    async def metadata(self, model: str, timeout: float) -> Any:
        async with self._session.get(_wire.model_path(model), timeout=aiohttp.ClientTimeout(timeout)) as response:
            _wire.check_status(response.status, await response.read())
            return await response.json()

    async def infer(self, request: Request) -> Any:
        body, size = triton_http.InferenceServerClient.generate_request_body(
            request.tensors(triton_http), request_id=request.id, parameters=_wire.REQUEST_PARAMETERS
        )
        async with self._session.post(
            f"{_wire.model_path(request.model)}/infer",
            data=body,
            headers={_wire.HEADER_LENGTH: str(size), **request.headers},
            timeout=aiohttp.ClientTimeout(request.timeout),
        ) as response:
            return _wire.parse_infer(response.status, await response.read(), response.headers.get(_wire.HEADER_LENGTH))

    async def stream(self, request: Request) -> AsyncGenerator[Result, None]:
        path = f"{_wire.model_path(request.model)}/generate_stream"
        timeout = aiohttp.ClientTimeout(request.timeout)
        async with self._session.post(path, data=request.json, headers=request.headers, timeout=timeout) as response:
            line = bytearray()  # a line that holds an image is too long for aiohttp's own line reader
            async for chunk in response.content.iter_any():
                *line_ends, rest = chunk.split(b"\n")
                for line_end in line_ends:
                    if event := _wire.from_line(bytes(line + line_end), response.status):
                        yield event
                    line.clear()
                line += rest
            if event := _wire.from_line(bytes(line), response.status):
                yield event

    async def close(self) -> None:
        await self._session.close()


class AsyncClient:
    """Calls the models of one Triton server from asyncio.

    Further keyword arguments of a method are sampling parameters. A failure raises OmniError.
    """

    def __init__(
        self,
        url: str = "grpc://localhost:8001",
        *,
        timeout: float = _wire.DEFAULT_TIMEOUT,
        api_key: str | None = None,
        retry: bool = True,
    ) -> None:
        """With `retry`, a request that meets a full queue waits for room, within its timeout."""
        self._lines = WaitingLines(retry)
        self._scheme, self._address = _wire.split_url(url)
        self._key_headers = _wire.key_headers(api_key, self._scheme)
        self._timeout = timeout
        self._opened: _Grpc | _Http | None = None
        self._has_text_output: dict[str, bool] = {}  # by model

    async def image(
        self,
        prompt: str = "",
        *,
        images: Sequence[ImageInput] = (),
        mask: ImageInput | None = None,
        model: str = "image",
        **parameters: Any,
    ) -> Result:
        """Generates or edits images. `mask` is transparent, or else white, where the first image is to change.

        A pipeline that starts with a transcription takes the parameter `audio` in place of a prompt.
        """
        return await self._infer(model, prompt, images, parameters | {"mask": mask}, has_text_output=False)

    async def video(
        self, prompt: str = "", *, images: Sequence[ImageInput] = (), model: str = "video", **parameters: Any
    ) -> Result:
        """Generates a video. An input image becomes its first frame."""
        return await self._infer(model, prompt, images, parameters, has_text_output=False)

    async def text(
        self, prompt: Prompt = "", *, images: Sequence[ImageInput] = (), model: str = "text", **parameters: Any
    ) -> Result:
        """Generates text for a prompt or a list of messages. The result does not repeat the prompt.

        The parameter `videos` is a file's content or path, or a list of them.
        """
        return await self._infer(model, prompt, images, parameters, has_text_output=True)

    async def speech(
        self, prompt: Prompt = "", *, images: Sequence[ImageInput] = (), model: str = "speech", **parameters: Any
    ) -> Result:
        """Calls a speech pipeline. `audio` and `videos` are each a file's content or path, or a list of them."""
        return await self._infer(model, prompt, images, parameters, has_text_output=True)

    async def voices(self, *, model: str = "speech") -> list[str]:
        """Returns the names of the built-in voices, and then those of the stored ones."""
        result = await self._infer(model, "", (), {"list_voices": True}, has_text_output=False)
        return (result.stats or {})["voices"]

    async def store_voice(
        self, name: str, ref_audio: Recording, ref_text: str = "", *, model: str = "speech", **parameters: Any
    ) -> dict[str, Any]:
        """Stores a voice on the server, in place of any with this name, and returns its description.

        `ref_audio` is a file's content, its path, or samples with their rate. `ref_text` is what is said in it.
        """
        parameters |= {"store_voice": name, "ref_audio": ref_audio, "ref_text": ref_text}
        result = await self._infer(model, "", (), parameters, has_text_output=False)
        return (result.stats or {})["voice"]

    async def delete_voice(self, name: str, *, model: str = "speech") -> None:
        await self._infer(model, "", (), {"delete_voice": name}, has_text_output=False)

    async def embed(self, texts: str | Sequence[str], *, model: str = "embedding", **parameters: Any) -> Result:
        """Computes an embedding for each text. The result's `embeddings` has a row for each."""
        return await self._infer(model, "", (), _wire.texts_to_embed(texts, parameters), has_text_output=False)

    async def rerank(self, query: str, texts: Sequence[str], *, model: str = "embedding", **parameters: Any) -> Result:
        """Scores each text's relevance to the query. The result's `scores` are in the order of the texts."""
        return await self.embed(texts, model=model, query=query, **parameters)

    async def stream(
        self,
        model: str,
        prompt: Prompt | AsyncIterable[str] = "",
        *,
        images: Sequence[ImageInput] = (),
        **parameters: Any,
    ) -> AsyncGenerator[Result, None]:
        """Yields a request's events as they arrive. Closing the generator early cancels the request.

        With `verbatim`, the prompt may be an asynchronous iterable of a text's parts, which are spoken as they come.
        """
        model = _wire.stream_model(model)
        with ExitStack() as cleanup:
            if isinstance(prompt, AsyncIterable):
                transport = self._transport
                if not (parameters.get("verbatim") and isinstance(transport, _Grpc)) or images:
                    raise ValueError("prompt: an asynchronous iterable needs verbatim and grpc://, and no images")
                segments = Segments(model, parameters, self._timeout)
                utterance = cleanup.enter_context(closing(AsyncUtterance(transport.open_stream, segments, prompt)))
                events = utterance.speak(self._stream_with_retries)
            else:
                has_text = await self._declares_text(model)
                request = _wire.build(
                    model, prompt, images, parameters, has_text_output=has_text, timeout=self._timeout
                )
                events = self._stream_with_retries(request, self._transport.stream)
            async with aclosing(events):
                async for event in events:
                    yield event

    async def _stream_with_retries(
        self, request: Request, attempt: Callable[[Request], AsyncGenerator[Result, None]]
    ) -> AsyncGenerator[Result, None]:
        finished = False
        woken = asyncio.Event()
        with self._lines.ticket(request, woken.set) as ticket:
            while True:
                await _wait_for_turn(ticket, woken)
                try:
                    with _translated():
                        async with aclosing(attempt(ticket.request)) as events:
                            async for event in events:
                                ticket.has_output = True
                                finished = event.stats is not None
                                yield event
                    break
                except OmniError as error:
                    if not ticket.retry_after(error):
                        raise
        if not finished:
            raise _wire.cut_short()

    def map(
        self, method: str, prompts: Iterable[Any] | AsyncIterable[Any], /, *, progress: bool = True, **parameters: Any
    ) -> AsyncGenerator[Result, None]:
        """Does what `Client.map` does, for `async for`. The prompts may come from an asynchronous iterable."""
        _map.check_items(prompts)
        parameters = _snapshot.of_shared(parameters)
        parameters["model"] = _map.pipeline_of(method, parameters)
        values = aiter(prompts) if isinstance(prompts, AsyncIterable) else _as_async(iter(prompts))
        return self._run_map(method, values, parameters, _map.count_of(prompts), progress)

    async def close(self) -> None:
        opened = self._opened
        self._opened = None
        if opened:
            await opened.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    @property
    def _transport(self) -> _Grpc | _Http:
        if self._opened is None:  # a transport must be made inside the event loop, so not in __init__
            transport_class = _Grpc if self._scheme == "grpc" else _Http
            self._opened = transport_class(self._address, self._key_headers)
        return self._opened

    async def _infer(
        self,
        model: str,
        prompt: Prompt,
        images: Sequence[ImageInput],
        parameters: dict[str, Any],
        has_text_output: bool,
    ) -> Result:
        request = _wire.build(model, prompt, images, parameters, has_text_output=has_text_output, timeout=self._timeout)
        woken = asyncio.Event()
        with self._lines.ticket(request, woken.set) as ticket:
            while True:
                await _wait_for_turn(ticket, woken)
                try:
                    with _translated():
                        return _wire.from_tensors(await self._transport.infer(ticket.request))
                except OmniError as error:
                    if not ticket.retry_after(error):
                        raise

    async def _declares_text(self, model: str) -> bool:
        if model not in self._has_text_output:
            with _translated():
                metadata = await self._transport.metadata(model, self._timeout)
            self._has_text_output[model] = _wire.has_text_output(metadata)
        return self._has_text_output[model]

    async def _call_pipeline(
        self, prompt: Prompt = "", *, model: str, images: Sequence[ImageInput] = (), **parameters: Any
    ) -> Result:
        """Calls a pipeline of any kind."""
        return await self._infer(model, prompt, images, parameters, await self._declares_text(model))

    async def _run_map(
        self, method: str, values: AsyncIterator[Any], parameters: dict[str, Any], total: int | None, progress: bool
    ) -> AsyncGenerator[Result, None]:
        description = (await self._call_pipeline(model=parameters["model"], describe=True)).stats or {}
        call = getattr(self, method) if method in _map.DEFAULT_MODELS else self._call_pipeline
        outcomes: deque[tuple[_map.Item, Result | BaseException]] = deque()
        changed = asyncio.Event()  # set when a request has ended, or a prompt has been read
        may_read = asyncio.Event()
        tasks: set[asyncio.Task[None]] = set()

        async def send(item: _map.Item) -> None:
            try:
                outcomes.append((item, await call(*item.args, **item.kwargs)))
            except (Exception, asyncio.CancelledError) as error:  # gRPC cancels the calls of a client that is closed
                outcomes.append((item, error))
            changed.set()

        async def read() -> None:
            """Reads in a task of its own, so that no result waits for the next prompt."""
            try:
                while True:
                    while not state.wants_item:
                        may_read.clear()
                        await may_read.wait()
                    if item := state.add(await anext(values)):
                        start(send(item))
                    changed.set()
            except StopAsyncIteration:
                state.end_items()
            except (Exception, asyncio.CancelledError) as error:
                state.end_items(error)
            changed.set()

        def start(coroutine: Coroutine[Any, Any, None]) -> None:
            task = asyncio.create_task(coroutine)
            tasks.add(task)
            task.add_done_callback(tasks.discard)

        state = _map.MapState(description, parameters, total, progress)
        start(read())
        try:
            while not state.done:
                if state.must_check_health and not state.has_result:
                    await self._wait_for_restart(parameters["model"])
                    state.must_check_health = False
                while item := state.next_to_resend():
                    start(send(item))
                may_read.set()
                if state.has_result:
                    await asyncio.sleep(0)  # lets the requests go on, even if the reader never awaits anything else
                    yield state.next_result()
                else:
                    await changed.wait()
                    changed.clear()
                while outcomes:
                    state.finish(*outcomes.popleft())
            state.raise_iterable_error()
        finally:
            state.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _wait_for_restart(self, model: str) -> None:
        """Returns once a pipeline is healthy. Raises its error if it does not become so."""
        deadline = time.monotonic() + _map.RESTART_SECONDS
        while True:
            try:
                await self._call_pipeline(model=model, health_check=True)
                return
            except OmniError as error:
                if error.code != "UNAVAILABLE" or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_map.RESTART_POLL_SECONDS)


def _translated() -> AbstractContextManager[None]:
    return _wire.translated(aiohttp.ClientError)


async def _wait_for_turn(ticket: Ticket, woken: asyncio.Event) -> None:
    while seconds := ticket.seconds_to_wait():
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await woken.wait()
        woken.clear()


async def _as_async(values: Iterable[Any]) -> AsyncIterator[Any]:
    """Lets the event loop run now and then, since a slow iterable would else keep the requests from being sent."""
    paused_at = time.monotonic()
    for value in values:
        yield value
        if time.monotonic() - paused_at > _map.SLOW_READ_SECONDS:
            await asyncio.sleep(0)
            paused_at = time.monotonic()
