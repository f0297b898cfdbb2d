"""One client's request, from the router to its responses, its metrics and its line in the log."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from omni_backend import metrics
from omni_backend.config.query import Query
from omni_backend.errors import Code, Reason, RequestError
from omni_backend.host.logs import without_user_text
from omni_backend.messages import Payload, Stats, TextOutput
from omni_backend.pipeline.conversations import Turn
from omni_backend.pipeline.responses import ResponseBuilder, Tensors
from omni_backend.pipeline.router import PipelineRequest, StageRequest, Visit

log = logging.getLogger(__name__)

CANCELLED = RequestError(Code.CANCELLED, "the request was cancelled")
OUTCOMES = ("completed", "aborted", "rejected", "overloaded", "error")
_OVERLOAD_REASONS = (Reason.QUEUE_FULL, Reason.SESSIONS_FULL)
# Each observation is a round trip to Triton, so beyond this rate they are a sample.
GAPS_PER_SECOND = 100
GAPS_AT_ONCE = 1000

Trace = Callable[[str, Sequence[Visit]], None]  # gets a request's id and its time in each stage


class Client(Protocol):
    def cancelled(self) -> bool: ...

    def send(self, tensors: Tensors, last: bool) -> None:
        """Raises RequestError if there is no room for them."""

    def fail(self, error: RequestError) -> None: ...


class Owner(Protocol):
    record: metrics.Recorder

    def ending(self) -> None:
        """A last response is about to be sent."""

    def ended(self, exchange: "RequestHandler", outcome: str) -> None: ...


class RequestHandler:
    """Turns the router's events for one request into Triton responses, metrics and a log line."""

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
        self.turn = turn
        self.checked_at = 0.0
        self.stopped_by: RequestError | None = None  # then its work should stop too
        self._owner = owner
        self._client = client
        self._trace = trace
        self._on_success = on_success
        self._responses = ResponseBuilder(query)
        self._answered = False

    def output(self, index: int, stage: str, payload: Payload, last: bool) -> None:
        if self.turn:
            self.turn.note(payload)
        if tensors := self._responses.add(index, stage, payload, last):
            self._send(tensors, last=False)

    def start_over(self) -> None:
        self._responses = ResponseBuilder(self.request.query)
        if self.turn:
            self.turn.text = ""

    def finish(self, stats: dict[str, Stats]) -> None:
        more = {"id": self.request.query.id} | ({"turn": self.turn.number} if self.turn else {})
        if self._on_success:
            self._on_success()
        self._owner.ending()
        self._send(self._responses.finish(stats, **more), last=True)
        if self.stopped_by:
            self.fail(self.stopped_by)
        else:
            self._owner.record(metrics.REQUEST_SECONDS, self._age)
            self._end("completed")

    def fail(self, error: RequestError) -> None:
        error = self.check() or error
        self._owner.ending()
        self._client.fail(error)
        self._end(outcome_of(error), f": {for_log(error)}")

    def interrupt(self) -> None:
        """Its work has been stopped. An error would end the client's whole gRPC stream."""
        self._responses.interrupt()
        self.finish(self.request.stats)

    def check(self) -> RequestError | None:
        self.checked_at = time.monotonic()
        if not self.stopped_by and self._client.cancelled():
            self.stopped_by = CANCELLED
        return self.stopped_by

    @property
    def _age(self) -> float:
        return time.monotonic() - self.request.arrival

    def _send(self, tensors: Tensors, last: bool) -> None:
        if self.check():
            return
        try:
            self._client.send(tensors, last)
        except RequestError as error:
            self.stopped_by = error
        if not (self._answered or self.stopped_by):
            self._answered = True
            self._owner.record(metrics.FIRST_OUTPUT_SECONDS, self._age)

    def _end(self, outcome: str, cause: str = "") -> None:
        request = self.request
        self._owner.ended(self, outcome)
        self._owner.record(metrics.OUTCOMES, 1, outcome=outcome)
        times = "; ".join(
            f"{stage}: queue {each.queue_ms:.1f}, transfer {each.transfer_ms:.1f}, compute {each.compute_ms:.1f}, "
            f"total {each.total_ms:.1f} ms"
            for stage, each in request.stats.items()
        )
        log.info("request %s %s after %.3f s%s%s", request.query.id, outcome, self._age, cause, times and f" ({times})")
        if self._trace:
            self._trace(request.query.id, request.visits)


class TokenCounter:
    def __init__(self, record: metrics.Recorder) -> None:
        self._record = record
        self._sampled_until = 0.0
        for counter in (metrics.PROMPT_TOKENS, metrics.GENERATION_TOKENS):
            record(counter, 0)

    def note(self, stage_request: StageRequest, text: TextOutput, gaps: Sequence[float], now: float) -> None:
        """Before the router has it."""
        self._record(metrics.GENERATION_TOKENS, len(text.tokens))
        if not (stage_request.delivered or stage_request.index):
            self._record(metrics.PROMPT_TOKENS, text.prompt_tokens)
        for gap in gaps:
            if now < self._sampled_until:
                break
            self._sampled_until = max(self._sampled_until, now - GAPS_AT_ONCE / GAPS_PER_SECOND) + 1 / GAPS_PER_SECOND
            self._record(metrics.INTER_TOKEN_SECONDS, gap)


def for_log(error: RequestError) -> str:
    """Gives an error's cause. A refusal may quote the request, and that part is left out."""
    return without_user_text(error.message) if error.code is Code.INVALID_ARG else error.message


def outcome_of(error: RequestError) -> str:
    if error.code is Code.CANCELLED:
        return "aborted"
    if error.code is Code.INVALID_ARG:
        return "rejected"
    return "overloaded" if error.details.reason in _OVERLOAD_REASONS else "error"
