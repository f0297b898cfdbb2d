"""Turns tokens into text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Sequence

CONTEXT = 6  # a token's text can depend on those before it, as with a leading space
MAX_PENDING = 32  # bytes that have made no character by then never will


def overlap(text: str, mark: str) -> int:
    """How many of the text's last characters may be the start of the mark."""
    return next((size for size in range(min(len(mark) - 1, len(text)), 0, -1) if text.endswith(mark[:size])), 0)


class Detokenizer:
    def __init__(
        self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop: Sequence[str], keeps_stop: bool = False
    ) -> None:
        self._decode = decode
        self._stop, self._keeps_stop = stop, keeps_stop
        self._tokens = list(prompt[-CONTEXT:])
        while self._tokens and decode(self._tokens).startswith("\ufffd"):  # the middle of a character
            del self._tokens[0]
        self._settled = len(self._tokens)  # how many of `_tokens` have become text
        self._held = ""  # may be the start of a stop string
        self.stopped = False

    def push(self, token: int | None, last: bool, may_stop: bool = True) -> str:
        """The text that is now certain. None is a token that has no text."""
        if token is not None:
            self._tokens.append(token)
        before, text = self._decode(self._tokens[: self._settled]), self._decode(self._tokens)
        unfinished = text.endswith("\ufffd") and len(self._tokens) - self._settled < MAX_PENDING
        if last or (len(text) > len(before) and not unfinished):
            self._held += text[len(before) :]
            del self._tokens[: self._settled]
            self._settled = len(self._tokens)

        if not self._stop:
            text, self._held = self._held, ""
            return text
        if found := [(at, len(stop)) for stop in self._stop if may_stop and (at := self._held.find(stop)) >= 0]:
            self.stopped, (at, size) = True, min(found)
            return self._held[: at + size * self._keeps_stop]
        keep = 0 if last else max(overlap(self._held, stop) for stop in self._stop)
        text, self._held = self._held[: len(self._held) - keep], self._held[len(self._held) - keep :]
        return text
