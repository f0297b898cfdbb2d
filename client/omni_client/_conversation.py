"""Holds a conversation with a speech pipeline, turn after turn."""

import queue
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from tritonclient.grpc import InferResult

from omni_client import _wire
from omni_client._types import Result
from omni_client._wire import ImageInput, Prompt, Request


class Conversation:
    """Sends turns and reads their answers on one gRPC stream. One thread may send while another reads."""

    def __init__(
        self, open_stream: Callable[[Iterator[Request]], Any], model: str, parameters: Mapping[str, Any], timeout: float
    ) -> None:
        self._model = _wire.stream_model(model)
        self._parameters = {"session_id": secrets.token_hex(16), **parameters}
        self._timeout = timeout
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._call = open_stream(iter(self._requests.get, None))

    def send(
        self, prompt: Prompt = "", *, images: Sequence[ImageInput] = (), end: bool = True, **parameters: Any
    ) -> None:
        """Sends a segment, which may have `audio`, and interrupts any answer under way.

        With `end`, the segment ends the user's turn, and the next answer starts.
        """
        parameters = {**self._parameters, **parameters, "end_of_segment": end}
        request = _wire.build(self._model, prompt, images, parameters, has_text_output=True, timeout=self._timeout)
        self._requests.put(request)

    def interrupt(self) -> None:
        self.send(end=False)

    def answer(self) -> Iterator[Result]:
        """Yields the events of the next answer. An interrupted answer ends with the finish reason `abort`."""
        while True:
            deadline = threading.Timer(self._timeout, self._call.cancel)
            deadline.start()
            try:
                with _wire.translated(OSError):
                    response = next(self._call, None)
            finally:
                deadline.cancel()
            if response is None:
                raise _wire.cut_short()
            if response.error_message:
                raise _wire.grpc_error(response.error_message)
            event = _wire.from_tensors(InferResult(response.infer_response))
            if event.stats != {}:  # empty stats only acknowledge a segment
                yield event
            if event.stats:
                return

    def close(self) -> None:
        self._requests.put(None)
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
