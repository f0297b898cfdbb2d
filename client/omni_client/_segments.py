"""Builds the requests that send a `verbatim` text in segments, and joins their events, for both clients."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omni_client import _wire
from omni_client._passages import passage_at
from omni_client._types import Result
from omni_client._wire import Request

# A cancel that meets a segment's acknowledgement can crash Triton 2.51. So a client stops an utterance with a request,
# and cancels the stream only if it has not ended after this long.
STOP_SECONDS = 2.0


def is_acknowledgement(event: Result) -> bool:
    return event.stats is not None and "stages" not in event.stats


class Segments:
    """Follows a growing text through its passages. To the server, each passage is an utterance of its own."""

    def __init__(self, model: str, parameters: Mapping[str, Any], timeout: float) -> None:
        self.has_sent_passage = False  # whether this attempt has sent the passage's last segment
        self._model = model
        self._parameters = dict(parameters)
        self._session = self._parameters.pop("session_id", None) or secrets.token_hex(16)
        self._timeout = timeout
        self._start = 0  # where the passage begins in the text
        self._sent = 0  # where the part ends that this attempt has sent
        self._index = 0  # of the last segment that this attempt has sent
        self._is_whole = False  # whether the first request has all of the passage
        self._warnings: list[str] = []  # of the passages so far

    def first(self, text: str = "", ended: bool = False) -> Request:
        """Returns the passage's first request, which has the parameters and gets the audio."""
        passage = passage_at(text, self._start)
        self._is_whole = ended or passage.is_cut
        request = self._build(passage.text if self._is_whole else "", self._is_whole, self._parameters)
        return replace(request, can_retry=True)  # The clients keep the text, and send all of the passage again.

    def begin_attempt(self) -> None:
        self.has_sent_passage = self._is_whole
        self._sent = self._start
        self._index = 0

    def following(self, text: str, ended: bool) -> Request | None:
        """Takes the whole text so far. Returns a segment with what is new of the passage, or None if nothing is."""
        if self.has_sent_passage:
            return None
        passage = passage_at(text, self._start)
        news = passage.text[self._sent - self._start :]
        self.has_sent_passage = ended or passage.is_cut
        if not (news or self.has_sent_passage):
            return None
        self._sent += len(news)
        self._index += 1
        return self._build(news, self.has_sent_passage, {"verbatim": True, "segment_index": self._index})

    def interruption(self) -> Request:
        return self._build("", False, {"verbatim": False})

    def end_passage(self, last: Result, text: str) -> Result:
        """Takes a passage's last event, and returns it for the user. It has no `stats` if another passage follows."""
        stats = last.stats or {}
        self._warnings += stats.get("warnings", ())
        passage = passage_at(text, self._start)
        if passage.is_cut and "abort" not in last.finish_reasons:
            self._start += len(passage.text)
            return replace(last, stats=None, finish_reasons=[])
        if self._warnings:
            stats = stats | {"warnings": list(dict.fromkeys(self._warnings))}
        return replace(last, stats=stats)

    def _build(self, text: str, end: bool, parameters: Mapping[str, Any]) -> Request:
        parameters = {**parameters, "session_id": self._session, "end_of_segment": end}
        return _wire.build(self._model, text, (), parameters, has_text_output=True, timeout=self._timeout)
