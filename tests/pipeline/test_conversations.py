import pytest

from omni_backend.config.chat import Message
from omni_backend.config.params import SpeechParams
from omni_backend.config.query import Query
from omni_backend.errors import RequestError
from omni_backend.messages import TextOutput, Transcript
from omni_backend.pipeline.conversations import MAX_BYTES, Conversations


def segment(text="", end=True, session="s", audio=()):
    return Query(SpeechParams(), 0, messages=(Message("user", text, audio=audio),), session=session, end_of_segment=end)


def answer(conversations, turn, *payloads, now=0, keep_turn=True):
    conversations.begin(turn)
    for payload in payloads:
        turn.add_output(payload)
    conversations.end(turn, keep_turn, now)


def test_segments_make_one_message_and_a_later_turn_has_words_for_its_audio():
    conversations = Conversations(2, 10)
    assert conversations.add_segment(segment("a", end=False, audio=(b"1",)), 0) is None
    turn = conversations.add_segment(segment("b", audio=(b"2",)), 0)
    assert turn.query.messages == (Message("user", "ab", audio=(b"1", b"2")),)
    answer(conversations, turn, Transcript(("heard",)), TextOutput([1], "yes", 0))
    turn = conversations.add_segment(segment("c"), 1)
    assert turn.number == 2
    assert turn.query.messages == (Message("user", "heard\nab"), Message("assistant", "yes"), Message("user", "c"))


def test_a_turn_that_fails_is_forgotten():
    conversations = Conversations(2, 10)
    answer(conversations, conversations.add_segment(segment(audio=(b"junk",)), 0), keep_turn=False)
    assert conversations.add_segment(segment("c"), 1).query.messages == (Message("user", "c"),)
    with pytest.raises(RequestError, match="none of its segments had any input"):
        conversations.add_segment(segment(), 1)


def test_an_idle_conversation_expires_and_one_that_is_answering_does_not():
    conversations = Conversations(2, 10)
    answer(conversations, conversations.add_segment(segment("a"), 0))
    conversations.begin(conversations.add_segment(segment("a", session="busy"), 0))
    with pytest.raises(RequestError, match="max_sessions"):
        conversations.add_segment(segment("a", session="third"), 9)
    assert (conversations.expire(9), len(conversations)) == (1, 2)
    assert (conversations.expire(10), len(conversations)) == (10, 1)
    assert conversations.add_segment(segment("b"), 11).number == 1


def test_an_interruption_alone_starts_no_conversation():
    conversations = Conversations(1, 10)
    assert conversations.add_segment(segment(end=False), 0) is None
    assert not len(conversations)


def test_a_conversation_is_bounded():
    conversations = Conversations(1, 10)
    conversations.add_segment(segment(end=False, audio=(bytes(MAX_BYTES),)), 0)
    with pytest.raises(RequestError, match="^session_id: the conversation is over its limit"):
        conversations.add_segment(segment("a", end=False), 0)
    assert conversations.add_segment(segment("b"), 0).query.messages == (Message("user", "b"),)
