"""Gives each segment of a streamed text to its request, in order. The time comes in as an argument.

An utterance is one `verbatim` text that a session sends in numbered segments. The request with segment 0 gets its
audio. The later segments only continue the text.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from omni_backend.errors import Reason, invalid, unavailable
from omni_backend.pipeline.request_handler import RequestHandler
from omni_backend.pipeline.router import Router


class Segment(NamedTuple):
    number: int
    text: str
    last: bool


class SegmentRelay(Protocol):
    """Carries segments and interruptions from a public model's new instance to the old one, during a reload."""

    def forward_segment(self, session: str, segment: Segment) -> None: ...

    def take_segment(self, session: str, number: int) -> Segment | None: ...

    def forward_interruption(self, session: str) -> None: ...

    def is_interrupted(self, session: str) -> bool: ...

    def forget_forwarded(self, session: str) -> None: ...


@dataclass
class _Utterance:
    handler: RequestHandler
    active_at: float
    next_number: int | None  # None once the text has ended


class Utterances:
    """Has each session's utterance for as long as its request runs."""

    def __init__(self, router: Router, timeout: float) -> None:
        self.to_older_instance: SegmentRelay | None = None
        self.from_newer_instance: SegmentRelay | None = None
        self._router = router
        self._timeout = timeout
        self._by_session: dict[str, _Utterance] = {}
        self._sessions: dict[RequestHandler, str] = {}

    def check_first(self, session: str, segment: Segment) -> None:
        if session in self._by_session:
            raise invalid("segment_index", "is 0, which starts an utterance, and this session's last one has not ended")
        if segment.last and not segment.text.strip():
            raise invalid("text_input", "is empty")

    def begin(self, session: str, handler: RequestHandler, is_whole: bool, now: float) -> None:
        self._by_session[session] = _Utterance(handler, now, next_number=None if is_whole else 1)
        self._sessions[handler] = session
        if self.to_older_instance:
            self.to_older_instance.forget_forwarded(session)

    def request_ended(self, handler: RequestHandler) -> None:
        if session := self._sessions.pop(handler, None):
            del self._by_session[session]

    def add_segment(self, session: str, segment: Segment, now: float) -> bool:
        """Continues the session's utterance, or fails it if a segment is missing. Returns False if there is none."""
        utterance = self._by_session.get(session)
        if utterance is None:
            if self.to_older_instance is None:
                return False
            self.to_older_instance.forward_segment(session, segment)
            return True
        request = utterance.handler.request
        if segment.number == utterance.next_number:
            utterance.active_at = now
            utterance.next_number = None if segment.last else segment.number + 1
            self._router.add_text(request, segment.text, segment.last)
        else:
            expected = f"{utterance.next_number} must come next" if utterance.next_number else "the text has ended"
            self._router.fail(request, invalid("segment_index", f"segment {segment.number} has come, and {expected}"))
        return True

    def interrupt(self, session: str) -> None:
        if utterance := self._by_session.get(session):
            if self._router.stop(utterance.handler.request):
                utterance.handler.interrupt()
        elif self.to_older_instance:
            self.to_older_instance.forward_interruption(session)

    def tick(self, now: float) -> None:
        """Takes what a newer instance has forwarded, and fails the utterances whose clients have gone quiet."""
        for session, utterance in list(self._by_session.items()):
            if self.from_newer_instance:
                self._take_forwarded(self.from_newer_instance, session, utterance, now)
            if utterance.next_number and now >= utterance.active_at + self._timeout:
                cause = f"session_timeout: no segment has come for {self._timeout:g} s, and the text has not ended"
                self._router.fail(utterance.handler.request, unavailable(cause, Reason.TIMEOUT))

    def _take_forwarded(self, relay: SegmentRelay, session: str, utterance: _Utterance, now: float) -> None:
        """A forwarded segment waits for those before it, which may still be in Triton's queue for this instance."""
        while session in self._by_session:
            if relay.is_interrupted(session):
                self.interrupt(session)
                return
            segment = relay.take_segment(session, utterance.next_number) if utterance.next_number else None
            if segment is None:
                return
            self.add_segment(session, segment, now)
