"""Defines the part of a talker's request that each family lays out in its own way: the prompt, and the later text."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_backend.runners.chunks import Arrays
from omni_backend.runners.media_prompt import key_of

Vector = NDArray[np.float32]


class TalkerInput(NamedTuple):
    """Describes one token of the talker. Its embedding is the sum of its parts' embeddings."""

    text: Any  # whatever the model's `text_arrays` takes, such as a token id
    codes: Sequence[int] = ()  # of the first groups
    added: Vector | None = None  # is added as it is, like a speaker's embedding


class TalkerText(ABC):
    """Holds a request's prompt, and the text that the talker then reads at one token a frame."""

    def __init__(self) -> None:
        self.prompt: list[TalkerInput] = []
        self.keys: list[int] = []  # stand for the prompt's tokens in the prefix cache
        self.positions = np.zeros((3, 0), np.int64)  # of the prompt's first tokens, if those do not simply count up
        self.is_empty = False  # with nothing to say, the request ends after its prompt's step
        self.first_chunk: Arrays = {}  # what the codec gets with the first codes

    @abstractmethod
    def after_prompt(self, index: int) -> Any:
        """Returns the text of the token that follows the prompt at this index. That token has the frame `index`."""

    def can_sample(self, frame: int) -> bool:
        """Tells whether all text has arrived on which this frame depends. That is always so after the last chunk."""
        return True

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        """Takes a chunk of text, and returns the keys by which the prompt grows."""
        raise NotImplementedError

    def extend_prompt(self, inputs: Sequence[TalkerInput]) -> list[int]:
        """Appends tokens to the prompt, and returns their keys. A token's text must be a number or an array."""
        keys = self.keys_after_prompt(inputs)
        self.prompt += inputs
        self.keys += keys
        return keys

    def keys_after_prompt(self, inputs: Iterable[TalkerInput]) -> list[int]:
        """Returns the prefix cache's keys for tokens that follow the prompt."""
        keys: list[int] = []
        for each in inputs:
            added = None if each.added is None else each.added.tobytes()
            previous = (keys or self.keys)[-1:]
            keys.append(key_of(previous, np.asarray(each.text).tobytes(), list(map(int, each.codes)), added))
        return keys


class BlankText(TalkerText):
    """Repeats one text, for the profile run."""

    def __init__(self, text: Any, tokens: int) -> None:
        super().__init__()
        self._text = text
        self.prompt = [TalkerInput(text)] * tokens

    def after_prompt(self, index: int) -> Any:
        return self._text
