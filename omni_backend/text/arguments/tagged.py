"""Reads arguments that the model writes as tags, such as `<parameter=days>2</parameter>`.

The tags do not tell the number 2 from the string "2", so the function's schema decides.
"""

import ast
import json
import re

import regex

from omni_backend.text.arguments.base import ArgumentReader, escaped
from omni_backend.text.call_format import TaggedArguments
from omni_backend.text.signature import Signature, ValueForm, json_type
from omni_backend.text.stop_strings import overlap

MAX_KEY_CHARACTERS = 256
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')


class TaggedReader(ArgumentReader):
    def __init__(self, tags: TaggedArguments, signature: Signature) -> None:
        self._signature = signature
        key_closing = r"\s*".join(map(re.escape, re.findall(r"[^\s>]+>?|>", tags.key_closing)))
        key = rf"(?P<key>[^<>\n]{{1,{MAX_KEY_CHARACTERS}}}?)"
        self._key_pattern = regex.compile(re.escape(tags.key_opening) + key + key_closing)
        self._closing_tag = tags.value_closing.strip()
        # A template may put each value on its own line. Those two line breaks are not part of the value.
        self._space_before = tags.key_closing.removeprefix(tags.key_closing.rstrip())
        self._space_after = tags.value_closing.removesuffix(self._closing_tag)
        self._comma = ""
        self._key: str | None = None  # of the value that is being read
        self._at_value_start = False
        self._is_string = False  # A string is passed on as it comes. Any other value is collected in `_pieces`.
        self._pieces: list[str] = []

    def read(self, text: str) -> tuple[int, str]:
        if self._key is None:
            return self._read_key(text)
        if self._at_value_start:
            if overlap(text, self._space_before) == len(text):
                return 0, ""
            self._at_value_start = False
            if self._space_before and text.startswith(self._space_before):
                return len(self._space_before), ""
        return self._read_value(self._key, text)

    def _read_key(self, text: str) -> tuple[int, str]:
        if text[0].isspace():
            return len(text) - len(text.lstrip()), ""
        found = self._key_pattern.match(text, partial=True)
        if found is None:
            self.done = True
            return 0, "}"
        if found.partial:
            return 0, ""
        key = found["key"]
        self._key = key
        self._at_value_start = True
        self._is_string = self._signature.types(key) == {"string"} and not self._must_be_json(key)
        member = f'{self._comma}"{escaped(key)}": '
        self._comma = ", "
        return found.end(), member + '"' if self._is_string else member

    def _read_value(self, key: str, text: str) -> tuple[int, str]:
        content, closed, _ = text.partition(self._closing_tag)
        if not closed:
            held = max(overlap(text, self._closing_tag), overlap(text, self._space_after + self._closing_tag))
            return len(text) - held, self._add(text[: len(text) - held])
        size = len(content) + len(closed)
        last_piece = content.removesuffix(self._space_after)
        if self._is_string:
            self._key = None
            return size, escaped(last_piece) + '"'
        value = self._as_json(key, "".join([*self._pieces, last_piece]))
        if value is None:  # the tag stands inside one of the value's strings
            return size, self._add(text[:size])
        self._key = None
        self._pieces = []
        return size, value

    def _add(self, piece: str) -> str:
        if self._is_string:
            return escaped(piece)
        self._pieces.append(piece)
        return ""

    def _must_be_json(self, key: str) -> bool:
        return self._signature.enforced and self._signature.form(key) is ValueForm.JSON

    def _as_json(self, key: str, text: str) -> str | None:
        """Returns a whole value as JSON, or None if a grammar demands JSON and the text is not yet complete."""
        if self._must_be_json(key):
            is_in_string = '"' in _JSON_STRING.sub("", text)
            return None if is_in_string else text
        value = _parsed(text)
        types = self._signature.types(key)
        if value is not None:
            kind, as_json = value
            may_be_string = "string" in types or not types
            fits = kind != "string" and (kind in types or not types)
            if fits or not may_be_string:
                return as_json
        return f'"{escaped(text)}"'


def _parsed(text: str) -> tuple[str, str] | None:
    """Returns the type and the JSON of a value in JSON's or Python's notation. Templates write both."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text.strip())
            as_json = json.dumps(value, allow_nan=False, ensure_ascii=False)
            as_json.encode()  # fails for half of a surrogate pair
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return json_type(json.loads(as_json)), as_json
    return None
