"""What the talker knows of one request: the thinker's chunks so far, and its own audio frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_backend.attention.metadata import Ints
from omni_backend.runners.chunks import Arrays, unpack_arrays
from omni_backend.runners.media_prompt import key_of
from omni_backend.sampling.sampler import SamplingState

TURN_OPENING_TOKENS = 3  # of the thinker's, which open the assistant's turn
PROMPT_TEXT_TOKENS = TURN_OPENING_TOKENS + 1  # the talker's prompt ends with the answer's first token

Vector = NDArray[np.float32]


class TalkerInput(NamedTuple):
    """One token of the talker. Its embedding is a projection of the thinker's, plus those of its codes."""

    thinker_embedding: Vector
    is_media: bool = False
    codes: Sequence[int] = ()  # of the first groups


class TextMarks(NamedTuple):
    """The thinker's embeddings for the start of the text, for its end, and for whatever follows that."""

    start: Vector
    end: Vector
    pad: Vector


@dataclass(kw_only=True)
class TalkerState:
    first_code: SamplingState
    other_codes: SamplingState
    voice_codes: list[int]  # the prompt ends with these, which choose the voice
    max_frames: int
    played_frames: list[list[int]]  # which an earlier attempt has sent to the client
    prompt: list[TalkerInput] = field(default_factory=list)
    positions: Ints = field(default_factory=lambda: np.zeros((3, 0), np.int64))  # of the user's turns
    prompt_key: int = 0  # stands for the whole prompt so far
    prompt_is_complete: bool = False
    marks: TextMarks | None = None
    text: list[Vector] = field(default_factory=list)  # the assistant's turn
    text_is_complete: bool = False
    frames: list[list[int]] = field(default_factory=list)
    sent_frames: int = 0

    @property
    def needs_input(self) -> bool:
        return not self.text_is_complete and len(self.text) < PROMPT_TEXT_TOKENS + len(self.frames)

    @property
    def spare_input(self) -> bool:
        return self.text_is_complete or len(self.text) > PROMPT_TEXT_TOKENS + len(self.frames)

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        """Takes one of the thinker's chunks, and returns a key for each token by which the prompt grows."""
        arrays = unpack_arrays(data)
        keys = self._add_user_turns(arrays) if "prompt" in arrays else []
        if "marks" in arrays:
            self.marks = TextMarks(*arrays["marks"])
        self.text.extend(arrays.get("text", ()))
        self.text_is_complete = last
        if not self.prompt_is_complete and (last or len(self.text) >= PROMPT_TEXT_TOKENS):
            keys += self._complete_prompt()
        return keys

    def input_at(self, index: int) -> TalkerInput:
        """After the prompt, each token has the frame before it, and one more token of the text."""
        if index < len(self.prompt):
            return self.prompt[index]
        frame = index - len(self.prompt)
        # The codes of a frame that the step in flight is sampling are only on the device.
        codes = self.frames[frame] if frame < len(self.frames) else ()
        return TalkerInput(self._text_at(PROMPT_TEXT_TOKENS + frame), codes=codes)

    def _text_at(self, index: int) -> Vector:
        if index < len(self.text):
            return self.text[index]
        assert self.marks is not None
        return self.marks.end if index == len(self.text) else self.marks.pad

    def _add_user_turns(self, arrays: Arrays) -> list[int]:
        self.prompt += map(TalkerInput, arrays["prompt"], arrays["media"])
        self.positions = np.hstack([self.positions, arrays["positions"]])
        keys = arrays["keys"].tolist()
        self.prompt_key = keys[-1]
        return keys

    def _complete_prompt(self) -> list[int]:
        """Appends the opening of the assistant's turn, and the codes that choose the voice."""
        assert self.marks is not None
        if len(self.text) < PROMPT_TEXT_TOKENS:  # There is nothing to say, which takes one step to report.
            self.text = [self.marks.pad] * PROMPT_TEXT_TOKENS
            self.max_frames = 0
        padding = [self.marks.pad] * (len(self.voice_codes) - 2)
        beside_codes = [*padding, self.marks.start, self.text[TURN_OPENING_TOKENS]]
        inputs = [TalkerInput(text) for text in self.text[:TURN_OPENING_TOKENS]]
        inputs += [TalkerInput(text, codes=[code]) for text, code in zip(beside_codes, self.voice_codes, strict=True)]
        self.prompt += inputs
        self.prompt_is_complete = True
        keys = []
        for each in inputs:
            self.prompt_key = key_of(self.prompt_key, each.thinker_embedding.tobytes(), each.codes)
            keys.append(self.prompt_key)
        return keys
