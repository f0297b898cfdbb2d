"""What a voice is given to read, after the text has been streamed and cut into clauses."""

import pytest

from omni_backend.config.settings import StageConfig
from omni_backend.models.piper.amounts import Amounts, locale_of
from omni_backend.text.clauses import MAX_LINK, MAX_WORD, Clauses
from omni_backend.text.spoken_text import speakable
from tests.support.sound import words_in

LONG_URL = "https://www.example.com/" + "a_long/path,with.marks?x=1&" * 9


def pieces_of(text, size):
    clauses = Clauses(StageConfig(first_chunk_size=size, chunk_size=size))
    pieces = [piece for character in text for piece in clauses.push(character, last=False)]
    return pieces + clauses.push("", last=True)


def spoken(text, language="en_US", size=40):
    amounts = Amounts(locale_of(language))
    clauses = [amounts.spell(speakable(piece)) for piece in pieces_of(text, size)]
    return " ".join(filter(None, clauses))


CASES = [
    ("This is **very** good.", "This is very good."),
    ("- **Paris** is `big`", "Paris is big"),
    ("It is *all of this* and ~~not that~~.", "It is all of this and not that."),
    ("## Title\n\n> 1. One\n* [x] Two\n\n---\n", "Title, 1. One, Two"),
    ("Run:\n```python\nprint(a_b)\n```\nDone.", "Run: print(a b) Done."),
    ("| Name | Age |\n|:---|---:|\n| Ann | 3 |", "Name, Age, Ann, 3"),
    ('See [the new, big manual](https://example.com/a_(b) "its own title") now.', "See the new, big manual now."),
    (f"See [this]({LONG_URL}) and ![a cat](cat.png).", "See this and a cat."),
    (f"Go to {LONG_URL}z, or <http://a.org/b>.", "Go to example.com, or a.org."),
    ("Hi \U0001f44b\U0001f3fd \U0001f468\u200d\U0001f469 \U0001f1eb\U0001f1f7 you \u2764\ufe0f!", "Hi you!"),
    ("R&amp;D<br>uses List<int>, 12.5% and 2 * 3", "R&D uses List<int>, 12.5% and 2 \u00d7 3"),
    ("It is $12.50.", "It is 12 dollars 50."),
    ("It is **$1** or $1,234.00, not $0.01.", "It is 1 dollar or 1234 dollars, not 1 cent."),
    ("\u00a30.20, \u00a5500, 3,20 \u20ac and CA$ 10", "20 pence, 500 yen, 3 euros 20 and 10 Canadian dollars"),
    ("In 2020 $5 million, then \u20ac1.5bn", "In 2020 5 million dollars, then 1.5 billion euros"),
    ("At $0.002 each, in $HOME", "At 0.002 dollars each, in $HOME"),
]


@pytest.mark.parametrize(("text", "expected"), CASES)
def test_text_is_read_as_a_person_would_read_it_wherever_it_is_cut(text, expected):
    assert spoken(text) == expected
    for size in range(2, 8):
        assert words_in(spoken(text, size=size)) == words_in(expected)


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("de_DE", "1.234,50 \u20ac oder $5 Millionen", "1234,5 Euro oder 5 Millionen US-Dollar"),
        ("fr_FR", "1 234 \u20ac et \u00a30.20 \U0001f600", "1234 euros et 0,2 livre sterling"),
        ("es_MX", "$12", "12 pesos mexicanos"),
        ("no_NO", "\u20ac3", "3 euro"),
        ("zh_CN", "\u00a512", "12 \u4eba\u6c11\u5e01"),
    ],
)
def test_a_voice_of_another_language_gets_its_own_words(language, text, expected):
    assert spoken(text, language) == expected


@pytest.mark.parametrize("text", ["[" + "a " * 3000, "[a](" + "a " * 3000, "https://" + "a" * 6000, "1 " * 3000])
def test_a_link_or_an_amount_that_never_ends_holds_back_a_bounded_text(text):
    assert max(map(len, pieces_of(text, 6))) <= MAX_LINK + MAX_WORD
