"""A voice's recording crosses a connection once."""

from unittest.mock import patch

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from omni_backend import recordings
from omni_backend.config.params import SpeechParams, StoredVoice, TextParams
from omni_backend.config.query import Query
from omni_backend.engine.mailbox import MAX_IDLE_CALLERS_WITH_RECORDINGS, SILENCE_SECONDS, Mailboxes
from omni_backend.messages import Add, Commands, Poll
from omni_backend.recordings import SentRecordings, unpack

RECORDINGS = st.sampled_from([b"", b"a" * 10, b"b" * 10, b"c" * 60, b"d" * 90, b"e", b"f" * 200])
PARAMS = (
    st.builds(lambda file, salt: SpeechParams(ref_audio=file, cache_salt=salt), RECORDINGS, st.sampled_from("xy"))
    | st.builds(lambda file: SpeechParams(voice="ada", stored_voice=StoredVoice(file, "Hi.")), RECORDINGS)
    | st.just(TextParams())
)


def encoded(sender, *params):
    batch = Commands("caller", 0, [Add("id", Query(each, seed=0), arrival=0) for each in params])
    return msgspec.msgpack.encode(sender.pack(batch))


@given(st.lists(st.lists(PARAMS, max_size=6), max_size=12))
def test_the_stage_gets_each_requests_own_recording_and_keeps_a_bounded_number(batches):
    sender = SentRecordings()
    kept = {}
    with patch.multiple(recordings, MAX_BYTES=100, MAX_RECORDINGS=3):
        for params in batches:
            received = unpack(msgspec.msgpack.decode(encoded(sender, *params), type=Commands), kept)
            assert [add.query.params for add in received.commands] == params
            assert len(kept) <= 3 and sum(map(len, kept.values())) <= 100


def test_a_recording_is_sent_once_for_each_cache_salt():
    sender = SentRecordings()
    sizes = [len(encoded(sender, SpeechParams(ref_audio=bytes(100_000), cache_salt=salt))) for salt in "xxyx"]
    assert [size > 100_000 for size in sizes] == [True, False, True, False]


def test_a_stage_keeps_the_recordings_of_only_a_few_callers_that_have_gone():
    boxes = Mailboxes(incarnation=1)
    for number in range(MAX_IDLE_CALLERS_WITH_RECORDINGS + 2):
        boxes.poll(Poll(str(number), 0, opening=True), None, now=number)
        if number:
            boxes.recordings_of(str(number))[1] = b"a recording"
    assert boxes.drop_silent(10 * SILENCE_SECONDS, busy_callers=set) == ["1"]
