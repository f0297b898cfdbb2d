"""Writes a query and a document into a cross-encoder's chat template, as Qwen3-Reranker needs."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from omni_backend.config.query import MAX_TEXTS_BYTES
from omni_backend.errors import StartError, invalid, too_long
from omni_backend.loading.checkpoint import first_line
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.media.inputs import check_wanted
from omni_backend.models.embedding.tokenizer import Tokens
from omni_backend.text.control_tokens import ControlTokens


class PairTemplate:
    """Gives the template a message with the role `query` and one with the role `document`."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)
        self._control_tokens = ControlTokens(self._tokenizer)
        try:
            sample = self._render("", "first_text", "second_text")
        except Exception as error:  # a Jinja template can raise any exception
            raise StartError(f"model: its chat template fails on a query and a document: {first_line(error)}") from None
        if "first_text" not in sample or "second_text" not in sample:
            raise StartError("model: its chat template leaves out messages with the roles query and document")

    def pairs(self, prompt: str, query: str, documents: Sequence[str], max_length: int) -> list[Tokens]:
        """Returns each document's sequence. A truncated one keeps the template's end, where the score is read."""
        size = len(query.encode())
        if size * len(documents) > MAX_TEXTS_BYTES:
            cause = f"has {size} bytes, which are repeated for each of {len(documents)} documents"
            raise invalid("query", f"{cause}, and the limit is {MAX_TEXTS_BYTES} in all")
        query = self._control_tokens.escape(query)
        least = len(self._encode(prompt, query, ""))
        if least >= max_length:
            cause = f"has {least} tokens with the model's template, which leaves none of {max_length} for a document"
            raise too_long("query", cause, max_length)
        ending = self._ending(prompt)
        sequences = []
        for document in documents:
            check_wanted()
            ids = self._encode(prompt, query, self._control_tokens.escape(document))
            kept = ids if len(ids) <= max_length else ids[: max_length - len(ending)] + ending
            sequences.append(Tokens(np.array(kept, np.int64), np.zeros(len(kept), np.int64), full_length=len(ids)))
        return sequences

    def _ending(self, prompt: str) -> list[int]:
        """Returns the tokens after the two texts. They are those that the sequences of different texts end with."""
        first, second = (self._encode(prompt, text, text) for text in ("0", "1 2 3 4"))
        from_the_end = zip(reversed(first), reversed(second), strict=False)
        shared = list(takewhile(lambda pair: pair[0] == pair[1], from_the_end))
        return first[len(first) - len(shared) :]

    def _encode(self, prompt: str, query: str, document: str) -> list[int]:
        return self._control_tokens.encode(self._render(prompt, query, document), add_special_tokens=False)

    def _render(self, prompt: str, query: str, document: str) -> str:
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages += [{"role": "query", "content": query}, {"role": "document", "content": document}]
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))
