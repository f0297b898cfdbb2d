"""Converts requests to tensors, and tensors and errors to results, for both protocols and both clients."""

import base64
import hashlib
import io
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import grpc
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tritonclient.http import InferResult
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from omni_client._outputs import further_outputs
from omni_client._types import OmniError, Progress, Result
from omni_client._voices import as_file

File = bytes | str | os.PathLike[str]  # a file's content, or its path
ImageInput = Image.Image | File
Prompt = str | Sequence[Mapping[str, Any]]  # text, or a chat's messages
Tensor = list[str] | list[bool] | NDArray[Any]

# The client waits a little longer than the server does, because the server's error says more.
TIMEOUT_MARGIN = 10
DEFAULT_TIMEOUT = 600.0 + TIMEOUT_MARGIN
MIN_TIMEOUT = 0.01
MAX_TIMEOUT = 1e6  # a longer one is left for the server to refuse
DEFAULT_PORTS = {"grpc": 8001, "http": 8000}
HEADER_LENGTH = "Inference-Header-Content-Length"
MAX_MESSAGE_BYTES = 2**31 - 1
CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # gRPC would otherwise wait up to two minutes before it tries a restarted server again.
    ("grpc.max_reconnect_backoff_ms", 1000),
    # gRPC would otherwise send requests and keys, unencrypted, to the proxy that the environment names.
    ("grpc.enable_http_proxy", 0),
]
# Asks for each error as JSON, with its code. Triton's own way, the header triton_grpc_error, crashes 2.51.
REQUEST_PARAMETERS = {"code_in_error": "json"}
KEY_VARIABLE = "OMNI_API_KEY"
KEY_HEADER = "omni-key"
GRPC_HEADER_PREFIX = "triton-grpc-protocol-"
# Only these words tell Triton's refusal of a key from a server that is down: gRPC calls both UNAVAILABLE.
_KEY_REFUSAL = "This protocol is restricted"
_GRPC_CODES = {"INVALID_ARGUMENT": "INVALID_ARG", "DEADLINE_EXCEEDED": "UNAVAILABLE", "UNKNOWN": "INTERNAL"}
_HTTP_CODES = {400: "INVALID_ARG", 404: "NOT_FOUND", 503: "UNAVAILABLE"}
# These arguments have input tensors of their own, and are not among the sampling parameters.
_TENSOR_ARGUMENTS = ("query", "session_id", "end_of_segment", "health_check")
# A pipeline of another kind sends these as further outputs, as one from speech to image does with its transcript.
_STANDARD_TYPES = {
    "text_output": "text",
    "transcript": "text",
    "image_output": "image",
    "video_output": "video",
    "audio_output": "audio",
}
_WITHOUT_QUEUE = ("describe", "unload_lora", "delete_voice")  # a request with such a parameter goes to no stage
_TEXT_FLAGS = ("exclude_input_in_output", "return_finish_reason", "return_num_input_tokens", "return_num_output_tokens")


def split_url(url: str) -> tuple[str, str]:
    """Returns a URL's scheme and its HOST:PORT. The port defaults to Triton's for that scheme."""
    parts = urlsplit(url)
    if parts.scheme not in DEFAULT_PORTS or not parts.hostname or parts.path.strip("/"):
        raise ValueError(f"url: must be grpc://HOST:PORT or http://HOST:PORT, not {url!r}")
    if parts.port:
        return parts.scheme, parts.netloc
    return parts.scheme, f"{parts.netloc}:{DEFAULT_PORTS[parts.scheme]}"


def key_headers(api_key: str | None, scheme: str) -> dict[str, str]:
    """Returns the headers that send the given key, or else the environment's. Triton knows only the key's hash."""
    if api_key is None:
        api_key = os.environ.get(KEY_VARIABLE)
    if not api_key:
        return {}
    name = GRPC_HEADER_PREFIX + KEY_HEADER if scheme == "grpc" else KEY_HEADER
    return {name: hashlib.sha256(api_key.encode()).hexdigest()}


@dataclass(frozen=True)
class Request:
    """Holds one inference request, independent of the protocol."""

    model: str
    inputs: dict[str, Tensor]
    timeout: float  # how long the client waits for the server
    id: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    server_timeout: float | None = None  # the parameter `timeout`
    can_retry: bool = True  # whether the request may wait for room in the queue, and be sent again

    @property
    def time_limit(self) -> float:
        """Returns the seconds that the request may take in all, with any wait for room in the queue."""
        return self.server_timeout or self.timeout

    def after(self, seconds: float) -> "Request":
        """Returns the request as it is sent after a wait, which counts against its timeouts."""
        inputs = dict(self.inputs)
        if self.server_timeout:
            parameters = json.loads(str(inputs["sampling_parameters"][0]))
            parameters["timeout"] = max(self.server_timeout - seconds, MIN_TIMEOUT)
            inputs["sampling_parameters"] = [json.dumps(parameters)]
        return replace(self, inputs=inputs, timeout=max(self.timeout - seconds, MIN_TIMEOUT))

    def arrays(self) -> Iterator[tuple[str, str, Any]]:
        """Yields each input's name, Triton datatype and array."""
        for name, values in self.inputs.items():
            if isinstance(values, np.ndarray):
                yield name, np_to_triton_dtype(values.dtype), values
            elif isinstance(values[0], bool):
                yield name, "BOOL", np.array(values, bool)
            else:
                yield name, "BYTES", np.array([str(value).encode() for value in values], object)

    def tensors(self, module: Any) -> list[Any]:
        """Returns the inputs as `InferInput`s of `module`, which is one of tritonclient's protocol modules."""
        return [
            module.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array)
            for name, datatype, array in self.arrays()
        ]

    @property
    def json(self) -> bytes:
        """Returns the body for Triton's generate endpoints, where an input with one value is not a list."""
        fields: dict[str, Any] = {"parameters": REQUEST_PARAMETERS}
        for name, values in self.inputs.items():
            if isinstance(values, np.ndarray):
                values = _flat_list(name, values)
            fields[name] = values if name in ("image", "video", "audio") or len(values) > 1 else values[0]
        if self.id:
            fields["id"] = self.id
        return json.dumps(fields).encode()


def _flat_list(name: str, array: NDArray[Any]) -> list[Any]:
    if array.ndim > 1:
        raise ValueError(f"inputs.{name}: an HTTP stream cannot carry an array of several dimensions; use grpc://")
    return [value.decode() if isinstance(value, bytes) else value for value in array.tolist()]


def build(
    model: str,
    prompt: Prompt,
    images: Sequence[ImageInput],
    parameters: Mapping[str, Any],
    *,
    has_text_output: bool,
    timeout: float,
) -> Request:
    """Makes the request for a client's arguments. Those without a tensor of their own go in `sampling_parameters`."""
    parameters = dict(parameters)
    texts = _as_list(parameters.pop("texts", ()))
    for text in (prompt, parameters.get("query"), *texts):
        if isinstance(text, str):
            text.encode()  # raises for invalid Unicode here, where gRPC would only cancel the call
    audio = _as_list(parameters.pop("audio", ()))
    videos = _as_list(parameters.pop("videos", ()))
    mask = parameters.pop("mask", None)
    ref_audio = parameters.pop("ref_audio", None)
    further_inputs = parameters.pop("inputs", None) or {}
    request_id = parameters.pop("request_id", "")
    headers = {}
    if "traceparent" in parameters:
        headers["traceparent"] = parameters.pop("traceparent")

    inputs: dict[str, Tensor] = {}
    for name in _TENSOR_ARGUMENTS:
        if name in parameters:
            inputs[name] = [parameters.pop(name)]
    if mask is not None:
        inputs["mask"] = [_to_base64(mask)]
    if ref_audio is not None:
        inputs["ref_audio"] = [_to_base64(as_file(ref_audio))]
    inputs["sampling_parameters"] = [json.dumps(parameters)]
    if audio:
        inputs["audio"] = [_to_base64(file) for file in audio]
    if videos:
        inputs["video"] = [_to_base64(file) for file in videos]
    if texts:
        inputs["text_input"] = texts
    elif isinstance(prompt, str):
        inputs["text_input"] = [prompt]
    else:
        inputs["messages"] = [json.dumps(list(prompt))]
    if images:
        inputs["image"] = [_to_base64(image) for image in _as_list(images)]
    if has_text_output:
        for name in _TEXT_FLAGS:
            inputs[name] = [True]
        if parameters.get("logprobs") is not None:
            inputs["return_logprobs"] = [True]
    for name, value in further_inputs.items():
        if name in inputs:
            raise ValueError(f"inputs.{name}: the call's other arguments already give this tensor")
        inputs[name] = _further_input(name, value)

    server_timeout = _seconds(parameters.get("timeout"))
    if server_timeout:
        timeout = max(timeout, server_timeout + TIMEOUT_MARGIN)
    # The server drops all segments of a turn that it refuses, so sending only the last one again would change the turn.
    is_segment = "session_id" in inputs
    needs_queue = "health_check" not in inputs and not any(map(parameters.get, _WITHOUT_QUEUE))
    return Request(
        model=model,
        inputs=inputs,
        timeout=timeout,
        id=request_id,
        headers=headers,
        server_timeout=server_timeout,
        can_retry=needs_queue and not is_segment,
    )


def _seconds(value: Any) -> float | None:
    """Reads the parameter `timeout`, which may be a string. A wrong one is left for the server to refuse."""
    with suppress(TypeError, ValueError, OverflowError):
        if 0 < float(value) < MAX_TIMEOUT:
            return float(value)
    return None


def _further_input(name: str, value: Any) -> Tensor:
    """Makes the tensor for one of `inputs`: a text, a file, a JSON object, an array, or a list of texts or files."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.atleast_1d(value)
        if array.dtype.kind == "U":
            array = np.char.encode(array.astype(np.str_), "utf-8")
        if np_to_triton_dtype(array.dtype) is None:
            raise TypeError(f"inputs.{name}: Triton has no datatype for {array.dtype}")
        return array
    if not isinstance(value, list | tuple):
        value = [value]
    elements = []
    for element in value:
        if isinstance(element, str):
            element.encode()  # raises for invalid Unicode
            elements.append(element)
        elif isinstance(element, bytes | os.PathLike | Image.Image):
            elements.append(_to_base64(element))
        elif isinstance(element, Mapping):
            elements.append(json.dumps(element))
        else:
            kind = type(element).__name__
            raise TypeError(f"inputs.{name}: must be a text, a file, a dict or a numpy array, not {kind}")
    if not elements:
        raise ValueError(f"inputs.{name}: is empty")
    return elements


def _as_list(items: Any) -> list[Any]:
    """Takes one text or file, or any number of them."""
    if items is None:
        return []
    return [items] if isinstance(items, bytes | str | os.PathLike | Image.Image) else list(items)


def texts_to_embed(texts: str | Sequence[str], parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the parameters of `build` for a request to an embedding pipeline."""
    if not isinstance(texts, str):
        if not (len(texts) or parameters.get("prompt_token_ids")):
            raise ValueError("texts: there are none")
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("texts: each must be a string; give token ids as prompt_token_ids")
    return {**parameters, "texts": texts}


def model_path(model: str) -> str:
    return f"/v2/models/{quote(model, safe='')}"


def check_status(status: int, body: bytes) -> None:
    if status == HTTPStatus.FORBIDDEN:
        raise _key_refused()
    if status != HTTPStatus.OK:
        try:
            message = json.loads(body)["error"]
        except (ValueError, KeyError, TypeError):
            message = f"the server answered with status {status}"
        raise _error_from_json(message) or OmniError(message, _HTTP_CODES.get(status, "INTERNAL"))


def parse_infer(status: int, body: bytes, header_length: str | None) -> Any:
    check_status(status, body)
    length = int(header_length) if header_length else None
    return InferResult.from_response_body(body, header_length=length)


def stream_model(model: str) -> str:
    return model if model.endswith("_stream") else f"{model}_stream"


def has_text_output(metadata: Mapping[str, Any]) -> bool:
    return any(output["name"] == "text_output" for output in metadata["outputs"])


def _to_base64(file: ImageInput) -> str:
    return base64.b64encode(content_of(file)).decode()


def content_of(file: ImageInput) -> bytes:
    if isinstance(file, bytes):
        return file
    if not isinstance(file, Image.Image):
        return Path(file).read_bytes()
    image = file.convert("RGB") if file.mode in ("CMYK", "YCbCr") else file  # PNG has neither mode
    png = io.BytesIO()
    image.save(png, "PNG", exif=file.getexif())
    return png.getvalue()


def _result(tensor: Callable[[str], Sequence[Any]]) -> Result:
    """Makes a result. `tensor` returns the values of a named output tensor, which are empty if it is missing."""
    stats = _first([json.loads(value) for value in tensor("stats")])
    further_types = (stats or {}).get("outputs", {})

    def output(name: str) -> Sequence[Any]:
        """Skips a further output that only has the name of a standard one, such as `score`."""
        if name in further_types and further_types[name] != _STANDARD_TYPES.get(name):
            return ()
        return tensor(name)

    def strings(name: str) -> list[str]:
        return [value.decode() if isinstance(value, bytes) else value for value in output(name)]

    def documents(name: str) -> list[Any]:
        return [json.loads(value) for value in strings(name)]

    def integers(name: str) -> list[int]:
        return [int(value) for value in output(name)]

    def files(name: str) -> list[bytes]:
        return [base64.b64decode(value) for value in output(name)]

    progress = _first(documents("progress"))
    embeddings = np.array(output("embedding"), np.float32)
    if embeddings.size:  # Triton's generate endpoints flatten a tensor.
        embeddings = embeddings.reshape(-1, stats["dimensions"])
    return Result(
        texts=strings("text_output"),
        image_files=files("image_output"),
        video_files=files("video_output"),
        audio_files=files("audio_output"),
        transcript=_first(strings("transcript")),
        transcript_delta="".join(strings("transcript_delta")),
        finish_reasons=[None if reason == "None" else reason for reason in strings("finish_reason")],
        logprobs=documents("logprobs"),
        num_input_tokens=_first(integers("num_input_tokens")),
        num_output_tokens=integers("num_output_tokens"),
        progress=_progress(progress) if progress else None,
        stats=stats,
        reasonings=strings("reasoning_output"),
        tool_calls=documents("tool_calls"),
        prompt_logprobs=_first(documents("prompt_logprobs")),
        embeddings=embeddings,
        scores=[float(value) for value in output("score")],
        output_lists=further_outputs(stats or {}, tensor),
    )


def _first(values: list[Any]) -> Any:
    return values[0] if values else None


def _progress(fields: Mapping[str, Any]) -> Progress:
    file = base64.b64decode(fields["preview"]) if "preview" in fields else None
    return Progress(
        stage=fields["stage"],
        step=fields["step"],
        steps=fields["steps"],
        index=fields["index"],
        preview=Image.open(io.BytesIO(file)) if file else None,
        preview_file=file,
    )


def from_tensors(response: Any) -> Result:
    """Makes a result from one of tritonclient's `InferResult`s."""

    def output(name: str) -> Sequence[Any]:
        tensor = response.as_numpy(name)
        return () if tensor is None else tensor

    return _result(output)


def from_line(line: bytes, status: int) -> Result | None:
    """Parses one line of an HTTP stream. An empty line gives None, and an error's body is raised."""
    if not line.strip():
        return None
    if status == HTTPStatus.FORBIDDEN:
        raise _key_refused()
    try:
        fields = json.loads(line.removeprefix(b"data:"))
    except ValueError:
        raise OmniError(f"the server's answer, with status {status}, is not Triton's", "UNAVAILABLE") from None
    if "error" in fields and "stats" not in fields:  # a further output may have that name
        if error := _error_from_json(fields["error"]):
            raise error
        # In a stream, Triton uses these two statuses for errors of any kind.
        if status in (HTTPStatus.OK, HTTPStatus.BAD_REQUEST):
            raise OmniError(fields["error"])
        raise OmniError(fields["error"], _HTTP_CODES.get(status, "INTERNAL"))

    def output(name: str) -> Sequence[Any]:
        value = fields.get(name, [])
        return value if isinstance(value, list) else [value]

    return _result(output)


def cut_short() -> OmniError:
    return OmniError("the stream ended before its last response", "UNAVAILABLE")


def _key_refused() -> OmniError:
    return OmniError(f"the API key is missing or wrong; give it, or set {KEY_VARIABLE}", "UNAUTHENTICATED")


def _error_from_json(message: str) -> OmniError | None:
    """Reads an error of our models, which send it as JSON. Returns None for one of Triton's own."""
    with suppress(ValueError, TypeError, KeyError):
        fields = json.loads(message)
        return OmniError(
            fields["message"],
            fields["code"],
            field=fields.get("field"),
            reason=fields.get("reason"),
            max_model_len=fields.get("max_model_len"),
        )
    return None


def grpc_error(message: str, status: str | None = None) -> OmniError:
    """Makes the error for a failed gRPC call. Inside a stream, gRPC gives no `status`.

    Triton's own errors have only a text, so they are told apart by their words.
    """
    if error := _error_from_json(message):
        return error
    if message.startswith(_KEY_REFUSAL):
        return _key_refused()
    if status is not None:
        return OmniError(message, _GRPC_CODES.get(status, status))
    return OmniError(message, "INVALID_ARG" if "input" in message else "UNAVAILABLE")


@contextmanager
def translated(transport_error: type[Exception]) -> Iterator[None]:
    """Turns the errors of gRPC, tritonclient, sockets and the HTTP library (`transport_error`) into OmniError."""
    try:
        yield
    except grpc.RpcError as error:
        raise grpc_error(error.details() or "", error.code().name) from None
    except InferenceServerException as error:
        status = str(error.status() or "INTERNAL").removeprefix("StatusCode.")
        raise grpc_error(error.message() or "", status) from None
    except (OSError, transport_error) as error:
        raise OmniError(f"the server cannot be reached: {error!r}", "UNAVAILABLE") from None
