"""Splits streamed text into pieces for speech synthesis. The splits do not depend on how the text arrived."""

import re
import unicodedata

from omni_backend.config.settings import StageConfig
from omni_backend.text.spoken_text import URL

FIRST_WORDS = 6
WORDS = 40
MAX_WORD = 60  # the most characters that count as one word, in a script without spaces
MAX_AMOUNT_WORDS = 2  # a piece may have this many extra words, so that it does not split an amount
MAX_LABEL_WORDS = 20  # a piece may have this many extra words, so that it does not split a link's label
MAX_LINK = 2000  # the most characters in a piece that waits for the end of a link
# A word is whole only once something follows it.
_WORD = re.compile(
    rf"\s*(\S{{1,{MAX_WORD}}}?(?:(?<=[\u3002\uff01\uff1f\uff0c\uff1b])|(?=\s))|\S{{{MAX_WORD}}})(?=(.))", re.S
)
_ABBREVIATION = re.compile(r"\W*(\d{1,2}|[A-Z]|(\w\.)+\w|Mrs?|Ms|Dr|Prof|St|Jr|Sr|vs|No)\.")
_SENTENCE_END = re.compile(r"[.!?\u3002\uff01\uff1f][\"')\]*\u201d\u2019]*$")
_CLAUSE_END = re.compile(r"[,;:\u2014\uff0c\uff1b][\"')\]*\u201d\u2019]*$")
_OTHER_SENTENCE_END = re.compile(r"[\u0964\u0965\u061f][\"')\]*\u201d\u2019]*$")  # Indic and Arabic marks
_OPEN_LABEL = re.compile(r"\[[^\[\]\n]*\Z")
_OPEN_TARGET = re.compile(r"\]\((?:[^()\n]|\([^()\n]*\))*(?:\([^()\n]*)?\Z")  # it may have brackets of its own
_OPEN_URL = re.compile(URL + r"\Z")


class Clauses:
    def __init__(self, config: StageConfig) -> None:
        self._first_chunk_words = config.first_chunk_size or FIRST_WORDS
        self._max_words = config.chunk_size or WORDS
        self._text = ""
        self._read = 0  # the characters of `_text` that have been counted into `_words`
        self._words = 0
        self._emitted_words = 0  # the words in earlier pieces

    def push(self, text: str, last: bool) -> list[str]:
        self._text += text
        pieces = []
        while match := _WORD.match(self._text, self._read):
            self._read = match.end()
            self._words += 1
            if self._ends_piece(match[1], match[2]):
                pieces.append(self._text[: self._read].strip())
                self._text = self._text[self._read :]
                self._emitted_words += self._words
                self._read = self._words = 0
        if last and self._text.strip():
            pieces.append(self._text.strip())
        return pieces

    def _ends_piece(self, word: str, following: str) -> bool:
        if self._is_in_link(following) or self._is_in_amount(word, following):
            return False
        # A piece must be ready before those ahead of it have been played, so it is no longer than they are together.
        limit = self._first_chunk_words
        if self._emitted_words:
            limit = min(max(self._first_chunk_words, self._emitted_words), self._max_words)
        if self._words >= limit:
            return True
        if self._emitted_words + self._words < self._first_chunk_words / 2:  # too short to play while the next is made
            return False
        if _ends_sentence(word, following):
            return True
        return bool(_CLAUSE_END.search(word)) and self._words >= self._first_chunk_words / 2

    def _is_in_link(self, following: str) -> bool:
        """Tells whether a cut would split a link, whose second half would then be read out."""
        piece = self._text[: self._read]
        if following == "\n" or len(piece) >= MAX_LINK:
            return False
        if _OPEN_TARGET.search(piece + following) or (not following.isspace() and _OPEN_URL.search(piece)):
            return True
        return self._words < self._max_words + MAX_LABEL_WORDS and bool(_OPEN_LABEL.search(piece))

    def _is_in_amount(self, word: str, following: str) -> bool:
        """Tells whether the next word may belong to this one: a currency's sign, its number, "million" or a star."""
        if following == "\n" or not following.isspace() or self._words >= self._max_words + MAX_AMOUNT_WORDS:
            return False
        is_currency_sign = unicodedata.category(word[-1]) == "Sc"
        return word[-1].isdigit() or is_currency_sign


class Sentences(Clauses):
    """Splits only where a sentence ends, or with `at_clauses` also at a comma, however long or short the pieces are."""

    def __init__(self, at_clauses: bool) -> None:
        super().__init__(StageConfig())
        self._at_clauses = at_clauses

    def _ends_piece(self, word: str, following: str) -> bool:
        ends_clause = self._at_clauses and _CLAUSE_END.search(word)
        is_end = _ends_sentence(word, following) or _OTHER_SENTENCE_END.search(word) or ends_clause
        return bool(is_end) and not self._is_in_link(following)


def _ends_sentence(word: str, following: str) -> bool:
    return following == "\n" or bool(_SENTENCE_END.search(word) and not _ABBREVIATION.fullmatch(word))
