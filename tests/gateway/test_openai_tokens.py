"""Token ids in OpenAI's vocabulary become text, and ids in another vocabulary are refused."""

import asyncio
import threading

import pytest
import tiktoken
from transformers import AutoTokenizer

from omni_backend.gateway import openai_tokens
from omni_backend.gateway.errors import ApiError
from tests.support.text import PROMPTS
from tests.support.tiktoken_cache import fill_tiktoken_cache


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", str(fill_tiktoken_cache(tmp_path_factory.mktemp("tiktoken"))))
        return asyncio.run(openai_tokens.Vocabulary().get())


def test_a_texts_ids_give_the_text(encoding):
    for text in [*PROMPTS, "", " ".join(PROMPTS), "<|endoftext|> 東京 🙂"]:
        assert openai_tokens.decode(encoding, "input", encoding.encode_ordinary(text)) == text


def test_a_piece_that_is_cut_inside_a_character_is_taken(encoding):
    text = "鬱蒼とした森 🙂  \n 1234567 can't" * 20
    ids = encoding.encode_ordinary(text)
    for start in range(25):
        piece = openai_tokens.decode(encoding, "input", ids[start : start + 100])
        assert len(piece) > 50
        assert piece in text


def test_a_models_own_ids_are_refused(encoding):
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for ids in [*tokenizer([*PROMPTS, " ".join(PROMPTS)]).input_ids, [200_000], [-1], [1 << 70]]:
        with pytest.raises(ApiError, match='set "tokenizer" to "model"'):
            openai_tokens.decode(encoding, "input", ids)


def test_a_download_that_hangs_or_fails_gives_advice_and_is_tried_again(encoding, monkeypatch):
    released = threading.Event()
    calls = []

    def get_encoding(name):
        calls.append(name)
        if len(calls) > 1:
            return encoding
        released.wait(10)
        raise OSError("no network")

    async def requests():
        vocabulary = openai_tokens.Vocabulary()
        monkeypatch.setattr(openai_tokens, "LOAD_SECONDS", 0.01)
        with pytest.raises(ApiError, match="TIKTOKEN_CACHE_DIR"):
            await vocabulary.get()
        monkeypatch.setattr(openai_tokens, "LOAD_SECONDS", 10)
        asyncio.get_running_loop().call_soon(released.set)
        with pytest.raises(ApiError, match="check_embedding_ctx_length=False"):
            await vocabulary.get()
        return await vocabulary.get()

    monkeypatch.setattr(tiktoken, "get_encoding", get_encoding)
    assert asyncio.run(requests()) is encoding
    assert len(calls) == 2
