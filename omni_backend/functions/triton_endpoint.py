"""Sends one inference request to another model, through the HTTP port of the Triton that runs this stage.

A BLS call would not do. In Triton 2.51 it turns every error code into INTERNAL. It also has no deadline, and a model
cannot be unloaded while one of its calls hangs. Over gRPC, cancelling a call can crash that version (its issue 7368).
"""

import http.client
import secrets
import select
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec
import psutil

from omni_backend.config.values import Tensor
from omni_backend.errors import Code, RequestError, StartError, cancelled, unavailable
from omni_backend.host import processes

MAX_RESPONSE_BYTES = 1 << 28
SOCKET_SECONDS = 30.0  # the limit for sending a request, and for reading a response that has begun
POLL_SECONDS = 0.05  # how often a waiting call checks that its request is still wanted
DEFAULT_PORT = 8000
_HEADER_LENGTH = "Inference-Header-Content-Length"
_ELEMENT_LENGTH = struct.Struct("<I")  # precedes each element of a BYTES tensor
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ModelError(Exception):
    """Holds an error that Triton or the model has answered with. The status stands for Triton's error code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.message = message


class _Output(msgspec.Struct):
    name: str
    datatype: str
    shape: tuple[int, ...]
    parameters: dict[str, Any] = {}


class _Response(msgspec.Struct):
    outputs: list[_Output] = []
    error: str = ""


class Endpoint:
    """Calls one model. Any number of threads may use it at once."""

    def __init__(self, server_pid: int, model: str) -> None:
        if (processes.flag(server_pid, "--allow-http") or "").lower() in ("false", "off", "0"):
            raise StartError(f"triton_model: {model} is called through Triton's HTTP port; remove --allow-http=false")
        self._server_pid = server_pid
        self._path = f"/v2/models/{quote(model)}/infer"
        self._headers = processes.headers_for_inference(server_pid)

    @cached_property
    def _address(self) -> tuple[str, int]:
        """Finds where the server itself listens, so that no request goes to another program that has this port."""
        port = int(processes.flag(self._server_pid, "--http-port") or DEFAULT_PORT)
        for connection in psutil.Process(self._server_pid).net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
                return _LOOPBACK_OF.get(connection.laddr.ip, connection.laddr.ip), port
        raise unavailable(f"this Triton does not listen on the HTTP port {port}, through which its models are called")

    def infer(
        self, inputs: Mapping[str, Tensor], outputs: Sequence[str], wanted: Callable[[], bool]
    ) -> dict[str, Tensor]:
        """Returns the model's outputs. Raises ModelError, or a RequestError once the request is no longer `wanted`."""
        parts = _request_body(inputs, outputs)
        headers = {_HEADER_LENGTH: str(len(parts[0])), "Content-Length": str(sum(map(len, parts)))}
        # Each call has a connection of its own, since an idle one would delay Triton's exit.
        with closing(http.client.HTTPConnection(*self._address, timeout=SOCKET_SECONDS)) as connection:
            try:
                connection.request("POST", self._path, parts, self._headers | headers)
                _wait_for_response(connection, wanted)
                return _read_response(connection.getresponse())
            except (OSError, http.client.HTTPException) as error:
                raise unavailable(f"Triton's HTTP port did not answer: {error}") from None


def _request_body(inputs: Mapping[str, Tensor], outputs: Sequence[str]) -> list[bytes]:
    """Returns a request in Triton's binary format: a JSON header, and then each input's data."""
    described = []
    contents = []
    for name, tensor in inputs.items():
        content = tensor.data
        if tensor.datatype == "BYTES":
            content = b"".join(_ELEMENT_LENGTH.pack(len(element)) + element for element in tensor.elements)
        size = {"binary_data_size": len(content)}
        described.append({"name": name, "datatype": tensor.datatype, "shape": tensor.shape, "parameters": size})
        contents.append(content)
    # A model with sequence batching gets a whole sequence of one request. Other models ignore these parameters.
    sequence = {"sequence_id": secrets.randbits(62) + 1, "sequence_start": True, "sequence_end": True}
    header = {"inputs": described, "parameters": {"binary_data_output": True, **sequence}}
    if outputs:
        header["outputs"] = [{"name": name, "parameters": {"binary_data": True}} for name in outputs]
    return [msgspec.json.encode(header), *contents]


def _wait_for_response(connection: http.client.HTTPConnection, wanted: Callable[[], bool]) -> None:
    poller = select.poll()
    poller.register(connection.sock, select.POLLIN)
    while not poller.poll(POLL_SECONDS * 1000):
        if not wanted():
            raise cancelled()


def _read_response(response: http.client.HTTPResponse) -> dict[str, Tensor]:
    size = response.length or 0
    if size > MAX_RESPONSE_BYTES:
        cause = f"the model's outputs have {size / 1e6:.0f} MB, and the limit is {MAX_RESPONSE_BYTES / 1e6:.0f} MB"
        raise RequestError(Code.INTERNAL, cause)
    # A model's error message may have bytes that are not UTF-8.
    header = response.read(int(response.headers.get(_HEADER_LENGTH, size))).decode(errors="replace")
    answer = msgspec.json.decode(header or "{}", type=_Response)
    if response.status != HTTPStatus.OK:
        raise ModelError(response.status, answer.error)
    tensors = {}
    for output in answer.outputs:
        expected = output.parameters.get("binary_data_size", 0)
        content = response.read(expected)
        if len(content) < expected:
            raise http.client.IncompleteRead(b"", expected)
        if output.datatype == "BYTES":
            tensors[output.name] = Tensor("BYTES", output.shape, elements=_elements(content))
        else:
            tensors[output.name] = Tensor(output.datatype, output.shape, data=content)
    return tensors


def _elements(content: bytes) -> tuple[bytes, ...]:
    elements = []
    end = 0
    while end < len(content):
        (length,) = _ELEMENT_LENGTH.unpack_from(content, end)
        start = end + _ELEMENT_LENGTH.size
        end = start + length
        elements.append(content[start:end])
    return tuple(elements)
