import pytest

from omni_backend.engine.mailbox import POLL_SECONDS, SILENCE_SECONDS, Mailboxes
from omni_backend.messages import Accepted, Commands, Output, Poll, TextOutput


@pytest.fixture
def boxes():
    boxes = Mailboxes(incarnation=7)
    for caller in "ab":
        assert poll(boxes, Poll(caller, 0, opening=True)).incarnation == 7
    return boxes


def poll(boxes, call, now=0.0):
    boxes.poll(call, "respond", now)
    due = boxes.due(now)
    return due[-1][1] if due else None


def test_events_come_again_until_they_are_acknowledged_and_only_to_their_caller(boxes):
    boxes.post("a", Accepted("1"), urgent=True)
    assert poll(boxes, Poll("a", 0)).events == poll(boxes, Poll("a", 0)).events == [Accepted("1")]
    boxes.post("a", Accepted("2"), urgent=True)
    assert poll(boxes, Poll("a", 1)).events == [Accepted("2")]
    assert poll(boxes, Poll("b", 0)) is None


def test_a_poll_returns_in_time_with_whatever_was_not_urgent(boxes):
    boxes.post("a", Accepted("1"), urgent=False)
    assert poll(boxes, Poll("a", 0)) is None
    ((_, reply),) = boxes.due(POLL_SECONDS)
    assert reply.events == [Accepted("1")]


def test_repeated_commands_are_answered_but_not_carried_out(boxes):
    assert [boxes.receive(Commands("a", number, []), "respond", 0) for number in (0, 0, 1, 0)] == [
        True,
        False,
        True,
        False,
    ]
    assert len(boxes.due(0)) == 4


def test_a_caller_that_stops_polling_is_dropped_and_told_so(boxes):
    poll(boxes, Poll("b", 0), SILENCE_SECONDS)
    assert boxes.drop_silent(SILENCE_SECONDS + 0.1, lambda: {"a", "b"}) == ["a"]
    assert not poll(boxes, Poll("a", 0)).known
    assert not boxes.receive(Commands("a", 0, []), "respond", 0)


def test_a_caller_that_has_nothing_here_may_stop_polling_and_its_first_poll_is_answered_at_once(boxes):
    assert boxes.drop_silent(100 * SILENCE_SECONDS, set) == []
    assert boxes.receive(Commands("a", 0, []), "respond", 100 * SILENCE_SECONDS)
    assert boxes.drop_silent(100 * SILENCE_SECONDS, lambda: {"a"}) == []
    assert poll(boxes, Poll("a", 0, hurried=True), 100 * SILENCE_SECONDS).known


def test_only_callers_that_had_requests_hear_of_a_death(boxes):
    boxes.close(interrupted={"a"})
    replies = [poll(boxes, Poll(caller, 0, opening=opening)) for caller, opening in (("a", 0), ("b", 0), ("c", 1))]
    assert [(reply.known, reply.died) for reply in replies] == [(False, True), (False, False), (False, False)]


def test_tokens_that_have_not_left_yet_are_joined_but_never_across_another_event(boxes):
    def write(*tokens):
        for token in tokens:
            boxes.post_text("a", Output("1", TextOutput([token], str(token), 5)), urgent=True)

    write(1, 2)
    assert [event.payload.text for event in poll(boxes, Poll("a", 0)).events] == ["12"]
    write(3, 4)
    boxes.post("a", Output("1", None), urgent=True)
    write(5)
    events = poll(boxes, Poll("a", 0)).events
    assert [event.payload and event.payload.tokens for event in events] == [[1, 2], [3, 4], None, [5]]
