"""Has a voice speak texts while they are being written."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import grpc
from tritonclient.grpc import InferResult

from omni_client import _wire
from omni_client._segments import STOP_SECONDS, Segments, is_acknowledgement
from omni_client._types import OmniError, Result
from omni_client._wire import Request

Events = Generator[Result, None, None]


@dataclass(eq=False)
class _Utterance:
    segments: Segments
    first: Request  # of the passage that is being spoken, or comes next
    text: str = ""
    ended: bool = False
    stopped: bool = False


@dataclass
class _Attempt:
    is_answered: bool = False  # whether the passage's last response has come
    is_over: bool = False


class VerbatimConversation:
    """Sends texts in segments, and reads their audio. One thread may send while another reads.

    An utterance goes to the server once `answer` asks for it, on a gRPC stream of its own. So utterances are spoken in
    order, and the server holds no audio for those that nobody reads yet.
    """

    def __init__(
        self,
        open_stream: Callable[[Iterator[Request], float], Any],
        with_retries: Callable[[Request, Callable[[Request], Events]], Events],
        model: str,
        parameters: Mapping[str, Any],
        timeout: float,
    ) -> None:
        self._open_stream = open_stream
        self._with_retries = with_retries
        self._model = _wire.stream_model(model)
        self._parameters = parameters
        self._timeout = timeout
        self._changed = threading.Condition()
        self._unread: deque[_Utterance] = deque()
        self._being_read: set[_Utterance] = set()
        self._open: _Utterance | None = None  # the one that the next segment continues
        self._is_closed = False

    def send(self, prompt: str = "", *, end: bool = True, **parameters: Any) -> None:
        """Continues the utterance's text, or starts the next utterance. It never waits, and interrupts nothing.

        With `end`, this is the text's last segment. Only an utterance's first segment may have parameters.
        """
        if not isinstance(prompt, str):
            raise TypeError(f"prompt: verbatim speaks a string, not {type(prompt).__name__}")
        prompt.encode()  # raises for invalid Unicode here, and not in gRPC's thread
        with self._changed:
            self._check_open()
            utterance = self._open
            if utterance is None:
                segments = Segments(self._model, {**self._parameters, **parameters}, self._timeout)
                utterance = _Utterance(segments, segments.first(prompt, end))
                self._unread.append(utterance)
            elif parameters:
                raise ValueError(f"{min(parameters)}: only an utterance's first segment may have parameters")
            utterance.text += prompt
            utterance.ended = end
            self._open = None if end else utterance
            self._changed.notify_all()

    def interrupt(self) -> None:
        """Stops the speech, and drops all text that has been sent. The next segment starts a new utterance."""
        with self._changed:
            for utterance in (*self._unread, *self._being_read):
                utterance.stopped = True
            self._open = None
            self._changed.notify_all()

    def answer(self) -> Iterator[Result]:
        """Yields the audio of the next utterance. An interrupted one ends with the finish reason `abort`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._unread or self._is_closed, self._timeout):
                raise OmniError(f"no text has been sent within the timeout of {self._timeout:g} s", "UNAVAILABLE")
            if not self._unread:
                self._check_open()
            utterance = self._unread.popleft()
            self._being_read.add(utterance)
        try:
            yield from self._speak_passages(utterance)
        finally:
            with self._changed:
                self._being_read.remove(utterance)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self.interrupt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise OmniError("the conversation is closed", "CANCELLED")

    def _speak_passages(self, utterance: _Utterance) -> Events:
        segments = utterance.segments
        while True:
            last = Result()
            with closing(self._with_retries(utterance.first, partial(self._speak, utterance))) as events:
                for event in events:
                    if event.stats is None:
                        yield event
                    else:
                        last = segments.end_passage(event, utterance.text)
            yield last
            if last.stats is not None:
                return
            with self._changed:
                utterance.first = segments.first(utterance.text, utterance.ended)

    def _speak(self, utterance: _Utterance, first: Request) -> Events:
        """Makes one attempt at a passage."""
        last = Result(stats={})
        if not utterance.stopped:
            attempt = _Attempt()
            utterance.segments.begin_attempt()
            call = self._open_stream(self._requests(utterance, first, attempt), first.timeout)
            try:
                last = yield from _audio_events(call, utterance)
                attempt.is_answered = True
            finally:
                with self._changed:
                    attempt.is_over = True
                    self._changed.notify_all()
                _read_to_end(call)
        yield Result(finish_reasons=["abort"], stats=last.stats) if utterance.stopped else last

    def _requests(self, utterance: _Utterance, first: Request, attempt: _Attempt) -> Iterator[Request]:
        """Yields an attempt's requests, on gRPC's thread. Segments that have piled up go as one."""
        yield first
        while segment := self._next_segment(utterance, attempt):
            yield segment
        if not attempt.is_answered:
            yield utterance.segments.interruption()

    def _next_segment(self, utterance: _Utterance, attempt: _Attempt) -> Request | None:
        """Waits for more of the passage. Returns None once the attempt is over, or has to be stopped."""
        with self._changed:
            while not (attempt.is_over or utterance.stopped):
                if segment := utterance.segments.following(utterance.text, utterance.ended):
                    return segment
                self._changed.wait()
        return None


def _audio_events(call: Any, utterance: _Utterance) -> Generator[Result, None, Result]:
    """Yields the events before the passage's last, and returns the last."""
    for response in call:
        if response.error_message:
            raise _wire.grpc_error(response.error_message)
        event = _wire.from_tensors(InferResult(response.infer_response))
        if is_acknowledgement(event):
            continue
        if event.stats is not None:
            return event
        if not utterance.stopped:
            yield event
    raise _wire.cut_short()


def _read_to_end(call: Any) -> None:
    deadline = threading.Timer(STOP_SECONDS, call.cancel)
    deadline.start()
    try:
        with suppress(grpc.RpcError):
            deque(call, maxlen=0)
    finally:
        deadline.cancel()
