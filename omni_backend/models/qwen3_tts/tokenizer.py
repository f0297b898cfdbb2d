"""Tokenizes the talker's texts, also while they arrive in segments."""

import unicodedata
from pathlib import Path

from tokenizers import Tokenizer
from transformers import Qwen2Tokenizer

ROLE_TOKENS = 3  # "<|im_start|>", "assistant" and a line break


class TextStream:
    """Gives the tokens of a growing text, each as soon as no continuation can change it.

    The tokenizer splits a text into words, and tokenizes each by itself. This class runs those steps, and leaves out
    the search for added tokens. So a control token in the text is read as plain text.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pending = ""

    def push(self, segment: str, last: bool) -> list[int]:
        """Takes more of the text, and returns the tokens that have become final."""
        text = self._tokenizer.normalizer.normalize_str(self._pending + segment)
        words = self._tokenizer.pre_tokenizer.pre_tokenize_str(text)
        final = len(words)
        if not last:
            final -= _open_words([text[start:end] for _, (start, end) in words[-2:]])
        starts = [start for _, (start, _) in words] + [len(text)]
        self._pending = text[starts[final] :]
        return [token.id for word, _ in words[:final] for token in self._tokenizer.model.tokenize(word)]


def _open_words(last_two: list[str]) -> int:
    """Returns how many words at the end of a text can still change. The last one always can."""
    if len(last_two) < 2:
        return len(last_two)
    before, last = last_two
    if before.isspace() and last.isspace():  # another line break would join them
        return 2
    if unicodedata.category(last[0]).startswith("M"):  # another combining mark may change the letter before these
        return 2
    return 1


class TurnTokenizer:
    """Tokenizes texts as the turns of a chat, which is how the talker reads them."""

    def __init__(self, folder: Path) -> None:
        tokenizer = Qwen2Tokenizer.from_pretrained(folder)
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self.turn_start, self.turn_end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])

    def stream(self) -> TextStream:
        return TextStream(self._tokenizer)

    def instructions(self, text: str) -> list[int]:
        """Returns the user's whole turn."""
        if not text:
            return []
        return [self.turn_start, *self._whole(f"user\n{text}"), self.turn_end, *self._whole("\n")]

    def transcript(self, text: str) -> list[int]:
        """Returns the tokens that a text has in the assistant's turn, without the turn's marks."""
        return [self.turn_start, *self._whole(f"assistant\n{text}")][ROLE_TOKENS:]

    def _whole(self, text: str) -> list[int]:
        return self.stream().push(text, last=True)
