"""Holds a conversation with a speech pipeline, turn after turn."""

import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from tritonclient.grpc import InferResult

from omni_client import _wire
from omni_client._retry import QUEUE_FULL, Backoff, still_full
from omni_client._types import Result
from omni_client._wire import ImageInput, Prompt, Request


@dataclass
class _Turn:
    """Keeps a turn's segments until its answer begins, since the server drops a turn that meets a full queue."""

    segments: list[Request]
    ended_at: float
    backoff: Backoff = field(default_factory=Backoff)


class Conversation:
    """Sends turns and reads their answers on one gRPC stream. One thread may send while another reads."""

    def __init__(
        self,
        open_stream: Callable[[Iterator[Request]], Any],
        model: str,
        parameters: Mapping[str, Any],
        timeout: float,
        retry: bool,
    ) -> None:
        self._model = _wire.stream_model(model)
        self._parameters = {"session_id": secrets.token_hex(16), **parameters}
        self._timeout = timeout
        self._retry = retry
        self._lock = threading.Lock()
        self._segments: list[Request] = []  # of the turn that has not ended yet
        self._last_turn: _Turn | None = None  # None once anything has been sent after it
        self._unanswered = 0  # the requests that have not had their last response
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
        with self._lock:
            self._segments.append(request)
            self._last_turn = None
            if end:
                self._last_turn = _Turn(self._segments, ended_at=time.monotonic())
                self._segments = []
            self._put(request)

    def interrupt(self) -> None:
        self.send(end=False)

    def answer(self) -> Iterator[Result]:
        """Yields the events of the next answer. An interrupted answer ends with the finish reason `abort`."""
        has_output = False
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
                self._note_last_response()
                error = _wire.grpc_error(response.error_message)
                if self._retry and error.reason == QUEUE_FULL and not has_output and self._resend_turn():
                    continue
                raise error
            event = _wire.from_tensors(InferResult(response.infer_response))
            if event.stats is not None:
                self._note_last_response()
            if event.stats != {}:  # empty stats only acknowledge a segment
                has_output = True
                yield event
            if event.stats:
                return

    def close(self) -> None:
        self._last_turn = None
        self._requests.put(None)
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _put(self, request: Request) -> None:
        self._unanswered += 1
        self._requests.put(request)

    def _note_last_response(self) -> None:
        with self._lock:
            self._unanswered -= 1

    def _resend_turn(self) -> bool:
        """Sends a refused turn again after a backoff. Returns False if the user has sent anything since that turn."""
        with self._lock:
            turn = self._last_turn
            if turn is None or self._unanswered:
                return False
        *earlier, last = turn.segments
        left = turn.ended_at + last.time_limit - time.monotonic()
        turn.backoff.lengthen()
        pause = turn.backoff.with_jitter()
        if pause >= left:
            raise still_full(last)
        time.sleep(pause)
        with self._lock:
            if self._last_turn is not turn:
                return False
            for segment in earlier:
                self._put(segment)
            self._put(last.after(time.monotonic() - turn.ended_at))
        return True
