"""Cuts a long text into passages, each of which a voice speaks in one request.

A cut depends only on the text up to the character after it. So it can be made while the text is still arriving, and it
is the same however the text arrives.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_CHARACTERS = 4096  # the server's limit for one request
_CLOSING = r"\"')\]*\u201d\u2019\u300d"
_SENTENCE_END = rf"(?:(?<=\w{{3}})[.!?\u061f][{_CLOSING}]*\s|[\u3002\uff01\uff1f\u0964][{_CLOSING}]*\s?)"
# The longer a passage is, the more places may end it. Its length is counted in UTF-8 bytes, because a Chinese character
# takes about as long to say as three letters. Each pattern ends at the first character of the next passage.
_CUTS = (
    (2500, re.compile(r"(?<=\n)(?=\S)")),
    (3000, re.compile(rf"{_SENTENCE_END}(?=[^\s{_CLOSING}])")),
    (3500, re.compile(r"(?<=\s)(?=\S)")),
    (4000, re.compile(r"(?=\S)")),
)


class Passage(NamedTuple):
    text: str
    is_cut: bool  # whether another passage follows


def passage_at(text: str, start: int) -> Passage:
    """Returns as much as has been written of the passage that begins at `start`."""
    window = text[start : start + MAX_CHARACTERS + 1]
    encoded = window.encode(errors="replace")
    ends = []
    for size, pattern in _CUTS:
        if len(encoded) > size:
            earliest = len(encoded[:size].decode(errors="ignore"))
            if match := pattern.search(window, earliest):
                ends.append(match.end())
    return Passage(window[: min(ends)], is_cut=True) if ends else Passage(window, is_cut=False)


def passages(text: str) -> Iterator[str]:
    """Yields the passages of a whole text."""
    start = 0
    while start < len(text):
        passage = passage_at(text, start)
        start += len(passage.text)
        yield passage.text
