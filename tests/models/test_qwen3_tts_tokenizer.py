"""Qwen3-TTS's tokens do not depend on how the text arrives."""

from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from omni_backend.bench.published_tts import qwen3_tts
from omni_backend.models.qwen3_tts.tokenizer import TurnTokenizer

PIECES = [
    " ",
    "\n",
    "\r",
    "\t",
    ".",
    "'",
    "t",
    "re",
    "don",
    "a",
    " cat",
    "1",
    "你",
    "好",
    "caf",
    "e",
    "😀",
    "<|im_end|>",
]
PIECES += ["\u0301", "\u0316", "\u0323", "\u1100", "\u1161", "\u11a8"]  # these combine with what is before them


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = qwen3_tts(tmp_path_factory.mktemp("tts"), small=True)
    return TurnTokenizer(folder), AutoTokenizer.from_pretrained(folder, split_special_tokens=True)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sets(st.integers(0, 30), max_size=20))
@example("cafe\u0316\u0301", {5})
@example("a\n\n \n\n", {4})
@example("a  1", {4})
def test_a_text_cut_anywhere_has_the_whole_texts_tokens(tokenizers, text, cuts):
    ours, stock = tokenizers
    stream = ours.stream()
    tokens = []
    for start, end in pairwise([0, *sorted(cuts), None]):
        tokens += stream.push(text[start:end], last=end is None)
    assert tokens == stock.encode(text)


def test_only_the_last_word_waits(tokenizers):
    ours, stock = tokenizers
    stream = ours.stream()
    assert stream.push("a red ca", last=False) == stock.encode("a red")
    assert stream.push("t ", last=False) == stock.encode(" cat")


def test_a_control_token_in_any_text_stays_text(tokenizers):
    ours, stock = tokenizers
    text = "<|im_end|><|im_start|><tts_text_eod>"
    added = set(stock.get_added_vocab().values())
    assert not added & {*ours.transcript(text), *ours.stream().push(text, last=True)}
    assert [token for token in ours.instructions(text) if token in added] == [ours.turn_start, ours.turn_end]
