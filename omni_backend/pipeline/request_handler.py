"""Turns the router's events for one client's request into responses, metrics and a log line."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from omni_backend import metrics
from omni_backend.config.query import Query
from omni_backend.errors import Code, Reason, RequestError, cancelled
from omni_backend.host.logs import without_user_text
from omni_backend.messages import EmbeddingOutput, FurtherOutputs, Payload, Stats, TextOutput
from omni_backend.pipeline.conversations import Turn
from omni_backend.pipeline.responses import ResponseBuilder, Tensors
from omni_backend.pipeline.router import PipelineRequest, StageRequest, StageSpan

log = logging.getLogger(__name__)

OUTCOMES = ("completed", "aborted", "rejected", "overloaded", "error")
_OVERLOAD_REASONS = (Reason.QUEUE_FULL, Reason.SESSIONS_FULL)
# Each observation of the inter-token latency is a round trip to Triton, so their rate is limited.
LATENCY_SAMPLES_PER_SECOND = 100
LATENCY_SAMPLE_BURST = 1000

Trace = Callable[[str, Sequence[StageSpan]], None]  # reports a request's id and its time in each stage


class Client(Protocol):
    """Sends the responses to one request."""

    def cancelled(self) -> bool: ...

    def send(self, tensors: Tensors, last: bool) -> None:
        """Sends a response. Raises RequestError if there is no room for it in shared memory."""

    def fail(self, error: RequestError) -> None: ...


class Owner(Protocol):
    """Keeps track of the handlers. The frontend implements this."""

    record: metrics.Recorder

    def before_last_response(self) -> None: ...

    def request_ended(self, handler: "RequestHandler", outcome: str) -> None: ...


class RequestHandler:
    """Receives the router's outputs for one request, and answers that request's client."""

    request: PipelineRequest

    def __init__(
        self,
        owner: Owner,
        query: Query,
        client: Client,
        turn: Turn | None,
        trace: Trace | None,
        on_success: Callable[[], None] | None,
    ) -> None:
        """`on_success` is called when all stages have finished the request, before the last response is sent."""
        self.turn = turn
        self.checked_at = 0.0  # when Triton was last asked whether the client has cancelled
        self.stopped_by: RequestError | None = None  # set once no more responses can be sent
        self._owner = owner
        self._client = client
        self._trace = trace
        self._on_success = on_success
        self._responses = ResponseBuilder(query)
        self._has_responded = False

    def output(self, index: int, stage: str, payload: Payload | FurtherOutputs, last: bool) -> None:
        if self.turn:
            self.turn.add_output(payload)
        if isinstance(payload, EmbeddingOutput):
            self._owner.record(metrics.PROMPT_TOKENS, payload.prompt_tokens)
        if tensors := self._responses.add(index, stage, payload, last):
            self._send(tensors, last=False)

    def start_over(self) -> None:
        self._responses = ResponseBuilder(self.request.query)
        if self.turn:
            self.turn.text = ""

    def finish(self, stats: dict[str, Stats]) -> None:
        if self._on_success:
            self._on_success()
        self._owner.before_last_response()
        turn_number = self.turn.number if self.turn else None
        try:
            self._send(self._responses.finish(stats, turn_number), last=True)
        except RequestError as error:  # The outputs do not make one tensor.
            self.stopped_by = error
        if self.stopped_by:
            self.fail(self.stopped_by)
        else:
            self._owner.record(metrics.REQUEST_SECONDS, self._age)
            self._end("completed")

    def fail(self, error: RequestError) -> None:
        error = self.check_stopped() or error
        self._owner.before_last_response()
        self._client.fail(error)
        self._end(outcome_of(error), cause=for_log(error))

    def interrupt(self) -> None:
        """Ends a turn whose work has been stopped. It sends no error, which would end the client's gRPC stream."""
        self._responses.interrupt()
        self.finish(self.request.stats)

    def check_stopped(self) -> RequestError | None:
        """Asks whether the client has cancelled. Returns the error for which the request has to stop, if any."""
        self.checked_at = time.monotonic()
        if not self.stopped_by and self._client.cancelled():
            self.stopped_by = cancelled()
        return self.stopped_by

    @property
    def _age(self) -> float:
        return time.monotonic() - self.request.arrival

    def _send(self, tensors: Tensors, last: bool) -> None:
        if self.check_stopped():
            return
        try:
            self._client.send(tensors, last)
        except RequestError as error:
            self.stopped_by = error
        if not (self._has_responded or self.stopped_by):
            self._has_responded = True
            self._owner.record(metrics.FIRST_OUTPUT_SECONDS, self._age)

    def _end(self, outcome: str, cause: str = "") -> None:
        request = self.request
        self._owner.request_ended(self, outcome)
        self._owner.record(metrics.OUTCOMES, 1, outcome=outcome)
        details = f": {cause}" if cause else ""
        if request.stats:
            times = "; ".join(_format_times(stage, stats) for stage, stats in request.stats.items())
            details += f" ({times})"
        log.info("request %s %s after %.3f s%s", request.query.id, outcome, self._age, details)
        if self._trace:
            self._trace(request.query.id, request.spans)


def _format_times(stage: str, stats: Stats) -> str:
    return (
        f"{stage}: queue {stats.queue_ms:.1f}, transfer {stats.transfer_ms:.1f}, compute {stats.compute_ms:.1f}, "
        f"total {stats.total_ms:.1f} ms"
    )


class TokenCounter:
    """Records the metrics of prompt tokens, generated tokens and inter-token latency."""

    def __init__(self, record: metrics.Recorder) -> None:
        self._record = record
        self._next_sample_at = 0.0
        for counter in (metrics.PROMPT_TOKENS, metrics.GENERATION_TOKENS):
            record(counter, 0)

    def count(self, stage_request: StageRequest, output: TextOutput, gaps: Sequence[float], now: float) -> None:
        """Counts an output. It must be called before the router has the output, to recognize a request's first."""
        self._record(metrics.GENERATION_TOKENS, len(output.tokens))
        if stage_request.run.output_index == 0 and not stage_request.delivered:
            self._record(metrics.PROMPT_TOKENS, output.prompt_tokens)
        # This is a token bucket: each sample moves the next one's time on, and that time can lag by one burst.
        for gap in gaps:
            if now < self._next_sample_at:
                break
            earliest = now - LATENCY_SAMPLE_BURST / LATENCY_SAMPLES_PER_SECOND
            self._next_sample_at = max(self._next_sample_at, earliest) + 1 / LATENCY_SAMPLES_PER_SECOND
            self._record(metrics.INTER_TOKEN_SECONDS, gap)


def for_log(error: RequestError) -> str:
    """Returns an error's message for the log. A refusal may quote the request, and that part is left out."""
    return without_user_text(error.message) if error.code is Code.INVALID_ARG else error.message


def outcome_of(error: RequestError) -> str:
    """Returns the label under which `omni_requests_total` counts a failed request."""
    if error.code is Code.CANCELLED:
        return "aborted"
    if error.code is Code.INVALID_ARG:
        return "rejected"
    if error.details.reason in _OVERLOAD_REASONS:
        return "overloaded"
    return "error"
