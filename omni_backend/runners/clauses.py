"""Cuts text, as it comes, into pieces that can be spoken apart. The cuts depend on the text, not on how it came."""

import re

from omni_backend.config.settings import StageConfig

FIRST_WORDS, WORDS = 6, 40
MAX_WORD = 60  # characters, in a script without spaces
# A word is whole only once something follows it.
_WORD = re.compile(
    rf"\s*(\S{{1,{MAX_WORD}}}?(?:(?<=[\u3002\uff01\uff1f\uff0c\uff1b])|(?=\s))|\S{{{MAX_WORD}}})(?=(.))", re.S
)
_ABBREVIATION = re.compile(r"\W*(\d{1,2}|[A-Z]|(\w\.)+\w|Mrs?|Ms|Dr|Prof|St|Jr|Sr|vs|No)\.")
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f][\"')\]*\u201d\u2019]*$")
_CLAUSE_END = re.compile(r"[,;:\u2014\uff0c\uff1b][\"')\]*\u201d\u2019]*$")


class Clauses:
    def __init__(self, config: StageConfig) -> None:
        self._first = config.first_chunk_size or FIRST_WORDS
        self._most = config.chunk_size or WORDS
        self._text = ""
        self._read = 0  # characters of `_text`, which are `_words` whole words
        self._words = 0
        self._given = 0  # words in earlier pieces

    def push(self, text: str, last: bool) -> list[str]:
        self._text += text
        pieces = []
        while match := _WORD.match(self._text, self._read):
            self._read, self._words = match.end(), self._words + 1
            if self._ends_piece(match[1], match[2]):
                pieces.append(self._text[: self._read].strip())
                self._text, self._given = self._text[self._read :], self._given + self._words
                self._read = self._words = 0
        if last and self._text.strip():
            pieces.append(self._text.strip())
        return pieces

    def _ends_piece(self, word: str, following: str) -> bool:
        if word[-1].isdigit() and following == " " and self._words < self._most:
            return False  # a star may follow, which only its neighbours tell from a bullet
        # A piece must be ready before those ahead of it have been played, so it is no longer than they are together.
        if self._words >= (min(max(self._first, self._given), self._most) if self._given else self._first):
            return True
        if self._given + self._words < self._first / 2:  # too short to play while the next is made
            return False
        if following == "\n" or (_SENTENCE_END.search(word) and not _ABBREVIATION.fullmatch(word)):
            return True
        return bool(_CLAUSE_END.search(word)) and self._words >= self._first / 2


def with_times(text: str) -> str:
    """A star between two operands becomes the sign that a voice reads as "times" in its language."""
    return re.sub(r"(?<=[\w)]) \*(?= [\w(-]|$)|(?<=[\d)])\*(?=[\d(])", " \u00d7 ", text)


def speakable(text: str) -> str:
    """Without Markdown's marks, which a voice would read out."""
    return " ".join(re.sub(r"^[-+>]\s|[*#`|~_]", " ", with_times(text)).split())
