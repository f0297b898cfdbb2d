"""Works around the faults of Triton 2.51, the version in the wheel. All of this is harmless on a newer version."""

import json
import logging
import queue
import time
from contextlib import suppress
from enum import Enum
from typing import Any

import msgspec
import triton_python_backend_utils as pb

from omni_backend.config.query import CODE_IN_ERROR
from omni_backend.errors import RequestError, cancelled
from omni_backend.host.threads import restarting_thread

log = logging.getLogger(__name__)

# The server crashes if a cancelled gRPC stream gets its last response while the cancel is still being handled.
CANCEL_GRACE_SECONDS = 0.5
EXIT_SECONDS = 60.0  # Once the server has begun to exit, no BLS call is made for this long.


def send(sender: Any, response: Any, last: bool) -> None:
    flags = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0
    try:
        sender.send(response, flags=flags)
    except Exception:  # A client that has gone must not end the sending thread.
        log.warning("a response could not be sent", exc_info=True)


def error_response(error: RequestError) -> Any:
    code = getattr(pb.TritonError, error.code.value)
    return pb.InferenceResponse(error=pb.TritonError(error.message, code))


def with_code_in_message(error: RequestError, parameters: str) -> RequestError:
    """Puts an error's code, or all its fields as JSON, into its message if the request's `code_in_error` asks for it.

    A Triton error has only a code and a message, and a gRPC stream shows the code only with the header
    triton_grpc_error. With that header, a few hundred errors crash the server.
    """
    with suppress(ValueError):
        wanted = json.loads(parameters).get(CODE_IN_ERROR)
        if wanted is True:
            return RequestError(error.code, f"{error.code.value} {error.message}")
        if wanted == "json":
            details = {name: value for name, value in msgspec.to_builtins(error.details).items() if value is not None}
            fields = {"code": error.code.value, "message": error.message} | details
            return RequestError(error.code, json.dumps(fields))
    return error


class CallError(Enum):
    """Lists the kinds of failure of a BLS call."""

    # The called model was unresponsive for a second, and Triton has freed the call's memory. If the model woke up and
    # used
    # that memory, the whole server would crash.
    ABANDONED = "abandoned"
    NOT_LOADED = "not loaded"
    EXITING = "exiting"
    OTHER = "other"


class BlsError(Exception):
    def __init__(self, message: str, kind: CallError) -> None:
        super().__init__(message)
        self.kind = kind


def _classify(message: str) -> CallError:
    """Tells why a BLS call failed. These errors are Triton's own, and only their text tells them apart."""
    if "is not healthy" in message or "health mutex" in message:
        return CallError.ABANDONED
    if "Server not ready" in message:
        return CallError.EXITING
    if "is not ready" in message or "shutting down" in message or "Request for unknown model" in message:
        return CallError.NOT_LOADED
    return CallError.OTHER


class BlsCaller:
    """Makes BLS calls until the server starts to exit. A call that arrives as its model unloads crashes the server."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    @property
    def exiting(self) -> bool:
        return time.monotonic() < self._quiet_until

    def call(self, request: Any) -> Any:
        """Returns the response to a BLS request, or raises BlsError."""
        if not self.exiting:
            response = request.exec()
            if not response.has_error():
                return response
            message = response.error().message()
            kind = _classify(message)
            if kind is not CallError.EXITING:
                raise BlsError(message, kind)
            self._quiet_until = time.monotonic() + EXIT_SECONDS
        raise BlsError("the server is shutting down", CallError.EXITING)


class LateCloser:
    """Sends a cancelled request's last response after CANCEL_GRACE_SECONDS."""

    def __init__(self) -> None:
        self._due: queue.SimpleQueue[tuple[float, Any] | None] = queue.SimpleQueue()
        self._thread = restarting_thread("omni-closer", self._run)
        self._thread.start()

    def end(self, sender: Any) -> None:
        self._due.put((time.monotonic() + CANCEL_GRACE_SECONDS, sender))

    def close(self) -> None:
        self._due.put(None)
        self._thread.join(2 * CANCEL_GRACE_SECONDS + 1)

    def _run(self) -> None:
        while item := self._due.get():
            due_at, sender = item
            time.sleep(max(due_at - time.monotonic(), 0))
            send(sender, error_response(cancelled()), last=True)
            del item, sender  # Triton counts the request as live until its sender is dropped.
