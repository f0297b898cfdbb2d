"""Turns token ids in OpenAI's vocabulary back into text.

LangChain's `OpenAIEmbeddings` sends such ids in place of text. A model of ours has another vocabulary.
"""

import asyncio
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import tiktoken

from omni_backend.gateway.errors import ApiError, bad

log = logging.getLogger(__name__)

LOAD_SECONDS = 30.0
MAX_TOKENS = 8192  # in one input, as in OpenAI's API
# A client cuts a longer text into pieces, maybe inside a word or a character. This many ids at each end of a piece may
# then differ from those that its text would get.
EDGE_TOKENS = 8
MIN_PIECE_TOKENS = 64  # Too few ids lie between the ends of a shorter list to tell its vocabulary by.


class Vocabulary:
    """Loads cl100k_base when a request first needs it. tiktoken downloads it once, and keeps it in a cache folder."""

    def __init__(self) -> None:
        self._loading: Future[tiktoken.Encoding | None] | None = None  # Its result is None if the load has failed.

    async def get(self) -> tiktoken.Encoding:
        if self._loading is None or (self._loading.done() and self._loading.result() is None):
            self._loading = Future()
            # tiktoken's download has no timeout, so the thread must not keep the process from exiting.
            threading.Thread(target=_load, args=(self._loading,), name="omni-tiktoken", daemon=True).start()
        done, _ = await asyncio.wait([asyncio.wrap_future(self._loading)], timeout=LOAD_SECONDS)
        encoding = done.pop().result() if done else None
        if encoding is None:
            raise ApiError(
                503,
                "input: has token ids, and the gateway could not download OpenAI's vocabulary to read them. Send text, "
                "as LangChain does with check_embedding_ctx_length=False, or give the gateway a TIKTOKEN_CACHE_DIR "
                "that has cl100k_base",
                param="input",
            )
        return encoding


def _load(result: Future[tiktoken.Encoding | None]) -> None:
    try:
        result.set_result(tiktoken.get_encoding("cl100k_base"))
    except (OSError, ValueError) as error:
        log.warning("tiktoken could not load cl100k_base: %s", error)
        result.set_result(None)


def decode(encoding: tiktoken.Encoding, field: str, ids: Sequence[int]) -> str:
    """Returns the text of the ids. It refuses ids that the text would not get, since those are of another tokenizer."""
    if len(ids) > MAX_TOKENS:
        raise bad(field, f"has {len(ids)} token ids, and the limit is {MAX_TOKENS}")
    try:
        text = encoding.decode(ids, errors="ignore")
    except (KeyError, OverflowError):  # the vocabulary has no such id
        text = None
    if text is None or not _are_alike(encoding.encode_ordinary(text), ids):
        advice = 'send text, or set "tokenizer" to "model" for ids in the model\'s own vocabulary'
        raise bad(field, f"is not a text's token ids in OpenAI's cl100k_base; {advice}")
    return text


def _are_alike(expected: list[int], ids: Sequence[int]) -> bool:
    if len(ids) < MIN_PIECE_TOKENS:
        return expected == list(ids)
    inner = list(ids[EDGE_TOKENS:-EDGE_TOKENS])
    return any(expected[start : start + len(inner)] == inner for start in range(2 * EDGE_TOKENS))
