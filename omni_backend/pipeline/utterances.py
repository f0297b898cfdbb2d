"""Keeps the utterances whose text is still arriving. The time comes in as an argument.

An utterance is one `verbatim` text that a conversation sends in segments. The request with its first segment gets its
audio. The later segments only continue the text.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from omni_backend.errors import Reason, unavailable
from omni_backend.pipeline.router import PipelineRequest, Router

# During a reload, a segment that went to the old model instance may still be queued there when the next one has been
# forwarded. So the old instance takes forwarded segments only after this long without a request.
SETTLE_SECONDS = 0.2


class Segment(NamedTuple):
    text: str = ""
    last: bool = False
    interrupts: bool = False


INTERRUPTION = Segment(last=True, interrupts=True)


class SegmentRelay(Protocol):
    """Carries segments from a public model's new instance to the old one, which speaks their utterance."""

    def expect_segments(self, session: str, expected: bool) -> None:
        """Says whether the old instance has an utterance whose text has not ended."""

    def forward(self, session: str, segment: Segment) -> bool:
        """Returns False if the old instance expects no segment."""

    def take_segments(self, session: str) -> list[Segment]: ...


@dataclass
class _Utterance:
    active_at: float
    # This is None once the request has failed, or if it was refused. The rest of the text is then dropped, so that it
    # does not start an utterance of its own.
    request: PipelineRequest | None = None


class Utterances:
    def __init__(self, router: Router, capacity: int, timeout: float) -> None:
        self.to_older_instance: SegmentRelay | None = None
        self.last_request_at = 0.0  # when the public model last got a request of any kind
        self._from_newer_instance: SegmentRelay | None = None
        self._router = router
        self._capacity = capacity
        self._timeout = timeout
        self._by_session: OrderedDict[str, _Utterance] = OrderedDict()  # the least recently active first

    def add_segment(self, session: str, segment: Segment, now: float) -> bool:
        """Continues the session's utterance. Returns False if it has none whose text is still arriving."""
        utterance = self._by_session.get(session)
        if utterance is None:
            return self.to_older_instance is not None and self.to_older_instance.forward(session, segment)
        utterance.active_at = now
        self._by_session.move_to_end(session)
        if segment.last:
            self._close(session)
        if utterance.request and not segment.interrupts:
            self._router.add_text(utterance.request, segment.text, segment.last)
        return True

    def open(self, session: str, now: float) -> None:
        """Notes that more segments will follow. `attach` then names the request that gets them."""
        if len(self._by_session) >= self._capacity:
            raise unavailable(f"session_id: all of max_sessions, {self._capacity}, are in use", Reason.SESSIONS_FULL)
        self._by_session[session] = _Utterance(now)
        if self._from_newer_instance:
            self._from_newer_instance.expect_segments(session, True)

    def attach(self, session: str, request: PipelineRequest) -> None:
        if utterance := self._by_session.get(session):
            utterance.request = request

    def request_ended(self, session: str, request: PipelineRequest, is_cancelled: bool) -> None:
        """Lets go of a request, which Triton counts as live for as long as anything refers to it."""
        utterance = self._by_session.get(session)
        if utterance and utterance.request is request:
            utterance.request = None
            if is_cancelled:  # Its client has gone, and sends no end.
                self._close(session)

    def receive_from(self, relay: SegmentRelay | None) -> None:
        """Has a newer model instance forward the segments of this one's utterances. None stops that."""
        self._from_newer_instance = relay
        if relay:
            for session in self._by_session:
                relay.expect_segments(session, True)

    def forwarded_segments(self, now: float) -> list[tuple[str, Segment]]:
        relay = self._from_newer_instance
        if relay is None or now < self.last_request_at + SETTLE_SECONDS:
            return []
        return [(session, segment) for session in self._by_session for segment in relay.take_segments(session)]

    def expire(self, now: float) -> None:
        """Fails the utterances whose clients have gone quiet."""
        while self._by_session:
            session, oldest = next(iter(self._by_session.items()))
            if now < oldest.active_at + self._timeout:
                return
            if oldest.request:
                oldest.active_at = now
                self._by_session.move_to_end(session)
                cause = f"session_timeout: no segment has come for {self._timeout:g} s, and the text has not ended"
                self._router.fail(oldest.request, unavailable(cause, Reason.TIMEOUT))
            else:
                self._close(session)

    def _close(self, session: str) -> None:
        del self._by_session[session]
        if self._from_newer_instance:
            self._from_newer_instance.expect_segments(session, False)
