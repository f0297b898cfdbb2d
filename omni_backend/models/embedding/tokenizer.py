"""Tokenizes and truncates texts, and pairs of texts, as sentence-transformers does."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers

from omni_backend.attention.metadata import Ints
from omni_backend.errors import StartError
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.media.inputs import check_wanted

TEXTS_AT_ONCE = 64  # A request that has ended stops after this many.


class Tokens(NamedTuple):
    """Holds one sequence, which is a text or a pair of texts, with its special tokens."""

    ids: Ints
    types: Ints  # which text of a pair each token belongs to, for a model that is told so
    full_length: int  # before truncation


class _Part(NamedTuple):
    """Describes a run of tokens in a sequence: some special tokens, or one of the texts."""

    text: int | None  # the text's index, or None for special tokens
    ids: list[int]  # the special tokens
    type: int


class TextTokenizer:
    """Builds sequences from texts. Several threads may use it at once.

    The `tokenizers` library can truncate too. But its limit is shared by all threads, and it also builds a sequence
    for each combination of the pieces that it has cut off a pair, which takes very long for two long texts.
    """

    def __init__(self, folder: Path, lower_case: bool) -> None:
        tokenizer = load_tokenizer(folder)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartError(f"model: its {type(tokenizer).__name__} is not one of the library tokenizers")
        self.has_chat_template = bool(tokenizer.chat_template)
        self.model_max_length = int(tokenizer.model_max_length)
        self._special_ids = set(tokenizer.all_special_ids)
        self._keeps_start = tokenizer.truncation_side == "right"
        self.has_types = "token_type_ids" in tokenizer.model_input_names
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._backend.no_padding()
        self._backend.no_truncation()
        if lower_case:
            own = [] if self._backend.normalizer is None else [self._backend.normalizer]
            self._backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        # By the number of texts in the sequence.
        self._templates = {1: _template(self._backend.encode("a")), 2: _template(self._backend.encode("a", "a"))}

    def num_special_tokens(self, texts_in_sequence: int) -> int:
        return sum(len(part.ids) for part in self._templates[texts_in_sequence])

    def texts(self, texts: Sequence[str], max_length: int) -> list[Tokens]:
        room = max_length - self.num_special_tokens(1)
        return [self._sequence([ids], [min(len(ids), room)]) for ids in self._encode(texts)]

    def pairs(self, first: str, seconds: Sequence[str], max_length: int) -> list[Tokens]:
        room = max_length - self.num_special_tokens(2)
        (first_ids,) = self._encode([first])
        return [
            self._sequence([first_ids, ids], _longest_first(len(first_ids), len(ids), room))
            for ids in self._encode(seconds)
        ]

    def given(self, ids: Sequence[int], max_length: int) -> Tokens:
        """Makes a sequence of a client's own token ids. They get no special tokens."""
        kept = np.array(self._cut(ids, max_length), np.int64)
        return Tokens(kept, types=np.zeros_like(kept), full_length=len(ids))

    def prompt_length(self, prompt: str, max_length: int) -> int:
        """Counts a prompt's tokens at the start of a sequence, with the special tokens before them."""
        if not prompt:
            return 0
        (tokens,) = self.texts([prompt], max_length)
        ends_in_special_token = int(tokens.ids[-1]) in self._special_ids
        return len(tokens.ids) - 1 if ends_in_special_token else len(tokens.ids)

    def _encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            check_wanted()
            batch = list(texts[start : start + TEXTS_AT_ONCE])
            for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False):
                yield encoding.ids

    def _cut(self, ids: Sequence[int], length: int) -> Sequence[int]:
        return ids[:length] if self._keeps_start else ids[max(len(ids) - length, 0) :]

    def _sequence(self, texts: Sequence[list[int]], lengths: Sequence[int]) -> Tokens:
        """Cuts each text's ids to its length, and puts the special tokens around them."""
        ids: list[int] = []
        types: list[int] = []
        for part in self._templates[len(texts)]:
            run = part.ids if part.text is None else self._cut(texts[part.text], lengths[part.text])
            ids += run
            types += [part.type if self.has_types else 0] * len(run)
        full_length = self.num_special_tokens(len(texts)) + sum(map(len, texts))
        return Tokens(np.array(ids, np.int64), np.array(types, np.int64), full_length)


def _template(sample: Encoding) -> list[_Part]:
    """Finds where a tokenizer puts its special tokens, from a sequence that it has built."""
    parts = []
    tokens = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    for (text, token_type), run in groupby(tokens, key=lambda token: token[:2]):
        special_ids = [token_id for _, _, token_id in run] if text is None else []
        parts.append(_Part(text, special_ids, token_type))
    return parts


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Returns the lengths to which a pair is cut. The shorter text loses tokens only if it fills over half the room."""
    kept_of_shorter = min(first, second, room // 2)
    kept_of_longer = min(max(first, second), room - kept_of_shorter)
    return (kept_of_longer, kept_of_shorter) if first > second else (kept_of_shorter, kept_of_longer)
