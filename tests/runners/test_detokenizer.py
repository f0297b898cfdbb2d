import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from omni_backend.text.detokenizer import Detokenizer


def pieces(decode, tokens, prompt=(), stop=()):
    detokenizer, found = Detokenizer(decode, prompt, stop), []
    for index, token in enumerate(tokens):
        found.append(detokenizer.push(token, last=index == len(tokens) - 1))
        if detokenizer.stopped:
            break
    return found


@given(text=st.text("aé 漢字🦜👩‍🚀\n", min_size=1, max_size=30))
def test_streamed_pieces_are_whole_characters_and_join_to_the_text(smollm, text):
    found = pieces(smollm.tokenizer.decode, smollm.tokenizer.encode(text), prompt=smollm.tokenizer.encode("Say 🦜"))
    assert "".join(found) == text


def test_a_character_that_is_cut_off_ends_as_the_tokenizer_would_end_it(smollm):
    tokens = smollm.tokenizer.encode("a🦜")[:-1]
    assert "".join(pieces(smollm.tokenizer.decode, tokens)) == smollm.tokenizer.decode(tokens) == "a\ufffd"


def test_sentencepiece_keeps_its_first_space_and_its_fallback_bytes():
    vocabulary = {"▁Hello": 0, "▁world": 1, "<0xC3>": 2, "<0xA9>": 3}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert pieces(tokenizer.decode, [1, 2, 3, 2, 3, 0], prompt=[0]) == [" world", "", "é", "", "é", " Hello"]
    # The context must not begin in the middle of a character.
    assert "".join(pieces(tokenizer.decode, [2, 3, 1], prompt=[2, 3, 2, 3, 2, 3, 0])) == "é world"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(["three"], "one two "), (["o th"], "one tw"), (["four", "two"], "one "), (["four!"], "one two three four")],
)
def test_nothing_of_a_stop_string_is_sent(smollm, stop, expected):
    assert (
        "".join(pieces(smollm.tokenizer.decode, smollm.tokenizer.encode("one two three four"), stop=stop)) == expected
    )
