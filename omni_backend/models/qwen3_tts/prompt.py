"""Lays out the talker's inputs for one request, as `qwen-tts` does.

Each input is the sum of a text token's embedding and of some codes' embeddings. A prompt starts like this:

    text:   [instructions]  <|im_start|> assistant \\n  pad ...   pad        start
    codes:                                             language  [speaker]  pad

Two tracks follow. A voice that is cloned with its transcript comes first in both, so that the talker continues it:

    text:   [transcript]  the text  end
    codes:  start  [the recording's frames]

In streaming mode the tracks run side by side, and each sampled frame is read beside the next token of the text.
Otherwise the whole text comes first, beside padding, and then the codes.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from omni_backend.errors import invalid
from omni_backend.models.qwen3_tts.talker_config import TtsConfig
from omni_backend.models.qwen3_tts.tokenizer import ROLE_TOKENS, TurnTokenizer
from omni_backend.runners.talker.text import TalkerInput, TalkerText


@dataclass(kw_only=True)
class Voice:
    """Holds all of a prompt that does not depend on the text to speak."""

    instructions: list[int]
    language: int | None
    speaker: int | None = None  # the code of one of the checkpoint's speakers
    embedding: NDArray[np.float32] | None = None  # of a cloned voice's speaker
    transcript: list[int] = field(default_factory=list)
    recording: NDArray[np.int64] | None = None  # the codes that go with the transcript, as [frames, groups]


class Prompt(TalkerText):
    """Takes the text in segments, and builds the prompt as soon as it has the tokens that go into it."""

    def __init__(self, config: TtsConfig, tokenizer: TurnTokenizer, voice: Voice, *, streams: bool) -> None:
        super().__init__()
        self._config = config
        self._voice = voice
        self._streams = streams
        self._stream = tokenizer.stream()
        self._turn = [tokenizer.turn_start, *self._stream.push("assistant\n", last=False)]
        self._has_words = False
        self.ended = False
        self.has_own_limit = False  # the request has set `max_audio_tokens`
        self._code_track: list[Sequence[int]] = [[config.talker.codec_bos_id]]
        if voice.recording is not None:
            self._code_track += voice.recording.tolist()
            self.first_chunk = {"context": voice.recording.copy()}  # An edge's processor may change it.

    @property
    def text_tokens(self) -> int:
        return max(len(self._turn) - ROLE_TOKENS, 0)

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        """Takes a segment of the client's text."""
        keys = self.add_text(data.decode(), last)
        if self.is_empty:
            raise invalid("text_input", "has nothing to say")
        return keys

    def add_text(self, segment: str, last: bool) -> Sequence[int]:
        """Returns the prefix cache's keys for the prompt, if this segment completes it."""
        self._turn += self._stream.push(segment, last)
        self._has_words = self._has_words or bool(segment.strip())
        self.ended = last
        self.is_empty = last and not self._has_words
        if self.prompt or not self.can_sample(0):
            return ()
        return self.extend_prompt([*self._opening(), *self._tracks()])

    def can_sample(self, frame: int) -> bool:
        if self.ended:
            return True
        if not (self._streams and self._has_words and self.text_tokens):
            return False
        return self._known_text() >= len(self._code_track) + frame

    def after_prompt(self, index: int) -> int:
        if not self._streams:
            return self._config.text_pad
        return self._text_at(len(self._code_track) + index)

    def has_read_all(self, frames: int) -> bool:
        """Tells whether the talker has had the whole text by the time that it has read this many frames."""
        return self.ended and (not self._streams or len(self._code_track) + frames >= self._known_text())

    def _known_text(self) -> int:
        """Returns the length of the text's track so far, without its end token."""
        return len(self._voice.transcript) + self.text_tokens

    def _text_at(self, position: int) -> int:
        transcript = self._voice.transcript
        if position < len(transcript):
            return transcript[position]
        if position < self._known_text():
            return self._turn[ROLE_TOKENS + position - len(transcript)]
        return self._config.text_end if position == self._known_text() else self._config.text_pad

    def _opening(self) -> list[TalkerInput]:
        voice = self._voice
        talker = self._config.talker
        pad = self._config.text_pad
        if voice.language is None:
            codes = [talker.codec_nothink_id, talker.codec_think_bos_id, talker.codec_think_eos_id]
        else:
            codes = [talker.codec_think_id, talker.codec_think_bos_id, voice.language, talker.codec_think_eos_id]
        if voice.speaker is not None:
            codes.append(voice.speaker)
        inputs = [TalkerInput(token) for token in voice.instructions + self._turn[:ROLE_TOKENS]]
        inputs += [TalkerInput(pad, [code]) for code in codes]
        if voice.embedding is not None:
            inputs.append(TalkerInput(pad, added=voice.embedding))
        return [*inputs, TalkerInput(self._config.text_start, [talker.codec_pad_id])]

    def _tracks(self) -> list[TalkerInput]:
        if self._streams:
            return [TalkerInput(self._text_at(position), codes) for position, codes in enumerate(self._code_track)]
        no_codes = [self._config.talker.codec_pad_id]
        text = [TalkerInput(self._text_at(position), no_codes) for position in range(self._known_text() + 1)]
        return text + [TalkerInput(self._config.text_pad, codes) for codes in self._code_track]


class AnswerPrompt(Prompt):
    """Takes a language model's answer, in clauses that have no spaces around them. The answer may be empty."""

    _previous = ""

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        clause = data.decode()
        if not clause:
            return self.add_text("", last)
        needs_space = self._previous and _has_space_between(self._previous[-1], clause[0])
        self._previous = clause
        return self.add_text(f" {clause}" if needs_space else clause, last)


def _has_space_between(before: str, after: str) -> bool:
    if not _is_wide(before):
        return True
    is_punctuation = unicodedata.category(before).startswith("P")
    return not (is_punctuation or _is_wide(after))


def _is_wide(character: str) -> bool:
    """Tells whether a character is of Chinese or Japanese, which are written without spaces."""
    is_korean = unicodedata.name(character, "").startswith("HANGUL")
    return unicodedata.east_asian_width(character) in "WF" and not is_korean
