"""Implements the blocking client."""

import http.client
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self

import grpc
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor

from omni_client import _wire
from omni_client._conversation import Conversation
from omni_client._types import Result
from omni_client._wire import ImageInput, Prompt, Request


class _Grpc:
    """Calls Triton through raw gRPC stubs, because tritonclient's client class allows only one stream at a time."""

    def __init__(self, address: str, key_headers: dict[str, str]) -> None:
        self._key_headers = key_headers
        self._channel = grpc.insecure_channel(address, _wire.channel_options(address))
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

    def open_stream(self, requests: Iterator[Request]) -> Any:
        messages = (_message(request) for request in requests)
        return self._stub.ModelStreamInfer(messages, metadata=self._grpc_metadata({}))

    def close(self) -> None:
        self._channel.close()

    def _grpc_metadata(self, headers: Mapping[str, str]) -> list[tuple[str, str]]:
        return [*headers.items(), *self._key_headers.items()]


def _message(request: Request) -> Any:
    message = service_pb2.ModelInferRequest(model_name=request.model, id=request.id)
    for name, value in request.headers.items():  # also sent as parameters, since Triton 2.51 loses some headers
        message.parameters[name].string_param = value
    for name, value in _wire.GRPC_PARAMETERS.items():
        message.parameters[name].string_param = value
    for name, datatype, array in request.arrays():
        message.inputs.add(name=name, datatype=datatype, shape=array.shape)
        content = array.tobytes() if datatype == "BOOL" else serialize_byte_tensor(array).item()
        message.raw_input_contents.append(content)
    return message


class _Http:
    """Opens an HTTP connection for each request. tritonclient's connections cannot stream, and belong to one thread."""

    def __init__(self, address: str, key_headers: dict[str, str]) -> None:
        self._address = address
        self._key_headers = key_headers

    def metadata(self, model: str, timeout: float) -> Any:
        with self._open(_wire.model_path(model), None, {}, timeout) as response:
            content = response.read()
        _wire.check_status(response.status, content)
        return json.loads(content)

    def infer(self, request: Request) -> Any:
        body, size = triton_http.InferenceServerClient.generate_request_body(
            request.tensors(triton_http), request_id=request.id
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
        pass

    @contextmanager
    def _open(
        self, path: str, body: bytes | None, headers: dict[str, str], timeout: float
    ) -> Iterator[http.client.HTTPResponse]:
        with closing(http.client.HTTPConnection(self._address, timeout=timeout)) as connection:
            connection.request("POST" if body else "GET", path, body, headers | self._key_headers)
            with connection.getresponse() as response:
                yield response


class Client:
    """Calls the models of one Triton server, and blocks until they respond. Threads may share a client.

    Further keyword arguments of a method are sampling parameters. A failure raises OmniError.
    """

    def __init__(
        self, url: str = "grpc://localhost:8001", *, timeout: float = _wire.DEFAULT_TIMEOUT, api_key: str | None = None
    ) -> None:
        scheme, address = _wire.split_url(url)
        key_headers = _wire.key_headers(api_key, scheme)
        self._transport = _Grpc(address, key_headers) if scheme == "grpc" else _Http(address, key_headers)
        self._timeout = timeout
        self._has_text_output: dict[str, bool] = {}  # by model

    def image(
        self,
        prompt: str,
        *,
        images: Sequence[ImageInput] = (),
        mask: ImageInput | None = None,
        model: str = "image",
        **parameters: Any,
    ) -> Result:
        """Generates or edits images. `mask` is transparent, or else white, where the first image is to change."""
        return self._infer(model, prompt, images, parameters | {"mask": mask}, has_text_output=False)

    def video(
        self, prompt: str, *, images: Sequence[ImageInput] = (), model: str = "video", **parameters: Any
    ) -> Result:
        """Generates a video. An input image becomes its first frame."""
        return self._infer(model, prompt, images, parameters, has_text_output=False)

    def text(
        self, prompt: Prompt, *, images: Sequence[ImageInput] = (), model: str = "text", **parameters: Any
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

    def embed(self, texts: str | Sequence[str], *, model: str = "embedding", **parameters: Any) -> Result:
        """Computes an embedding for each text. The result's `embeddings` has a row for each."""
        return self._infer(model, "", (), _wire.texts_to_embed(texts, parameters), has_text_output=False)

    def rerank(self, query: str, texts: Sequence[str], *, model: str = "embedding", **parameters: Any) -> Result:
        """Scores each text's relevance to the query. The result's `scores` are in the order of the texts."""
        return self.embed(texts, model=model, query=query, **parameters)

    def conversation(self, model: str = "speech", **parameters: Any) -> Conversation:
        """Opens a conversation. Its parameters apply to every turn."""
        if not isinstance(self._transport, _Grpc):
            raise ValueError("url: a conversation needs grpc://; over HTTP, give stream() a session_id")
        return Conversation(self._transport.open_stream, self._resolve(model), parameters, self._timeout)

    def stream(
        self, model: str, prompt: Prompt = "", *, images: Sequence[ImageInput] = (), **parameters: Any
    ) -> Generator[Result, None, None]:
        """Yields a request's events as they arrive. Closing the generator early cancels the request."""
        model = _wire.stream_model(self._resolve(model))
        if model not in self._has_text_output:
            with _wire.translated(http.client.HTTPException):
                metadata = self._transport.metadata(model, self._timeout)
            self._has_text_output[model] = _wire.has_text_output(metadata)
        request = _wire.build(
            model, prompt, images, parameters, has_text_output=self._has_text_output[model], timeout=self._timeout
        )
        finished = False
        with _wire.translated(http.client.HTTPException), closing(self._transport.stream(request)) as events:
            for event in events:
                finished = event.stats is not None
                yield event
        if not finished:
            raise _wire.cut_short()

    def close(self) -> None:
        self._transport.close()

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
        with _wire.translated(http.client.HTTPException):
            return _wire.from_tensors(self._transport.infer(request))
