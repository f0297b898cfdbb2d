"""Builds the talker's prompt and text from the thinker's chunks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni_backend.runners.chunks import Arrays, unpack_arrays
from omni_backend.runners.talker.text import TalkerInput, TalkerText, Vector

TURN_OPENING_TOKENS = 3  # of the thinker's, which open the assistant's turn
PROMPT_TEXT_TOKENS = TURN_OPENING_TOKENS + 1  # the talker's prompt ends with the answer's first token


class MediaState(NamedTuple):
    """Holds the thinker's hidden state for a token of media. Any other token's text is the thinker's embedding."""

    vector: Vector


class TextMarks(NamedTuple):
    """The thinker's embeddings for the start of the text, for its end, and for whatever follows that."""

    start: Vector
    end: Vector
    pad: Vector


class ThinkerText(TalkerText):
    def __init__(self, voice_codes: list[int]) -> None:
        """The prompt ends with `voice_codes`, which choose the voice."""
        super().__init__()
        self._voice_codes = voice_codes
        self._prompt_is_complete = False
        self._marks: TextMarks | None = None
        self._text: list[Vector] = []  # the assistant's turn
        self._text_is_complete = False

    def can_sample(self, frame: int) -> bool:
        return self._text_is_complete or len(self._text) >= PROMPT_TEXT_TOKENS + frame

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        arrays = unpack_arrays(data)
        keys = self._add_user_turns(arrays) if "prompt" in arrays else []
        if "marks" in arrays:
            self._marks = TextMarks(*arrays["marks"])
        self._text.extend(arrays.get("text", ()))
        self._text_is_complete = last
        if not self._prompt_is_complete and self.can_sample(0):
            keys += self._complete_prompt()
        return keys

    def after_prompt(self, index: int) -> Vector:
        index += PROMPT_TEXT_TOKENS
        if index < len(self._text):
            return self._text[index]
        assert self._marks is not None
        return self._marks.end if index == len(self._text) else self._marks.pad

    def _add_user_turns(self, arrays: Arrays) -> list[int]:
        for vector, is_media in zip(arrays["prompt"], arrays["media"], strict=True):
            self.prompt.append(TalkerInput(MediaState(vector) if is_media else vector))
        self.positions = np.hstack([self.positions, arrays["positions"]])
        keys: list[int] = arrays["keys"].tolist()
        self.keys += keys
        return keys

    def _complete_prompt(self) -> list[int]:
        """Appends the opening of the assistant's turn, and the codes that choose the voice."""
        marks = self._marks
        assert marks is not None
        if len(self._text) < PROMPT_TEXT_TOKENS:
            self._text = [marks.pad] * PROMPT_TEXT_TOKENS
            self.is_empty = True
        padding = [marks.pad] * (len(self._voice_codes) - 2)
        beside_codes = [*padding, marks.start, self._text[TURN_OPENING_TOKENS]]
        inputs = [TalkerInput(text) for text in self._text[:TURN_OPENING_TOKENS]]
        inputs += [TalkerInput(text, [code]) for text, code in zip(beside_codes, self._voice_codes, strict=True)]
        self._prompt_is_complete = True
        return self.extend_prompt(inputs)
