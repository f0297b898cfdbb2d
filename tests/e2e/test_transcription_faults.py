"""A long transcription on a real server, whose Whisper worker dies."""

import pytest

from omni_backend.media.voice_activity import RATE
from tests.support.sound import audio_file, in_faint_noise, words_in
from tests.support.whisper import HOUSE, RIVER, SORRY, say

TEXTS = [HOUSE, RIVER, SORRY] * 6


@pytest.mark.long
def test_after_the_workers_death_the_stream_goes_on_to_the_same_transcript(server):
    placed = [(10 * index, say(text)) for index, text in enumerate(TEXTS)]
    request = {"audio": audio_file(in_faint_noise(10 * len(TEXTS), RATE, *placed)), "transcribe": True}
    expected = server.client.speech(**request, timestamps="word")
    assert words_in(expected.transcript) == words_in(" ".join(TEXTS))

    stream = server.client.stream("speech", **request, timestamps="word")
    events = [next(stream)]
    assert events[0].transcript_delta == HOUSE
    killed = server.signal("speech_asr worker")
    events += stream
    assert server.processes()["speech_asr worker"].pid != killed  # The stream has waited for the new worker.
    assert "".join(event.transcript_delta for event in events) == expected.transcript
    assert events[-1].stats["words"] == expected.stats["words"]
    assert events[-1].stats["language"] == "english"
