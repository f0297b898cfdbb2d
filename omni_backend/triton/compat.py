"""Everything that works around Triton 2.51, the version in the wheel. All of it is harmless on a newer one."""

import json
import logging
import queue
import time
from contextlib import suppress
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omni_backend.config.query import CODE_IN_ERROR
from omni_backend.errors import Code, RequestError
from omni_backend.host.threads import lasting

log = logging.getLogger(__name__)

# The server crashes if a cancelled gRPC stream gets its last response while the cancel is still being handled.
CANCEL_GRACE_SECONDS = 0.5
EXIT_SECONDS = 60.0


def send(sender: Any, response: Any, last: bool) -> None:
    try:
        sender.send(response, flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0)
    except Exception:  # a client that has gone must not take the sending thread with it
        log.warning("a response could not be sent", exc_info=True)


def error_response(error: RequestError) -> Any:
    return pb.InferenceResponse(error=pb.TritonError(error.message, getattr(pb.TritonError, error.code.value)))


def as_asked(error: RequestError, parameters: str) -> RequestError:
    """A gRPC stream shows codes only with the header triton_grpc_error, and with it a few errors crash the server."""
    with suppress(ValueError):
        wanted = json.loads(parameters).get(CODE_IN_ERROR)
        if wanted is True:
            return RequestError(error.code, f"{error.code.value} {error.message}")
        if wanted == "json":
            fields = {"code": error.code.value, "message": error.message} | msgspec.to_builtins(error.details)
            return RequestError(error.code, json.dumps(fields))
    return error


def gave_up_on(message: str) -> bool:
    """Whether a call failed because its model stood still for a second.

    Triton has then freed the call's memory. If the model woke up and used it, the whole server would crash.
    """
    return "is not healthy" in message or "health mutex" in message


def refused(message: str) -> bool:
    """Whether a call failed before it reached a model: that is not loaded, or the server is stopping."""
    return "is not ready" in message or "shutting down" in message or "Request for unknown model" in message


class Caller:
    """Makes BLS calls until the server starts to exit. One that arrives as its model unloads crashes the server."""

    def __init__(self) -> None:
        self._refusal: Any = None
        self._quiet_until = 0.0

    @property
    def exiting(self) -> bool:
        return time.monotonic() < self._quiet_until

    def call(self, request: Any) -> Any:
        if self.exiting:
            return self._refusal
        response = request.exec()
        if response.has_error() and "Server not ready" in response.error().message():
            self._refusal = pb.InferenceResponse(error=pb.TritonError("the server is shutting down"))
            self._quiet_until = time.monotonic() + EXIT_SECONDS
            return self._refusal
        return response


class LateCloser:
    """Ends cancelled requests after the grace time."""

    def __init__(self) -> None:
        self._due: queue.SimpleQueue[tuple[float, Any] | None] = queue.SimpleQueue()
        self._thread = lasting("omni-closer", self._run)
        self._thread.start()

    def end(self, sender: Any) -> None:
        self._due.put((time.monotonic() + CANCEL_GRACE_SECONDS, sender))

    def close(self) -> None:
        self._due.put(None)
        self._thread.join(2 * CANCEL_GRACE_SECONDS + 1)

    def _run(self) -> None:
        while item := self._due.get():
            time.sleep(max(item[0] - time.monotonic(), 0))
            send(item[1], error_response(RequestError(Code.CANCELLED, "the request was cancelled")), last=True)
            del item  # Triton counts the request as live until its sender is dropped
