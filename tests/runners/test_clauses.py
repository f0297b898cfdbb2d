from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.config.settings import StageConfig
from omni_backend.runners.speech import VerbatimText
from omni_backend.text.clauses import MAX_WORD, Clauses


def cut(*parts, **sizes):
    clauses = Clauses(StageConfig(**sizes))
    return [piece for at, part in enumerate(parts, 1) for piece in clauses.push(part, at == len(parts))]


@pytest.mark.parametrize(
    "pieces",
    [
        ["Yes, it is.", "Dr. Who paid 3.50 for it,", "or so they say."],
        ["one two three four five six", "a b c d e f", "g h i j k l m n o p q r", "s"],
        ['He said "go!"', "1. Mix it", "then"],
        ["\u4f60\u597d\uff0c\u4e16\u754c\uff0c\u5f88\u597d\u3002", "\u518d\u89c1\u3002"],
    ],
)
def test_the_first_piece_is_small_and_later_ones_grow_and_end_with_clauses(pieces):
    joint = "" if "\u3002" in pieces[0] else "\n" if "Mix" in pieces[1] else " "
    assert cut(joint.join(pieces)) == pieces


def test_both_sizes_are_settings():
    assert [len(piece.split()) for piece in cut("a " * 15, first_chunk_size=2, chunk_size=5)] == [2, 2, 4, 5, 2]


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "Dr", ".", ",", " ", "\n", "3", "\u3002", "x" * 50])).map("".join), min_size=1
    )
)
def test_the_cuts_do_not_depend_on_how_the_text_came_and_lose_nothing(parts):
    pieces = cut(*parts)
    assert pieces == cut("".join(parts))
    assert "".join("".join(pieces).split()) == "".join("".join(parts).split())
    assert all(0 < len("".join(piece.split())) <= 41 * MAX_WORD for piece in pieces)


MARKED_UP = [*"*** \n\n[]()3$", " * ", "a", "b ", ". ", "12.50", " million", "https://x.org/a", "](", "`", "\u3002"]


@given(st.lists(st.sampled_from(MARKED_UP)).map("".join), st.data())
def test_a_verbatim_text_gives_the_same_clauses_wherever_its_segments_are_cut(text, data):
    config = StageConfig(first_chunk_size=2, chunk_size=3)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    streamed = VerbatimText(config)
    clauses = []
    for start, end in pairwise([0, *cuts, None]):
        clauses += streamed.push(text[start:end], last=end is None)
    assert clauses == VerbatimText(config).push(text, last=True)


def test_a_clause_is_ready_with_the_character_after_it_and_a_star_waits_for_what_follows():
    text = VerbatimText(StageConfig())
    assert text.push("It is **very good.**", last=False) == []
    assert text.push(" ", last=False) == ["It is very good."]
    assert text.push("A *", last=False) + text.push("word* and 2*", last=False) == []
    assert text.push("3", last=True) == ["A word and 2 \u00d7 3"]
