"""Writes literal and free text in the Lark notation that llguidance reads."""

import json
import re

ANY_TEXT = "(?s:.*)"


def text_without(mark: str) -> str:
    """Returns a terminal's expression for any text that does not contain the mark."""
    escaped = re.escape(mark).replace("/", r"\/")
    return f"/{ANY_TEXT}/ & ~/{ANY_TEXT}{escaped}{ANY_TEXT}/"


class LarkWriter:
    """Writes literal text for one tokenizer. In a grammar, an added token does not match its text, but only its id."""

    def __init__(self, added_tokens: dict[str, int]) -> None:
        self.added_tokens = added_tokens

    def literal(self, text: str) -> str:
        added = self.added_tokens
        pieces = self.split_at_added_tokens(text)
        return " ".join(
            f"<[{added[piece]}]>" if piece in added else json.dumps(piece, ensure_ascii=False) for piece in pieces
        )

    def first_token(self, text: str) -> int | None:
        """Returns the id of the added token that the text starts with, if it does."""
        return self.added_tokens.get("".join(self.split_at_added_tokens(text)[:1]))

    def split_at_added_tokens(self, text: str) -> list[str]:
        found = sorted((token for token in self.added_tokens if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return [piece for piece in pieces if piece]
