"""Looks up the text and the bytes of tokens."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from omni_backend.messages import Logprob

Scores = list[tuple[int, float, int]]  # a token, its log probability and its rank: the chosen one, then the likeliest


_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._text_of_one = cache(lambda token: self._tokenizer.decode([token], True))
        self.piece = cache(self._piece)

    @cached_property
    def added(self) -> frozenset[int]:
        return frozenset(self._tokenizer.get_added_tokens_decoder())

    @cached_property
    def specials(self) -> dict[int, str]:
        return {at: token.content for at, token in self._tokenizer.get_added_tokens_decoder().items() if token.special}

    def text(self, tokens: list[int]) -> str:
        """Decodes the tokens, and skips the special ones."""
        return self._text_of_one(tokens[0]) if len(tokens) == 1 else self._tokenizer.decode(tokens, True)

    def whole_text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens, False)

    def decoder(self, marks: Sequence[str]) -> Callable[[list[int]], str]:
        """Returns a function like `text`, which keeps the special tokens that occur in one of the marks."""
        if not marks:
            return self.text
        hidden = {token for token, text in self.specials.items() if not any(text in mark for mark in marks)}
        if len(hidden) == len(self.specials):
            return self.text
        return lambda tokens: self.whole_text([token for token in tokens if token not in hidden])

    def logprobs(self, scores: Scores) -> dict[int, Logprob]:
        return {token: Logprob(logprob, rank, *self.piece(token)) for token, logprob, rank in scores}

    def _piece(self, token: int) -> tuple[str, tuple[int, ...]]:
        """Returns a token's text with any leading space, and its bytes if they are not whole characters."""
        text = self.whole_text([*self._any_word, token]).removeprefix(self.whole_text(self._any_word))
        name = self._tokenizer.id_to_token(token) or ""
        if "\ufffd" not in text or "\ufffd" in name:
            return text, ()
        if name.startswith("<0x"):  # SentencePiece's byte fallback
            return text, (int(name[1:-1], 16),)
        return text, tuple(_BYTE_OF[character] for character in name)

    @cached_property
    def _any_word(self) -> list[int]:
        return self._tokenizer.encode("a", add_special_tokens=False).ids
