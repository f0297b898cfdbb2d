"""Ends a text at its first stop string, as the text comes in pieces."""

from collections.abc import Sequence


def overlap(text: str, mark: str) -> int:
    """Returns how many of the text's last characters may be the start of the mark."""
    for size in range(min(len(mark) - 1, len(text)), 0, -1):
        if text.endswith(mark[:size]):
            return size
    return 0


class StopStrings:
    def __init__(self, strings: Sequence[str], keeps_stop: bool = False) -> None:
        self._strings = strings
        self._keeps_stop = keeps_stop
        self.held = ""  # may be the start of a stop string; once stopped, all that was cut off
        self.stopped = False

    def push(self, text: str, last: bool, may_stop: bool = True) -> str:
        """Returns the text that is certain to stand before any stop string."""
        if not self._strings:
            return text
        text = self.held + text
        spans = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if spans and may_stop:
            # The one that ends first wins, as it does when the text comes a character at a time.
            end, start = min(spans)
            size = end if self._keeps_stop else start
            self.stopped = True
        elif last:
            size = len(text)
        else:
            size = len(text) - max(overlap(text, stop) for stop in self._strings)
        self.held = text[size:]
        return text[:size]
