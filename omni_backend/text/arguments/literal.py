"""Reads arguments with unquoted keys: Python's keyword arguments, and Gemma's objects. It reads JSON too."""

import re

import regex

from omni_backend.text.arguments.base import ArgumentReader, escaped
from omni_backend.text.stop_strings import overlap

_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNQUOTED_KEY = re.compile(r"[^:=,\]})]+")
_UNQUOTED_VALUE = re.compile(r"[^,\]})]+")
_ESCAPE = regex.compile(
    r"""\\(?:(?P<json>["\\/bfnrt]|u[0-9a-fA-F]{4})"""
    r"|x(?P<code>[0-9a-fA-F]{2})|U(?P<code>00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(?P<apostrophe>'))"
)


class LiteralReader(ArgumentReader):
    def __init__(self, marker: str, opened_by_brace: bool) -> None:
        """`marker` is the format's own quote, if it has one. A string between two of those has no escapes."""
        self._marker = marker
        self._opened_by_brace = opened_by_brace
        self._closers = ["}"]  # the JSON brackets that close the objects and lists that are open
        self._quote = ""  # closes the string that is being read
        self._expects_key = True
        self._comma = ""  # is held until the next item, since Python allows a comma after the last one

    def read(self, text: str) -> tuple[int, str]:
        if self._quote:
            return self._read_string(text)
        first = text[0]
        if first.isspace():
            return len(text) - len(text.lstrip()), ""
        if first == ",":
            self._comma = ", "
            self._expects_key = self._closers[-1] == "}"
            return 1, ""
        if first in ":=" and self._expects_key:
            self._expects_key = False
            return 1, ": "
        if first in "}])":
            return self._close()
        size, item = self._begin_item(text)
        if size:
            item = self._comma + item
            self._comma = ""
        return size, item

    def _close(self) -> tuple[int, str]:
        closer = self._closers.pop()
        self._comma = ""
        self._expects_key = False
        self.done = not self._closers
        # The parenthesis after keyword arguments belongs to the call's closing, so it is left for the caller.
        if self.done and not self._opened_by_brace:
            return 0, closer
        return 1, closer

    def _begin_item(self, text: str) -> tuple[int, str]:
        """Reads the start of a string, a list or an object, or all of an unquoted key or value."""
        first = text[0]
        if self._marker and text.startswith(self._marker):
            self._quote = self._marker
            return len(self._marker), '"'
        if self._marker.startswith(text):
            return 0, ""
        if first in "\"'":
            self._quote = first
            return 1, '"'
        if first in "{[(":
            self._expects_key = first == "{"
            self._closers.append("}" if first == "{" else "]")
            return 1, "{" if first == "{" else "["
        word = (_UNQUOTED_KEY if self._expects_key else _UNQUOTED_VALUE).match(text)
        assert word is not None
        if word.end() == len(text):
            return 0, ""
        return word.end(), self._word_as_json(word[0].rstrip())

    def _word_as_json(self, word: str) -> str:
        if not self._expects_key and word in _CONSTANTS:
            return _CONSTANTS[word]
        if not self._expects_key and _NUMBER.fullmatch(word):
            return word
        return f'"{escaped(word)}"'

    def _read_string(self, text: str) -> tuple[int, str]:
        if text.startswith(self._quote):
            size = len(self._quote)
            self._quote = ""
            return size, '"'
        content, closed, _ = text.partition(self._quote)
        if not closed:
            content = content[: len(content) - overlap(content, self._quote)]
        if self._quote != self._marker:
            if text.startswith("\\"):
                return _read_escape(text)
            content = content.partition("\\")[0]
        return len(content), escaped(content)


def _read_escape(text: str) -> tuple[int, str]:
    """Reads one of JSON's or Python's escapes. As in Python, a backslash that begins none stands for itself."""
    escape = _ESCAPE.match(text, partial=True)
    if escape is None:
        return 1, escaped("\\")
    if escape.partial:
        return 0, ""
    if escape["json"]:
        return escape.end(), escape[0]
    if escape["apostrophe"]:
        return escape.end(), "'"
    code = int(escape["code"], 16)
    # A surrogate cannot be encoded as UTF-8, so it stays an escape.
    return escape.end(), f"\\u{code:04x}" if 0xD800 <= code <= 0xDFFF else escaped(chr(code))
