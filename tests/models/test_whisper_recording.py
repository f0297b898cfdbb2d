"""A recording's windows, with several being decoded at once. No model runs here: a window's tokens are made up."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from omni_backend.media.voice_activity import RATE
from omni_backend.models.whisper.attempts import Attempt
from omni_backend.models.whisper.recording import Recording
from omni_backend.models.whisper.segments import TICK
from omni_backend.models.whisper.window_state import DecodingOptions
from omni_backend.runners.transcription.windows import WindowReader
from tests.models.test_whisper_windows import FIRST_TIMESTAMP, SIZE, WORD, detect, recording

VOCABULARY = SimpleNamespace(
    first_timestamp_token=FIRST_TIMESTAMP,
    end_token=FIRST_TIMESTAMP - 1,
    task=lambda language, translate: (0,),
    text_of=lambda tokens: " word" * len(tokens),
)
# The windows at 20 s and at 100 s have more speech than Whisper transcribes, and that at 50 s ends in speech.
SAMPLES = recording(130, (0, 6), (10, 14), (20, 38), (42, 45), (50, 90), (100, 118), (125, 127))
STOPS_AFTER = 12 * RATE


def decode(state):
    """Gives a window one segment. In a long window, Whisper stops early by opening a segment that has no text."""
    length = state.window.end - state.window.start
    end = FIRST_TIMESTAMP + min(length, STOPS_AFTER) // TICK
    tokens = [FIRST_TIMESTAMP, WORD, end] + [end] * (length > STOPS_AFTER)
    state.chosen = Attempt(0.0, "word", tokens, logprobs=[-0.1] * len(tokens), no_speech_prob=0.0, ended=True)


def open_recording(detect=detect, delivered=()):
    blocks = (SAMPLES[start : start + RATE] for start in range(0, len(SAMPLES), RATE))
    reader = WindowReader(blocks, len(SAMPLES), SIZE, detect)
    return Recording(reader, None, DecodingOptions(), VOCABULARY, delivered)


def transcribe(at_once, next_to_finish=0, delivered=(), threads=None):
    """Returns the transcripts, the starts of the decoded windows, and the most windows that ran together."""
    progress = open_recording(delivered=delivered)
    running = []
    decoded = []
    most = 0
    final = []
    while not progress.finished:
        progress.read_window(threads)
        if progress.ready and len(running) < at_once:
            running.append(progress.ready.popleft())
            most = max(most, len(running))
        elif running:
            state = running.pop(next_to_finish)
            decode(state)
            decoded.append(state.window.start)
            progress.finish(state)
        assert progress.transcripts()[: len(final)] == final  # what has been sent is never revised
        final = progress.transcripts()
    return final, decoded, most


@pytest.mark.parametrize("next_to_finish", [0, -1], ids=["oldest first", "newest first"])
def test_the_transcript_covers_all_speech_in_whatever_order_the_windows_finish(next_to_finish):
    expected, _, _ = transcribe(at_once=1)
    assert [round(each.start / RATE) for each in expected] == [0, 10, 20, 32, 42, 50, 62, 74, 86, 100, 112, 125]
    found, _, most = transcribe(at_once=4, next_to_finish=next_to_finish)
    assert found == expected
    assert most == 4


def test_after_a_fault_only_the_windows_that_were_not_delivered_are_decoded():
    expected, _, _ = transcribe(at_once=1)
    for count in range(len(expected) + 1):
        found, decoded, _ = transcribe(at_once=4, delivered=expected[:count])
        assert found == expected
        assert sorted(decoded) == [each.start for each in expected[count:]]


def test_reading_on_another_thread_gives_the_same_windows():
    expected, _, _ = transcribe(at_once=1)
    with ThreadPoolExecutor(2) as threads:
        found, _, _ = transcribe(at_once=4, threads=threads)
    assert found == expected


def test_a_step_does_not_wait_for_the_reading_thread_and_gets_its_error():
    may_fail = threading.Event()

    def fail_later(samples):
        may_fail.wait(10)
        raise ValueError("the detector has failed")

    progress = open_recording(fail_later)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(3):
            progress.read_window(threads)
        assert not (progress.ready or progress.finished)
        may_fail.set()
    with pytest.raises(ValueError, match="the detector has failed"):
        progress.read_window(threads)
