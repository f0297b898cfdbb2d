"""Implements the blocking client."""

import atexit
import copy
import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any, Self

import grpc
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor

from omni_client import _map, _snapshot, _wire
from omni_client._conversation import Conversation
from omni_client._retry import Ticket, WaitingLines
from omni_client._senders import Senders
from omni_client._types import OmniError, Result
from omni_client._verbatim import VerbatimConversation
from omni_client._voices import Recording
from omni_client._wire import ImageInput, Prompt, Request


class _Grpc:
    """Calls Triton through raw gRPC stubs, because tritonclient's client class allows only one stream at a time."""

    def __init__(self, address: str, key_headers: dict[str, str]) -> None:
        self._key_headers = key_headers
        self._channel = grpc.insecure_channel(address, _wire.CHANNEL_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def metadata(self, model: str, timeout: float) -> Any:
        found = self._stub.ModelMetadata(
            service_pb2.ModelMetadataRequest(name=model), timeout=timeout, metadata=self._grpc_metadata({})
        )
        return {"outputs": [{"name": output.name} for output in found.outputs]}

    def infer(self, request: Request) -> Any:
        call = self._stub.ModelInfer.future(
            _message(request), timeout=request.timeout, metadata=self._grpc_metadata(request.headers)
        )
        try:
            return triton_grpc.InferResult(call.result())
        finally:
            call.cancel()  # stops the request if Ctrl-C interrupted the wait

    def stream(self, request: Request) -> Generator[Result, None, None]:
        call = self._stub.ModelStreamInfer(
            iter([_message(request)]),
            timeout=request.timeout,
            metadata=self._grpc_metadata(request.headers),
        )
        try:
            for response in call:
                # The stream is read to its end first, because a cancel just as it ends can crash Triton 2.51.
                if response.error_message:
                    list(call)
                    raise _wire.grpc_error(response.error_message)
                event = _wire.from_tensors(triton_grpc.InferResult(response.infer_response))
                if event.stats is not None:
                    list(call)
                yield event
        finally:
            call.cancel()

    def open_stream(self, requests: Iterator[Request], timeout: float | None = None) -> Any:
        messages = (_message(request) for request in requests)
        return self._stub.ModelStreamInfer(messages, timeout=timeout, metadata=self._grpc_metadata({}))

    def close(self) -> None:
        self._channel.close()

    def _grpc_metadata(self, headers: Mapping[str, str]) -> list[tuple[str, str]]:
        return [*headers.items(), *self._key_headers.items()]


def _message(request: Request) -> Any:
    message = service_pb2.ModelInferRequest(model_name=request.model, id=request.id)
    for name, value in request.headers.items():  # also sent as parameters, since Triton 2.51 loses some headers
        message.parameters[name].string_param = value
    for name, value in _wire.REQUEST_PARAMETERS.items():
        message.parameters[name].string_param = value
    for name, datatype, array in request.arrays():
        message.inputs.add(name=name, datatype=datatype, shape=array.shape)
        content = _serialized(array) if datatype == "BYTES" else array.tobytes()
        message.raw_input_contents.append(content)
    return message


def _serialized(array: Any) -> bytes:
    return serialize_byte_tensor(array).item() if array.size else b""


class _Http:
    """Opens an HTTP connection for each request. tritonclient's connections cannot stream, and belong to one thread."""

    def __init__(self, address: str, key_headers: dict[str, str]) -> None:
        self._address = address
        self._key_headers = key_headers
        self._sockets: set[socket.socket] = set()  # those of the running calls
        self._closed = False

    def metadata(self, model: str, timeout: float) -> Any:
        with self._open(_wire.model_path(model), None, {}, timeout) as response:
            content = response.read()
        _wire.check_status(response.status, content)
        return json.loads(content)

    def infer(self, request: Request) -> Any:
        body, size = triton_http.InferenceServerClient.generate_request_body(
            request.tensors(triton_http), request_id=request.id, parameters=_wire.REQUEST_PARAMETERS
        )
        path = f"{_wire.model_path(request.model)}/infer"
        headers = {_wire.HEADER_LENGTH: str(size), **request.headers}
        with self._open(path, body, headers, request.timeout) as response:
            return _wire.parse_infer(response.status, response.read(), response.getheader(_wire.HEADER_LENGTH))

    def stream(self, request: Request) -> Generator[Result, None, None]:
        path = f"{_wire.model_path(request.model)}/generate_stream"
        with self._open(path, request.json, dict(request.headers), request.timeout) as response:
            for line in response:
                if event := _wire.from_line(line, response.status):
                    yield event

    def close(self) -> None:
        self._closed = True
        for connection in self._sockets.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _open(
        self, path: str, body: bytes | None, headers: dict[str, str], timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection(self._address, timeout=timeout)) as connection:
            connection.connect()
            connected = connection.sock
            self._sockets.add(connected)
            try:
                if self._closed:
                    raise ValueError("the client is closed")
                connection.request("POST" if body else "GET", path, body, headers | self._key_headers)
                with connection.getresponse() as response:
                    yield response
            finally:
                self._sockets.remove(connected)


class Client:
    """Calls the models of one Triton server, and blocks until they respond. Threads may share a client.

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
        self._transport = self._open_transport()
        self._timeout = timeout
        self._has_text_output: dict[str, bool] = {}  # by model
        self._map_transports: set[_Grpc | _Http] = set()  # each running `map` has its own
        self._closed = False

    def image(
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
        return self._infer(model, prompt, images, parameters | {"mask": mask}, has_text_output=False)

    def video(
        self, prompt: str = "", *, images: Sequence[ImageInput] = (), model: str = "video", **parameters: Any
    ) -> Result:
        """Generates a video. An input image becomes its first frame."""
        return self._infer(model, prompt, images, parameters, has_text_output=False)

    def text(
        self, prompt: Prompt = "", *, images: Sequence[ImageInput] = (), model: str = "text", **parameters: Any
    ) -> Result:
        """Generates text for a prompt or a list of messages. The result does not repeat the prompt.

        The parameter `videos` is a file's content or path, or a list of them.
        """
        return self._infer(model, prompt, images, parameters, has_text_output=True)

    def speech(
        self, prompt: Prompt = "", *, images: Sequence[ImageInput] = (), model: str = "speech", **parameters: Any
    ) -> Result:
        """Calls a speech pipeline. `audio` and `videos` are each a file's content or path, or a list of them."""
        return self._infer(model, prompt, images, parameters, has_text_output=True)

    def voices(self, *, model: str = "speech") -> list[str]:
        """Returns the names of the built-in voices, and then those of the stored ones."""
        result = self._infer(model, "", (), {"list_voices": True}, has_text_output=False)
        return (result.stats or {})["voices"]

    def store_voice(
        self, name: str, ref_audio: Recording, ref_text: str = "", *, model: str = "speech", **parameters: Any
    ) -> dict[str, Any]:
        """Stores a voice on the server, in place of any with this name, and returns its description.

        `ref_audio` is a file's content, its path, or samples with their rate. `ref_text` is what is said in it.
        """
        parameters |= {"store_voice": name, "ref_audio": ref_audio, "ref_text": ref_text}
        result = self._infer(model, "", (), parameters, has_text_output=False)
        return (result.stats or {})["voice"]

    def delete_voice(self, name: str, *, model: str = "speech") -> None:
        self._infer(model, "", (), {"delete_voice": name}, has_text_output=False)

    def embed(self, texts: str | Sequence[str], *, model: str = "embedding", **parameters: Any) -> Result:
        """Computes an embedding for each text. The result's `embeddings` has a row for each."""
        return self._infer(model, "", (), _wire.texts_to_embed(texts, parameters), has_text_output=False)

    def rerank(self, query: str, texts: Sequence[str], *, model: str = "embedding", **parameters: Any) -> Result:
        """Scores each text's relevance to the query. The result's `scores` are in the order of the texts."""
        return self.embed(texts, model=model, query=query, **parameters)

    def conversation(self, model: str = "speech", **parameters: Any) -> Conversation | VerbatimConversation:
        """Opens a conversation. Its parameters apply to every turn. With `verbatim`, a voice speaks what is sent."""
        if not isinstance(self._transport, _Grpc):
            raise ValueError("url: a conversation needs grpc://; over HTTP, give stream() a session_id")
        open_stream = self._transport.open_stream
        model = self._resolve(model)
        if parameters.get("verbatim"):
            return VerbatimConversation(open_stream, self._stream_with_retries, model, parameters, self._timeout)
        return Conversation(open_stream, model, parameters, self._timeout, self._lines.retry)

    def stream(
        self, model: str, prompt: Prompt = "", *, images: Sequence[ImageInput] = (), **parameters: Any
    ) -> Generator[Result, None, None]:
        """Yields a request's events as they arrive. Closing the generator early cancels the request."""
        model = _wire.stream_model(self._resolve(model))
        has_text_output = self._declares_text(model)
        request = _wire.build(model, prompt, images, parameters, has_text_output=has_text_output, timeout=self._timeout)
        yield from self._stream_with_retries(request, self._transport.stream)

    def _stream_with_retries(
        self, request: Request, attempt: Callable[[Request], Generator[Result, None, None]]
    ) -> Generator[Result, None, None]:
        finished = False
        woken = threading.Event()
        with self._lines.ticket(request, woken.set) as ticket:
            while True:
                _wait_for_turn(ticket, woken)
                try:
                    with _translated(), closing(attempt(ticket.request)) as events:
                        for event in events:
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
        self, method: str, prompts: Iterable[Any], /, *, progress: bool = True, **parameters: Any
    ) -> Generator[Result, None, None]:
        """Calls a method, such as "text", for each prompt, at the server's pace, and yields the results in order.

        A prompt that is a dict has the keyword arguments of its call, which override `parameters`. A request that fails
        yields a result with an `error`, and the rest go on. Closing the generator cancels the running requests.
        """
        _map.check_items(prompts)
        parameters = _snapshot.of_shared(parameters)
        parameters["model"] = _map.pipeline_of(method, parameters)
        return self._run_map(method, iter(prompts), parameters, _map.count_of(prompts), progress)

    def close(self) -> None:
        self._closed = True
        for transport in (self._transport, *self._map_transports):
            transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _resolve(self, model: str) -> str:
        """Returns the pipeline to call for a method's `model`. A subclass that knows its server's names may differ."""
        return model

    def _infer(
        self,
        model: str,
        prompt: Prompt,
        images: Sequence[ImageInput],
        parameters: dict[str, Any],
        has_text_output: bool,
    ) -> Result:
        model = self._resolve(model)
        request = _wire.build(model, prompt, images, parameters, has_text_output=has_text_output, timeout=self._timeout)
        woken = threading.Event()
        with self._lines.ticket(request, woken.set) as ticket:
            while True:
                _wait_for_turn(ticket, woken)
                try:
                    with _translated():
                        return _wire.from_tensors(self._transport.infer(ticket.request))
                except OmniError as error:
                    if not ticket.retry_after(error):
                        raise

    def _open_transport(self) -> _Grpc | _Http:
        transport_class = _Grpc if self._scheme == "grpc" else _Http
        return transport_class(self._address, self._key_headers)

    def _declares_text(self, model: str) -> bool:
        if model not in self._has_text_output:
            with _translated():
                metadata = self._transport.metadata(model, self._timeout)
            self._has_text_output[model] = _wire.has_text_output(metadata)
        return self._has_text_output[model]

    def _call_pipeline(
        self, prompt: Prompt = "", *, model: str, images: Sequence[ImageInput] = (), **parameters: Any
    ) -> Result:
        """Calls a pipeline of any kind."""
        return self._infer(model, prompt, images, parameters, self._declares_text(self._resolve(model)))

    def _run_map(
        self, method: str, values: Iterator[Any], parameters: dict[str, Any], total: int | None, progress: bool
    ) -> Generator[Result, None, None]:
        """Reads the iterable in the caller's thread, to which it may be bound, and sends each request from another."""
        description = self._call_pipeline(model=parameters["model"], describe=True).stats or {}
        # Closing a connection of the map's own cancels its requests, and no others.
        own = copy.copy(self)
        own._transport = self._open_transport()
        own._lines = WaitingLines(retry=True)
        call = getattr(own, method) if method in _map.DEFAULT_MODELS else own._call_pipeline
        state = _map.MapState(description, parameters, total, progress)
        senders = Senders(call, state)
        reads_slowly = False
        self._map_transports.add(own._transport)
        atexit.register(own._transport.close)  # gRPC cannot close it once Python has stopped the daemon threads
        try:
            while not state.done:
                if self._closed:
                    raise ValueError("the client is closed")
                if state.must_check_health and not state.has_result:
                    self._wait_for_restart(parameters["model"])
                    state.must_check_health = False
                while item := state.next_to_resend():
                    senders.start(item)
                if state.wants_item and not (reads_slowly and state.has_result):
                    started = time.monotonic()
                    if item := _read_item(values, state):
                        senders.start(item)
                    reads_slowly = time.monotonic() - started > _map.SLOW_READ_SECONDS
                elif state.has_result:
                    yield state.next_result()
                elif state.in_flight:
                    state.finish(*senders.outcomes.get())
                while not senders.outcomes.empty():
                    state.finish(*senders.outcomes.get())
            state.raise_iterable_error()
        finally:
            senders.close()
            own._transport.close()
            atexit.unregister(own._transport.close)
            self._map_transports.remove(own._transport)
            state.close()

    def _wait_for_restart(self, model: str) -> None:
        """Returns once a pipeline is healthy. Raises its error if it does not become so."""
        deadline = time.monotonic() + _map.RESTART_SECONDS
        while True:
            try:
                self._call_pipeline(model=model, health_check=True)
                return
            except OmniError as error:
                if error.code != "UNAVAILABLE" or time.monotonic() > deadline:
                    raise
            time.sleep(_map.RESTART_POLL_SECONDS)


def _read_item(values: Iterator[Any], state: _map.MapState) -> _map.Item | None:
    try:
        return state.add(next(values))
    except StopIteration:
        state.end_items()
    except Exception as error:
        state.end_items(error)
    return None


def _translated() -> AbstractContextManager[None]:
    return _wire.translated(http.client.HTTPException)


def _wait_for_turn(ticket: Ticket, woken: threading.Event) -> None:
    while seconds := ticket.seconds_to_wait():
        woken.wait(seconds)
        woken.clear()
