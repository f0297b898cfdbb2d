"""Turns tokens into text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Sequence

from omni_backend.text.stop_strings import StopStrings

CONTEXT = 6  # a token's text can depend on those before it, as with a leading space
MAX_PENDING = 32  # pending bytes that form no character within this many tokens never will


class Detokenizer:
    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop: Sequence[str], keeps_stop: bool = False
    ) -> None:
        self._decode = decode
        self._stop = StopStrings(stop, keeps_stop) if stop else None
        self.stopped = False
        self._tokens = list(prompt[-CONTEXT:])
        while self._tokens and decode(self._tokens).startswith("\ufffd"):  # the middle of a character
            del self._tokens[0]
        self._settled = len(self._tokens)  # how many of `_tokens` have become text

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> str:
        """Returns the text that is now certain. None is a token that has no text."""
        if token is not None:
            self._tokens.append(token)
        before = self._decode(self._tokens[: self._settled])
        text = self._decode(self._tokens)
        unfinished = text.endswith("\ufffd") and len(self._tokens) - self._settled < MAX_PENDING
        fresh = ""
        if last or (len(text) > len(before) and not unfinished):
            fresh = text[len(before) :]
            del self._tokens[: self._settled]
            self._settled = len(self._tokens)
        if self._stop is None:
            return fresh
        certain = self._stop.push(fresh, last, may_stop)
        self.stopped = self._stop.stopped
        return certain
