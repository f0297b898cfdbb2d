"""Builds the requests that send one `verbatim` text in segments, for both clients."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from omni_client import _wire
from omni_client._wire import Request

# A cancel that meets a segment's acknowledgement can crash Triton 2.51. So a client stops an utterance with a request,
# and cancels the stream only if it has not ended after this long.
STOP_SECONDS = 2.0


class Segments:
    def __init__(self, model: str, parameters: Mapping[str, Any], timeout: float) -> None:
        self._model = model
        self._parameters = dict(parameters)
        self._session = self._parameters.pop("session_id", None) or secrets.token_hex(16)
        self._timeout = timeout

    def first(self, whole_text: str | None = None) -> Request:
        """Returns the request that has the parameters, and gets the audio. Without a text, segments must follow."""
        request = self._build(whole_text or "", whole_text is not None, self._parameters)
        return replace(request, can_retry=True)  # The clients keep the text, and send all of it again.

    def following(self, text: str, end: bool) -> Request:
        return self._build(text, end, {"verbatim": True})

    def interruption(self) -> Request:
        return self._build("", False, {"verbatim": False})

    def _build(self, text: str, end: bool, parameters: Mapping[str, Any]) -> Request:
        parameters = {**parameters, "session_id": self._session, "end_of_segment": end}
        return _wire.build(self._model, text, (), parameters, has_text_output=True, timeout=self._timeout)
