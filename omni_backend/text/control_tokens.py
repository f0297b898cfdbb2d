"""Keeps the text that users and tools wrote from being tokenized as control tokens, such as `<|im_end|>`.

A tokenizer first looks for its added tokens in the raw text, and then normalizes the rest. `escape` puts a separator
between the characters of each control token, so the first step does not find it. The normalizer then removes the
separator, so the model reads the same characters as ordinary text. Text without a control token is not changed.
"""

import re
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

SEPARATOR = "\ufdd0\ufdef"  # noncharacters, which Unicode reserves for a program's internal use
SENTENCEPIECE_SPACE = "\u2581"
_OTHER_TEXT = 0  # the finder's token id for all text between control tokens


def is_control_token(token: AddedToken) -> bool:
    """Tells markers from the words, single characters and runs of spaces that some tokenizers add to their vocabulary.

    The flag `special` is not enough: Qwen's `<tool_call>` and `<think>` do not have it.
    """
    text = token.content.replace(SENTENCEPIECE_SPACE, " ").strip()
    if len(text) < 2:
        return False
    return token.special or not text.isalnum()


class ControlTokens:
    """Escapes a tokenizer's control tokens. It changes the tokenizer in place, so that it reads escaped text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        added = self._backend.get_added_tokens_decoder()
        self._tokens = {token_id: token for token_id, token in added.items() if is_control_token(token)}
        self._finder = Tokenizer(models.WordLevel({"": _OTHER_TEXT}, unk_token=""))
        self._finder.add_tokens([AddedToken(token.content, normalized=False) for token in self._tokens.values()])
        self._match_before_normalizing()
        self._remove_separators_when_normalizing()

    def escape(self, text: str) -> str:
        escaped, _ = self.escape_with_positions(text, ())
        return escaped

    def escape_except(self, text: str, placeholder: str) -> str:
        """Escapes the text around each match of the regular expression `placeholder`, which has no groups."""
        pieces = re.split(f"({placeholder})", text)
        pieces[::2] = [self.escape(piece) for piece in pieces[::2]]
        return "".join(pieces)

    def escape_with_positions(self, text: str, positions: Sequence[int]) -> tuple[str, tuple[int, ...]]:
        """Escapes the text, and moves each of the positions in it along with its character."""
        pieces = []
        moved = list(positions)
        copied = 0
        for start, end in self._find(text):
            pieces.append(text[copied:start])
            pieces.append(SEPARATOR.join(text[start:end]))
            copied = end
            for index, position in enumerate(positions):
                separators_before = min(position, end - 1) - start
                moved[index] += len(SEPARATOR) * max(separators_before, 0)
        pieces.append(text[copied:])
        return "".join(pieces), tuple(moved)

    def escape_json(self, value: Any) -> Any:
        """Escapes every string and key of a parsed JSON document."""
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, list):
            return [self.escape_json(item) for item in value]
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        return value

    def encode(self, text: str, **options: bool) -> list[int]:
        """Tokenizes text of which some parts may have been escaped."""
        if SEPARATOR not in text:
            return list(self._tokenizer.encode(text, verbose=False, **options))
        encoding = self._tokenizer(text, verbose=False, return_offsets_mapping=True, **options)
        token_ids = []
        for token_id, (start, end) in zip(encoding.input_ids, encoding.offset_mapping, strict=True):
            # Some vocabularies have a control token as an ordinary piece too, and so form it again from its characters.
            if token_id in self._tokens and SEPARATOR in text[start:end]:
                token_ids += self._spell(self._tokens[token_id].content)
            else:
                token_ids.append(token_id)
        return token_ids

    def _find(self, text: str) -> list[tuple[int, int]]:
        """Returns the start and the end of each control token in the text."""
        (encoding,) = self._finder.encode_batch([text])  # unlike `encode`, it lets other threads run
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        return [span for token_id, span in tokens if token_id != _OTHER_TEXT]

    def _spell(self, text: str) -> list[int]:
        return [token.id for character in text for token in self._backend.model.tokenize(character)]

    def _match_before_normalizing(self) -> None:
        """Has the tokenizer look for control tokens in the raw text, where the separators still stand.

        A token that normalizing would change is left as it is, since other text would then be tokenized differently.
        """
        normalizer = self._backend.normalizer
        for token in self._tokens.values():
            if token.normalized and (normalizer is None or normalizer.normalize_str(token.content) == token.content):
                raw_token = AddedToken(**token.__getstate__() | {"normalized": False})
                self._backend.add_tokens([raw_token])

    def _remove_separators_when_normalizing(self) -> None:
        steps = [normalizers.Replace(SEPARATOR, "")]
        if self._backend.normalizer is not None:
            steps.append(self._backend.normalizer)
        self._backend.normalizer = normalizers.Sequence(steps)
